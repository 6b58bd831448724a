"""Adding operators, engines and gradients, and choosing among engines."""

import runpy

import numpy as np
import pytest
import torch

from c2dropout import core, workspace
from c2dropout.proto import caffe2_pb2
from c2dropout.testing import GradientChecker
from tests.support import ROOT, run_operator, run_python

pytestmark = pytest.mark.usefixtures("scratch_registry")
X = np.array([[1.0, -2.0]], np.float32)


@pytest.fixture
def cube():
    @core.register_operator("ThirdPower", inputs=1, outputs=1)
    def default(op):
        return lambda x: torch.pow(x, 3, out=op.outputs[0].like(x))

    for name in ("A", "B"):
        core.register_engine("ThirdPower", name)(default)
    core.register_engine("ThirdPower", "GPU_ONLY", devices=["cuda"])(default)
    core.register_engine("ThirdPower", "DECLINES")(lambda op: None)


def chosen(engine=None):
    net = core.Net("net")
    net.ThirdPower("x", "y", engine=engine)
    workspace.CreateNet(net, input_blobs=["x"])
    return workspace.engines_used(net)[0].engine


def test_a_users_operator_runs_differentiates_and_infers_shapes(cube):
    @core.register_gradient("ThirdPower")
    def rule(g):
        g.emit("Mul", [g.output_grad(), g.input_value(0)], [g.input_grad()])
        g.emit("Mul", [g.input_grad(), g.input_value(0)], [g.input_grad()])
        g.emit("Scale", [g.input_grad()], [g.input_grad()], scale=3.0)

    assert run_operator("ThirdPower", [X])[0].tolist() == [[1, -8]]
    op = core.CreateOperator("ThirdPower", "x", "y")
    assert GradientChecker(1e-3, 1e-2).CheckSimple(op, [X], 0, [0], ensure_outputs_are_inferred=True)[0]


@pytest.mark.parametrize(
    ("engine", "expected"),
    [(None, "DEFAULT"), ("", "DEFAULT"), ("B,A", "B"), ("GPU_ONLY, DECLINES,CUDNN,A", "A"), ("NNPACK", "DEFAULT")],
)
def test_engine_lists(cube, engine, expected):
    assert chosen(engine) == expected


def test_an_engine_nobody_has_heard_of_warns(cube):
    with pytest.warns(UserWarning, match="engine CUDDN is unknown and skipped; did you mean CUDNN"):
        assert chosen("CUDDN,B") == "B"


def test_preferences_come_after_the_operators_own_engines(cube):
    core.SetGlobalEnginePref({caffe2_pb2.CPU: ["A"], caffe2_pb2.CUDA: ["B"]})
    assert (chosen(), chosen("DECLINES"), chosen("B"), chosen("DEFAULT")) == ("A", "A", "B", "DEFAULT")
    core.SetOpEnginePref("ThirdPower", {caffe2_pb2.CPU: ["B"]})
    assert chosen() == "B"
    core.SetEnginePref({}, {})
    assert chosen() == "DEFAULT"
    core.SetPerOpEnginePref({caffe2_pb2.CPU: {"ThirdPower": ["DECLINES", "A"]}})
    assert chosen() == "A"


def test_the_environment_forces_an_engine(cube, monkeypatch):
    for forced, expected in [("A", "A"), ("DEFAULT", "DEFAULT"), ("CUDNN", "B"), ("DECLINES", "DEFAULT")]:
        monkeypatch.setenv("C2DROPOUT_ENGINE", forced)
        assert chosen("B") == expected
    monkeypatch.setenv("C2DROPOUT_ENGINE", "cudnn")
    with pytest.raises(core.OperatorError, match="C2DROPOUT_ENGINE names no engine: 'cudnn'; did you mean CUDNN"):
        chosen()


def test_every_argument_of_a_listed_operator_has_a_meaning():
    table = runpy.run_path(str(ROOT / "docs" / "operator_table.py"))

    def page():
        return table["page"]("All", table["listed"]())

    assert "| `ratio` | The chance that an element is dropped" in page()
    core.register_operator("Vague", inputs=1, outputs=1, arguments=["beta"])(lambda op: None)
    with pytest.raises(ValueError, match="Vague must say what beta means"):
        page()


def test_asking_for_an_operators_engines():
    assert core.IsOperatorWithEngine("Dropout", "CUDNN") and core.IsOperatorWithEngine("DropoutGrad", "CUDNN")
    assert not core.IsOperatorWithEngine("Relu", "CUDNN")


@pytest.mark.parametrize(
    ("decorator", "message"),
    [
        (lambda: core.register_operator("Relu", inputs=1, outputs=1), "already registered"),
        (lambda: core.register_operator("New", inputs=1, outputs=1, devices="cpu"), "devices must be a list"),
        (lambda: core.register_engine("Dropout", "CUDNN"), "already has engine"),
        (lambda: core.register_engine("Dropout", "A,B"), "without commas"),
        (lambda: core.register_engine("Dropuot", "A"), "did you mean Dropout"),
        (lambda: core.register_gradient("Relu"), "already has a gradient"),
    ],
)
def test_bad_registrations(decorator, message):
    with pytest.raises(ValueError, match=message):
        decorator()(lambda op: None)
    assert not core.IsOperator("New")


@pytest.mark.parametrize("name", ["Sin", "TopK", "RoIAlign"])
def test_a_users_operator_replaces_a_built_in_one_once(name, scratch_registry):
    for kind in (name, f"{name}Gradient"):
        core.register_operator(kind, inputs=1, outputs=1)(lambda op: lambda x: op.outputs[0].set(3 * x))
    core.register_gradient(name)(lambda g: g.emit(f"{name}Gradient", [g.output_grad()], [g.input_grad()]))
    net = core.Net("own")
    net.AddGradientOperators([getattr(net, name)("x", "y")])
    workspace.FeedBlob("x", np.float32(2))
    workspace.RunNetOnce(net)
    assert workspace.FetchBlobs(["y", "x_grad"]) == [6, 3]
    with pytest.raises(ValueError, match="already registered"):
        core.register_operator(name, inputs=1, outputs=1)(lambda op: None)


def test_operators_load_at_the_first_look_up():
    run_python(
        "-c",
        "import sys, c2dropout; assert 'torch' not in sys.modules\n"
        "from c2dropout import brew, core, workspace; assert 'c2dropout.operators' not in sys.modules\n"
        "assert core.IsOperator('Dropout')",
    )
