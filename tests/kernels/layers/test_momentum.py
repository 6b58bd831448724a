"""The kernel for SGD with momentum against the same update through ATen in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout.kernels import plans
from c2dropout.kernels.layers import momentum


def check_update(device, size, nesterov, in_place, has_param, dtype=torch.float32):
    start, found = torch.randn(3, size).to(dtype), []
    for place, kind, run in (
        (device, dtype, lambda *job: momentum.update(*job)()),
        ("cpu", torch.float64, momentum.with_aten),
    ):
        inputs = [each.to(place, kind, copy=True) for each in start[: 2 + has_param]]
        outputs = inputs if in_place else [torch.empty_like(each) for each in inputs]
        padding = [None] * (not has_param)
        run(0.9, nesterov, momentum.Values(torch.tensor(0.25, device=place), *inputs, *padding, *outputs, *padding))
        found.append(torch.stack(outputs).to("cpu", dtype))
    torch.testing.assert_close(*found)
    assert plans.runner.plans


@pytest.mark.sanitize
@given(st.sampled_from([1, 7, 16, 1000, 70001]), st.booleans(), st.booleans(), st.booleans())
def test_equals_aten(where, size, nesterov, in_place, has_param):
    check_update(where, size, nesterov, in_place, has_param)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_other_types_on_a_gpu(dtype):
    check_update("cuda", 1001, True, True, True, dtype)
