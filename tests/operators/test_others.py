"""The operators other than dropout, where tests/recorded does not cover them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from c2dropout import core, workspace
from c2dropout.testing import GradientChecker
from tests.support import option_for, run_operator


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def ints(*values):
    return np.array(values, np.int32)


GRADIENTS = {
    "FC": lambda r, n, m: ([r(n, m), r(2, m), r(2)], {}),
    "Relu": lambda r, n, m: ([r(n, m)], {}),
    "Tanh": lambda r, n, m: ([r(n, m)], {}),
    "Gelu": lambda r, n, m: ([r(n, m)], {"fast_gelu": n % 2}),
    "Exp": lambda r, n, m: ([r(n, m)], {}),
    "Sqrt": lambda r, n, m: ([abs(r(n, m))], {}),
    "Abs": lambda r, n, m: ([r(n, m)], {}),
    "Elu": lambda r, n, m: ([r(n, m)], {"alpha": n - 1.0}),
    "PRelu": lambda r, n, m: ([r(n, m, 2), r(m)], {}),
    "Swish": lambda r, n, m: ([r(n, m)], {}),
    "Sigmoid": lambda r, n, m: ([r(n, m)], {}),
    "Softmax": lambda r, n, m: ([r(n, m, 2)], {}),
    "Sum": lambda r, n, m: ([r(n, m), r(n, m), r(n, m)], {}),
    "Add": lambda r, n, m: ([r(n, m), r(m)], {}),
    "Sub": lambda r, n, m: ([r(n, m), r(n, m)], {}),
    "Div": lambda r, n, m: ([r(n, m), r(n)], {"broadcast": 1, "axis": 0}),
    "Concat": lambda r, n, m: ([r(n, m), r(n, 2)], {}),
    "Split": lambda r, n, m: ([r(n, 2 * m)], {}),
    "Gather": lambda r, n, m: ([r(n, m), ints(0, n - 1, -1)], {}),
    "SoftmaxWithLoss": lambda r, n, m: ([r(n, m), np.arange(n) % m], {"scale": 0.5}),
}
IN_PLACE = {"Relu", "Tanh", "Sigmoid", "Softmax", "Sum", "Add", "Sub", "Div", "Exp", "Sqrt", "Elu"}


@pytest.mark.parametrize("kind", GRADIENTS)
@given(n=st.integers(1, 3), m=st.integers(1, 3), in_place=st.booleans())
def test_gradients(device, kind, n, m, in_place):
    random = np.random.default_rng(n * m)
    inputs, arguments = GRADIENTS[kind](
        lambda *shape: random.uniform(0.3, 1, shape) * random.choice([-1, 1], shape), n, m
    )
    names = [f"in{position}" for position in range(len(inputs))]
    outputs = ["y", "z"] if kind in ("Concat", "Split", "SoftmaxWithLoss") else ["y"]
    op = core.CreateOperator(kind, names, names[:1] if in_place and kind in IN_PLACE else outputs, **arguments)
    with_gradients = {"Split": [0, 1], "SoftmaxWithLoss": [1]}.get(kind, [0])
    for position in (i for i, value in enumerate(inputs) if value.dtype.kind == "f"):
        checker = GradientChecker(1e-5, 1e-5)
        assert checker.CheckSimple(op, inputs, position, with_gradients, ensure_outputs_are_inferred=True)[0]


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "message"),
    [
        (
            "FC",
            [ones(2, 3), ones(4, 5), ones(4)],
            {},
            r"input \[2, 3\] has 3 features, but the weights \[4, 5\] expect 5",
        ),
        ("FC", [ones(2, 3), ones(4, 3), ones(3)], {}, "bias must have 4 elements"),
        ("FC", [ones(2, 3, dtype="f8"), ones(4, 3), ones(4)], {}, "input is torch.float64, but the weights are"),
        ("FC", [ones(3), ones(4, 3), ones(4)], {}, "axis 1 is out of range for 1 dimensions"),
        ("SoftmaxWithLoss", [ones(2, 3), ints(0, 3)], {}, "labels must be between 0 and 2, got 3"),
        ("SoftmaxWithLoss", [ones(2, 3), ints(-100, 0)], {}, "got -100"),
        ("SoftmaxWithLoss", [ones(300, 3), np.arange(300)], {}, "got 299"),
        ("SoftmaxWithLoss", [ones(2, 3), ints(0)], {}, "one label for each of 2 rows"),
        ("SoftmaxWithLoss", [ones(2, 3), ones(2)], {}, "labels must be int32 or int64"),
        ("LabelCrossEntropy", [ones(2, 3), ints(0, 7)], {}, "got 7"),
        ("Accuracy", [ones(2, 3), ints(0)], {}, "one label for each of 2 rows"),
        ("Accuracy", [ones(2, 3), ones(2)], {}, "labels must be int32 or int64"),
        ("Accuracy", [ones(2, 0), ints(0, 0)], {}, "two dimensions and a class"),
        ("Gather", [ones(2, 3), ints(2)], {}, "indices must be between -2 and 1, got 2"),
        ("Gather", [ones(2, 3), ints(0)], {"match_outer": 1, "axis": 1}, r"shape must start with \[2\]"),
        ("SparseToDense", [ints(5), ones(1, 3), ones(2, 3)], {}, "got 5"),
        ("ScatterWeightedSum", [ones(2, 3), ones(1), ints(9), ones(1, 3), ones(1)], {}, "got 9"),
        ("UnsortedSegmentSum", [ones(1, 3), ints(-1)], {}, "got -1"),
        ("Sum", [ones(2, 3), ones(3)], {}, "one shape and type"),
        ("Add", [ones(2, 3), ones(2)], {"broadcast": 1}, "does not line up"),
        ("Div", [ints(1), ones(1)], {}, "must have one type"),
        ("Add", [ones(2, 3), ones(2)], {"axis": 0}, "need broadcast=1"),
        ("Concat", [ones(2, 3), ones(3, 3)], {}, "differ outside axis 1"),
        ("Split", [ones(2, 3)], {}, "cannot split an axis of length 3 into 2 outputs"),
        ("Relu", [np.array(["a"])], {}, "must be a tensor of numbers"),
        ("ConstantFill", [], {"shape": [-1]}, "no negative size"),
        ("GivenTensorFill", [], {"shape": [2], "values": [1.0]}, "needs 2 values, got 1"),
        ("UniformFill", [], {"min": 2.0}, "min must not exceed max"),
        ("UniformFill", [ones(2), ones(1)], {}, "both as arguments, or both as inputs"),
        ("UniformFill", [ones(2), ones(1), ones(1)], {"max": 2.0}, "both as arguments, or both as inputs"),
        ("UniformFill", [ones(2), ones(2), ones(1)], {}, "a bound must have one element"),
        ("UniformIntFill", [ones(2), ones(1), ones(1)], {}, "a bound must be int32 or int64"),
        ("ConstantFill", [], {"dtype": core.DataType.STRING, "value": 1.0}, "holds one string"),
        *((kind, [ints(1)], {}, "must be floating-point") for kind in ("Exp", "Sqrt", "Abs", "Elu")),
        ("EluGradient", [ones(2), ones(2)], {"alpha": -1.0}, "alpha is negative"),
        ("AbsGradient", [ones(2), ones(3)], {}, "one shape and type"),
        ("PRelu", [ones(2, 3), ones(2)], {}, r"one for each channel of \[2, 3\], got 2"),
        ("PRelu", [ones(2, 3), ints(1)], {}, "must have one type"),
        ("PRelu", [ones(2, 3), ones(1)], {"order": "HWCN"}, "order must be"),
        ("ArgMax", [ones(2, 0)], {}, "has no greatest value"),
        ("ArgMax", [ones(2)], {"axis": 1}, "axis 1 is out of range"),
        ("FC", [ones(2, 3), ones(4, 3), ones(4, dtype="i8")], {}, "the bias is torch.int64; .* write 0.0"),
        ("LearningRate", [np.array([1])], {"base_lr": 1.0, "policy": "stpe"}, "did you mean step"),
        ("LearningRate", [np.array([1])], {"base_lr": 1.0, "policy": "step"}, "argument stepsize is required"),
    ],
)
def test_bad_input_is_named_and_the_device_still_works(device, kind, inputs, arguments, message):
    with pytest.raises(core.OperatorError, match=f"{kind}: .*{message}"):
        run_operator(kind, inputs, 2 if kind in ("SoftmaxWithLoss", "Split") else 1, **arguments)
    assert run_operator("Negative", [ones(1)])[0] == -1


@pytest.mark.parametrize(
    ("kind", "arguments", "mean", "deviation"),
    [
        ("UniformFill", {"min": -1.0, "max": 3.0}, 1, 4 / 12**0.5),
        ("UniformIntFill", {"min": 1, "max": 3}, 2, (2 / 3) ** 0.5),
        ("GaussianFill", {"mean": 2.0, "std": 0.5}, 2, 0.5),
        ("XavierFill", {}, 0, (1 / 60) ** 0.5),
        ("MSRAFill", {}, 0, (2 / 5000) ** 0.5),
    ],
)
@pytest.mark.parametrize("seed", [None, 1])
def test_random_fills(device, kind, arguments, mean, deviation, seed):
    (values,) = run_operator(kind, [], shape=[1000, 12, 5], random_seed=seed, **arguments)
    assert values.mean() == pytest.approx(mean, abs=deviation / 50)
    assert values.std() == pytest.approx(deviation, rel=0.02)


def test_a_seed_gives_each_blob_its_own_values_on_every_device(device):
    here, other = (run_operator("GaussianFill", [], [name], shape=[9], random_seed=1) for name in "ab")
    on_cpu = run_operator("GaussianFill", [], ["a"], shape=[9], device_option=option_for("cpu", 1))
    assert np.array_equal(here, on_cpu)
    assert not np.array_equal(here, other)


def test_an_empty_batch(device):
    net = core.Net("net")
    loss = net.FC(["x", "w", "b"]).Softmax().SoftmaxWithLoss("label", 2)[1]
    net.AddGradientOperators([loss])
    for name, value in {"x": ones(0, 3), "w": ones(2, 3), "b": ones(2), "label": ints()}.items():
        workspace.FeedBlob(name, value)
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob(loss) == 0
    assert workspace.FetchBlob("w_grad").tolist() == [[0] * 3] * 2


@pytest.mark.parametrize("kind", ["Add", "Sub", "Mul", "Div"])
@pytest.mark.parametrize("small", [0, 1])
def test_an_input_that_is_broadcast_cannot_be_written_over(kind, small):
    inputs = [ones(3) if position == small else ones(2, 3) for position in range(2)]
    with pytest.raises(core.OperatorError, match=r"to be written over, an input must have shape \[2, 3\]"):
        run_operator(kind, inputs, [f"in{small}"])


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_the_least_integer_over_minus_one_wraps(device, dtype):
    least = np.iinfo(dtype).min
    assert run_operator("Div", [np.array([least, 6, 7], dtype), np.array([-1, -1, 2], dtype)])[0].tolist() == [
        least,
        -6,
        3,
    ]


def test_iter_without_an_input_starts_from_zero():
    assert [run_operator("Iter", [])[0].tolist() for _ in range(2)] == [[1], [2]]


@pytest.mark.parametrize(("kind", "dtype"), [("UniformFill", np.float32), ("UniformIntFill", np.int32)])
def test_uniform_bounds_from_blobs_may_change(device, kind, dtype):
    net = core.Net("bounded")
    getattr(net, kind)(["shape", "min", "max"], "y", input_as_shape=1)
    workspace.FeedBlob("shape", ints(50, 40))
    workspace.CreateNet(net, input_blobs=["min", "max"])
    for least, most in ((-3, 1), (5, 7)):
        workspace.FeedBlob("min", np.array(least, dtype))
        workspace.FeedBlob("max", np.array([most], dtype), option_for("cpu"))
        workspace.RunNet(net)
        y = workspace.FetchBlob("y")
        assert (y.shape, y.dtype) == ((50, 40), dtype)
        assert least <= y.min() < least + 0.1 and most - 0.1 < y.max() <= most
    net = core.Net("inferred")
    getattr(net, kind)(["x", "min", "max"], "y")
    assert workspace.InferShapesAndTypes([net], {"x": [2, 3], "min": [], "max": [1]})[0]["y"] == [2, 3]


@pytest.mark.parametrize("top_k", [1, 3, 9])
@pytest.mark.parametrize("label", [-1, -(2**40), 3, 2**40])
def test_a_label_that_names_no_class_is_a_miss(device, label, top_k):
    scores = np.array([[1, 1, 1], [0, 1, 2]], np.float32)
    assert run_operator("Accuracy", [scores, np.array([label, 2])], top_k=top_k)[0] == 0.5


def test_nan_scores(device):
    scores = np.array([[1, np.nan, 0]], np.float32)
    assert [run_operator("Accuracy", [scores, ints(label)])[0] for label in range(3)] == [1, 0, 0]
    assert run_operator("ArgMax", [scores])[0].tolist() == [[1]]


def test_copy_takes_strings_and_masks_anew_at_each_run(device):
    net = core.Net("net")
    net.Copy(net.Dropout("x", ["y", "mask"], is_test=0)[1], "mask_copy")
    net.Copy("words", "words_copy")
    workspace.FeedBlob("x", ones(64))
    workspace.CreateNet(net, input_blobs=["words"])
    for word in (b"a", b"b", b"b", None, None):
        if word:
            workspace.FeedBlob("words", np.array([word, b"c"], dtype=object))
        workspace.RunNet(net)
        for name in ("mask", "words"):
            np.testing.assert_array_equal(*workspace.FetchBlobs([name, f"{name}_copy"]))
