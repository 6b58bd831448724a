"""keyed() with torch's own dropout and attention."""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.testing._internal.two_tensor import TwoTensor

import c2dropout
from c2dropout import functional as F
from tests.acceleration.support import KEY, accelerated, gradients
from tests.functional.support import TRACER_WARNINGS, leaf, no_draws, seeded, traced, with_gradient
from tests.support import run_python

T = torch.nn.functional
pytestmark = pytest.mark.filterwarnings(*TRACER_WARNINGS)


def in_block(function, *arguments, samples=None):
    with accelerated(), c2dropout.keyed(KEY, samples):
        return function(*arguments)


def attention(module, x):
    return module.scaled_dot_product_attention(x, x, x, dropout_p=0.3)


@pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "call",
    [
        lambda module, x: module.dropout(x[0, 0, 0], 0.3),
        lambda module, x: module.dropout(module.dropout(x[:0], 0.3).sum() + x, 0.3),
        lambda module, x: module.dropout2d(x * 1, 0.3, inplace=True),
        lambda module, x: module.alpha_dropout(x, 0.3, True),
        lambda module, x: module.dropout(x.as_subclass(type("Image", (torch.Tensor,), {})), 0.3).as_subclass(
            torch.Tensor
        ),
        attention,
        lambda module, x: attention(module, x.bfloat16()),
        lambda module, x: attention(module, x.double()),
        lambda module, x: attention(module, x[0, 0]),
        lambda module, x: attention(module, x.repeat(1, 1, 1, 40)),
        lambda module, x: attention(module, attention(module, x[:0]).sum() + x),
        lambda module, x: torch.vmap(lambda x: attention(module, x), randomness="different")(x.bfloat16()[None]),
        lambda module, x: torch.vmap(module.dropout, randomness="different")(x),
    ],
)
def test_torchs_calls_are_ours_at_any_size(device, call, mode):
    x = leaf(2, 3, 5, 8, device=device)
    with mode(), no_draws(device):
        found = in_block(call, T, x, samples=range(2, 4))
        torch.testing.assert_close(found, in_block(call, F, x, samples=range(2, 4)), rtol=0, atol=0)
        on_cpu = in_block(call, T, x.cpu(), samples=range(2, 4))
    torch.testing.assert_close(found.cpu(), on_cpu, rtol=0.02, atol=0.02)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "make",
    [
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.export.export(model, (x,)).run_decompositions().module(),
        lambda model, x: traced(torch.export.export(model, (x,)).run_decompositions().module()),
        lambda model, x: traced(lambda x: torch.native_dropout(model[:2](x), 0.2, None)[0]),
    ],
)
def test_programs_that_call_native_dropout(device, make):
    model = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Tanh(), torch.nn.Dropout(0.2))
    program = make(model, x := leaf(4, 9, device=device))
    for _ in range(4):  # TorchScript optimizes after the first runs.
        with no_draws(device):
            found, expected = (in_block(with_gradient, each, x, None, samples=range(4, 8)) for each in (program, model))
        torch.testing.assert_close(found, expected)


def test_a_block_that_is_first_opened_before_or_after_accelerate():
    code = """
import sys, torch, c2dropout
def is_keyed():
    with c2dropout.keyed(c2dropout.Key(1)):
        return torch.native_dropout(torch.ones(99), 0.5, True)[1]
sys.argv[1] == "before" and is_keyed()
c2dropout.accelerate()
print(torch.equal(is_keyed(), is_keyed()))"""
    assert [run_python("-c", code, each).stdout for each in ("before", "after")] == ["True\n"] * 2


def test_without_accelerate_torchs_dropout_is_its_own():
    x = torch.ones(9999)
    with c2dropout.keyed(KEY):
        found = seeded(T.dropout, x)
    assert torch.equal(found, seeded(T.dropout, x))


def test_a_tensor_that_we_cannot_take_warns():
    with pytest.warns(c2dropout.PerformanceWarning, match="TwoTensor, so its mask comes from torch's generator"):
        in_block(T.dropout, TwoTensor(torch.ones(2), torch.ones(2)))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {}),
        ("LSTM", dict(bidirectional=True, proj_size=3)),
        ("GRU", dict(bias=False)),
        ("RNN", {}),
        ("LSTM", dict(bias=False, bidirectional=True)),
    ],
)
def test_recurrent_layers(device, kind, options, batch_first):
    def run(x, samples=None):
        y, state = in_block(model, x if batch_first else x.transpose(0, 1), samples=samples)
        y.square().sum().backward()
        return y if batch_first else y.transpose(0, 1), (state[0] if kind == "LSTM" else state).transpose(0, 1)

    model, x = getattr(torch.nn, kind)(4, 6, 3, dropout=0.4, batch_first=batch_first, **options), torch.randn(5, 7, 4)
    whole = run(x), gradients(model)
    model, x = model.to(device), x.to(device)
    with no_draws(device), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        parts = run(x[:2], range(2)), run(x[2:], range(2, 5))
        found = tuple(map(torch.cat, zip(*parts, strict=True))), gradients(model)
        torch.testing.assert_close(found, whole, check_device=False, rtol=1e-3, atol=1e-4)
        model.dropout = 1e-12
        for given in (x, pack_sequence([x[0], x[1, :3]])):
            torch.testing.assert_close(in_block(model.train(), given), model.eval()(given), rtol=1e-3, atol=1e-4)
    assert not torch.allclose(model(x if batch_first else x.transpose(0, 1))[0].sum(), found[0][0].sum())
