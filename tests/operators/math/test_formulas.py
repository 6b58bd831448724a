"""What the recorded cases cannot show of the operators that are rows of a table."""

import numpy as np
import pytest
import torch

from c2dropout import core, workspace
from tests.support import run_operator


def reals(*shape):
    return np.random.default_rng(shape).uniform(0.1, 0.9, shape).astype(np.float32)


def ints(*items):
    return np.array(items, np.int64)


X, MASK = reals(2, 3), np.array([True, False])


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "message"),
    [
        ("Sin", [ints(1)], {}, "must be floating-point"),
        ("SinGradient", [X, X[0]], {}, "one shape and type"),
        ("Logit", [X], {"eps": 0.5}, "eps must be above 0 and below 0.5"),
        ("HardSigmoid", [X], {"alpah": 0.5}, "did you mean alpha"),
        ("Mod", [ints(1)], {}, "divisor is required"),
        ("Mod", [ints(1)], {"divisor": 0}, "must not be 0"),
        ("Mod", [X], {"divisor": 2}, "must be int32 or int64"),
        ("Mean", [X, X[0]], {}, "one shape and type"),
        ("DotProduct", [X, X[:1]], {}, "one shape and type"),
        ("LpNorm", [X], {"p": 3}, "p must be 1 or 2"),
        ("Normalize", [X], {"axis": 2}, "axis 2 is out of range"),
        ("RowwiseMax", [X], {}, "batch, rows, columns"),
        ("ArgMin", [reals(2, 0)], {}, "has no least value"),
        ("TopK", [X], {"k": 0}, "k must be at least 1"),
        ("TopKGradient", [X, ints([0, 1, 2], [0, 1, 3]), X], {}, "between -1 and 2, got 3"),
        ("Where", [MASK, X, X], {}, r"the condition must have shape \[2, 3\]"),
        ("Conditional", [MASK, X, X[:1]], {}, "the two choices must have one shape"),
        ("BooleanMask", [X.T, MASK], {}, r"the mask must have shape \[3\]"),
        ("OneHot", [ints(3), ints(3)], {}, "between 0 and 2, got 3"),
        ("Range", [ints(0), ints(5), ints(0)], {}, "cannot be 0"),
        ("BatchGather", [X, ints([3], [0])], {"match_outer": 1}, "between -3 and 2, got 3"),
        ("ScatterAssign", [X, ints(2), X[:1]], {}, "between -2 and 1, got 2"),
        ("LengthsSum", [X, ints(1, 2)], {}, "add up to the 2 rows of the data, got 3"),
        ("LengthsSum", [X, ints(3, -1)], {}, "the lengths must be between 0 and .*, got -1"),
        ("UnsortedSegmentSumGradient", [X, ints(2)], {}, "between 0 and 1, got 2"),
        ("RemovePadding", [X, ints(1, 1)], {}, "between 2 and .*, got 1"),
        ("NanCheck", [np.array([[1, np.nan]])], {}, r"element \[0, 1\] is NaN or infinite"),
    ],
)
def test_bad_input_is_named_and_the_device_still_works(device, kind, inputs, arguments, message):
    outputs = 2 if kind == "TopK" else 1
    with pytest.raises(core.OperatorError, match=f"{kind}: .*{message}"):
        run_operator(kind, inputs, outputs, **arguments)
    assert run_operator("Negative", [ints(1)])[0] == -1


def gradient_of_x(kind, output, x=X, others=()):
    net = core.Net("net")
    getattr(net, kind)(["x", *others], output)
    gradients = net.AddGradientOperators([net.Sqr(output, "loss")])
    workspace.FeedBlob("x", x)
    workspace.RunNetOnce(net)
    return workspace.FetchBlob(gradients["x"] if output != "x" else "x_grad")


@pytest.mark.parametrize("kind", ["Rsqrt", "Cbrt", "Reciprocal", "HardSigmoid", "Mean", "NegateGradient"])
def test_a_gradient_from_the_output_is_the_same_in_place(device, kind):
    np.testing.assert_array_equal(gradient_of_x(kind, "x"), gradient_of_x(kind, "y"))


@pytest.mark.parametrize("kind", ["Sin", "Softsign", "Logit", "Normalize", "LpNorm"])
def test_a_gradient_from_an_overwritten_input_is_refused(kind):
    np.testing.assert_array_equal(run_operator(kind, [X], ["in0"]), run_operator(kind, [X]))
    with pytest.raises(Exception, match="which the operator overwrites"):
        gradient_of_x(kind, "x")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_by_autograd_ignore_the_callers_mode(device, mode):
    expected = gradient_of_x("Normalize", "y")
    workspace.ResetWorkspace()
    with mode():
        np.testing.assert_array_equal(gradient_of_x("Normalize", "y"), expected)
    assert not workspace.fetch_tensor("x_grad").requires_grad


@pytest.mark.parametrize("kind", ["Normalize", "NormalizeL1"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_row_of_zeros_is_normalized_to_zeros(device, kind, dtype):
    assert run_operator(kind, [np.array([[0, 0], [0, -3]], dtype)])[0].tolist() == [[0, 0], [0, -1]]


def test_the_gradient_of_masked_rows_has_the_inputs_shape(device):
    workspace.FeedBlob("mask", MASK)
    np.testing.assert_allclose(gradient_of_x("BooleanMask", "y", others=["mask"]), 2 * X * MASK[:, None])


@pytest.mark.parametrize("follows", [False, True])
def test_the_least_integer_modulo_minus_one_is_zero(device, follows):
    assert run_operator("Mod", [ints(-(2**63))], divisor=-1, sign_follow_divisor=follows)[0] == 0


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments"),
    [
        ("Sin", [X], {}),
        ("CosineSimilarity", [X, X], {}),
        ("TopK", [X], {"k": 4}),
        ("Mean", [X, X, X], {}),
        ("FCTransposed", [X, reals(3, 4), reals(4)], {}),
        ("BatchGather", [X, ints([0], [2])], {"match_outer": 1}),
        ("LengthsMean", [X, ints(2, 0, 0)], {}),
        ("NanCheck", [X], {}),
    ],
)
def test_shapes_are_inferred_with_their_gradients(kind, inputs, arguments):
    net, names = core.Net("net"), [f"in{position}" for position in range(len(inputs))]
    getattr(net, kind)(names, ["y", "z"] if kind == "TopK" else "y", **arguments)
    net.AddGradientOperators(["y"])
    for name, value in zip(names, inputs, strict=True):
        workspace.FeedBlob(name, value)
    shapes, _ = workspace.InferShapesAndTypes([net])
    workspace.RunNetOnce(net)
    assert [shapes[name] for name in ("y", "in0_grad")] == [list(workspace.FetchBlob("y").shape), list(X.shape)]
