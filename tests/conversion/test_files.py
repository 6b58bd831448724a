"""ONNX and torch.export files, from the command, from Caffe2's frontend and from torch's own exporters."""

import sys

import numpy as np
import pytest
import torch

from c2dropout import cli, core, model_helper, rnn_cell, to_torch, workspace
from c2dropout.compat.onnx import frontend
from c2dropout.predictor import mobile_exporter
from c2dropout.proto import caffe2_pb2
from tests.conversion.nets import IMAGES, assert_close, convnet, run_net
from tests.conversion.test_recurrent import converted, fed
from tests.rnn.stacks import Stack
from tests.support import run_python

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")]


def run_onnx(model, **inputs):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return [torch.from_numpy(each) for each in session.run(None, {name: x.numpy() for name, x in inputs.items()})]


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """The net, whose two files are in the current folder."""
    monkeypatch.chdir(tmp_path)
    model = convnet()
    model.net.AddExternalOutput("prob")
    init, predict = mobile_exporter.Export(workspace, model.net, model.GetAllParams())
    (tmp_path / "init_net.pb").write_bytes(init.SerializeToString())
    (tmp_path / "predict_net.pb").write_bytes(predict.SerializeToString())
    return model.net


def convert(output, *more):
    return cli.main(["convert", "predict_net.pb", "init_net.pb", "-o", output, *more])


def test_the_command_writes_onnx(saved, capsys):
    assert convert("model.onnx", "--input", "data=1,1,8,8") == 0
    assert "differ" in capsys.readouterr().out
    onnx.checker.check_model(model := onnx.load("model.onnx"))
    assert [each.name for each in (*model.graph.input, *model.graph.output)] == ["data", "prob"]
    x = torch.randn(7, 1, 8, 8)
    assert_close(run_onnx("model.onnx", data=x), run_net(saved, ["prob"], data=x))


def test_the_command_writes_a_program_that_runs_without_us(saved, tmp_path):
    assert convert("model.pt2", "--input", "data=1,1,8,8", "--output-blob", "dropped") == 0
    torch.save((x := torch.randn(7, 1, 8, 8), *run_net(saved, ["dropped"], data=x)), "case.pt")
    code = """
import sys, torch
sys.modules["c2dropout"] = None
module, (x, y) = torch.export.load("model.pt2").module(), torch.load("case.pt")
torch.testing.assert_close([module(x), module(x[:1])], [y, y[:1]])
print("equal")
"""
    assert run_python("-c", code, cwd=tmp_path).stdout == "equal\n"


@pytest.mark.parametrize(
    ("output", "more", "message"),
    [
        ("old.txt", ["--input", "data=1,1,8,8"], "must end in .onnx or .pt2"),
        ("old.pt2", [], '"data" is not among the inputs'),
        ("old.pt2", ["--input", "data=1,3,8,8"], "3 channels"),
        ("missing/old.pt2", ["--input", "data=1,1,8,8"], "exists, got missing/old.pt2"),
        ("old.onnx", ["--input", "data=1,1,8,8"], "`onnx` extra"),
    ],
)
def test_a_failure_names_its_cause_and_keeps_the_old_file(saved, tmp_path, capsys, monkeypatch, output, more, message):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    (old := tmp_path / output.removeprefix("missing/")).write_text("old")
    assert convert(output, *more) == 2
    assert message in capsys.readouterr().err and old.read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 3


def test_a_file_that_differs_from_the_net_is_not_written(scratch_registry, tmp_path, monkeypatch, capsys):
    @core.register_operator("TwoFaced", inputs=1, outputs=1)
    def two_faced(op):
        return lambda x: op.outputs[0].set(x * (1.0 if x.is_meta else 1.01))

    monkeypatch.chdir(tmp_path)
    (net := core.Net("two_faced")).TwoFaced("x", "y")
    (tmp_path / "net.pb").write_bytes(net.Proto().SerializeToString())
    assert cli.main(["convert", "net.pb", "--input", "x=2,3", "-o", "model.pt2"]) == 2
    assert "differs from the net's" in capsys.readouterr().err and not (tmp_path / "model.pt2").exists()


def test_the_frontend_exports_a_recurrent_net_for_any_length():
    stack = Stack(cell=["lstm", "gru"], forward_only=True).create()
    stack.net.AddExternalOutput(stack.output)
    kinds = {torch.float32: onnx.TensorProto.FLOAT, torch.int32: onnx.TensorProto.INT32}
    info = {name: (kinds[x.dtype], x.shape) for name, x in fed(stack.feed(3, 1)).items()}
    model = frontend.caffe2_net_to_onnx_model(stack.net.Proto(), None, info)
    inputs = fed(stack.feed(11, 4))
    assert_close(run_onnx(model.SerializeToString(), **inputs), [converted(stack)(*inputs.values())[0]])


def test_an_output_may_have_an_inputs_name_and_a_random_net_is_refused():
    (net := core.Net("in_place")).Relu("x", "x")
    info = {"x": (onnx.TensorProto.FLOAT, (1, 2))}
    model = frontend.caffe2_net_to_onnx_model(net.Proto(), value_info=info).SerializeToString()
    assert np.array_equal(run_onnx(model, x=torch.tensor([[-1.0, 2.0]]))[0], [[0, 2]])
    net.Dropout("x", ["y", "mask"], always=1)
    with pytest.raises(ValueError, match="always=1"):
        frontend.caffe2_net_to_onnx_model(net.Proto(), value_info=info)


def test_top_k_and_gather_export_with_their_ties():
    net = core.Net("best")
    values, places = net.TopK("x", ["values", "places"], k=2)
    net.AddExternalOutputs(values, places, net.BatchGather(["x", places], "chosen"))
    model = frontend.caffe2_net_to_onnx_model(net.Proto(), value_info={"x": (onnx.TensorProto.FLOAT, (1, 4))})
    x = torch.randint(3, (5, 9), generator=torch.Generator().manual_seed(0)).float()
    assert_close(run_onnx(model.SerializeToString(), x=x), run_net(net, ["values", "places", "chosen"], x=x))


def test_lengths_are_tried_and_an_exporters_failure_is_one_line(tmp_path, capsys):
    (net := core.Net("bags")).LengthsSum(["x", "lengths"], "y")
    (path := tmp_path / "net.pbtxt").write_text(str(net.Proto()))
    command = ["convert", str(path), "--input", "x=7,2", "--input", "lengths=3:int32", "-o"]
    assert cli.main([*command, str(tmp_path / "model.pt2")]) == 0
    assert cli.main([*command, str(tmp_path / "model.onnx")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot be exported as .onnx" in line and "repeat_interleave" in line


def test_a_recurrent_net_for_a_gpu_is_checked_on_the_cpu():
    with core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA, 63)):
        model = model_helper.ModelHelper(name="elsewhere")
        model.net.AddExternalOutput(rnn_cell.LSTM(model, "x", None, None, 2, 2, "lstm")[0])
    info = {"x": (onnx.TensorProto.FLOAT, (3, 1, 2))}
    assert frontend.caffe2_net_to_onnx_model(model.net, model.param_init_net, info).graph.node


@pytest.mark.filterwarnings("ignore:# The axis name")
def test_torchs_own_exporters():
    module, x = to_torch(convnet().net, inputs=IMAGES), torch.randn(5, 1, 8, 8)
    program = torch.export.export(module, (x[:2],), dynamic_shapes={"data": {0: torch.export.Dim("batch")}})
    assert_close(program.module()(x), module(x))

    module = converted(stack := Stack(layers=1, cell="gru", forward_only=True))
    steps, batch = torch.export.Dim("steps"), torch.export.Dim("batch")
    shapes, example = ({0: steps, 1: batch}, {0: batch}, {1: batch}), tuple(fed(stack.feed(3, 2)).values())
    model = torch.onnx.export(module, example, dynamic_shapes=shapes, verbose=False).model_proto.SerializeToString()
    inputs = fed(stack.feed(6, 5))
    assert_close(run_onnx(model, **inputs), module(**inputs))
