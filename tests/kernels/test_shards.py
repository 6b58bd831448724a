"""Each back end gives a part of a tensor that part of the whole tensor's mask."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout import kernels
from c2dropout.kernels import Key
from c2dropout.kernels.backends.cuda.dropout import masking, strided
from c2dropout.kernels.mask.shards import runs_for
from tests.kernels.calls import Masking, bits_for, fused_backward, fused_forward, norm_backward, norm_forward
from tests.spec import mask_stream
from tests.strategies import keys, ratios, shapes, shards, shared_axes, views
from tests.support import DTYPES, assert_same_bits, reference_values, shard_mask


def check(subject, x, whole, start, p, key, axes=()):
    kept, rule = shard_mask(x.shape, whole, start, p, key, axes), kernels.rule_for(p)
    runs, bits = runs_for(x.shape, [*whole, *start], axes), bits_for(x, axes).fill_(0xAA)
    for packed in (None, bits):
        y = kernels.run(x, rule, key, packed, None, axes, runs, subject.backend)
        assert_same_bits(y, reference_values(x, kept, p).view(x.shape))
    assert bits.cpu().numpy().tobytes() == mask_stream.packed(kept.numpy().ravel())


@pytest.mark.sanitize
@given(data=st.data(), shape=shapes().filter(lambda shape: math.prod(shape[:-1]) < 500), p=ratios, key=keys)
def test_any_part_layout_and_axes(subject, data, shape, p, key):
    x = data.draw(views(shape)).random(data.draw(st.sampled_from(DTYPES)), subject.device)
    check(subject, x, *data.draw(shards(shape)), p, key, data.draw(shared_axes(shape)))


PARTS = {
    "whole blocks": ((70, 520), (99, 2080), (3, 1040)),
    "whole tiles": ((5, 14, 768), (6, 20, 2048), (1, 3, 1024)),
    "long and ragged": ((70, 513), (99, 2051), (3, 1026)),
    "just long enough": ((70, 512), (99, 1031), (0, 517)),
    "nearly long": ((70, 511), (99, 1031), (0, 2)),
    "longer than a batch": ((5, 9001), (5, 20_000), (0, 3)),
    "single elements": ((20_001, 1), (20_001, 3), (0, 1)),
    "three cuts": ((3, 4, 5, 603), (4, 6, 7, 700), (1, 2, 1, 95)),
    "across 2**32 blocks": ((6, 3001), (2**23, 8191), (2**22 + 510, 100)),
    "far apart": ((9, 700), (2**20, 2**42 + 1), (2**20 - 9, 2**41)),
}


@pytest.fixture(params=[2**30, 0], ids=["small", "huge"])
def index_width(request, subject, monkeypatch):
    if request.param == 0 and subject.backend.name != "nvrtc":
        pytest.skip("only the CUDA kernels have two widths of index")
    monkeypatch.setattr(masking, "_SMALL", request.param)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", PARTS)
def test_each_kind_of_run(subject, index_width, restore_threads, name):
    shape, whole, start = PARTS[name]
    torch.set_num_threads(3)
    for dtype in (torch.bfloat16, torch.float32):
        check(subject, subject.random(shape, dtype), whole, start, 0.3, Key(5, 8))


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["whole blocks", "three cuts"])
def test_a_shared_mask_that_is_drawn_first(subject, monkeypatch, name):
    monkeypatch.setattr(strided, "_WORTH_TWO_LAUNCHES", 0)
    shape, whole, start = PARTS[name]
    check(subject, subject.random((40, *shape)), (50, *whole), (3, *start), 0.3, Key(5, 8), (0,))


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["whole blocks", "whole tiles", "long and ragged", "three cuts"])
def test_the_fused_kernels_draw_what_the_plain_one_does(subject, name):
    shape, whole, start = PARTS[name]
    x, weight, options = subject.random(shape), subject.random(shape[-1:]), {"backend": subject.backend}
    drawn = Masking(0.3, Key(6), None, runs_for(shape, [*whole, *start]))
    kept = shard_mask(shape, whole, start, 0.3, Key(6))
    assert_same_bits(fused_forward(x, drawn, weight, **options), reference_values(x + weight, kept, 0.3))
    assert_same_bits(fused_backward(x, drawn, x.dtype, shape[-1], **options)[0], reference_values(x, kept, 0.3))
    _, total, statistics = norm_forward(x, drawn, None, weight, None, "layer", 1e-5, **options)
    assert torch.equal(total.cpu(), reference_values(x, kept, 0.3))
    gradients = norm_backward(x, drawn, None, total, statistics, weight, "layer", x.dtype, **options)
    assert torch.equal(gradients.x.cpu(), reference_values(gradients.residual, kept, 0.3))


def test_parts_that_follow_on_are_one_run():
    assert runs_for((2, 3, 4), [9, 3, 4, 5, 0, 0]) == (60, ())
    assert runs_for((2, 3, 4), [9, 5, 4, 0, 1, 0]) == (4, ((12, 8),))
    assert runs_for((2, 3, 4), [9, 5, 7, 0, 1, 2], (1, 2)) == (0, ())
