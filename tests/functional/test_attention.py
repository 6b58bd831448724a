"""Attention's values and gradients from the kernels, and the ways in which dropouts have failed."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from c2dropout import Key
from c2dropout import functional as F
from tests import strategies
from tests.functional.attention_reference import (
    KEY,
    P,
    assert_equal,
    assert_near,
    attend,
    check,
    fusing,
    operands,
    outcome,
    reference,
    torchs,
)
from tests.functional.support import SAVES, generator_state, no_draws, saved_bytes, seeded
from tests.support import assert_independent, assert_rate, reference_mask, shard_mask

HALF, BFLOAT, FLOAT = DTYPES = [torch.float16, torch.bfloat16, torch.float32]
MASKS = [None, "bool", "bias", "float32 bias"]
LENGTHS = st.sampled_from([1, 2, 7, 8, 31, 32, 33, 64, 65, 96, 130, 200])


@pytest.fixture(autouse=True)
def on_the_kernels():
    with fusing():
        yield


def check_a_random_call(data, device, dtype, sizes, is_causal, kind, save):
    def tensor(shape, dtype):
        return data.draw(strategies.views(shape)).random(dtype, device)

    batch, groups, in_group = (data.draw(st.integers(1, 3)) for _ in range(3))
    whole = batch, groups * in_group, data.draw(LENGTHS), data.draw(LENGTHS)
    shapes = (*whole[:3], sizes[0]), *((batch, groups, whole[3], size) for size in sizes)
    tensors = [tensor(shape, dtype).requires_grad_() for shape in shapes]
    if kind is not None:
        shape = tuple(data.draw(st.sampled_from([size, size, 1])) for size in whole)
        mask = tensor(shape, dtype if kind == "bias" else FLOAT)
        if data.draw(st.booleans()):  # Some keys are hidden, and so is all of the first row.
            mask = mask.masked_fill(mask < -0.5, -math.inf)
            mask[0, 0, 0] = -math.inf
        tensors.append(mask > -0.5 if kind == "bool" else mask.requires_grad_(data.draw(st.booleans())))
    p, scale = data.draw(st.sampled_from([0.1, 0.2, 0.001, 0.6])), data.draw(st.sampled_from([None, 0.03, 0.125]))
    options = dict(dropout_p=p, is_causal=is_causal, scale=scale, enable_gqa=True, dropout_key=KEY)
    actual, expected = outcome(attend, tensors, save=save, **options), outcome(reference, tensors, **options)
    assert [(each.dtype, each.shape) for each in actual[1:]] == [(each.dtype, each.shape) for each in expected[1:]]
    # The scores' gradient is a difference of terms like the values', and where a row has few keys those cancel.
    terms = expected[3].abs().max().item() * math.sqrt(sizes[1] / whole[3])
    assert_near(actual[:1], expected[:1], dtype)
    assert_near(actual[1:], expected[1:], dtype, floor=max(terms, 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", MASKS)
@given(
    data=st.data(),
    sizes=st.tuples(*[st.sampled_from([1, 3, 8, 16, 24, 40, 64, 100, 128])] * 2),
    is_causal=st.booleans(),
    save=st.sampled_from(SAVES),
)
def test_any_shapes_strides_and_masks(dtype, kind, data, sizes, is_causal, save):
    check_a_random_call(data, "cpu", dtype, sizes, is_causal, kind, save)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "variant",
    [
        (BFLOAT, (64, 64), False, None, "bits"),
        (BFLOAT, (64, 64), True, None, "key"),
        (BFLOAT, (128, 128), True, "bool", "bits"),
        (BFLOAT, (40, 24), False, "bias", "key"),
        (HALF, (32, 32), False, "bool", "key"),
        (HALF, (100, 128), True, "float32 bias", "bits"),
        (HALF, (3, 1), False, "bias", "bits"),
        (FLOAT, (16, 16), True, None, "bits"),
        (FLOAT, (64, 7), False, "bool", "key"),
        (FLOAT, (128, 96), False, "bias", "bits"),
    ],
    ids=str,
)
@settings(max_examples=12)
@given(data=st.data())
def test_any_shapes_strides_and_masks_on_a_gpu(variant, data):
    check_a_random_call(data, "cuda", *variant)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "is_causal"), [(64, False), (128, True)])
@pytest.mark.parametrize("sharpness", [1, 4])
def test_the_error_is_at_most_twice_torchs(device, dtype, size, is_causal, sharpness):
    """Torch's is measured without dropout, since its mask is not known."""

    def errors(function, p, **options):
        exact = [each.detach().double().requires_grad_() for each in tensors]
        actual = outcome(function, tensors, dropout_p=p, is_causal=is_causal, **options)
        pairs = zip(actual, outcome(reference, exact, dropout_p=p, is_causal=is_causal), strict=True)
        return torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs])

    tensors = operands(device, dtype, queries=320, keys=320, size=size)
    tensors[0] = (tensors[0].detach() * sharpness).requires_grad_()
    assert (errors(attend, 0.1, dropout_key=KEY) / errors(torchs, 0.0)).max() <= 2


def weights(device, shape, p=P, dtype=FLOAT, **options):
    """The dropout's factor for each score, from equal scores and values that are the identity. There are 16 keys."""
    query, key = (torch.zeros(*shape[:2], length, 16, device=device, dtype=dtype) for length in (shape[2], 16))
    return attend(query, key, key + torch.eye(16, device=device, dtype=dtype), dropout_p=p, **options) * 16


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("p", [0.2, 0.001])
def test_the_mask_is_the_streams_and_the_scale_is_rounded_once(device, dtype, p):
    kept = reference_mask((3, 5, 777, 16), p, KEY.seed, KEY.offset)
    found = weights(device, kept.shape, p, dtype, dropout_key=KEY).cpu()
    assert torch.equal(found != 0, kept)
    assert_rate(~kept, p)
    torch.testing.assert_close(found, (kept.double() / (1 - p)).to(dtype), rtol=3e-7, atol=0)


def test_a_tiny_ratio_keeps_its_rate(device):
    dropped = weights(device, (4, 4, 2**14), 1e-6, dropout_key=KEY) == 0
    assert dropped.any()
    assert torch.equal(dropped, ~F.keep_mask(dropped.shape, 1e-6, KEY, device=device))


@pytest.mark.parametrize("p", [1 - 1e-9, 1.0, 1])
def test_dropping_everything_gives_zeros_and_zero_gradients(device, p):
    assert not any(each.any() for each in outcome(attend, operands(device), dropout_p=p))


def test_masks_are_independent(device):
    first, second = (weights(device, (4, 4, 500)).cpu() != 0 for _ in range(2))
    assert_independent(first, second, P)
    assert_independent(*(seeded(weights, device, (4, 4, 500), seed=seed).cpu() != 0 for seed in (1, 2)), P)
    for axis in range(4):
        assert_independent(*first.unflatten(axis, (-1, 2)).unbind(axis + 1), P)


def test_a_key_is_drawn_as_dropout_draws_it(device):
    ones = torch.ones(2, 3, 9, 16, device=device)
    expected, state = seeded(F.dropout, ones, P), generator_state(device)
    torch.testing.assert_close(seeded(weights, device, ones.shape), expected)
    assert torch.equal(generator_state(device), state)
    for kind in {"cpu", device}:
        ours, theirs = (torch.Generator(kind).manual_seed(3) for _ in range(2))
        with no_draws(device):
            found = weights(device, ones.shape, generator=ours)
        torch.testing.assert_close(found, F.dropout(ones, P, generator=theirs))
        assert torch.equal(ours.get_state(), theirs.get_state())
    with no_draws(device):
        weights(device, ones.shape, dropout_key=KEY)


def test_a_run_resumes_from_the_generators_state(device):
    tensors = operands(device)
    attend(*tensors, dropout_p=P)
    state, expected = generator_state(device), attend(*tensors, dropout_p=P)
    torch.manual_seed(99)
    (torch.cuda.set_rng_state if device == "cuda" else torch.set_rng_state)(state)
    assert_equal(attend(*tensors, dropout_p=P), expected)


@pytest.mark.parametrize("position", range(5))
def test_any_alignment(device, position):
    """Of the query, the key, the value, the bias and the output's gradient in turn."""

    def results(*tensors):
        leaves = [each.detach().requires_grad_() for each in tensors[:4]]
        output = attend(*leaves, P, dropout_key=KEY)
        return output.detach(), *torch.autograd.grad(output, leaves, tensors[4])

    shapes = [*(each.shape for each in operands(device)), (1, 4, 24, 40), (2, 4, 24, 16)]
    tensors = [torch.randn(shape).to(device, BFLOAT) for shape in shapes]
    expected, x = results(*tensors), tensors[position]
    for offset in range(1, 8):
        tensors[position] = x.new_empty(x.numel() + offset)[offset:].view_as(x).copy_(x)
        assert_near(results(*tensors), expected, BFLOAT)


def test_results_follow_the_layout_of_their_operands(device):
    for tensors in (views := operands(device), [each.detach().contiguous().requires_grad_() for each in views]):
        output = tensors[0].contiguous() if device == "cpu" else tensors[0]
        assert [each.stride() for each in check(tensors)] == [each.stride() for each in (output, *tensors)]


@pytest.mark.parametrize("layout", ["sum", "transposed", "sparse", "negated"])
def test_a_gradient_in_another_layout(device, layout):
    tensors, dense = operands(device), torch.randn(2, 4, 24, 16, device=device)
    grad = {
        "sum": lambda: dense[:1, :1, :1, :1].expand_as(dense),
        "transposed": lambda: dense.mT.contiguous().mT,
        "sparse": dense.to_sparse,
        "negated": lambda: torch.complex(dense, dense).conj().imag,
    }[layout]()
    actual = torch.autograd.grad(attend(*tensors, dropout_p=P, dropout_key=KEY), tensors, grad)
    assert_near(actual, torch.autograd.grad(reference(*tensors, dropout_p=P), tensors, grad.to_dense().double()))


def test_one_tensor_in_every_role(device):
    x = operands(device)[0]
    actual = outcome(lambda x: attend(x, x, x, dropout_p=P, dropout_key=KEY), [x])
    assert_near(actual, outcome(lambda x: reference(x, x, x, dropout_p=P), [x]))


@pytest.mark.parametrize("position", range(4))
def test_only_one_operand_needs_a_gradient(device, position):
    tensors = [*operands(device), torch.randn(1, 4, 24, 40, device=device)]
    assert len(check([each.detach().requires_grad_(index == position) for index, each in enumerate(tensors)])) == 2


@pytest.mark.parametrize("kind", ["bool", "bias"])
def test_a_row_that_sees_no_key_gives_zeros(device, kind):
    seen = torch.ones(2, 1, 24, 40, dtype=torch.bool, device=device)
    seen[0], seen[1, :, 5] = False, False
    mask = seen if kind == "bool" else torch.zeros_like(seen, dtype=FLOAT).masked_fill(~seen, -math.inf)
    output, *gradients = check([*operands(device), mask.requires_grad_(kind == "bias")])
    assert not any(each[0].any() for each in (output, *gradients))
    assert not output[1, :, 5].any()


def test_a_row_of_the_lowest_finite_number_is_uniform(device):
    """That is how Hugging Face models hide padding, and a sample may be all padding."""
    query, key, value = operands(device)
    mask = torch.zeros(2, 1, 24, 40, device=device)
    mask[0], mask[1, ..., 30:] = torch.finfo(FLOAT).min, torch.finfo(FLOAT).min
    check([query.detach(), key.detach(), value, mask])


def test_large_scores_do_not_overflow(device):
    query, key, value = (each.detach().round().requires_grad_() for each in operands(device))
    check([query.detach() * 64, key.detach(), value], scale=1.0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [30, 1000, 15000])
def test_huge_scores_pick_one_value_and_have_finite_gradients(device, dtype, size):
    """A float's rounding alone is then enough to overflow a weight."""
    query, key, value = operands(device, dtype, queries=70, keys=200)
    tensors = [*((each.detach().clamp(-4, 4) * size).requires_grad_() for each in (query, key)), value]
    found = outcome(attend, tensors, dropout_p=P, dropout_key=KEY, scale=3.0)
    expected = outcome(reference, tensors, dropout_p=P, scale=3.0)
    assert all(each.isfinite().all() for each in found)
    for index in (0, 3):
        assert (found[index] - expected[index]).norm() < 0.02 * expected[index].norm()


@pytest.mark.parametrize("save", ["bits", "key"])
def test_results_and_gradients_are_deterministic(device, save):
    """With the sums that invite atomics: over a group's heads, over the blocks of keys, and over a bias's batch."""
    tensors = operands(device, BFLOAT, batch=3, queries=300, keys=520, groups=2)
    tensors.append(torch.randn(1, 4, 300, 520).to(device, BFLOAT).requires_grad_())
    first = check(tensors, save=save, enable_gqa=True)
    for _ in range(3):
        assert_equal(outcome(attend, tensors, dropout_p=P, enable_gqa=True, dropout_key=KEY, save=save), first)


@pytest.mark.parametrize(
    ("length", "save", "has_bits"),
    [(64, "auto", True), (1536, "auto", True), (1568, "auto", False), (64, "key", False), (1568, "bits", True)],
)
def test_bits_are_kept_while_they_are_no_larger_than_the_operands(device, length, save, has_bits):
    tensors = operands(device, batch=1, heads=2, queries=length, keys=length)
    with saved_bytes() as sizes:
        output = attend(*tensors, dropout_p=P, save=save)
    inputs, bits, statistics = sum(each.nbytes for each in tensors), 2 * length**2 // 8, 2 * length * 8
    assert sum(sizes) == inputs + output.nbytes + statistics + bits * has_bits
    assert save != "auto" or has_bits == (bits <= inputs)


def largest_allocation(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    return max(event.cpu_memory_usage for event in profile.events())


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_memory_is_linear_in_the_length(device):
    def bytes_for(length):
        tensors = operands(device, batch=1, heads=1, queries=length, keys=length)

        def step():
            attend(*tensors, dropout_p=P).sum().backward()

        if device == "cpu":
            return largest_allocation(step)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before

    assert 0 < bytes_for(4096) <= 2.2 * bytes_for(2048)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("varies", [(1, 2048), (2048, 1)])
@pytest.mark.parametrize("copier", ["autocast", "five axes"])
def test_an_expanded_mask_is_never_written_out(copier, varies, compiled):
    leading = (2, 1) if copier == "autocast" else (2, 2, 1)
    x, mask = torch.randn(*leading, 2048, 8), torch.randn(2, *[1] * len(leading[1:]), *varies)
    function = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True) if compiled else attend

    def step(function, mask):
        with torch.autocast("cpu", enabled=copier == "autocast"):
            return function(x, x, x, mask, P, dropout_key=KEY)

    expanded = mask.expand(*mask.shape[:-2], 2048, 2048)
    torch.compiler.reset()
    assert_equal(step(function, expanded), step(attend, mask))
    assert 0 < largest_allocation(lambda: step(function, expanded)) < 2048**2


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_no_bits_are_made_unless_a_gradient_is_needed():
    tensors = operands("cpu", batch=1, heads=1, queries=4096, keys=4096)
    for needs_gradient in (False, True):
        with torch.set_grad_enabled(needs_gradient):
            largest = largest_allocation(lambda: attend(*tensors, dropout_p=P, save="bits"))
        assert (largest >= 4096**2 // 8) == needs_gradient


def test_overwriting_what_was_saved_is_noticed(device):
    for position in range(3 if device == "cpu" else 4):
        tensors = [each * 1 for each in operands(device)]
        output = attend(*tensors, dropout_p=P)
        (*tensors, output)[position].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("axis", range(3))
def test_shards_add_up_to_the_whole(device, axis, is_causal):
    """They are uneven, and one is empty."""

    def in_parts(query, key, value):
        parts, start = [], [0] * 4
        for size in [1, 0, query.shape[axis] - 3, 2]:
            own = (*[slice(None)] * axis, slice(start[axis], start[axis] + size))
            tensors = query[own], key[own[:2]], value[own[:2]]
            shard = ((5, 4, 70, 40), tuple(start))
            parts.append(attend(*tensors, dropout_p=P, is_causal=is_causal, dropout_key=KEY, shard=shard))
            start[axis] += size
        return torch.cat(parts, axis)

    tensors = operands(device, batch=5, queries=70)
    assert_near(outcome(in_parts, tensors), outcome(reference, tensors, dropout_p=P, is_causal=is_causal))


@pytest.mark.parametrize("save", ["bits", "key"])
@pytest.mark.parametrize(
    ("whole", "start"),
    [
        ((2, 4, 2**24, 40), (0, 0, 2**24 - 24, 0)),
        ((2, 4, 2**32 // 40 + 9, 40), (0, 0, 2**32 // 40 - 15, 0)),
        ((2**20, 2**10, 2**20, 40), (2**20 - 3, 1000, 77, 0)),
    ],
)
def test_a_shard_of_more_than_2_to_the_32_scores(device, whole, start, save):
    tensors, kept = operands(device), shard_mask((2, 4, 24, 40), whole, start, P, KEY)
    actual = outcome(attend, tensors, dropout_p=P, dropout_key=KEY, save=save, shard=(whole, start))
    assert_near(actual, outcome(reference, tensors, dropout_p=P, kept=kept))


@pytest.mark.cuda
@pytest.mark.parametrize("save", ["bits", "key"])
def test_more_than_2_to_the_32_scores(save):
    whole, rows = (1, 2, 49160, 49160), 24
    query, key, value = operands("cuda", BFLOAT, batch=1, heads=2, queries=whole[2], keys=whole[3], size=64)
    output = attend(query, key, value, dropout_p=P, dropout_key=KEY, save=save)[:, :, -rows:]
    kept = shard_mask((1, 2, rows, whole[3]), whole, (0, 0, whole[2] - rows, 0), P, KEY)
    expected, grad = reference(query[:, :, -rows:], key, value, dropout_p=P, kept=kept), torch.randn_like(output)
    actual = output, *torch.autograd.grad(output, (query, key, value), grad)
    wanted = expected, *torch.autograd.grad(expected, (query, key, value), grad.double())
    for ours, theirs in zip(actual, wanted, strict=True):  # Another mask would be out by a half.
        assert (ours.double() - theirs.double()).norm() < 0.02 * theirs.double().norm()


def test_an_empty_shard_takes_a_key_like_the_others(device):
    query, key, value = operands(device)
    states = []
    for rows in (0, 24):
        seeded(attend, query[:, :, :rows], key, value, dropout_p=P, shard=((2, 4, 24, 40), (0, 0, 0, 0)))
        states.append(generator_state(device))
    assert torch.equal(*states)


def test_keys_with_any_words(device):
    for key in (Key(2**64 - 1, 2**64 - 4), Key(5).fold_in(3)):
        assert torch.equal(weights(device, (1, 2, 9), dropout_key=key).cpu() != 0, F.keep_mask((1, 2, 9, 16), P, key))
