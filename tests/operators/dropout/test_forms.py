"""Shared masks, alpha dropout and `always`, in nets."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout import Key, brew, core, model_helper, workspace
from c2dropout.testing import GradientChecker
from tests.spec import mask_stream
from tests.strategies import shapes, shared_axes
from tests.support import DTYPES, assert_same_bits, option_for, reference_values, run_operator, shared_mask


def built(helper, x, **arguments):
    """A seeded net of one helper's dropout and its gradient, which has been run on x, with x as the gradient too."""
    model = model_helper.ModelHelper(name="model")
    y = helper(model, "x", "y", **{"ratio": 0.25, "is_test": False, **arguments})
    model.net.AddGradientOperators({y: "dy"})
    model.net.set_rand_seed(3, sequence_seed=False)
    for name in ("x", "dy"):
        workspace.FeedBlob(name, x)
    workspace.CreateNet(model.net, overwrite=True)
    workspace.RunNet(model.net)
    return model.net


def check(x, axes, form="plain", run=0):
    kept = shared_mask(x.shape, axes, 0.25, Key(mask_stream.operator_seed(3, "_y_mask"), 8 * run))
    assert np.array_equal(workspace.FetchBlob("_y_mask"), kept.expand(x.shape))
    assert_same_bits(workspace.fetch_tensor("y"), reference_values(x, kept, 0.25, form))
    slope = reference_values(x, kept, 0.25, form.replace("alpha", "alpha_slope"))
    assert_same_bits(workspace.fetch_tensor("x_grad"), slope)
    assert workspace.GetBlobSizeBytes("_y_mask") == (kept.numel() + 7) // 8


@pytest.mark.sanitize
@pytest.mark.parametrize("form", ["plain", "alpha"])
@given(data=st.data(), shape=shapes(min_size=0), dtype=st.sampled_from(DTYPES), complement=st.booleans())
def test_axes(device, form, data, shape, dtype, complement):
    x, axes = torch.randn(shape).to(dtype), data.draw(shared_axes(shape))
    others = [axis - len(shape) for axis in range(len(shape)) if axis not in axes]
    helper, arguments = brew.alpha_dropout if form == "alpha" else brew.dropout, {"use_cudnn": bool(axes)}
    net = built(helper, x, **arguments, **({"mask_axes": others} if complement else {"axes": axes}))
    check(x, axes, form)
    workspace.RunNet(net)
    check(x, axes, form, run=1)
    assert {use.engine for use in workspace.engines_used(net)} == {"DEFAULT"}


@pytest.mark.parametrize(
    ("helper", "arguments", "shape", "axes", "form"),
    [
        (brew.feature_dropout, {}, (5, 6, 7), (2,), "plain"),
        (brew.feature_dropout, {}, (5, 6, 2, 3, 4), (2, 3, 4), "plain"),
        (brew.feature_dropout, {"order": "NHWC"}, (5, 2, 3, 8), (1, 2), "plain"),
        (brew.drop_path, {}, (30, 2, 3), (1, 2), "plain"),
        (brew.alpha_dropout, {}, (30, 7), (), "alpha"),
        (brew.feature_alpha_dropout, {}, (5, 6, 2, 3), (2, 3), "alpha"),
        (brew.dropout, {"variational": True, "axes": [2]}, (5, 30, 2), (0, 2), "plain"),
        (brew.alpha_dropout, {"variational": True}, (5, 30), (0,), "alpha"),
        (brew.dropout, {"always": True, "is_test": True, "use_cudnn": False}, (50,), (), "plain"),
        (brew.alpha_dropout, {"always": True, "is_test": None}, (50,), (), "alpha"),
    ],
)
def test_helpers(device, helper, arguments, shape, axes, form):
    built(helper, x := torch.randn(shape), **arguments)
    check(x, axes, form)


@pytest.mark.parametrize("helper", [brew.feature_dropout, brew.drop_path, brew.alpha_dropout])
@pytest.mark.parametrize("arguments", [{"is_test": True}, {"ratio": 0.0}])
def test_test_mode_and_ratio_zero_draw_nothing(device, helper, arguments):
    net = built(helper, x := torch.randn(4, 5, 6), **arguments)
    for name in ("y", "x_grad"):
        assert_same_bits(workspace.fetch_tensor(name), x)
    assert not any(each["offset"] for each in workspace.get_dropout_state(net)["streams"])
    assert workspace.GetBlobSizeBytes("_y_mask") == 0


def test_always_outranks_a_blob(device):
    inputs = [np.ones(200, np.float32), np.float32(0.5), np.array(True)]
    assert not run_operator("Dropout", inputs, 2, always=True)[0].all()
    assert run_operator("Dropout", inputs, 2)[0].all()


@pytest.mark.parametrize("kind", ["Dropout", "AlphaDropout"])
def test_the_gradient_checker(device, kind):
    option = option_for(device, 5)
    op = core.CreateOperator(kind, "x", ["y", "mask"], is_test=0, ratio=0.3, axes=[1], device_option=option)
    assert GradientChecker(0.01, 0.005, option).CheckSimple(op, [np.random.rand(4, 3, 5).astype(np.float32)], 0, [0])[0]


def test_a_fetched_mask_can_be_fed_back(device):
    built(brew.alpha_dropout, torch.randn(6, 7), axes=[0])
    dy, mask, dx = workspace.FetchBlobs(["dy", "_y_mask", "x_grad"])
    assert np.array_equal(run_operator("AlphaDropoutGrad", [dy, mask], ratio=0.25, axes=[0])[0], dx)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"axes": [2]}, "axes has 2, which is out of range for 2 dimensions"),
        ({"mask_axes": [0, -2]}, "mask_axes names an axis twice"),
        ({"axes": [0], "mask_axes": [1]}, "both are given"),
        ({"axes": [0.5]}, "axes must be a list of integers"),
    ],
)
def test_bad_axes(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        run_operator("Dropout", [np.ones((2, 3), np.float32)], 2, is_test=0, **arguments)


def test_bad_helper_arguments():
    model = model_helper.ModelHelper(name="model")
    with pytest.raises(AssertionError, match=r"brew\.drop_path needs is_test"):
        brew.drop_path(model, "x", "y")
    with pytest.raises(ValueError, match="order must be"):
        brew.feature_dropout(model, "x", "y", order="CHW", is_test=False)
