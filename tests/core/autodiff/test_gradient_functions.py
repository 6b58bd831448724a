"""Gradients in Caffe2's style, whose functions name their own blobs."""

import numpy as np
import pytest
import torch

from c2dropout import core, workspace
from c2dropout.core import registry
from c2dropout.testing import NetGradientChecker

X = np.linspace(0.5, 1.5, 6, dtype=np.float32).reshape(3, 2)


@pytest.fixture(autouse=True)
def product(scratch_registry, monkeypatch):
    monkeypatch.setattr(registry, "fallback_gradients", {})
    core.register_operator("Product", inputs=2, outputs=1)(lambda op: lambda a, b: op.outputs[0].set(torch.mul(a, b)))

    @core.GradientRegistry.RegisterGradient("Product")
    def gradient(op, g_output):
        names = [f"{name}_grad" for name in op.input]
        pairs = zip(reversed(op.input), names, strict=True)
        return [core.CreateOperator("Mul", [g_output[0], other], name) for other, name in pairs], names


@pytest.mark.parametrize("second", ["x", "w", "h"])
def test_the_terms_of_a_blob_with_several_readers_add_up(second):
    net = core.Net("net")
    net.Product(["x", "w"], "h")
    net.Product([net.Product(["x", second], "p"), "h"], "y")
    NetGradientChecker.Check(net, ["y"], {"x": X, "w": 2 - X}, "x", 1e-2, 1e-2)


def test_a_type_that_is_not_registered_and_a_sparse_gradient():
    core.GradientRegistry.RegisterGradient("Rows")(
        lambda op, g: (core.CreateOperator("Copy", g, "rows"), [core.GradientSlice(op.input[1], "rows"), None])
    )
    forward = [core.CreateOperator("Rows", ["x", "i"], name) for name in "ab"]
    operators, gradients = core.IR(forward).GetBackwardPass({"a": "da", "b": "db"})
    for name, value in {"i": np.array([2]), "da": X[:1], "db": X[1:2]}.items():
        workspace.FeedBlob(name, value)
    workspace.RunOperatorsOnce(operators)
    indices, slices = workspace.FetchBlobs(gradients["x"])
    assert indices.tolist() == [2, 2] and np.array_equal(slices.sum(0), X[:2].sum(0))


def test_a_function_must_name_a_gradient_for_each_input():
    core.GradientRegistry.RegisterGradient("Product")(lambda op, g: ([], [None]))
    with pytest.raises(core.OperatorError, match="must name 2 gradients, got 1"):
        core.GradientRegistry.GetBackwardPass([core.CreateOperator("Product", ["x", "w"], "y")], ["y"])
