"""Every back end against the reference, bit for bit."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout import kernels
from c2dropout.kernels import Key
from c2dropout.kernels.backends import cpu
from c2dropout.kernels.mask.shards import Runs
from tests.kernels.calls import bits_for
from tests.kernels.mask.test_stream import MASK_VECTORS
from tests.spec import mask_stream
from tests.strategies import keys, ratios
from tests.support import DTYPES, assert_independent, assert_rate, assert_same_bits, reference_mask, reference_values

starts = st.one_of(st.just(0), st.integers(0, 1000), st.integers(2**35 - 3000, 2**35), st.integers(0, 2**62))


@pytest.mark.sanitize
def test_vectors(subject):
    for vector in MASK_VECTORS:
        x, bits = subject.random(vector["n"]), kernels.empty_bits(vector["n"], subject.device)
        subject.draw(x, vector["p"], Key(vector["seed"], vector["offset"]), bits=bits, runs=Runs(vector["start"]))
        assert bits.cpu().numpy().tobytes().hex() == vector["bits"]


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(size=st.one_of(st.integers(0, 600), st.integers(0, 20_000)), p=ratios, key=keys, start=starts)
def test_equals_the_reference(subject, dtype, size, p, key, start):
    subject.check(subject.random(size, dtype), p, key, start)


@pytest.mark.parametrize("threads", [1, 2, 3, 7, 16])
def test_any_thread_count(subject, restore_threads, threads):
    torch.set_num_threads(threads)
    for size, start in [(32_768, 0), (49_153, 3), (300_007, 2**35 - 100_000)]:
        subject.check(subject.random(size), 0.3, Key(11, 8), start)


def test_ties_are_settled_by_the_low_half(subject):
    """Each position in a tile gets a threshold equal to its own draw, and one just above that."""
    blocks = np.arange(520, dtype=np.uint64)
    high, low = (mask_stream.philox4x32_10(3, counter, blocks).view("<u2").ravel() for counter in (0, 1))
    x = torch.ones(len(high) - 3, device=subject.device)
    for position in [*range(0, 520, 1 if subject.backend.name != "portable" else 37), len(x) - 1]:
        draw = int(high[position]) << 16 | int(low[position])
        for threshold in (draw, draw + 1):
            kept = subject.mask(x.shape, threshold / 2**32, Key(3))
            assert kept[position] == (threshold == draw)
            assert torch.equal(kept, reference_mask(x.shape, threshold / 2**32, 3))


@pytest.mark.parametrize("p", [0.0, 1e-6, 2**-16, 0.5, 1 - 2**-16, 1 - 1e-9, 1.0])
def test_ratios_at_the_edges(subject, p):
    """Large enough that the extreme high halves turn up, and tie."""
    subject.check(subject.random(2**19 + 5), p, Key(5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("p", [0.001, 1 / 3, 0.9])
def test_every_half_precision_value_rounds_once(subject, dtype, p):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(subject.device)
    for byte in (0x00, 0xFF):
        bits = kernels.empty_bits(len(x), subject.device).fill_(byte)
        assert_same_bits(subject.apply(x, p, bits), reference_values(x, bool(byte), p))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_special_values(subject, dtype):
    info = torch.finfo(dtype)
    values = [float("nan"), float("inf"), -float("inf"), -0.0, info.max, info.tiny / 4, -1.0]
    x = torch.tensor(values * 700, dtype=dtype, device=subject.device)
    subject.check(x, 0.4, Key(1))
    assert subject.draw(x, 1.0, Key(1)).view(-1, 7)[:, :3].isnan().all()


def test_a_fifth_is_dropped_at_one_fifth(subject):
    y = subject.draw(torch.ones(100_000, device=subject.device), 0.2, Key(9)).cpu()
    assert y.unique().tolist() == [0, 1.25]
    assert_rate(y == 0, 0.2)


def test_masks_are_uncorrelated(subject):
    shape, p = (64, 32, 128), 0.3
    kept = subject.mask(shape, p, Key(7))
    for other in (Key(8), Key(7, 8), Key(7 + 2**32), Key(7).fold_in(0)):
        assert_independent(kept, subject.mask(shape, p, other), p)
    for axis in range(3):
        pairs = kept.movedim(axis, 0)
        assert_independent(pairs[0::2], pairs[1::2], p)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("moved", ["input", "output", "bits"])
def test_any_alignment_and_nothing_outside_is_written(subject, dtype, moved):
    size, p, key = 4613, 0.3, Key(2)
    values, kept = subject.random(size, dtype), reference_mask([size], p, 2)
    for k in range(1, 8):
        buffers, views = {}, {}
        for name, kind, length in [("input", dtype, size), ("output", dtype, size), ("bits", torch.uint8, 577)]:
            first = 16 + (k if name == moved else 0)
            buffers[name] = torch.full([length + 48], 77, dtype=kind, device=subject.device)
            views[name] = buffers[name][first : first + length]
        views["input"].copy_(values)
        subject.draw(views["input"], p, key, out=views["output"], bits=views["bits"])
        assert_same_bits(views["output"], reference_values(values, kept, p))
        subject.apply(views["input"], p, views["bits"], out=views["output"].zero_())
        assert_same_bits(views["output"], reference_values(values, kept, p))
        for name, view in views.items():
            view.fill_(77)
            assert (buffers[name] == 77).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_in_place_bumps_the_version(subject, dtype):
    x = subject.random(5000, dtype)
    expected, version = reference_values(x, reference_mask([5000], 0.25, 4), 0.25), x._version
    assert subject.draw(x, 0.25, Key(4), out=x) is x
    assert_same_bits(x, expected)
    assert x._version > version


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 5), (1, 1, 1)])
def test_degenerate_shapes(subject, shape):
    subject.check(subject.random(shape), 0.5, Key(0))


def test_a_lazily_negated_input(subject):
    subject.check(torch._neg_view(subject.random(300)), 0.3, Key(6))


@pytest.mark.sanitize
@given(steps=st.integers(0, 5), size=st.sampled_from([0, 1, 5, 8, 264, 1001]), offset_step=st.sampled_from([0, 8]))
def test_steps_get_the_masks_that_they_would_get_alone(subject, steps, size, offset_step):
    x, bits = subject.random((steps, size)), kernels.empty_bits(steps * size, subject.device)
    kept = torch.empty(steps, size, dtype=torch.bool)
    for step in range(steps):
        kept[step] = reference_mask([size], 0.3, 5, 2**34 - 8 + step * offset_step)
    y = kernels.draw_steps(
        x, 0.3, Key(5, 2**34 - 8), offset_step, out=torch.empty_like(x), bits=bits, backend=subject.backend
    )
    assert_same_bits(y, reference_values(x, kept, 0.3))
    assert bits.cpu().numpy().tobytes() == mask_stream.packed(kept.numpy().ravel())


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", [(3, 2, 12), (3, 5)], ids=str)
@pytest.mark.parametrize("in_place", [False, True])
def test_steps_that_are_repeated_take_each_calls_key_and_tensors(device, shape, in_place):
    for seed in range(3):
        x = torch.randn(shape, device=device)
        kept = torch.stack([reference_mask(shape[1:], 0.3, seed, 8 * (seed + step)) for step in range(3)])
        expected, bits = reference_values(x, kept, 0.3), bits_for(x)
        out = x if in_place else torch.empty_like(x)
        version = out._version
        assert kernels.draw_steps(x, 0.3, Key(seed, 8 * seed), 8, out=out, bits=bits) is out
        assert_same_bits(out, expected)
        assert bits.cpu().numpy().tobytes() == mask_stream.packed(kept.numpy().ravel())
        assert out._version > version


@pytest.mark.parametrize("form", ["plain", "alpha"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", cpu.instruction_sets())
@pytest.mark.parametrize("size", [1, 4099, 100_003])
@pytest.mark.parametrize("skipped", [0, 1])
def test_an_output_that_is_written_past_the_caches(name, dtype, form, size, skipped):
    """Only one that exists already and starts at a cache line is, so a new one is the reference."""
    x, backend = torch.randn(size, dtype=dtype), cpu.CpuBackend(name, stream_from=0)
    rule, bits = kernels.rule_for(0.3, form), bits_for(x)
    expected = kernels.run(x, rule, Key(1), backend=backend)
    for key in (Key(1), None):
        out = torch.full((skipped + size,), 7, dtype=dtype)[skipped:]
        assert torch.equal(kernels.run(x, rule, key, bits, out, backend=backend), expected)
