"""The image layers, where tests/recorded does not cover them."""

import numpy as np
import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st

from c2dropout import brew, core, workspace
from c2dropout.kernels.layers import images
from c2dropout.model_helper import ModelHelper
from c2dropout.testing import GradientChecker
from tests.support import option_for, run_operator

ORDERS = st.sampled_from(["NCHW", "NHWC"])


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def distinct(*shape, order="NCHW"):
    """No two values are close, so a small step changes no maximum."""
    count = int(np.prod(shape))
    values = (np.random.default_rng(count).permutation(count).reshape(shape) + 0.3) * 2 / count - 1
    return np.ascontiguousarray(np.moveaxis(values, 1, -1)) if order == "NHWC" else values


def check_gradients(device, kind, inputs, positions, outputs=("y",), **arguments):
    op = core.CreateOperator(kind, [f"in{i}" for i in range(len(inputs))], list(outputs), **arguments)
    checker = GradientChecker(1e-5, 1e-4, option_for(device))
    for position in positions:
        passed, gradient, estimate = checker.CheckSimple(op, inputs, position, [0])
        assert passed, (position, gradient, estimate)


@st.composite
def windows(draw):
    """The sizes of an input, and the arguments of a window on it."""
    rank = draw(st.integers(1, 3))

    def each(least, most):
        return [draw(st.integers(least, most)) for _ in range(rank)]

    kernels, legacy = each(1, 3), draw(st.sampled_from([0, 0, 2, 3]))
    pads = [0 if legacy == 2 else draw(st.integers(0, width - 1)) for width in kernels * 2]
    return each(3, 6 - rank), {"kernels": kernels, "strides": each(1, 2), "pads": pads, "legacy_pad": legacy}


@given(window=windows(), order=ORDERS, group=st.integers(1, 2), bias=st.booleans(), transposed=st.booleans())
def test_convolution_gradients(device, window, order, group, bias, transposed):
    sizes, arguments = window
    if transposed:
        arguments = {**arguments, "legacy_pad": 0, "adjs": [stride - 1 for stride in arguments["strides"]]}
    inputs = [distinct(1, 2, *sizes, order=order), distinct(2, 2 // group, *arguments["kernels"], order=order)]
    inputs += [distinct(2)] * bias
    kind = "ConvTranspose" if transposed else "Conv"
    check_gradients(device, kind, inputs, range(len(inputs)), order=order, group=group, **arguments)


@pytest.mark.parametrize(("kind", "counts_pads"), [("MaxPool", 0), ("AveragePool", 0), ("AveragePool", 1)])
@given(window=windows(), order=ORDERS)
def test_pool_gradients(device, kind, counts_pads, window, order):
    sizes, arguments = window
    # Rounding up can start a window of 1 past the input's end, which is refused.
    assume(arguments["legacy_pad"] != 3 or 1 not in arguments["kernels"])
    inputs = [distinct(1, 2, *sizes, order=order)]
    check_gradients(device, kind, inputs, [0], order=order, count_include_pad=counts_pads, **arguments)


def on_both_devices(kind, inputs, outputs=1, **arguments):
    expected = run_operator(kind, inputs, outputs, **arguments)
    with core.DeviceScope(option_for("cuda")):
        return expected, run_operator(kind, inputs, outputs, **arguments)


@pytest.fixture(params=[2**30, 1], ids=["small", "huge"])
def index_width(request, monkeypatch):
    monkeypatch.setattr(images, "_SMALL", request.param)


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@example(window=([6, 9], {"kernels": [1, 1], "strides": [3, 5], "legacy_pad": 2}), order="NCHW", channels=2)
@example(window=([1, 4], {"kernels": [3, 2], "pads": [2, 0, 2, 1]}), order="NHWC", channels=3)
@given(window=windows(), order=ORDERS, channels=st.sampled_from([1, 3, 40]))
def test_the_cuda_kernel_shares_a_maximum_among_ties(index_width, dtype, window, order, channels):
    sizes, arguments = window
    assume(arguments.get("legacy_pad") != 3 or 1 not in arguments["kernels"])
    x = np.floor(2 * distinct(2, channels, *sizes, order=order)).astype(dtype)
    (y,) = run_operator("MaxPool", [x], order=order, **arguments)
    dy = np.floor(9 * distinct(*y.shape)).astype(dtype)
    np.testing.assert_array_equal(*on_both_devices("MaxPoolGradient", [x, y, dy], order=order, **arguments))


@pytest.mark.cuda
@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 5e-3), (np.float32, 1e-5), (np.float64, 1e-12)])
@given(channels=st.sampled_from([1, 4, 50]), size=st.integers(1, 6), order=ORDERS)
def test_the_cuda_kernels_of_lrn(index_width, dtype, tolerance, channels, size, order):
    x, arguments = distinct(2, channels, 3, 2, order=order).astype(dtype), {"size": size, "alpha": 2.0, "beta": 0.75}
    forward = on_both_devices("LRN", [x], 2, order=order, **arguments)
    backward = on_both_devices("LRNGradient", [x, forward[0][0], x[::-1] + 1], order=order, **arguments)
    for expected, actual in (forward, backward):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@given(channels=st.integers(1, 5), size=st.integers(1, 6), beta=st.sampled_from([0.5, 0.75]), order=ORDERS)
def test_lrn_gradient(device, channels, size, beta, order):
    inputs = [distinct(2, channels, 1, 2, order=order)]
    check_gradients(device, "LRN", inputs, [0], size=size, alpha=2.0, beta=beta, order=order)


@given(sizes=st.lists(st.integers(1, 2), max_size=3), is_test=st.booleans(), order=ORDERS)
def test_spatial_bn_gradients(device, sizes, is_test, order):
    inputs = [distinct(3, 2, *sizes, order=order), distinct(2), -distinct(2), distinct(2), distinct(2) + 2]
    outputs = ["y"] if is_test else ["y", "in3", "in4", "mean", "spread"]
    check_gradients(device, "SpatialBN", inputs, range(3), outputs, is_test=is_test, order=order)


@given(sizes=st.lists(st.integers(1, 2), max_size=3), order=ORDERS)
def test_affine_channel_gradients(device, sizes, order):
    inputs = [distinct(2, 3, *sizes, order=order), distinct(3), -distinct(3)]
    check_gradients(device, "AffineChannel", inputs, range(3), is_learnable=1, order=order)


@given(alpha=st.sampled_from([0.0, 0.2, 2.0]), output=st.sampled_from(["y", "in0"]))
def test_piecewise_gradients(device, alpha, output):
    check_gradients(device, "LeakyRelu", [distinct(2, 4)], [0], [output], alpha=alpha)
    check_gradients(device, "Clip", [distinct(2, 4)], [0], [output], min=-0.5, max=alpha)


def test_a_net_follows_a_change_of_shape(device):
    net = core.Net("resized")
    net.Conv(["x", "w"], "c", kernel=1).MaxPool([], "y", global_pooling=1)
    workspace.FeedBlob("w", ones(1, 1, 1, 1))
    for size in (2, 5):
        x = np.arange(size * size, dtype=np.float32).reshape(1, 1, size, size)
        workspace.FeedBlob("x", x)
        if size == 2:
            workspace.CreateNet(net)
        workspace.RunNet(net)
        assert workspace.FetchBlob("y").tolist() == [[[[x.max()]]]]


def test_running_statistics_leave_a_fed_tensor_alone(device):
    mean = torch.zeros(1, device=device)
    inputs = [ones(2, 1, 2, 2), ones(1), ones(1), mean, ones(1)]
    results = run_operator("SpatialBN", inputs, ["y", "in3", "in4", "m", "s"], is_test=0, momentum=0.75)
    assert (results[1].item(), mean.item()) == (0.25, 0)


@pytest.mark.parametrize("shape", [(1, 2), (1, 2, 1, 1), (1, 1, 1), (0, 2, 3), (2, 2, 0), (3, 2, 2)], ids=str)
@pytest.mark.parametrize("is_test", [0, 1])
def test_spatial_bn_infers_the_shapes_that_it_gives(shape, is_test):
    inputs, net = [ones(*shape), *[ones(shape[1])] * 4], core.Net("normalising")
    for position, value in enumerate([*inputs, inputs[0]]):
        workspace.FeedBlob(f"in{position}", value)
    net.SpatialBN([f"in{n}" for n in range(5)], ["y"] if is_test else ["y", "in3", "in4", "m", "s"], is_test=is_test)
    net.AddGradientOperators({"y": "in5"})
    inferred, _ = workspace.InferShapesAndTypes([net])
    workspace.RunNetOnce(net)
    assert inferred == {name: list(value.shape) for name, value in workspace.blobs.items()}


def test_lrn_does_not_overflow_in_float16(device):
    (y,) = run_operator("LRN", [300 * ones(1, 1, 1, 1, dtype=np.float16)], size=1, alpha=1.0, beta=0.5)
    assert y.dtype == np.float16
    assert y.item() == pytest.approx(1, abs=1e-3)


def test_one_value_for_each_channel_leaves_the_running_variance_alone(device):
    inputs = [3 * ones(1, 2, 1, 1), ones(2), ones(2), 0 * ones(2), 5 * ones(2)]
    y, mean, variance, *_ = run_operator("SpatialBN", inputs, ["y", "in3", "in4", "m", "s"], momentum=0.5)
    np.testing.assert_allclose([y.ravel(), mean, variance], [[1, 1], [1.5, 1.5], [5, 5]], rtol=1e-3)


X, W, C = ones(1, 2, 4, 4), ones(2, 2, 3, 3), ones(2)
BAD = [
    ("Conv", [X, W], {"kernel": 2}, r"the kernel is \[2, 2\], but the filters' is \[3, 3\]"),
    ("Conv", [X, W], {"group": 2}, "has 2 channels, but with group=2 the filters take 4"),
    ("Conv", [X, W], {"order": "NHWC"}, "has 4 channels"),
    ("Conv", [X, W], {"order": "CHWN"}, "order must be NCHW or NHWC"),
    ("Conv", [X, W], {"group": 0}, "group must be at least 1"),
    ("Conv", [X, ones(3, 1, 3, 3)], {"group": 2}, "3 filters cannot be split into 2 groups"),
    ("Conv", [X, ones(2, 18)], {}, "as many dimensions as the input"),
    ("Conv", [X, W.astype(np.float64)], {}, "must have one type"),
    ("Conv", [X, W, ones(3)], {}, r"the bias must have shape \[2\]"),
    ("Conv", [X, W], {"dilation": 2}, r"a window of \[5, 5\] does not fit"),
    ("Conv", [X, W], {"stride": 0}, "stride must be at least 1"),
    *(
        (kind, [X, W, ones(2, dtype="i8")], {}, "bias is torch.int64; .* write 0.0")
        for kind in ("Conv", "ConvTranspose")
    ),
    *(("Conv", [X, W], {name: 1.5}, f"{name} must be an integer, got the float 1.5") for name in ("pad", "stride")),
    ("Conv", [X, W], {"pad": -1}, "pad must be at least 0"),
    ("Conv", [X, W], {"pads": [1, 1]}, "pads must have 4 values"),
    ("Conv", [X, W], {"legacy_pad": 4}, "legacy_pad must be"),
    ("Conv", [X, W], {"legacy_pad": 2, "pad": 1}, "chooses the pads"),
    ("Conv", [X, W], {"legacy_pad": 2, "dilation": 2}, "does not work with dilation"),
    ("Conv3D", [X, W], {}, "must have 5 dimensions, got 4"),
    ("ConvGradient", [X, W, X], {"no_bias": 1}, r"gradient must have shape \[1, 2, 2, 2\]"),
    ("ConvGradient", [X, W, X], {}, "takes 2 or 3 outputs"),
    ("ConvTranspose", [X, W], {"dilation": 2}, "does not support dilation"),
    ("ConvTranspose", [X, W], {"adj": 1}, "adj must be less than the stride"),
    ("ConvTranspose", [X, W], {"pad": 3}, "leave no output"),
    ("MaxPool", [X], {}, "needs kernel"),
    ("MaxPool", [X], {"kernel": 0}, "kernel must be at least 1"),
    ("MaxPool", [X], {"kernel": 2, "dilation": 2}, "does not support dilation"),
    ("MaxPool", [X], {"kernel": 2, "pad": 2}, "would hold only padding"),
    ("MaxPool", [X], {"kernel": 1, "stride": 2, "legacy_pad": 3}, "would hold only padding"),
    ("AveragePool", [X], {"global_pooling": 1, "stride": 2}, "global_pooling takes no"),
    ("AveragePool", [ones(2, 2)], {"kernel": 1}, "must have 3 or 4 or 5 dimensions"),
    ("MaxPoolGradient", [X, X, X], {"kernel": 2}, "the output must have shape"),
    ("LRN", [X], {}, "size is required"),
    ("LRN", [X], {"size": 0}, "size must be at least 1"),
    ("LRN", [C], {"size": 1}, "at least 3 dimensions"),
    ("SpatialBN", [X, C, C, C, C], {}, "1 output with is_test=1 and 5 without"),
    ("SpatialBN", [X, C, C, C, C], {"outputs": 5}, "updated in place"),
    ("SpatialBN", [X, C, C, C, ones(3)], {"is_test": 1}, "the variance, which has a value for each channel"),
    ("SpatialBN", [X, C, C, C, C], {"is_test": 1, "epsilon": 0.0}, "epsilon must be positive"),
    ("SpatialBN", [X, C, C, C, C], {"is_test": 1, "momentum": 2.0}, "momentum must be in"),
    ("SpatialBN", [X, C, C, C, C], {"is_test": 1, "num_batches": 2}, "several batches are not supported"),
    ("AffineChannel", [X, ones(4), C], {}, "the scale, which has a value for each channel"),
    ("Clip", [X], {"min": 1.0, "max": 0.0}, "min must not exceed max"),
    ("LeakyReluGradient", [X, X], {"alpha": -1.0}, "alpha is negative"),
    ("NCHW2NHWC", [C], {}, "at least 3 dimensions"),
]


@pytest.mark.parametrize(("kind", "inputs", "arguments", "message"), BAD)
def test_bad_input(device, kind, inputs, arguments, message):
    with pytest.raises(core.OperatorError, match=message):
        run_operator(kind, inputs, **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernel": [1, 2, 3]}, "see conv_nd"),
        ({"kernel": 1, "group": 3}, "cannot be split into 3 groups"),
        ({"kernel": 1, "order": "HWCN"}, "order must be"),
    ],
)
def test_bad_helper_arguments_add_no_parameter(arguments, message):
    model = ModelHelper()
    with pytest.raises(ValueError, match=message):
        brew.conv(model, "x", "y", 4, 6, **arguments)
    assert not model.params
