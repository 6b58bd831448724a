"""However torch.compile is told to save memory, the backward pass uses the forward pass's mask."""

import pytest
import torch
from torch._functorch import config
from torch.utils.checkpoint import checkpoint

from c2dropout import Key
from c2dropout import functional as F
from tests.functional.support import TRACER_WARNINGS, generator_state, saved_bytes, seeded, traced

pytestmark = [pytest.mark.usefixtures("fresh_compiler"), pytest.mark.filterwarnings(*TRACER_WARNINGS)]
PARTITIONED = dict(backend="aot_eager_decomp_partition")
SETTINGS = {
    "default": {},
    "no budget": dict(activation_memory_budget=0.0),
    "small budget": dict(activation_memory_budget=0.05),
    "aggressive": dict(aggressive_recomputation=True),
    "any operator": dict(ban_recompute_not_in_allowlist=False, ban_recompute_reductions=False),
}


def every_form(x):
    x = F.dropout(x, 0.2) * x
    x = F.dropout(x, 0.2, save="key", axes=0).sin() + F.alpha_dropout(x, 0.2, True).cos()
    x = F.fused_dropout(x, 0.2, activation="gelu", residual=x) * x
    return torch.mul(*F.dropout_add_norm(x, x, x[0].cos(), p=0.2))


def assert_as_eager(compiled, function, device):
    x = torch.randn(16, 24, device=device, dtype=torch.float64, requires_grad=True)
    outcomes = []
    for each in (function, compiled):
        y = seeded(each, x)
        outcomes.append((y, torch.autograd.grad(y, x, y.detach()), generator_state(device)))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_under_each_setting(device, settings):
    with config.patch(**settings):
        assert_as_eager(traced(every_form, **PARTITIONED), every_form, device)


@pytest.mark.slow
def test_with_inductor(device):
    with config.patch(activation_memory_budget=0.0):
        assert_as_eager(traced(every_form, backend="inductor"), every_form, device)


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="needs torch 2.13")
def test_under_a_regions_budget(device):
    def region(x):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return every_form(x)

    assert_as_eager(traced(region, **PARTITIONED), every_form, device)


def test_in_a_nested_region(device):
    inner = torch.compiler.nested_compile_region(lambda x: F.dropout(x, 0.2) * x)
    with config.patch(activation_memory_budget=0.0):
        compiled = traced(lambda x: inner(inner(x).sin()).cos(), **PARTITIONED)
        assert_as_eager(compiled, lambda x: inner(inner(x).sin()).cos(), device)


@pytest.mark.parametrize("source", ["key", "checkpoint"])
def test_what_can_be_drawn_again_is_still_not_saved(device, source):
    def block(x):
        return F.dropout(x, key=Key(1) if source == "key" else None).square() / 2

    function = block if source == "key" else lambda x: checkpoint(block, x, use_reentrant=False)
    x = torch.ones(50_000, device=device, requires_grad=True)
    with config.patch(activation_memory_budget=0.0), saved_bytes() as sizes:
        y = traced(function, **PARTITIONED)(x)
    assert [size for size in sizes if size >= 50_000 // 8] == [x.nbytes]
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_by_default_only_the_bits_are_saved(device):
    x = torch.ones(50_000, device=device, requires_grad=True)
    with saved_bytes() as sizes:
        traced(lambda x: F.dropout(x) + 1, **PARTITIONED)(x)
    assert sizes == [50_000 // 8]


@pytest.mark.parametrize("wrap", [lambda function: function, traced], ids=["eager", "compiled"])
def test_a_branch_that_backward_runs_again_needs_a_key(wrap):
    def gradient_and_result(**options):
        def branching(x):
            return torch.cond(x.sum() > 0, lambda x: F.fused_dropout(x, activation="relu", **options), torch.sin, (x,))

        x = torch.ones(500, requires_grad=True)
        y = wrap(branching)(x)
        return torch.autograd.grad(y.sum(), x)[0], y

    with pytest.raises(RuntimeError, match=r"would draw a dropout mask again.*Pass key="):
        gradient_and_result()
    assert torch.equal(*gradient_and_result(key=Key(1)))
    assert torch.equal(*gradient_and_result(training=False))
