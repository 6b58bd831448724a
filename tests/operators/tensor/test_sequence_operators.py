"""The plain operators that sequence models use, where tests/recorded does not cover them."""

import numpy as np
import pytest

from c2dropout import core, workspace
from c2dropout.testing import GradientChecker
from tests.support import option_for, run_operator


def reals(*shape):
    return np.random.default_rng(shape).uniform(0.3, 1, shape)


def ints(*values):
    return np.array(values, np.int32)


OUTPUT_COUNTS = {"Reshape": 2, "LayerNorm": 3}
STEP = [reals(1, 3, 2), reals(1, 3, 6)]
GRADIENTS = [
    ("GRUUnit", [*STEP, ints(2, 1, 0), ints(1)], {}),
    ("GRUUnit", [*STEP, ints(2, 1, 0), ints(0)], {"drop_states": True}),
    ("GRUUnit", [*STEP, ints(4)], {"sequence_lengths": False}),
    ("ReversePackedSegs", [reals(3, 2, 2), ints(2, 3)], {}),
    ("SequenceMask", [reals(2, 3, 1), ints(1, 3)], {"mode": "sequence", "fill_val": 2.0}),
    ("SequenceMask", [reals(2, 2, 3)], {"mode": "upper", "batch": 0, "axis": 2, "fill_val": 2.0}),
    ("Reshape", [reals(2, 3)], {"shape": [-1, 2]}),
    ("Flatten", [reals(2, 1, 3)], {"axis": 0}),
    ("FlattenToVec", [reals(2, 3)], {}),
    ("ExpandDims", [reals(2)], {"dims": [0, 2]}),
    ("Squeeze", [reals(1, 2, 1)], {"dims": [2]}),
    ("Transpose", [reals(2, 3, 2)], {"axes": [2, 0, 1]}),
    ("Slice", [reals(3, 4)], {"starts": [1, 0], "ends": [-1, -2]}),
    ("Tile", [reals(2, 2)], {"tiles": 3, "axis": 0}),
    ("Alias", [reals(2)], {}),
    ("Cast", [reals(2)], {"to": "double", "from_type": "double"}),
    ("MatMul", [reals(2, 2, 3), reals(3, 1, 2)], {"axis_a": 2, "axis_b": 2}),
    ("MatMul", [reals(2, 2, 3), reals(1, 2, 4)], {"axis_a": 2, "axis_b": 2, "trans_a": 1, "trans_b": 1}),
    ("BatchMatMul", [reals(2, 1, 3, 2), reals(2, 1, 3, 1)], {"trans_a": 1}),
    ("ReduceFrontSum", [reals(2, 3)], {"num_reduce_dim": 2}),
    ("ReduceBackSum", [reals(2, 3)], {"num_reduce_dim": 0}),
    ("ReduceFrontMean", [reals(3, 2), ints(0, 2)], {}),
    ("ReduceBackMean", [reals(2, 1, 3), ints(3, 1)], {}),
    ("Log", [reals(3)], {}),
    ("Pow", [reals(2, 3), reals(2, 3) - 2], {}),
    ("Pow", [reals(2, 3), reals(3)], {"broadcast": 1}),
    ("LayerNorm", [reals(2, 2, 3)], {"axis": -1, "epsilon": 0.1}),
    ("LayerNorm", [reals(2, 2, 2), reals(2, 2), reals(2, 2)], {"elementwise_affine": 1}),
    ("ElementwiseLinear", [reals(2, 3), reals(3), reals(3)], {}),
]


def definition(kind, inputs, **arguments):
    outputs = [f"out{position}" for position in range(OUTPUT_COUNTS.get(kind, 1))]
    return core.CreateOperator(kind, [f"in{position}" for position in range(len(inputs))], outputs, **arguments)


@pytest.mark.parametrize(("kind", "inputs", "arguments"), GRADIENTS)
def test_gradients_and_inferred_shapes(device, kind, inputs, arguments):
    op = definition(kind, inputs, **arguments)
    for position in (i for i, value in enumerate(inputs) if value.dtype.kind == "f"):
        assert GradientChecker(1e-5, 1e-5).CheckSimple(op, inputs, position, [0], ensure_outputs_are_inferred=True)[0]


@pytest.mark.parametrize("kind", ["ResizeLike", "CopyOnDeviceLike"])
def test_only_the_first_input_has_a_gradient(device, kind):
    inputs = [reals(2, 3), reals(6)]
    op = definition(kind, inputs)
    assert GradientChecker(1e-5, 1e-5).CheckSimple(op, inputs, 0, [0], ensure_outputs_are_inferred=True)[0]
    assert core.GradientRegistry.GetGradientForOp(op, ["slope"])[1] == ["in0_grad", None]


@pytest.mark.parametrize(("kind", "inputs", "arguments"), [each for each in GRADIENTS if each[0] != "Alias"])
def test_an_output_shares_no_memory_with_an_input(device, kind, inputs, arguments):
    result, *_ = run_operator(kind, inputs, OUTPUT_COUNTS.get(kind, 1), **arguments)
    workspace.RunOperatorOnce(core.CreateOperator("Negative", "out0", "out0"))
    np.testing.assert_array_equal(workspace.FetchBlob("out0"), -result)
    for position, value in enumerate(inputs):
        np.testing.assert_array_equal(workspace.FetchBlob(f"in{position}"), value)


def test_shapes_change_in_place_run_after_run(device):
    workspace.FeedBlob("x", x := reals(2, 3))
    net = core.Net("in_place")
    y = net.Sqr("x", "y")
    net.ExpandDims(y, y, dims=[0, 3])
    net.Squeeze(y, y, dims=[3])
    net.Reshape(y, [y, "first_shape"], shape=[3, 2])
    net.Reshape(y, [y, "second_shape"], shape=[0, 0])
    gradients = net.AddGradientOperators([y])
    workspace.CreateNet(net)
    workspace.RunNet(net, 2)
    np.testing.assert_allclose(workspace.FetchBlob(y), x.reshape(3, 2) ** 2)
    np.testing.assert_allclose(workspace.FetchBlob(gradients["x"]), 2 * x)


def test_a_part_of_a_shape_gives_a_shape(device):
    workspace.FeedBlob("x", reals(4, 2, 3))
    net = core.Net("shapes")
    net.Shape("x").Slice(starts=[0], ends=[2]).ConstantFill([], "y", input_as_shape=1)
    assert workspace.InferShapesAndTypes([net], {"x": [5, 1, 3]})[0]["y"] == [5, 1]
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob("y").shape == (4, 2)


@pytest.mark.parametrize("drop_states", [False, True])
def test_gru_ignores_the_gates_of_an_ended_sequence(device, drop_states):
    previous, gates = reals(1, 2, 2), reals(1, 2, 6)
    gates[0, 1] = np.nan
    for name, value in {"previous": previous, "gates": gates, "lengths": ints(2, 1)}.items():
        workspace.FeedBlob(name, value)
    workspace.FeedBlob("timestep", ints(1), option_for("cpu"))
    net = core.Net("step")
    state = net.GRUUnit(["previous", "gates", "lengths", "timestep"], "state", drop_states=drop_states)
    gradients = net.AddGradientOperators([state])
    workspace.RunNetOnce(net)
    np.testing.assert_array_equal(workspace.FetchBlob(state)[0, 1], 0 if drop_states else previous[0, 1])
    np.testing.assert_array_equal(workspace.FetchBlob(gradients["previous"])[0, 1], 0 if drop_states else 1)
    np.testing.assert_array_equal(workspace.FetchBlob(gradients["gates"])[0, 1], 0)


def test_the_mask_is_minus_infinity_by_default(device):
    (y,) = run_operator("SequenceMask", [np.ones((2, 2)), ints(1, 2)], mode="sequence")
    assert y.tolist() == [[1, -np.inf], [1, 1]]


@pytest.mark.parametrize("kind", ["ReduceFrontSum", "ReduceBackSum", "ReduceFrontMean", "ReduceBackMean"])
def test_a_length_of_zero_reduces_to_zero(device, kind):
    (y,) = run_operator(kind, [np.array([[np.nan, 3], [3, np.nan]]), ints(0, 1)])
    assert y.tolist() == [0, 3]


def test_zero_gradient_gives_zeros(device):
    workspace.FeedBlob("x", reals(2))
    op = core.CreateOperator("ZeroGradient", "x", [])
    operators, (gradient,) = core.GradientRegistry.GetGradientForOp(op, [])
    workspace.RunOperatorsOnce([op, *operators])
    assert workspace.FetchBlob(gradient).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "message"),
    [
        (
            "GRUUnit",
            [reals(3, 2), STEP[1], ints(1, 1, 1), ints(0)],
            {},
            r"state must have shape \[1, 3, 2\], got \[3, 2\]",
        ),
        ("GRUUnit", [STEP[0], reals(1, 3, 8), ints(1, 1, 1), ints(0)], {}, r"gates must have shape .*3 \* width"),
        ("GRUUnit", [STEP[0], STEP[1].astype("f"), ints(1, 1, 1), ints(0)], {}, "but a state is torch.float64"),
        ("GRUUnit", [*STEP, ints(1), ints(0)], {}, r"each of 3 sequences, got shape \[1\]"),
        ("GRUUnit", [*STEP, reals(3), ints(0)], {}, "lengths must be int32 or int64"),
        ("GRUUnit", [*STEP, ints(1, 1, 1), ints(0, 1)], {}, "timestep must have one element"),
        ("GRUUnit", [*STEP, ints(0)], {}, "takes 4 inputs with sequence_lengths=1, got 3"),
        ("ReversePackedSegs", [reals(2, 2, 1), ints(1, 3)], {}, "between 0 and 2, got 3"),
        ("ReversePackedSegs", [reals(2, 2, 1), ints(-1, 2)], {}, "between 0 and 2, got -1"),
        ("ReversePackedSegs", [reals(2, 2, 1), ints(1)], {}, r"lengths must have shape \[2\]"),
        ("ReversePackedSegs", [reals(2, 2), ints(1, 1)], {}, r"\[time, batch, width\]"),
        ("SequenceMask", [reals(2, 2)], {"mode": "diagonal"}, "mode must be one of"),
        ("SequenceMask", [reals(2, 2)], {"mode": "window"}, "takes the window centres as a second input"),
        ("SequenceMask", [reals(2, 2), ints(1, 1)], {"mode": "upper"}, "takes no second input"),
        ("SequenceMask", [reals(2, 2), ints(1)], {"mode": "sequence"}, "2 rows need as many lengths"),
        ("SequenceMask", [reals(2, 2)], {"mode": "lower", "batch": 1}, "batch must come before axis"),
        ("SequenceMask", [reals(2, 2)], {"mode": "lower", "repeat_from_axis": 0}, "must not come before axis"),
        ("Reshape", [reals(2, 3)], {"shape": [4, -1]}, r"cannot reshape \[2, 3\] to \[4, -1\]"),
        ("Reshape", [reals(2, 3)], {"shape": [-1, -1]}, "may have one -1"),
        ("Reshape", [reals(2, 3)], {}, "either as an input or as the shape argument"),
        ("Flatten", [reals(2, 3)], {"axis": 3}, "between 0 and 2, got 3"),
        ("ResizeLike", [reals(2, 3), reals(5)], {}, r"cannot reshape \[2, 3\] to \[5\]"),
        ("ExpandDims", [reals(2)], {"dims": [2]}, "axis 2 is out of range"),
        ("Squeeze", [reals(2, 1)], {"dims": [0]}, "must have size 1"),
        ("Squeeze", [reals(2, 1)], {"dims": [-1]}, "no negative one"),
        ("Transpose", [reals(2, 1)], {"axes": [1, 1]}, "each of 0 to 1 once"),
        ("Transpose", [reals(2, 1)], {"axes": [0]}, "do not fit shape"),
        ("Slice", [reals(4)], {"starts": [3], "ends": [2]}, "cannot slice axis 0, of length 4, from 3 to 2"),
        ("Slice", [reals(4)], {"starts": [0, 0], "ends": [1, 1]}, "one length, at most 1"),
        ("Slice", [reals(4), ints(0)], {}, "both be inputs or both be arguments"),
        ("Tile", [reals(2)], {"tiles": 0, "axis": 0}, "at least 1, got 0"),
        ("Tile", [reals(2), ints(2)], {}, "axis is required"),
        ("TileGradient", [reals(3)], {"tiles": 2, "axis": 0}, "does not hold 2 equal tiles"),
        ("Cast", [reals(2)], {"to": "real"}, "must name one of"),
        ("MatMul", [reals(2, 3), reals(3, 2)], {"trans_b": 1}, r"multiply \[2, 3\] by \[3, 2\] transposed"),
        ("MatMul", [reals(2, 3), reals(3, 2), reals(3)], {}, "cannot reshape the product"),
        ("BatchMatMul", [reals(1, 2, 3), reals(2, 3, 2)], {}, "different batch axes"),
        ("ReduceBackSum", [reals(2, 3)], {"num_reduce_dim": 3}, "between 0 and 2, got 3"),
        ("ReduceBackSum", [reals(2, 3), ints(1, 4)], {}, "between 0 and 3, got 4"),
        ("ReduceFrontSum", [reals(2, 3), ints(1, 1)], {}, "one length for each of 3 results"),
        ("ReduceFrontSum", [reals(2, 3), ints(1)], {"num_reduce_dim": 2}, "num_reduce_dim must be 1"),
        ("ReduceFrontMean", [ints(1, 2)], {}, "needs a floating-point input"),
        ("Pow", [reals(2, 3), reals(3)], {}, "one shape and type"),
        ("Pow", [reals(2), reals(2)], {"exponent": 2.0}, "not both"),
        ("LayerNorm", [reals(2, 3), reals(3), reals(3)], {}, "3 inputs with elementwise_affine=1"),
        ("ElementwiseLinear", [reals(2, 3), reals(3), reals(2)], {}, "the shift must have 3 elements"),
    ],
)
def test_bad_input(device, kind, inputs, arguments, message):
    with pytest.raises(core.OperatorError, match=f"{kind}.*{message}"):
        run_operator(kind, inputs, OUTPUT_COUNTS.get(kind, 1), **arguments)


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "arguments", "message"),
    [
        ("Reshape", ["x"], ["y"], {"shape": [1]}, "needs a second output"),
        ("Cast", ["x"], ["y"], {"to": 1}, "from_type"),
        ("MatMul", ["a", "b", "model"], ["y"], {}, "no gradient with a third input"),
        ("BatchMatMul", ["a", "b"], ["y"], {"broadcast": 1}, "no gradient with broadcast=1"),
        ("Pow", ["x", "y"], ["y"], {}, 'needs input "y"'),
        ("LayerNorm", ["x"], ["result", "y", "deviation"], {}, "mean and deviation have no gradient"),
    ],
)
def test_a_missing_gradient_says_why(kind, inputs, outputs, arguments, message):
    net = core.Net("refused")
    getattr(net, kind)(inputs, outputs, **arguments)
    with pytest.raises(core.OperatorError, match=message):
        net.AddGradientOperators(["y"])
