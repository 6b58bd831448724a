"""Reductions, pointwise losses and typed fills, where tests/recorded does not cover them."""

import numpy as np
import pytest

from c2dropout import core
from c2dropout.testing import GradientChecker
from tests.support import run_operator

X = np.ones((2, 3), np.float32)
SIGMOID = "SigmoidCrossEntropyWithLogits"
BY_AXES = ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2"]


@pytest.mark.parametrize(
    ("kind", "count", "differentiated", "arguments"),
    [
        *((kind, 1, 1, arguments) for kind in BY_AXES for arguments in ({}, {"axes": [0, -1], "keepdims": 0})),
        ("ReduceFrontMax", 1, 1, {}),
        ("ReduceBackMax", 1, 1, {"num_reduce_dim": 2}),
        ("SquaredL2Distance", 2, 2, {}),
        *((SIGMOID, 2, 1, arguments) for arguments in ({}, {"log_D_trick": 1}, {"unjoined_lr_loss": 1})),
    ],
)
def test_gradients_and_inferred_shapes(device, kind, count, differentiated, arguments):
    inputs = list(np.random.default_rng(0).normal(size=(count, 2, 3, 2)))
    op = core.CreateOperator(kind, ["a", "b"][:count], "y", **arguments)
    for position in range(differentiated):
        assert GradientChecker(1e-5, 1e-5).CheckSimple(op, inputs, position, [0], ensure_outputs_are_inferred=True)[0]


@pytest.mark.parametrize("kind", BY_AXES)
def test_a_scalar_reduces_to_itself(device, kind):
    (y,) = run_operator(kind, [np.array(2, np.float32)])
    assert (y.shape, y) == ((), 2)


def test_a_maximum_over_a_length_of_zero_is_zero(device):
    assert run_operator("ReduceBackMax", [-X, np.array([0, 2], np.int32)])[0].tolist() == [0, -1]


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "message"),
    [
        ("ReduceSum", [X], {"axes": [2]}, "axis 2 is out of range for 2 dimensions"),
        ("ReduceMax", [X], {"axes": [1, -1]}, "each axis once"),
        ("ReduceMean", [X.astype(np.int32)], {}, "must be floating-point, got torch.int32"),
        ("ReduceL2Gradient", [X, X, X[:1, :1]], {}, r"the gradient must have shape \[1, 1\]"),
        ("ReduceBackMax", [X, np.array([1, 4])], {}, "lengths must be between 0 and 3, got 4"),
        ("SquaredL2Distance", [X, X[0]], {}, "one shape and type"),
        (SIGMOID, [X, X.astype(np.int32)], {}, "logits and targets must have one shape and type"),
        (SIGMOID, [X, X], {"log_D_trick": 1, "unjoined_lr_loss": 1}, "not both"),
        ("GivenTensorStringFill", [], {"shape": [2], "values": ["a"]}, "needs 2 values, got 1"),
        ("GivenTensorStringFill", [], {"shape": [1], "values": [1]}, "values must be a list of strings"),
        ("GivenTensorByteStringToUInt8Fill", [], {"shape": [2], "values": ["a", "b"]}, "one string, got 2"),
        ("GivenTensorInt16Fill", [], {"shape": [1], "values": [2**20]}, "overflow"),
    ],
)
def test_bad_input(device, kind, inputs, arguments, message):
    with pytest.raises(core.OperatorError, match=message):
        run_operator(kind, inputs, **arguments)


HUNDREDS, FIRST = np.full((3000, 1), 100, np.float16), np.zeros(3000, np.int32)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "expected"),
    [
        ("ReduceFrontMean", [HUNDREDS], {}, 100),
        ("ReduceBackMean", [HUNDREDS.T, np.array([2000])], {}, 100),
        ("ReduceMean", [HUNDREDS], {}, 100),
        ("UnsortedSegmentMean", [HUNDREDS, FIRST], {}, 100),
        ("UnsortedSegmentSum", [HUNDREDS / 100, FIRST], {}, 3000),
        ("SumSqrElements", [HUNDREDS], {"average": 1}, 10_000),
        ("SoftmaxWithLoss", [HUNDREDS.repeat(2, 1), FIRST, HUNDREDS], {"outputs": 2}, np.log(2)),
    ],
)
def test_a_float16_result_does_not_depend_on_its_sum_fitting(device, kind, inputs, arguments, expected):
    y = run_operator(kind, inputs, **arguments)[-1]
    assert (y.dtype, y.item()) == (np.float16, pytest.approx(expected, rel=1e-3))


@pytest.mark.parametrize(
    ("kind", "others", "arguments"),
    [
        *((kind, [], {}) for kind in ("ReduceFrontMean", "ReduceBackMean", "ReduceMean")),
        ("UnsortedSegmentMean", [FIRST[:1]], {}),
        ("LabelCrossEntropy", [FIRST[:1]], {}),
        ("SumSqrElements", [], {"average": 1}),
        ("AveragePool", [], {"kernel": 2}),
    ],
)
def test_integers_are_refused_where_the_result_would_be_cut_short(kind, others, arguments):
    with pytest.raises(core.OperatorError, match="floating-point"):
        run_operator(kind, [np.array([[[1, 2]]]), *others], **arguments)
