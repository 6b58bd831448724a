"""FusedDropout and its gradient, add-to, and modes from blobs."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout import Key, brew, core, model_helper, workspace
from c2dropout.kernels.backends.jobs import ACTIVATIONS
from c2dropout.testing import GradientChecker
from tests.fused_reference import assert_near, exact_fused, factors_for, gradients_of
from tests.spec import mask_stream
from tests.support import DTYPES, option_for, run_operator

ONES = np.ones((4, 50), np.float32)


def key_for(run, mask="_y_mask"):
    return Key(mask_stream.operator_seed(3, mask), 8 * run)


def created(helper, output="y", **arguments):
    model = model_helper.ModelHelper(name="model")
    gradients = model.net.AddGradientOperators({helper(model, "x", output, **arguments): "dy"})
    model.net.set_rand_seed(3, sequence_seed=False)
    workspace.CreateNet(model.net, True, [*model.net.external_inputs, "dy"])
    return model.net, gradients


def feed(**values):
    for name, value in values.items():
        workspace.FeedBlob(name, value, option_for("cpu") if name in ("p", "testing") else None)


@pytest.mark.sanitize
@pytest.mark.parametrize("activation", ACTIVATIONS)
@given(
    shape=st.sampled_from([(5,), (0, 4), (7, 24), (2, 3, 50)]),
    dtype=st.sampled_from(DTYPES),
    parts=st.tuples(st.booleans(), st.booleans()),
    is_test=st.booleans(),
)
def test_against_float64(device, activation, shape, dtype, parts, is_test):
    names = ["x", "b" if parts[0] else None, "r" if parts[1] else None]
    arguments = dict(bias=names[1], activation=activation, residual=names[2], ratio=0.25, is_test=is_test)
    net, gradients = created(brew.fused_dropout, **arguments)
    for run in range(2):
        x, r, dy = torch.randn(3, *shape).to(dtype)
        feed(x=x, b=(b := torch.randn(shape[-1]).to(dtype)), r=r, dy=dy)
        workspace.RunNet(net)
        factors = factors_for(shape, None if is_test else 0.25, key_for(run))
        operands = [each if name else None for name, each in zip(names, (x, b, r), strict=True)]
        y, expected = gradients_of(lambda *each, by=factors: exact_fused(*each, activation, by), operands, dy)
        assert_near(workspace.fetch_tensor("y"), y, dtype)
        passed = exact_fused(*operands[:2], None, "relu", factors) > 0 if activation == "relu" else factors != 0
        assert np.array_equal(workspace.FetchBlob("_y_mask"), passed)
        for name, gradient in zip(names, expected, strict=True):
            if name:
                assert_near(workspace.fetch_tensor(gradients[name]), gradient, dtype, terms=8)


def test_writing_over_the_residual_adds_to_it(device):
    net, gradients = created(brew.fused_dropout, residual="y", ratio=0.25, is_test=False)
    feed(x=ONES, y=ONES, dy=2 * ONES)
    workspace.RunNet(net)
    address = workspace.fetch_tensor("y").data_ptr()
    workspace.RunNet(net)
    factors = [factors_for(ONES.shape, 0.25, key_for(run)) for run in range(2)]
    np.testing.assert_allclose(workspace.FetchBlob("y"), 1 + factors[0] + factors[1], rtol=1e-6)
    assert workspace.fetch_tensor("y").data_ptr() == address
    np.testing.assert_allclose(workspace.FetchBlob(gradients["x"]), 2 * factors[1], rtol=1e-6)
    assert (workspace.FetchBlob(gradients["y"]) == 2).all()


@pytest.mark.parametrize("arguments", [{}, {"axes": [0]}, {"is_test": 1}, {"ratio": 0.0}], ids=str)
@pytest.mark.parametrize("kind", ["Dropout", "AlphaDropout"])
def test_a_gradient_can_be_added_into_another(device, engine, kind, arguments):
    net, arguments = core.Net("net"), {"is_test": 0, "ratio": 0.25, "engine": engine, **arguments}
    getattr(net, kind)("x", ["y", "mask"], **arguments)
    getattr(net, f"{kind}Grad")(["dy", "mask"], "alone", **arguments)
    getattr(net, f"{kind}Grad")(["dy", "mask", "dx"], "dx", **arguments)
    feed(x=ONES, dy=2 * ONES, dx=(before := np.random.rand(4, 50).astype(np.float32)))
    workspace.RunNetOnce(net)
    np.testing.assert_allclose(workspace.FetchBlob("dx"), before + workspace.FetchBlob("alone"), rtol=1e-6)


@pytest.mark.parametrize("helper", [brew.dropout, brew.fused_dropout])
def test_one_net_trains_evaluates_and_follows_a_schedule(device, helper):
    blobs = dict(ratio=core.BlobReference("p"), is_test=core.BlobReference("testing"))
    model = model_helper.ModelHelper(name="model")
    y = helper(model, "x", "y", use_cudnn=False, **blobs)
    # The gradient must use what the forward pass did, so these change before it runs.
    model.net.ConstantFill([], "p", shape=[1], value=0.9, device_option=option_for("cpu"))
    model.net.ConstantFill([], "testing", shape=[1], value=1.0, device_option=option_for("cpu"))
    gradients = model.net.AddGradientOperators([y])
    model.net.set_rand_seed(3, sequence_seed=False)
    workspace.CreateNet(model.net, input_blobs=["x", "p", "testing"])
    draws = 0
    for p, testing in [(0.25, False), (0.25, True), (0.5, False), (0.0, False), (0.125, False)]:
        feed(x=ONES, p=np.float32(p), testing=np.array(testing))
        workspace.RunNet(model.net)
        expected = factors_for(ONES.shape, None if testing else p, key_for(draws))
        draws += p > 0 and not testing
        for name in (y, gradients["x"]):
            np.testing.assert_allclose(workspace.FetchBlob(name), expected, rtol=1e-6)


def test_the_mode_alone_may_be_a_blob(device):
    net, _ = created(brew.fused_dropout, activation="relu", ratio=0.25, is_test=core.BlobReference("testing"))
    for testing in (False, True):
        feed(x=ONES, dy=ONES, testing=np.array(testing))
        workspace.RunNet(net)
        expected = factors_for(ONES.shape, None if testing else 0.25, key_for(0))
        np.testing.assert_allclose(workspace.FetchBlob("y"), expected, rtol=1e-6)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_gradient_checker(device, activation):
    option = option_for(device, 5)
    parts = dict(has_bias=True, has_residual=True, activation=activation, device_option=option)
    op = core.CreateOperator("FusedDropout", ["x", "b", "r"], ["y", "mask"], is_test=0, ratio=0.3, **parts)
    inputs = [np.array(each, np.float32) for each in ([[1, -2, 0.3]] * 4, [0.2, 0.5, -1], np.random.rand(4, 3))]
    for position in range(3):
        assert GradientChecker(0.01, 0.005, option).CheckSimple(op, inputs, position, [0])[0]


def test_shape_inference():
    net, gradients = created(brew.fused_dropout, bias="b", activation="gelu", residual="r", is_test=False)
    shapes, _ = workspace.InferShapesAndTypes([net], {"x": [4, 5], "b": [5], "r": [4, 5], "dy": [4, 5]})
    assert [shapes[str(name)] for name in ("y", "_y_mask", gradients["x"])] == [[4, 5]] * 3


@pytest.mark.cuda
def test_in_a_cuda_graph():
    def runs(**options):
        with core.DeviceScope(option_for("cuda")):
            net, gradients = created(brew.fused_dropout, bias="b", activation="silu", residual="x", is_test=False)
            feed(x=ONES, b=ONES[0], dy=ONES)
        workspace.CreateNet(net, True, **options)
        return [workspace.RunNet(net) and workspace.FetchBlobs(["y", gradients["x"], gradients["b"]]) for _ in range(5)]

    np.testing.assert_equal(runs(cuda_graph=True), runs())


@pytest.mark.parametrize(
    ("inputs", "arguments", "message"),
    [
        ([ONES], {"activation": "tanh"}, 'activation must be "relu"'),
        ([ONES], {"has_bias": 1}, "takes 2 to 4 inputs with has_bias=1"),
        ([ONES, ONES[0]], {}, "ratio must have one element"),
        ([ONES, ONES[0]], {"has_residual": 1}, r"the residual must have shape \[4, 50\]"),
        ([ONES, ONES[0].astype(np.float64)], {"has_bias": 1}, "the bias must be torch.float32 on cpu"),
        ([ONES.astype(np.int32)], {}, "must be float16"),
        ([ONES], {"axes": [0]}, "does not take axes"),
    ],
)
def test_bad_inputs(inputs, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        run_operator("FusedDropout", inputs, 2, is_test=0, **arguments)


def test_a_gated_activation_in_place_has_no_gradient():
    with pytest.raises(RuntimeError, match='needs input "x", which the operator overwrites'):
        created(brew.fused_dropout, "x", activation="gelu", is_test=False)


@pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning")
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize(
    "shapes",
    [
        {"x": (2, 3)},
        {"x": (2, 3), "bias": (3,)},
        {"x": (3,), "bias": (2, 3)},
        {"x": (2, 1), "bias": (1, 3), "residual": (2, 3)},
        {"x": (2, 3), "residual": (3,)},
        {"x": (2, 3), "bias": (3,), "residual": (4, 1, 3)},
    ],
    ids=str,
)
def test_inferred_shapes_are_those_of_a_run(activation, shapes):
    net, y_shape = core.Net("fused"), np.broadcast_shapes(*shapes.values())
    flags = {f"has_{name}": name in shapes for name in ("bias", "residual")}
    flags["broadcast_residual"] = shapes.get("residual", y_shape) != y_shape
    net.FusedDropout(list(shapes), ["y", "mask"], is_test=0, activation=activation, **flags)
    net.AddGradientOperators({"y": "dy"})
    feed(dy=torch.ones(y_shape), **{name: torch.ones(shape) for name, shape in shapes.items()})
    inferred, _ = workspace.InferShapesAndTypes([net])
    workspace.RunNetOnce(net)
    assert inferred == {name: list(value.shape) for name, value in workspace.blobs.items()}
