"""The fused kernels of every back end, against float64."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout import kernels
from c2dropout.kernels import Key, fused, plans
from c2dropout.kernels.backends.jobs import ACTIVATIONS, GATED
from c2dropout.kernels.mask.shards import WHOLE
from tests.fused_reference import TYPE_PAIRS, assert_near, exact_fused, exact_norm, factors_for, gradients_of
from tests.kernels.calls import Masking, bits_for, fused_backward, fused_forward, norm_backward, norm_forward
from tests.kernels.conftest import Subject
from tests.spec import mask_stream
from tests.strategies import keys
from tests.support import DTYPES, assert_same_bits, reference_mask, reference_values

widths = st.sampled_from([1, 3, 8, 20, 64, 255, 256, 264, 1000])
ratios = st.sampled_from([None, 0.1, 0.6, 1.0])
"""None is eval mode."""


def at_offset(tensor, offset):
    """The same values, starting so many elements into their storage."""
    return torch.cat([tensor.new_zeros(offset), tensor.flatten()])[offset:].view(tensor.shape)


def masking_for(p, key):
    return Masking() if p is None else Masking(p, key)


def check_fused(subject, shape, types, activation, has_bias, has_residual, p, key, saves_bits=True, offset=0):
    (narrow, wide), options = types, dict(backend=subject.backend)
    wide = wide if has_bias or has_residual else narrow
    x, dy = at_offset(subject.random(shape, narrow) * 2, offset), subject.random(shape, wide)
    bias = at_offset(subject.random(shape[-1:], wide), offset) if has_bias else None
    residual = subject.random(shape, wide) if has_residual else None
    factors = factors_for(shape, p, key)
    expected, (dx, dbias, _) = gradients_of(
        lambda *operands: exact_fused(*operands, activation, factors), [x, bias, residual], dy
    )

    bits = bits_for(x) if saves_bits or activation == "relu" else None
    saved_key = x.new_empty(2, dtype=torch.int64)
    y = fused_forward(
        x, masking_for(p, key), bias, activation, residual, saved_bits=bits, saved_key=saved_key, **options
    )
    assert_near(y, expected, wide)
    assert p is None or [word % 2**64 for word in saved_key.tolist()] == [key.seed, key.offset]
    if bits is not None:
        passed = exact_fused(x, bias, None, activation, factors) > 0 if activation == "relu" else factors != 0
        assert bits.cpu().numpy().tobytes() == mask_stream.packed(passed.numpy().ravel())

    masking = masking_for(p, key) if bits is None else Masking(p or 0.0, None, bits)
    found = fused_backward(dy, masking, narrow, shape[-1] if has_bias else None, activation, x, bias, **options)
    assert_near(found[0], dx, narrow)
    if has_bias:
        assert_near(found[1], dbias, found[1].dtype, terms=x.numel() // shape[-1])
    return found[1]


@pytest.mark.sanitize
@pytest.mark.parametrize("activation", ACTIVATIONS)
@given(
    shape=st.tuples(st.sampled_from([1, 5, 40]), widths),
    types=st.sampled_from(TYPE_PAIRS),
    parts=st.tuples(st.booleans(), st.booleans()),
    p=ratios,
    key=keys,
    saves_bits=st.booleans(),
    offset=st.sampled_from([0, 0, 1]),
)
def test_fused_dropout(subject, activation, shape, types, parts, p, key, saves_bits, offset):
    check_fused(subject, shape, types, activation, *parts, p, key, saves_bits, offset)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_with_no_parts_it_is_plain_dropout_to_the_bit(subject, dtype):
    x = torch.tensor([float("nan"), float("inf"), -0.0, 0.0, -1.3] * 203, dtype=dtype, device=subject.device)
    y = fused_forward(x, Masking(0.3, Key(2)), backend=subject.backend)
    assert_same_bits(y, reference_values(x, reference_mask(x.shape, 0.3, 2), 0.3))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_activations_over_their_whole_range(subject, dtype, activation):
    large = min(torch.finfo(dtype).max / 4, 1e12)
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-large, -200, -88, 1e-4, 88, 200, large, torch.nan])])
    x, ones = x.to(subject.device, dtype), torch.ones(len(x), dtype=dtype, device=subject.device)
    expected, (slope,) = gradients_of(lambda x: exact_fused(x, None, None, activation, 1), [x], ones)
    assert_near(fused_forward(x, Masking(), None, activation, backend=subject.backend), expected, dtype)
    if activation in GATED:
        assert_near(
            fused_backward(ones, Masking(), dtype, None, activation, x, backend=subject.backend)[0], slope, dtype
        )


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_float64_keeps_its_digits_far_into_the_tail(subject, activation):
    if subject.backend.name == "portable":
        pytest.skip("torch's own GELU adds 1 to erf")
    x = torch.linspace(-30, 30, 6001, dtype=torch.float64)
    gate = torch.special.erfc(-x * 0.5**0.5) / 2 if activation == "gelu" else x.sigmoid()
    y = fused_forward(x.to(subject.device), Masking(), None, activation, backend=subject.backend).cpu()
    # Rounding the exponent costs as many units as it is large.
    assert ((y - x * gate).abs() <= (x * gate).abs() * (8 + 2 * x * x) * torch.finfo(torch.float64).eps).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_relu_passes_what_torch_passes(subject, dtype):
    least = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    x = torch.tensor([0.0, -0.0, least, -least, torch.inf, -torch.inf, torch.nan, -torch.nan] * 4, dtype=dtype)
    x = x.to(subject.device)
    y = fused_forward(x, Masking(), None, "relu", saved_bits=(bits := bits_for(x)), backend=subject.backend)
    torch.testing.assert_close(y, x.relu(), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(kernels.unpack(bits, x.shape), ~(x <= 0))


@pytest.mark.sanitize
@pytest.mark.parametrize("sums", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_no_gradient_gets_past_a_zero_of_relu(subject, dtype, sums):
    x = subject.random((67, 9)).to(dtype)
    y = fused_forward(x, Masking(), None, "relu", saved_bits=(bits := bits_for(x)), backend=subject.backend)
    dy = torch.tensor([torch.nan, torch.inf, -torch.inf] * 3, dtype=dtype, device=subject.device).where(y == 0, 1)
    options = "relu", WHOLE, dtype, ((9,), dtype) if sums else None
    dx, total = plans.run(fused.plan_backward, options, (dy, bits), None, None, subject.backend)
    assert torch.equal(dx, (y != 0).to(dtype))
    assert not sums or torch.equal(total, dx.sum(0))


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", [(1, 1), (70_000, 1), (33_000, 9), (50, 2001)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sums_are_rounded_once_to_the_parameters_type(subject, dtype, shape):
    dy = (subject.random(shape) * 2).round().to(dtype)  # Whole numbers, whose sums are exact in any order.
    options = None, WHOLE, dtype, (shape[1:], dtype)
    _, sums = plans.run(fused.plan_backward, options, (dy,), None, None, subject.backend)
    assert torch.equal(sums, dy.double().sum(0).to(dtype))


def test_any_nan_stays_one_when_it_is_narrowed(subject):
    dy = torch.tensor([0x7FFFFFFF, -1, 0x7FC00000] * 100, dtype=torch.int32, device=subject.device).view(torch.float32)
    for dtype in DTYPES[:2]:
        assert fused_backward(dy, Masking(), dtype, backend=subject.backend)[0].isnan().all()


@pytest.mark.sanitize
@pytest.mark.parametrize("written", ["input", "residual", "both"])
def test_in_place(subject, written):
    x = subject.random((7, 300))
    residual, bias = x if written == "both" else subject.random((7, 300)), x[0]
    options = dict(bias=bias, activation="silu", residual=residual, backend=subject.backend)
    expected, out = fused_forward(x, Masking(0.3, Key(1)), **options), residual if written == "residual" else x
    version = out._version
    assert fused_forward(x, Masking(0.3, Key(1)), out=out, **options) is out
    assert torch.equal(out, expected)
    assert out._version > version


def check_norm(subject, rows, width, types, kind, p, key, optional=(True, True, True), mean=0.0, offset=0):
    (narrow, wide), (has_residual, has_bias, has_total_grad), options = types, optional, dict(backend=subject.backend)
    wide, shape = wide if has_residual else narrow, (rows, width)
    x, dy = at_offset(subject.random(shape, narrow), offset), subject.random(shape, wide)
    residual = subject.random(shape, wide) + mean if has_residual else None
    weight, bias = (
        subject.random(width, wide if has_bias else torch.float32),
        subject.random(width, wide) if has_bias else None,
    )
    total_grad, factors = subject.random(shape, wide) if has_total_grad else None, factors_for(shape, p, key)

    y, total, statistics = norm_forward(x, masking_for(p, key), residual, weight, bias, kind, 1e-3, **options)
    assert_near(total, exact_fused(x, None, residual, None, factors), wide)
    expected, (dtotal, dweight, _) = gradients_of(
        lambda *each: exact_norm(*each, kind, 1e-3), [total, weight, bias], dy
    )
    assert_near(y, expected, wide, terms=4)

    found = norm_backward(dy, masking_for(p, key), total_grad, total, statistics, weight, kind, narrow, **options)
    dtotal = dtotal + (total_grad.cpu() if has_total_grad else 0)
    # The gradient of a narrow row is a difference of terms that are as large as 1 / sqrt(eps).
    terms = 4 if width > 8 else 10_000
    assert_near(found.residual, dtotal, wide, terms)
    assert_near(found.x, dtotal * factors, narrow, terms * 4, roundings=2)
    assert_near(found.parameters, torch.stack([dweight, dy.cpu().double().sum(0)]), statistics.dtype, 4 * rows)
    return found.parameters


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", ["layer", "rms"])
@given(
    rows=st.sampled_from([1, 5, 67]),
    width=widths,
    types=st.sampled_from(TYPE_PAIRS),
    p=ratios,
    key=keys,
    optional=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    offset=st.sampled_from([0, 0, 1]),
)
def test_norm(subject, kind, rows, width, types, p, key, optional, offset):
    check_norm(subject, rows, width, types, kind, p, key, optional, offset=offset)


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [768, 4096, 5000, 12_288, 16_392, 40_001])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_wide_rows(subject, width, dtype):
    check_norm(subject, 6, width, (dtype, dtype), "layer", 0.2, Key(3))


@pytest.mark.parametrize("width", [100, 4096, 20_000])
@pytest.mark.parametrize("mean", [1e4, -1e6])
def test_a_large_mean_costs_no_accuracy(subject, width, mean):
    check_norm(subject, 3, width, (torch.float32, torch.float32), "layer", 0.2, Key(3), mean=mean)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("types", TYPE_PAIRS, ids=str)
@pytest.mark.parametrize("width", [50, 48])
@pytest.mark.parametrize("form", [*ACTIVATIONS, "layer", "rms"])
def test_every_combination_on_the_gpu(types, width, form):
    """Each is another kernel, and a compiler can get one wrong that it gets right in all its neighbours."""
    subject = Subject("cuda")
    for p, first, second in itertools.product([None, 0.3], [False, True], [False, True]):
        if form in ("layer", "rms"):
            check_norm(subject, 7, width * (401 if first else 21 if second else 1), types, form, p, Key(1))
        for saves_bits in (False, True) if form in ACTIVATIONS else ():
            check_fused(subject, (6, width), types, form, first, second, p, Key(1), saves_bits)


@pytest.mark.parametrize("shape", [(3001, 777), (9000, 256), (3, 300_000)])
def test_sums_are_the_same_on_any_number_of_threads(subject, restore_threads, shape):
    def sums(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        types = (torch.float32, torch.float32)
        of_bias = check_fused(subject, shape, types, "gelu", True, False, 0.1, Key(1))
        return torch.cat([of_bias[None], check_norm(subject, *shape, types, "layer", 0.1, Key(1))])

    assert torch.equal(sums(1), sums(3))
