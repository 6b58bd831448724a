"""What the recorded cases cannot show: edge sizes, bad input, inferred shapes, and where we differ from Caffe2."""

import importlib

import numpy as np
import pytest
import torch

from c2dropout import brew, core, model_helper, optimizer, workspace
from c2dropout.initializers import Initializer, PseudoFP16Initializer
from tests.operators.stride_cases import recorded, values
from tests.support import run_operator

LAYERS = recorded.training_cases.LAYERS
IMAGE, BOX = values(1, 2, 4, 5), np.array([[0, 0, 0, 2, 2]], np.float32)


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "operator_ResizeNearest_nhwc"])
def test_inferred_shapes(name):
    build, feeds = LAYERS[name]
    shapes, _ = workspace.InferShapesAndTypes([build()], {blob: list(value.shape) for blob, value in feeds.items()})
    results = recorded.training_cases.NUMBERS[name]()
    assert shapes["out0"] == results["out0"]["shape"]


@pytest.mark.parametrize("name", [name for name, (_, feeds) in LAYERS.items() if feeds["in0"].ndim > 1])
def test_an_empty_batch(device, name):
    build, feeds = LAYERS[name]
    for blob, value in feeds.items():
        workspace.FeedBlob(blob, value[:0] if value.ndim > 1 else value)
    net = build()
    gradients = net.AddGradientOperators([net.Proto().op[0].output[-1] if "Spatial" in name else "out0"])
    workspace.RunNetOnce(net)
    assert len(workspace.FetchBlob("out0")) == 0
    assert workspace.FetchBlob(gradients["in0"]).shape == workspace.FetchBlob("in0").shape


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "message"),
    [
        ("ChannelShuffle", [IMAGE], {"group": 3}, "cannot be split into 3 groups"),
        ("GroupNorm", [IMAGE, values(2), values(2)], {"group": 0}, "cannot be split into 0 groups"),
        ("InstanceNorm", [IMAGE, values(3), values(2)], {}, "the scale must have shape"),
        ("LpPool", [IMAGE], {"kernel": 2, "p": 0.0}, "p must be positive"),
        ("PadImage", [IMAGE], {"pad": 1, "mode": "wrap"}, "mode must be"),
        ("PadImage", [IMAGE], {"pad": 4, "mode": "reflect"}, "less than"),
        ("ResizeNearest", [IMAGE], {"width_scale": -1.0}, "positive scale"),
        ("RoIAlign", [IMAGE, BOX + 1], {}, "image indices must be between 0 and 0"),
        ("RoIAlign", [IMAGE, BOX[:, :3]], {}, "4 or 5 columns"),
        ("SpatialSoftmaxWithLoss", [IMAGE, np.full((1, 4, 5), 2)], {"outputs": 2}, "between -1 and 1"),
        ("SpatialSoftmaxWithLoss", [IMAGE, np.full((1, 4, 5), 1)], {"outputs": 2, "order": "NHWC"}, "must be NCHW"),
    ],
)
def test_bad_input(device, kind, inputs, arguments, message):
    with pytest.raises(core.OperatorError, match=message):
        run_operator(kind, inputs, **arguments)


def test_a_spatial_loss_and_its_gradient_are_scaled(device):
    """Caffe2 on the CPU scales only the gradient."""
    workspace.FeedBlob("x", IMAGE)
    workspace.FeedBlob("labels", np.ones((1, 4, 5), np.int32))
    results = []
    for scale in (1.0, 0.25):
        net = core.Net("scaled")
        net.AddGradientOperators([net.SpatialSoftmaxWithLoss(["x", "labels"], ["p", "loss"], scale=scale)[1]])
        workspace.RunNetOnce(net)
        results.append(np.append(*workspace.FetchBlobs(["loss", "x_grad"])) / scale)
    np.testing.assert_allclose(*results, rtol=1e-6)


@pytest.mark.parametrize("end", [1e12, np.inf, np.nan])
def test_a_wild_box_does_not_spoil_the_others(device, end):
    (pooled,) = run_operator("RoIAlign", [IMAGE, np.array([*BOX, [0, -end, 0, end, end]], np.float32)])
    np.testing.assert_allclose(pooled[:1], run_operator("RoIAlign", [IMAGE, BOX])[0], atol=1e-6)


def test_a_window_of_zeros_has_no_gradient_in_lp_pool(device):
    zeros = np.zeros((1, 1, 2, 2), np.float32)
    assert not run_operator("LpPoolGradient", [zeros, zeros[..., :1, :1], zeros[..., :1, :1] + 1], kernel=2)[0].any()


def test_a_branch_may_read_only_the_external_blobs():
    model, then = model_helper.ModelHelper(), model_helper.ModelHelper()
    then.net.Add(["x", "hidden"], "y")
    with pytest.raises(ValueError, match='reads "hidden", so list it in external_blobs'):
        brew.cond(model, "condition", ["x", "y"], then)


def trained(kind, builder, steps, **settings):
    model = model_helper.ModelHelper()
    weight = model.create_param("w", [3], kind("GivenTensorFill", values=values(3)))
    model.AddGradientOperators([model.net.Sqr(weight if kind is Initializer else model.net.HalfToFloat(weight))])
    builder(model, 0.1, **settings)
    workspace.RunNetOnce(model.param_init_net)
    for _ in range(steps):
        workspace.RunNetOnce(model.net)
    return workspace.FetchBlob(weight)


def reference(kind, steps, **settings):
    weight = torch.tensor(values(3), requires_grad=True)
    rule = kind([weight], 0.1, **settings)
    for _ in range(steps):
        weight.grad = 2 * weight.detach()
        rule.step()
    return weight.detach().numpy()


def test_fp16_sgd_decays_the_weights(device):
    found = trained(PseudoFP16Initializer, optimizer.build_fp16_sgd, 3, weight_decay=0.5)
    np.testing.assert_allclose(found, reference(torch.optim.SGD, 3, weight_decay=0.5), atol=1e-3)


def test_a_dense_gradient_is_rectified_too(device):
    workspace.FeedBlob("rate", np.array([-0.1], np.float32))
    for name, value in {"w": values(3), "mean": 0 * values(3), "square": 0 * values(3)}.items():
        workspace.FeedBlob(name, value)
    net, state = core.Net("rectified"), ["w", "mean", "square"]
    net.Adam([*state, net.Scale("w", scale=2.0), "rate", "iteration"], state, enableRAdam=1, epsilon=1e-8)
    for step in range(9):
        workspace.FeedBlob("iteration", np.array([step]))
        workspace.RunNetOnce(net)
    np.testing.assert_allclose(workspace.FetchBlob("w"), reference(torch.optim.RAdam, 9), atol=1e-5)


def test_names_that_tests_of_gpu_operators_import():
    hip, extension = (
        importlib.import_module(f"caffe2.python.{name}") for name in ("hip_test_util", "_import_c_extension")
    )
    assert extension is workspace.C
    assert not hip.run_in_hip(core.DeviceOption(0), [core.DeviceOption(1)])
    assert hip.run_in_hip(core.DeviceOption(0), [core.DeviceOption(6)])
