"""Values, masks, keys and what is saved, in eager mode."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout import Key, core, workspace
from c2dropout import functional as F
from tests.functional.support import FORMS, SAVES, leaf, no_draws, saved_bytes, seeded, with_gradient
from tests.spec import mask_stream
from tests.strategies import keys, ratios, shapes, shared_axes, views
from tests.support import (
    DTYPES,
    assert_independent,
    assert_rate,
    assert_same_bits,
    reference_mask,
    reference_values,
    run_python,
    shared_mask,
)


@pytest.mark.sanitize
@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("inplace", [False, True])
@given(data=st.data(), shape=shapes(min_size=0), dtype=st.sampled_from(DTYPES), p=ratios, key=keys)
def test_values_and_gradients_equal_the_reference(device, save, inplace, data, shape, dtype, p, key):
    view, axes = data.draw(views(shape, expanded=not inplace)), data.draw(shared_axes(shape))
    x, dy = view.random(dtype, device), data.draw(views(shape)).random(dtype, device)
    source, kept = x.clone().requires_grad_(), shared_mask(shape, axes, p, key)
    x = x.copy_(source) if inplace else x.requires_grad_()
    y = F.dropout(x, p, inplace=inplace, axes=axes, key=key, save=save)
    assert_same_bits(y, reference_values(source, kept, p))
    assert (y is x) == (inplace or p == 0 or x.numel() == 0)
    assert not view.is_dense or y.stride() == x.stride()
    assert_same_bits(torch.autograd.grad(y, source if inplace else x, dy)[0], reference_values(dy, kept, p))


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize(
    ("function", "shape", "axes", "form"),
    [
        (F.dropout1d, (9, 8, 7), (2,), "plain"),
        (F.dropout1d, (30, 7), (1,), "plain"),
        (F.dropout2d, (5, 8, 3, 7), (2, 3), "plain"),
        (F.dropout3d, (5, 8, 2, 3, 4), (2, 3, 4), "plain"),
        (F.dropout3d, (30, 2, 3, 4), (1, 2, 3), "plain"),
        (F.alpha_dropout, (9, 80), (), "alpha"),
        (F.feature_alpha_dropout, (5, 8, 3, 7), (2, 3), "alpha"),
        (F.feature_alpha_dropout, (5, 8), (), "alpha"),
    ],
)
def test_each_form_has_its_mask_and_torchs_values(device, save, function, shape, axes, form):
    x, dy, kept = leaf(*shape, device=device), torch.randn(shape, device=device), shared_mask(shape, axes, 0.3, Key(5))
    y = function(x, 0.3, True, key=Key(5), save=save)
    assert_same_bits(y, reference_values(x, kept, 0.3, form))
    slope = reference_values(dy, kept, 0.3, form.replace("alpha", "alpha_slope"))
    assert_same_bits(torch.autograd.grad(y, x, dy)[0], slope)

    theirs = getattr(torch.nn.functional, function.__name__)(x, 0.3, True).detach().cpu()
    their_mask = theirs > 0
    assert torch.equal(their_mask, their_mask.all(axes, keepdim=True).expand(shape) if axes else their_mask)
    torch.testing.assert_close(theirs, reference_values(x, their_mask, 0.3, form))


def test_alpha_dropout_keeps_the_mean_and_variance(device):
    y = F.alpha_dropout(torch.randn(10**6, device=device), 0.2, True)
    assert abs(y.mean()) < 0.01
    assert abs(y.var() - 1) < 0.01


@pytest.mark.parametrize("function", [F.dropout, F.dropout1d, F.alpha_dropout, F.feature_alpha_dropout])
def test_a_ratio_of_one_gives_zeros_and_zero_gradients(device, function):
    y, dx = with_gradient(lambda x: function(x, 1, True), leaf(4, 5, 6, device=device))
    assert not y.any()
    assert not dx.any()


@pytest.mark.parametrize("p", [1e-4, 0.2, 1 - 1e-4])
def test_the_rate(device, p):
    assert_rate(F.dropout(torch.ones(2**22, device=device), p).cpu() == 0, p)


@given(shape=shapes(min_size=0), p=ratios, key=keys)
def test_keep_mask(device, shape, p, key):
    with no_draws(device):
        mask = F.keep_mask(shape, p, key, device=device)
    assert (mask.dtype, mask.device.type) == (torch.bool, device)
    assert torch.equal(mask.cpu(), reference_mask(shape, p, key.seed, key.offset))


def test_a_net_draws_the_mask_of_its_operators_key(device):
    net = core.Net("net")
    net.Dropout("x", ["y", "mask"], ratio=0.3, is_test=0, axes=[1], random_seed=9)
    net.Proto().op[0].device_option.random_seed = 9
    workspace.FeedBlob("x", x := torch.randn(50, 3, 20))
    workspace.RunNetOnce(net)
    key = Key(mask_stream.operator_seed(9, "mask"))
    assert_same_bits(workspace.fetch_tensor("y"), F.dropout(x, float(np.float32(0.3)), axes=1, key=key))


@pytest.mark.parametrize("size", [100, 100_000])
@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_draws_the_same_mask(device, form, size):
    x = leaf(size // 20, 4, 5, device=device)
    results = [with_gradient(lambda x, save=save: FORMS[form](x, save=save), x) for save in SAVES]
    with torch.no_grad():
        results.append((seeded(FORMS[form], x), results[0][1]))
    with torch.inference_mode():
        results.append((seeded(FORMS[form], x), results[0][1]))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def test_calls_differ_and_follow_the_seed(device):
    ones = torch.ones(50_000, device=device)

    def two_masks():
        return [F.dropout(ones, 0.3).cpu() != 0 for _ in range(2)]

    first, second = seeded(two_masks)
    assert_independent(first, second, 0.3)
    assert_independent(first, seeded(two_masks, seed=2)[0], 0.3)
    torch.manual_seed(1)
    with torch.random.fork_rng():
        two_masks()
    assert torch.equal(two_masks()[1], second)


def test_a_generator_of_ones_own(device):
    x, own = torch.ones(1000, device=device), torch.Generator(device).manual_seed(4)
    state = own.get_state()
    with no_draws(device):
        results = [F.dropout(x, generator=own) for _ in range(2)]
        resumed = F.dropout(x, generator=own.set_state(state))
    assert torch.equal(results[0], seeded(F.dropout, x, seed=4))
    assert torch.equal(results[0], resumed)
    assert not torch.equal(*results)


def test_a_cpu_generator_gives_every_device_the_same_mask(device):
    x = torch.ones(1000)
    results = [F.dropout(each, generator=torch.Generator().manual_seed(4)).cpu() for each in (x, x.to(device))]
    assert torch.equal(*results)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("axes", [(), 0])
@pytest.mark.parametrize("save", SAVES)
def test_one_bit_is_saved_or_nothing(device, save, axes, inplace):
    x = leaf(4, 80_000, device=device) * 1
    with saved_bytes() as sizes:
        F.dropout(x, inplace=inplace, axes=axes, save=save)
    bits = save == "bits" or (save, device) == ("auto", "cpu")
    assert sizes == ([40_000 if axes == () else 10_000] if bits else [])


@pytest.mark.parametrize("form", FORMS)
def test_saved_bits_may_be_moved_by_hooks(device, form):
    def moved(x):
        with torch.autograd.graph.save_on_cpu():
            return FORMS[form](x, save="bits")

    x = leaf(9, 8, 7, device=device)
    torch.testing.assert_close(with_gradient(moved, x), with_gradient(FORMS[form], x), rtol=0, atol=0)


def test_a_hook_that_returns_something_else_is_caught(device):
    with torch.autograd.graph.saved_tensors_hooks(lambda bits: bits, lambda bits: bits[:3]):
        y = F.dropout(leaf(800, device=device), save="bits")
    with pytest.raises(ValueError, match=r"packed mask must be contiguous uint8 \[100\]"):
        y.backward(torch.ones_like(y))


def test_a_key_is_a_value():
    key = Key(2**64 - 1, 2**63)
    assert (key.seed, key.offset, repr(key)) == (2**64 - 1, 2**63, f"Key(seed={2**64 - 1}, offset={2**63})")
    assert {key, Key(np.uint64(2**64 - 1), 2**63), key.fold_in(0), key.fold_in(np.int32(0))} == {key, key.fold_in(0)}
    assert key != key.fold_in(0) != key.fold_in(1)
    with pytest.raises(AttributeError):
        key.seed = 3
    for n in (-1, 2**63, 1.0, True):
        with pytest.raises((TypeError, ValueError), match="fold_in: n must"):
            key.fold_in(n)


def test_a_stored_key_opens(tmp_path):
    stored = b"\x80\x02cc2dropout\nKey\nq\x00K\x07K\x08\x86q\x01Rq\x02."
    assert pickle.dumps(Key(7, 8), 2) == stored
    assert pickle.loads(stored) == Key(7, 8)
    torch.save(Key(7, 8), tmp_path / "key.pt")
    with torch.serialization.safe_globals([Key]):
        assert torch.load(tmp_path / "key.pt") == Key(7, 8)


def test_using_it_loads_neither_the_compiler_nor_protobuf():
    run_python(
        "-c",
        "import sys, torch, c2dropout\n"
        "x = torch.ones(9000, requires_grad=True)\n"
        "with c2dropout.keyed(c2dropout.Key(1)): y = c2dropout.nn.Dropout()(x)\n"
        "c2dropout.nn.Dropout()(y).sum().backward()\n"
        "assert not {'torch._dynamo', 'google.protobuf'} & set(sys.modules)\n"
        "c2dropout.accelerate(); torch.nn.functional.dropout(x).sum().backward()\n"
        "assert not {'peft', 'transformers'} & set(sys.modules) and not torch.cuda.is_initialized()",
    )
