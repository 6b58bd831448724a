"""fused_dropout and dropout_add_norm in eager mode."""

import contextlib
import copy
import functools
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from c2dropout import Key, PerformanceWarning, nn
from c2dropout import functional as F
from c2dropout._warnings import warn_once
from c2dropout.kernels.backends.jobs import ACTIVATIONS, GATED
from tests.functional.support import SAVES, leaf, no_draws, saved_bytes, seeded
from tests.fused_reference import (
    FUNCTIONS,
    TYPE_PAIRS,
    assert_near,
    exact_fused,
    exact_norm,
    factors_for,
    gradients_of,
)
from tests.strategies import keys

assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
WATCHERS = [contextlib.nullcontext, lambda: FlopCounterMode(display=False)]
"""Under a mode, a call goes through our operators."""


def normal(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def unfused(x, p=0.5, training=True, bias=None, activation=None, residual=None, **options):
    y = F.dropout(FUNCTIONS[activation](x if bias is None else x + bias), p, training, **options)
    return y if residual is None else y + residual


def results(function, *leaves):
    """The outputs, and the gradients of a weighted sum of them."""
    outputs = seeded(function, *leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    weights = [torch.linspace(1, 2, y.numel(), dtype=y.dtype, device=y.device).view(y.shape) for y in outputs]
    return [y.detach() for y in outputs] + list(torch.autograd.grad(outputs, leaves, weights))


@pytest.mark.sanitize
@pytest.mark.parametrize("activation", ACTIVATIONS)
@given(
    shape=st.sampled_from([(), (5,), (3, 0, 4), (3, 0), (7, 24), (2, 3, 50), (40, 300)]),
    types=st.sampled_from(TYPE_PAIRS),
    bias_rank=st.sampled_from([None, 0, 1, 2]),
    has_residual=st.booleans(),
    p=st.sampled_from([None, 0.0, 0.3, 1.0]),
    key=keys,
    save=st.sampled_from(SAVES),
    watcher=st.sampled_from(WATCHERS),
)
def test_fused_dropout_against_float64(
    device, activation, shape, types, bias_rank, has_residual, p, key, save, watcher
):
    narrow, wide = types if bias_rank is not None or has_residual else types[:1] * 2
    wide = narrow if bias_rank == 0 and shape else wide
    x = normal(*shape, device=device, dtype=narrow)
    bias = None if bias_rank is None else normal(*shape[max(0, len(shape) - bias_rank) :], device=device, dtype=wide)
    residual, dy = (
        normal(*shape, device=device, dtype=wide) if has_residual else None,
        torch.randn(shape).to(device, wide),
    )
    factors, operands = factors_for(shape, p, key), [x, bias, residual]
    expected, gradients = gradients_of(lambda *each: exact_fused(*each, activation, factors), operands, dy)
    with watcher(), no_draws(device):
        options = dict(bias=bias, activation=activation, residual=residual, key=key, save=save)
        y = F.fused_dropout(x, 0.5 if p is None else p, p is not None, **options)
        y.backward(dy)
    assert_near(y, expected, wide)
    for operand, gradient in zip(operands, gradients, strict=True):
        if operand is not None:
            assert_near(operand.grad, gradient, operand.dtype, terms=1 + x.numel() // max(1, operand.numel()))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("training", [False, True])
def test_it_draws_what_the_unfused_form_draws(device, activation, training):
    def twice(function, x, bias, residual):
        y = function(x, 0.3, training, bias=bias, activation=activation, residual=residual)
        return F.dropout(y)

    operands = normal(30, 40, device=device), normal(40, device=device), normal(30, 40, device=device)
    found = [results(functools.partial(twice, function), *operands) for function in (F.fused_dropout, unfused)]
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-4)


@pytest.mark.sanitize
@pytest.mark.parametrize("norm", ["layer", "rms"])
@given(
    shape=st.sampled_from([(24,), (0, 8), (3, 0), (7, 24), (2, 3, 50), (9, 1030)]),
    types=st.sampled_from(TYPE_PAIRS),
    axes=st.sampled_from([1, 2]),
    has_bias=st.booleans(),
    p=st.sampled_from([None, 0.0, 0.3, 1.0]),
    key=keys,
    watcher=st.sampled_from(WATCHERS),
)
def test_dropout_add_norm_against_float64(device, norm, shape, types, axes, has_bias, p, key, watcher):
    x, residual = (normal(*shape, device=device, dtype=dtype) for dtype in types)
    weight, bias = (normal(*shape[-axes:], device=device, dtype=types[1]) for _ in range(2))
    bias, dy, factors = bias if has_bias else None, torch.randn_like(residual), factors_for(shape, p, key)
    with watcher(), no_draws(device):
        y, total = F.dropout_add_norm(
            x, residual, weight, bias, 0.5 if p is None else p, p is not None, norm=norm, eps=1e-5, key=key
        )
        y.backward(dy)
    assert_near(total, exact_fused(x, None, residual, None, factors), types[1])
    expected, gradients = gradients_of(lambda *each: exact_norm(*each, norm, 1e-5), [total, weight, bias], dy)
    assert_near(y, expected, types[1], terms=4)
    for operand, gradient in zip((x, residual, weight, bias), (gradients[0] * factors, *gradients), strict=True):
        if operand is not None:
            assert_near(operand.grad, gradient, operand.dtype, terms=100, roundings=2)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("has_residual", [False, True])
def test_either_result_of_the_norm_may_be_used(device, used, has_residual):
    def ours(x, residual, weight):
        both = F.dropout_add_norm(x, residual if has_residual else None, weight, p=0.3)
        return *(both[each] for each in used), residual.sum() + weight.sum()

    def theirs(x, residual, weight):
        total = F.dropout(x, 0.3) + residual * has_residual
        both = torch.nn.functional.layer_norm(total, [20], weight), total
        return *(both[each] for each in used), residual.sum() + weight.sum()

    operands = normal(6, 20, device=device), normal(6, 20, device=device), normal(20, device=device)
    torch.testing.assert_close(results(ours, *operands), results(theirs, *operands), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("training", [False, True])
def test_relu_works_in_place_and_saves_one_bit_in_all(device, save, training):
    def in_place(x, bias, residual):
        x = x * 1
        with saved_bytes() as sizes:
            y = F.fused_dropout(x, 0.3, training, True, bias=bias, activation="relu", residual=residual, save=save)
        assert y is x
        assert sizes == [100]
        return y

    def apart(x, bias, residual):
        return unfused(x, 0.3, training, bias, "relu", residual)

    operands = normal(20, 40, device=device), normal(40, device=device), normal(20, 40, device=device)
    torch.testing.assert_close(results(in_place, *operands), results(apart, *operands))


@pytest.mark.parametrize("activation", GATED)
def test_gated_activations_save_their_input_and_so_refuse_to_overwrite_it(device, activation):
    x = normal(800, device=device) * 1
    with saved_bytes() as sizes:
        expected = seeded(F.fused_dropout, x, activation=activation, save="key")
    assert sizes == [x.nbytes]
    with pytest.raises(ValueError, match="cannot work in place"):
        F.fused_dropout(x, inplace=True, activation=activation)
    with torch.no_grad():
        assert seeded(F.fused_dropout, x, inplace=True, activation=activation) is x
    assert_equal(x, expected)


def test_a_norm_that_goes_unused_has_no_part_in_the_gradient(device):
    for watcher in WATCHERS:
        x, weight = normal(2, 4, device=device), normal(4, device=device)
        residual = torch.full_like(x, torch.inf, requires_grad=True)
        with watcher():
            F.dropout_add_norm(x, residual, weight, key=Key(3))[1].sum().backward()
        assert_equal(x.grad, F.dropout(torch.ones_like(x), key=Key(3)))
        assert_equal(residual.grad, torch.ones_like(x))
        assert weight.grad is None


@pytest.mark.parametrize("watcher", WATCHERS)
@pytest.mark.parametrize("part", [lambda h: h.chunk(2)[1], lambda h: h[1:5], lambda h: h[:4]])
def test_in_place_takes_a_residual_from_the_same_memory(device, part, watcher):
    def ours(a):
        h = a * 1
        with watcher():
            F.fused_dropout(h[:4], inplace=True, residual=part(h), key=Key(3))
        return h

    def theirs(a):
        return torch.cat([F.dropout(a[:4], key=Key(3)) + part(a), a[4:]])

    a = normal(8, 8, device=device)
    torch.testing.assert_close(results(ours, a), results(theirs, a))


@pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning")
@pytest.mark.parametrize("types", list(itertools.permutations([torch.float16, torch.float32, torch.float64], 2)))
@pytest.mark.parametrize("shape", [(), (1,), (3,)])
def test_a_negated_view_keeps_its_sign_when_converted(device, types, shape):
    negated = torch._neg_view(torch.ones(shape, dtype=types[0], device=device))
    zeros = torch.zeros(shape or 3, dtype=types[1], device=device)
    for role in ("bias", "residual"):
        assert F.fused_dropout(zeros, 0.0, **{role: negated}).eq(-1).all()


@pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning")
def test_in_place_follows_autograds_rules(device):
    x, residual = leaf(4, 50, device=device), leaf(4, 50, device=device)
    for bad in (x, x[:], (x[None] * 1).unbind()[0], x.detach()[:1].expand(4, -1), x.detach()[None].unbind()[0]):
        before = bad.detach().clone()
        with pytest.raises(RuntimeError):
            F.fused_dropout(bad, inplace=True, residual=residual)
        assert torch.equal(bad, before)
    plain = x.detach().clone()
    F.fused_dropout(plain, inplace=True, residual=residual)
    assert torch.autograd.grad(plain.sum(), residual)[0].eq(1).all()


@pytest.mark.parametrize("activation", GATED)
def test_an_input_that_needs_no_gradient_is_not_saved(device, activation):
    with torch.inference_mode():
        x = torch.randn(80, device=device)
    residual = normal(80, device=device)
    with saved_bytes() as sizes:
        F.fused_dropout(x, activation=activation, residual=residual).sum().backward()
    assert sizes == []
    assert residual.grad.eq(1).all()


@pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning")
@pytest.mark.parametrize("role", ["bias", "residual"])
@pytest.mark.parametrize("shapes", [((4, 4), ()), ((), ()), ((), (4,)), ((4, 4), (4,)), ((4, 4), (4, 4))], ids=str)
@pytest.mark.parametrize(
    "types", [(torch.bfloat16, torch.float32), (torch.float32, torch.half), (torch.half, torch.bfloat16)]
)
def test_the_result_has_the_type_that_torch_would_give(role, shapes, types):
    x, other = (torch.ones(shape, dtype=dtype) for shape, dtype in zip(shapes, types, strict=True))
    assert (
        F.fused_dropout(x, **{role: other}).dtype is F.fused_dropout(x.t(), **{role: other}).dtype is (x + other).dtype
    )


def test_the_norm_saves_its_sum_and_no_mask(device):
    x, weight = normal(64, 256, device=device), normal(256, device=device)
    with saved_bytes() as sizes:
        F.dropout_add_norm(x, x, weight)
    assert sizes == [x.nbytes, 64 * 12, weight.nbytes]


def test_the_bias_gradient_is_deterministic(device):
    x, bias = normal(5000, 520, device=device), normal(520, device=device)
    found = [results(lambda x, b: F.fused_dropout(x, bias=b, activation="silu"), x, bias)[-1] for _ in range(4)]
    assert len(torch.stack(found).unique(dim=0)) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("watcher", WATCHERS)
@pytest.mark.parametrize("save", SAVES[1:])
def test_a_ratio_in_a_tensor(device, dtype, watcher, save):
    def both(p, x, weight):
        with watcher():
            y = F.fused_dropout(x, p, activation="gelu", key=Key(1), save=save)
            return F.dropout_add_norm(y, x, weight, p=p, key=Key(2))

    operands = normal(30, 40, device=device), normal(40, device=device)
    for value in (0.0, 0.1, 1.0):
        for p in (torch.tensor(value, dtype=dtype), torch.tensor(value, dtype=dtype, device=device)):
            assert_equal(*(results(functools.partial(both, each), *operands) for each in (p, p.item())))
    for bad in (1.5, torch.nan):
        with pytest.raises(ValueError, match="p must be between 0 and 1"):
            both(p.fill_(bad), *operands)


def test_backward_never_uses_a_later_ratio(device):
    x, p = torch.ones(100, device=device, requires_grad=True), torch.tensor(0.5, device=device)
    y = F.fused_dropout(x, p)
    p.fill_(0.9)
    with pytest.raises(RuntimeError, match="inplace operation") if p.is_cuda else contextlib.nullcontext():
        assert_equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize(
    ("x", "bias", "residual", "reason"),
    [
        ((2, 3, 4, 5), (3, 1, 1), (2, 3, 4, 5), "the bias does not have"),
        ((5,), (4, 5), (4, 5), "the bias does not have"),
        ((2, 3, 4), (1, 1, 4), (3, 1), "the residual does not have"),
        ("transposed", (6,), (5, 6), "the input is not contiguous"),
        ((5, 6), (6,), "transposed", "copies the residual"),
    ],
)
def test_other_shapes_and_layouts_are_right_and_warn(device, x, bias, residual, reason):
    def run(function, x, bias, residual):
        return function(x, bias=bias, activation="gelu", residual=residual)

    operands = [
        normal(6, 5, device=device).t() if shape == "transposed" else normal(*shape, device=device)
        for shape in (x, bias, residual)
    ]
    with pytest.warns(PerformanceWarning, match=reason):
        found = results(functools.partial(run, F.fused_dropout), *operands)
    torch.testing.assert_close(found, results(functools.partial(run, unfused), *operands), rtol=1e-5, atol=1e-5)


def test_the_gradient_of_a_plain_sum_does_not_warn(device):
    x, bias = normal(9, 8, device=device), normal(8, device=device)
    F.fused_dropout(x, 0.0, bias=bias).sum().backward()
    assert bias.grad.eq(9).all()


def test_under_autocast(device):
    x, residual = normal(8, 16, device=device), normal(8, 16, device=device)
    linear, layer = nn.Linear(16, 16, device=device), nn.DropoutAddNorm(16, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert F.fused_dropout(linear(x), activation="gelu").dtype is torch.bfloat16
        assert F.fused_dropout(linear(x), residual=residual).dtype is torch.float32
        assert {each.dtype for each in layer(linear(x), residual)} == {torch.float32}
        assert {each.dtype for each in layer(linear(x), linear(x))} == {torch.bfloat16}


def keyed_block(activation, norm):
    def block(x, bias, weight):
        y = F.fused_dropout(x, 0.3, bias=bias, activation=activation, residual=x.sin(), key=Key(1))
        return torch.mul(*F.dropout_add_norm(y, x, weight, bias, 0.3, norm=norm, key=Key(2)))

    return block


@pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning")
@pytest.mark.parametrize(("activation", "norm"), list(zip(ACTIVATIONS, itertools.cycle(["layer", "rms"]))))
def test_higher_derivatives_and_transforms(device, activation, norm):
    block = keyed_block(activation, norm)
    operands = [normal(*shape, device=device, dtype=torch.float64) for shape in [(2, 5), (5,), (5,)]]
    assert torch.autograd.gradcheck(block, operands, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(block, operands)
    expected = torch.autograd.functional.jacobian(block, tuple(operands))
    torch.testing.assert_close(torch.func.jacrev(block, (0, 1, 2))(*operands), expected)
    warn_once.cache_clear()
    with pytest.warns(PerformanceWarning, match="torch.func"):
        torch.func.vmap(block, (0, None, None))(operands[0][None], *operands[1:])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(device, reentrant):
    def block(x):
        y = F.fused_dropout(x, activation="relu", residual=x)
        return F.dropout_add_norm(F.fused_dropout(y, activation="silu"), y, torch.ones_like(x[0]))[0]

    def gradient(function):
        x.grad = None
        (seeded(function, x) * x.detach()).sum().backward()
        return x.grad

    x = normal(30, 400, device=device)
    assert_equal(gradient(functools.partial(checkpoint.checkpoint, block, use_reentrant=reentrant)), gradient(block))


def test_the_modules(device):
    x, residual, bias = normal(6, 8, device=device), normal(6, 8, device=device), normal(8, device=device)
    module = copy.deepcopy(nn.FusedDropout(0.3, activation="silu"))
    for training in (True, False):
        expected = seeded(F.fused_dropout, x, 0.3, training, bias=bias, activation="silu", residual=residual)
        assert_equal(seeded(module.train(training), x, residual, bias), expected)
    assert (nn.FusedDropout(always=True).eval()(x) == 0).any()

    for norm, theirs in [("layer", nn.LayerNorm((6, 8), 1e-3)), ("rms", nn.RMSNorm((6, 8), 1e-3))]:
        module = nn.DropoutAddNorm((6, 8), 0.3, norm=norm, eps=1e-3, device=device)
        theirs.to(device)
        assert_equal(module.state_dict(), theirs.state_dict())
        module.load_state_dict({name: each.normal_() for name, each in theirs.state_dict().items()})
        total = seeded(F.dropout, x, 0.3) + residual
        torch.testing.assert_close(seeded(module, x, residual), (theirs(total), total))
        torch.testing.assert_close(module.eval()(x, residual), (theirs(x + residual), x + residual))


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.fused_dropout(x, activation="tanh"), ValueError, 'activation must be "relu"'),
        (lambda x: F.fused_dropout(x, activation=torch.relu), ValueError, 'activation must be "relu"'),
        (lambda x: F.fused_dropout(x, 2, False, residual=x), ValueError, "p must be between 0 and 1"),
        (lambda x: F.fused_dropout(x, x, residual=x), TypeError, "p must be a number"),
        (lambda x: F.fused_dropout(x, bias=1.0), TypeError, "bias must be a torch.Tensor, got float"),
        (lambda x: F.fused_dropout([1.0], residual=x), TypeError, "input must be a torch.Tensor, got list"),
        (lambda x: F.fused_dropout(x, residual=x, key=1), TypeError, "key must be"),
        (lambda x: F.fused_dropout(x, residual=freed(x)), ValueError, "residual needs 256 bytes"),
        (lambda x: F.fused_dropout(x, bias=freed(x[0])), ValueError, "bias needs 64 bytes"),
        (lambda x: F.fused_dropout(x.half(), inplace=True, residual=x), TypeError, "the result has type"),
        (lambda x: F.dropout_add_norm(x, x, None), TypeError, "weight must be a torch.Tensor"),
        (lambda x: F.dropout_add_norm(x, x, x[0, 1:]), ValueError, "weight must have the shape of the last axes"),
        (lambda x: F.dropout_add_norm(x, x, x[0], x), ValueError, "bias must have the weight's shape"),
        (lambda x: F.dropout_add_norm(x, x[0], x[0]), ValueError, "residual must have the input's shape"),
        (lambda x: F.dropout_add_norm(x, x, freed(x[0])), ValueError, "weight needs 64 bytes"),
        (lambda x: F.dropout_add_norm(x, x, x[0], norm="batch"), ValueError, 'norm must be "layer" or "rms"'),
        (lambda x: F.dropout_add_norm(x, x, x[0], eps=-1), ValueError, "eps must be"),
        (lambda x: F.dropout_add_norm(x, x.to("meta"), x[0]), ValueError, "residual is on meta"),
        (lambda x: F.fused_dropout(x, bias=x[0].to("meta")), ValueError, "bias is on meta"),
        (lambda x: nn.FusedDropout(activation="elu"), ValueError, "FusedDropout: activation must be"),
        (lambda x: nn.DropoutAddNorm(4, 1.5), ValueError, "DropoutAddNorm: p must be"),
    ],
)
def test_bad_arguments_name_their_cause_and_write_nothing(call, error, message):
    x = torch.ones(4, 16)
    with pytest.raises(error, match=message):
        call(x)
    assert x.eq(1).all()


@pytest.mark.parametrize(
    "change",
    [
        {1: torch.zeros(3, dtype=torch.uint8)},
        {2: torch.ones(3)},
        {2: None},
        {3: torch.ones(5)},
        {7: torch.int32},
        {8: 5},
        {8: -1},
    ],
)
def test_the_backward_operator_checks_what_it_is_given(change):
    x = torch.ones(4, 16)
    arguments = [x, torch.zeros(8, dtype=torch.uint8), x, x[0], "gelu", 0.5, None, x.dtype, 16]
    torch.ops.c2dropout.fused_backward(*arguments)
    with pytest.raises((TypeError, ValueError)):
        torch.ops.c2dropout.fused_backward(*(change.get(position, each) for position, each in enumerate(arguments)))
