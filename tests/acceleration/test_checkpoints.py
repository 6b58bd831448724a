"""Whatever happens between a checkpoint's forward pass and its recomputation, the gradient is right or it raises."""

import contextlib
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import c2dropout
from tests.acceleration.support import KEY, accelerated, large
from tests.functional.support import TRACER_WARNINGS, seeded
from tests.support import run_python

T = torch.nn.functional
pytestmark = [pytest.mark.filterwarnings(*TRACER_WARNINGS), pytest.mark.usefixtures("fresh_compiler")]
LAYERS = {
    "dropout": lambda x: T.dropout(x, 0.5).square(),
    "small": lambda x: T.dropout(x[..., :1, :], 0.5).square(),
    "attention": lambda x: T.scaled_dot_product_attention(x, x, x, dropout_p=0.5).square(),
}


def directly(y, x):
    y.sum().backward()
    return x.grad


def compiled(y, x):
    torch.compile(lambda: y.sum().backward(), backend="aot_eager")()
    return x.grad


def with_compiled_autograd(y, x):
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        return directly(y, x)


def watched(y, x):
    with FlopCounterMode(display=False):
        return directly(y, x)


def under_vmap(y, x):
    return torch.vmap(lambda v: torch.autograd.grad(y, x, v)[0], randomness="same")(y.new_ones(2, *y.shape))[1]


def inputs(device):
    return seeded(torch.rand, large(device) // 4096, 2, 64, 32, device=device).requires_grad_()


@pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning", "ignore:There is a performance drop")
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("is_keyed", [False, True])
@pytest.mark.parametrize(
    ("backward", "reentrant"),
    [
        *((each, reentrant) for each in (directly, compiled, watched) for reentrant in (False, True)),
        *((each, False) for each in (under_vmap, with_compiled_autograd)),
    ],
)
def test_every_kind_of_backward_pass(device, layer, is_keyed, backward, reentrant):
    def gradient(run, backward):
        with c2dropout.keyed(KEY, range(3, 4)) if is_keyed else contextlib.nullcontext():
            y = seeded(run, LAYERS[layer], x := inputs(device))
        return backward(y, x)

    with accelerated():
        expected = gradient(lambda function, x: function(x), directly)
        found = gradient(functools.partial(checkpoint, use_reentrant=reentrant), backward)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("context", [lambda: FlopCounterMode(display=False), "vmap"])
def test_a_context_that_only_the_forward_pass_has(device, reentrant, context):
    def forward():
        return checkpoint(lambda x: T.dropout(x).square() / 2, x, use_reentrant=reentrant)

    x = torch.ones(large(device), device=device, requires_grad=True)
    if context == "vmap" and (reentrant or torch.__version__ < "2.13"):
        pytest.skip("torch.func takes no such checkpoint")
    with accelerated():
        if context == "vmap":
            y = torch.vmap(lambda v: forward() * v, randomness="same")(x.new_ones(1))[0]
        else:
            with context():
                y = forward()
        y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * y)


@pytest.mark.parametrize("layer", ["dropout", "attention"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("starts_on", [False, True])
def test_a_change_of_the_setting_raises(device, layer, reentrant, starts_on):
    with accelerated() if starts_on else contextlib.nullcontext():
        y = checkpoint(LAYERS[layer], inputs(device), use_reentrant=reentrant)
    now = contextlib.nullcontext() if starts_on else accelerated()
    with now, pytest.raises(RuntimeError, match=r"accelerate\(\) or remove\(\) was called since its forward pass"):
        y.sum().backward()


def test_so_does_the_first_one_in_a_process():
    code = """
import torch, c2dropout
from torch.utils.checkpoint import checkpoint
for reentrant, y in [(each, checkpoint(torch.nn.Dropout(), torch.ones(9999, requires_grad=True), use_reentrant=each))
                     for each in (False, True)]:
    c2dropout.accelerate()
    try: y.sum().backward()
    except RuntimeError as error: print("accelerate()" in str(error))"""
    assert run_python("-c", code).stdout.split() == ["True"] * 2


def test_a_change_that_is_undone_or_has_no_checkpoint_is_harmless():
    x = torch.ones(9999, requires_grad=True)
    with accelerated():
        state, plain = torch.get_rng_state(), LAYERS["dropout"](x)
        y = checkpoint(LAYERS["dropout"], x, use_reentrant=False)
    torch.set_rng_state(state)
    assert torch.equal(torch.autograd.grad(plain.sum(), x)[0], 2 * plain)
    with accelerated(), accelerated():
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * y)
