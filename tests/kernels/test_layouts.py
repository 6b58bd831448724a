"""Strides, shared masks and alpha dropout on every back end, against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout import kernels
from c2dropout.kernels import Key
from c2dropout.kernels.backends.cuda.dropout import strided
from c2dropout.kernels.mask import layout
from c2dropout.kernels.mask.shards import Runs
from tests.kernels.calls import bits_for
from tests.spec import mask_stream
from tests.strategies import View, keys, ratios, shapes, shared_axes, views
from tests.support import DTYPES, assert_same_bits, reference_mask, reference_values

FORMS = ["plain", "alpha", "alpha_slope"]


def check(subject, x, p, key, axes=(), form="plain", start=0, out=None):
    """Drawing, drawing and saving, and reading."""
    kept = reference_mask(layout.mask_shape(x.shape, axes), p, key.seed, key.offset, start)
    expected, rule = reference_values(x, kept, p, form), kernels.rule_for(p, form)
    bits, original = bits_for(x, axes).fill_(0xAA), x.clone()
    for source, packed, first in [(key, None, start), (key, bits, start), (None, bits, 0)]:
        if out is not None:
            out.copy_(original) if out is x else out.fill_(9)
        y = kernels.run(x, rule, source, packed, out, axes, Runs(first), subject.backend)
        assert_same_bits(y, expected)
    assert not x.numel() or bits.cpu().numpy().tobytes() == mask_stream.packed(kept.numpy().ravel())
    return y


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(data=st.data(), shape=shapes(min_size=0), p=ratios, key=keys, form=st.sampled_from(FORMS))
def test_any_layout_and_axes(subject, dtype, data, shape, p, key, form):
    view, axes = data.draw(views(shape)), data.draw(shared_axes(shape))
    x = view.random(dtype, subject.device)
    y = check(subject, x, p, key, axes, form, data.draw(st.sampled_from([0, 0, 0, 8, 2**35 - 3])))
    assert not view.is_dense or y.stride() == x.stride()


@pytest.mark.sanitize
@given(data=st.data(), shape=shapes(), dtype=st.sampled_from(DTYPES), in_place=st.booleans())
def test_any_output_and_nothing_between_its_elements_is_written(subject, data, shape, dtype, in_place):
    out = data.draw(views(shape, expanded=False)).random(dtype, subject.device)
    x = out if in_place else data.draw(views(shape)).random(dtype, subject.device)
    storage = out.new_empty(0).set_(out.untyped_storage())
    before, values = storage.clone(), out.clone()
    check(subject, x, 0.3, Key(4), data.draw(shared_axes(shape)), out=out)
    out.copy_(values)
    assert torch.equal(storage, before)


COMMON = {
    "transposed": ((72, 1040), (1, 0), ()),
    "channels_last": ((3, 32, 4, 6), (0, 2, 3, 1), ()),
    "channels_last, ragged": ((3, 32, 7, 7), (0, 2, 3, 1), ()),
    "channels_last, ragged and high": ((2, 16, 14, 14), (0, 2, 3, 1), ()),
    "channels_last, odd channels": ((2, 19, 5, 8), (0, 2, 3, 1), ()),
    "channels_last, three channels": ((2, 3, 9, 11), (0, 2, 3, 1), ()),
    "heads": ((2, 3, 21, 16), (0, 2, 1, 3), ()),
    "by channel": ((3, 11, 4, 8), (0, 1, 2, 3), (2, 3)),
    "by channel, odd": ((3, 11, 7, 7), (0, 1, 2, 3), (2, 3)),
    "by channel, channels_last": ((3, 24, 5, 5), (0, 2, 3, 1), (2, 3)),
    "by sample": ((9, 5000), (0, 1), (1,)),
    "over time": ((5, 7, 1200), (0, 1, 2), (0,)),
    "one draw": ((50, 40), (0, 1), (0, 1)),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", COMMON)
@pytest.mark.parametrize("launches", [1, 2])
def test_common_layouts(subject, restore_threads, monkeypatch, dtype, name, launches):
    shape, order, axes = COMMON[name]
    torch.set_num_threads(2 + launches)
    monkeypatch.setattr(strided, "_WORTH_TWO_LAUNCHES", 0 if launches == 2 else 2**62)
    check(subject, View(shape, order, (1,) * len(shape), 0, 0).random(dtype, subject.device), 0.4, Key(8, 16), axes)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_alpha_dropout_of_special_values(subject, dtype):
    values = [float("nan"), float("inf"), -0.0, torch.finfo(dtype).max, -1.0]
    for p in (0.3, 1.0):
        check(subject, torch.tensor(values * 300, dtype=dtype, device=subject.device), p, Key(2), form="alpha")


def test_many_axes_that_cannot_be_joined(subject):
    x = subject.random((2,) * 14).permute(*range(13, -1, -1))
    check(subject, x, 0.5, Key(3), (1, 6))


def test_axes_that_run_on_are_walked_as_one():
    channels_last = layout.layout_for((2, 3, 4, 5), (60, 1, 15, 3), (60, 1, 15, 3), ())
    assert (channels_last.along, channels_last.across) == ((3, 1, 1, 20), (20, 3, 3, 1))
    assert channels_last.outer == ((2, 60, 60, 60),)
    assert layout.layout_for((4, 1, 5), (5, 9, 1), (5, 5, 1), (1,)) is None
