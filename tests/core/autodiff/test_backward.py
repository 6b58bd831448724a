"""Gradient generation."""

import numpy as np
import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from c2dropout import core, workspace
from tests.support import option_for

TORCH = {
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Negative": torch.neg,
    "Copy": torch.clone,
    "StopGradient": torch.detach,
    "Sqr": torch.square,
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Sum": lambda *terms: sum(terms),
    "Gather": lambda table, rows: table[rows],
}
ARITY = {"Add": 2, "Sub": 2, "Mul": 2, "Sum": 3}


@settings(max_examples=max(400, settings().max_examples))
@given(st.data())
def test_random_nets_agree_with_autograd_or_are_refused(data):
    """With fan-out, repeated inputs, names written twice, in-place operators and sparse gradients."""
    leaves = {name: torch.randn(3, 2, dtype=torch.float64, requires_grad=True) for name in ("x", "w")}
    values, net, overwrites = {**leaves, "rows": torch.tensor([2, 0, 2])}, core.Net("random"), False
    for name, value in values.items():
        workspace.FeedBlob(name, value)
    for count in range(data.draw(st.integers(1, 8))):
        kind = data.draw(st.sampled_from([*TORCH, "Sum", "Sum"]))
        floats = [name for name in values if name != "rows"]
        inputs = [data.draw(st.sampled_from(floats)) for _ in range(ARITY.get(kind, 1))] + ["rows"] * (kind == "Gather")
        reusable = [name for name in floats if name not in leaves and not (kind == "Gather" and name in inputs)]
        output = data.draw(st.sampled_from([f"b{count}", *reusable]))
        overwrites |= output in values
        values[output] = TORCH[kind](*(values[name] for name in inputs))
        getattr(net, kind)(inputs, output)

    written = sorted(set(values) - {*leaves, "rows"})
    slopes = {
        name: torch.randn(3, 2, dtype=torch.float64)
        for name in data.draw(st.sets(st.sampled_from(written), min_size=1))
    }
    for name, slope in slopes.items():
        workspace.FeedBlob(f"d{name}", slope)
    try:
        gradients = net.AddGradientOperators({name: f"d{name}" for name in sorted(slopes)})
    except core.OperatorError as error:
        if not overwrites or "overwrites" not in str(error):
            raise
        reject()
    workspace.CreateNet(net)
    workspace.RunNet(net, 2)  # The second run shows whether the first damaged anything that was fed.

    loss = sum((values[name] * slope).sum() for name, slope in slopes.items()) + sum(
        0 * x.sum() for x in leaves.values()
    )
    for (name, leaf), expected in zip(leaves.items(), torch.autograd.grad(loss, list(leaves.values())), strict=True):
        found, dense = gradients.get(name), torch.zeros_like(leaf)
        if isinstance(found, core.GradientSlice):
            dense.index_add_(0, *map(workspace.fetch_tensor, found))
        elif found is not None:
            dense = workspace.fetch_tensor(found)
        torch.testing.assert_close(dense, expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda net: net.Dropout(net.Tanh("x", "y"), ["y", "mask"], is_test=0),
            r'Tanh \(operator 0 of net "\w+"\): the gradient needs blob "y" at version 1, but a later Dropout',
        ),
        (
            lambda net: (net.FC(["x", "w", "b"], "y"), net.Relu("x", "x")),
            'needs blob "x" at version 0, but a later Relu',
        ),
        (lambda net: net.Mul(["y", "w"], "y"), 'needs input "y", which the operator overwrites'),
        (lambda net: (net.Gather(["w", "i"], "y"), net.Copy("j", "i")), 'needs blob "i" at version 0'),
        (lambda net: net.Accuracy(["x", "label"], "y"), "Accuracy .* has no gradient"),
        (lambda net: net.Concat(["a", "b"], "y"), "needs a second output"),
        (lambda net: net.FC(["x", "w"], "y"), "takes 3 inputs, got 2"),
    ],
)
def test_what_cannot_be_differentiated_is_named_and_leaves_the_net_alone(build, message):
    net = core.Net("net")
    build(net)
    before = net.Proto().SerializeToString()
    with pytest.raises(core.OperatorError, match=message):
        net.AddGradientOperators(["y"])
    assert net.Proto().SerializeToString() == before


def test_an_unknown_target_suggests_a_name():
    net = core.Net("net")
    net.Relu("x", "loss")
    with pytest.raises(ValueError, match='no operator uses blob "los"; did you mean loss'):
        net.AddGradientOperators(["los"])


def test_skip_leaves_the_first_operators_out():
    net = core.Net("net")
    y = net.Relu("x", "h").Tanh([], "y")
    assert set(net.AddGradientOperators(y, skip=1)) == {"y", "h"}


def test_an_unused_output_of_split_counts_as_zeros():
    net = core.Net("net")
    _, second = net.Split("x", ["a", "b"], axis=0)
    gradient = net.AddGradientOperators([second])["x"]
    workspace.FeedBlob("x", np.zeros(4, np.float32))
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob(gradient).tolist() == [0, 0, 1, 1]


def test_gradient_for_one_operator():
    op = core.CreateOperator("FC", ["x", "w", "b"], "y", engine="CUDNN", axis=2, random_seed=4)
    (made,), gradients = core.GradientRegistry.GetGradientForOp(op, ["dy"])
    assert gradients == ["x_grad", "w_grad", "b_grad"]
    assert (made.type, made.input, made.is_gradient_op) == ("FCGradient", ["x", "w", "dy"], True)
    assert (made.engine, made.arg, made.device_option) == (op.engine, op.arg, op.device_option)


@pytest.mark.parametrize("copy_first", [False, True])
def test_terms_are_added_on_their_own_device(copy_first):
    net = core.Net("net")
    readers = [lambda: net.Relu("w"), lambda: net.CopyCPUToGPU("w", device_option=option_for("cuda"))]
    net.AddGradientOperators([read() for read in readers[:: -1 if copy_first else 1]])
    total = net.Proto().op[-1]
    assert (total.type, total.device_option.device_type) == ("Sum", 0)
