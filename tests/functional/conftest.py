import pytest
import torch
import torch._functorch.config
import torch._inductor.config


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    # Their keys do not cover our Python.
    with torch._functorch.config.patch(enable_autograd_cache=False), torch._inductor.config.patch(fx_graph_cache=False):
        yield
