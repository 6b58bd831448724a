"""Nets in files as people save them, files that are not nets, and `c2dropout check`."""

import codecs
import contextlib
import gzip

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from c2dropout import cli, core, workspace
from c2dropout.core import registry
from c2dropout.core.arguments import MakeArgument
from c2dropout.core.passes.survey import survey
from c2dropout.proto import caffe2_pb2, net_files, read_net
from tests.files.support import RECORDED
from tests.rnn.stacks import Stack
from tests.support import option_for

TEXT = """name: "café # { cuda_gpu_id"
op { input: "x" output: "y" output: "mask" type: "Dropout" engine: "CUDNN"
  arg { name: "ratio" f: 0.25 } arg { name: "is_test" i: 0 }
  device_option { device_type: 1 device_id: 3 } }
op { input: "y" output: "z" type: "Relu" }
"""
NET = text_format.Parse(TEXT, caffe2_pb2.NetDef())
BINARY = NET.SerializeToString()


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "net").write_bytes(content)
        return tmp_path / "net"

    return save


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_as_people_save_it(saved, encoding, ending):
    text = '# Don\'t "edit" {\n' + TEXT.replace("device_id: 3", "cuda_gpu_id: 3  # é\n")
    assert read_net(saved(text.replace("\n", ending).encode(encoding))) == NET


@pytest.mark.parametrize(
    "content",
    [BINARY, b"# caf\xe9\n" + TEXT.encode(), codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), TEXT.encode() + b"\x1a"],
    ids=["binary", "a Latin-1 comment", "big-endian", "an end-of-file mark"],
)
def test_other_forms(saved, content):
    assert read_net(saved(content)) == NET
    assert core.Net(content).Proto().op == NET.op


def nested(depth):
    return b'op { type: "If" arg { n { ' * depth + b"} } } " * depth


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        ((RECORDED / "predictor.minidb").read_bytes(), "is a minidb"),
        (b"\x08\0\0\0\x01\0\0\000eightkeyv", "is a minidb"),
        (BINARY[:-3], "is cut short or damaged"),
        (TEXT.encode()[:-9], "is cut short, or lacks a closing brace"),
        (TEXT.encode("utf-16")[:-9], "starts as UTF-16 text, but is cut short"),
        (TEXT.encode("latin-1"), "is not UTF-8 at line 1"),
        (TEXT.replace("engine", "motor").encode(), r'is not a NetDef in text format \(2:.*no field named "motor"'),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "is a Git LFS pointer"),
        (gzip.compress(BINARY), "gzip"),
        (b"\n<!DOCTYPE html>", "is HTML"),
        (b"\x08\x07\x12\x07pytorch", "is an ONNX model"),
        (b'ir_version: 7 graph { name: "g" }', "is an ONNX model"),
        (b'name: "n" layer { type: "ReLU" }', "is a Caffe 1 model"),
        (b"\x0a\x01n\xa2\x06\x06\x12\x04ReLU", "is a Caffe 1 model"),
        (b"\x0a\x01n\x12\x05\x22\x01r\x28\x12", "is a Caffe 1 model"),
        (nested(2000), "nested more than 100 deep"),
        (b"\x12\xff\xff\xff\xff\x07", "is cut short or damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(saved, content, message):
    with pytest.raises(ValueError, match=message):
        read_net(saved(content))
    for takes_a_net in (core.Net, workspace.CreateNet, workspace.RunNetOnce):
        with pytest.raises(ValueError, match=f"what was given as a net .*{message}"):
            takes_a_net(content)


def test_the_size_is_checked_before_reading(saved, monkeypatch):
    monkeypatch.setattr(net_files, "LARGEST_FILE", 10)
    with pytest.raises(ValueError, match=f"has {len(BINARY)} bytes"):
        read_net(saved(BINARY))


@settings(max_examples=12 * settings.default.max_examples)
@given(content=st.sampled_from([BINARY, TEXT.encode(), TEXT.encode("utf-16")]), data=st.data())
def test_damage_gives_a_report_or_a_message(saved, content, data):
    start = data.draw(st.integers(0, len(content)))
    end = data.draw(st.one_of(st.integers(start, start + 2), st.just(len(content))))
    path = saved(content[:start] + data.draw(st.binary(max_size=3)) + content[end:])
    net = None
    with contextlib.suppress(ValueError):
        net = read_net(path)
    assert (cli.main(["check", str(path)]) == 2) == (net is None)


def checked(capsys, path):
    code = cli.main(["check", str(path)])
    return code, "".join(capsys.readouterr())


def test_check_names_each_engine(saved, capsys):
    net = core.Net("engines")
    for kind, engine, arguments in [("cuda", "CUDNN", {}), ("cpu", "CUDNN", {}), ("cuda", "CUDNN", {"axes": [0]})]:
        net.Dropout("x", 2, is_test=0, ratio=0.1, engine=engine, device_option=option_for(kind), **arguments)
    net.Dropout(["x", "p"], 2, is_test=0, engine="MT19937")
    net.Dropout("x", "y", is_test=1)
    code, report = checked(capsys, saved(net.Proto().SerializeToString()))
    assert code == 0
    assert [line.split('", ', 1)[1] for line in report.splitlines() if line.startswith("  ")] == [
        "ratio 0.1, on cuda: engine CUDNN",
        "ratio 0.1, on cpu: engine DEFAULT",
        "ratio 0.1, on cuda: engine DEFAULT",
        "ratio from a blob, on cpu: engine MT19937",
        "in test mode, on cpu: a copy, which needs no engine",
    ]


def test_check_lists_everything_at_once(saved, capsys):
    net = Stack().net.Proto()
    step = next(each.n for op in net.op for each in op.arg if each.name == "step_net")
    step.op.append(core.CreateOperator("BoxWithNMSLimit", "x", "y"))
    net.op.extend(core.CreateOperator(kind, "x", "y") for kind in ("Int8Conv", "BoxWithNMSLimit", "Add"))
    net.op.append(core.CreateOperator("Dropout", "x", ["y", "m"], is_test=0, ratio=2.0))
    net.op.append(core.CreateOperator("Dropout", "x", ["y", "m"], is_test=0, raito=0.2))
    net.op.append(core.CreateOperator("Relu", "x", "y", device_option=core.DeviceOption(3)))
    code, report = checked(capsys, saved(net.SerializeToString()))
    assert code == 1
    assert report.count("engine DEFAULT") == 2
    for part in [
        "and 1 more: there is no operator BoxWithNMSLimit",
        "no operator Int8Conv",
        "takes 2 inputs",
        "got 2.0",
    ]:
        assert part in report.partition("Not supported:")[2]
    assert "must be CPU (0) or CUDA (1), got 3" in report
    assert "did you mean ratio?" in report.partition("Not supported:")[2]


def assert_check_agrees_with_creation(net):
    workspace.ResetWorkspace()
    problems = list(survey(net).problems)
    try:
        workspace.CreateNet(net, input_blobs=[name for op in net.op for name in op.input])
    except core.OperatorError as error:
        assert len(problems) == 1
        assert problems[0] in str(error)
    else:
        assert problems == []
    return problems


@pytest.mark.filterwarnings("ignore")
def test_check_refuses_just_the_operators_that_creation_refuses():
    refused = 0
    for kind in registry.operator_types():
        schema = registry.entry(kind).schema
        counts = [count if isinstance(count, int) else count[0] for count in (schema.inputs, schema.outputs)]
        inputs, outputs = [f"x{n}" for n in range(counts[0])], [f"y{n}" for n in range(counts[1])]
        for arguments in ({}, *({name: value} for name in schema.arguments for value in (-2, "text"))):
            net = caffe2_pb2.NetDef(op=[core.CreateOperator(kind, inputs, outputs)])
            net.op[0].arg.extend(MakeArgument(*each) for each in arguments.items())
            refused += len(assert_check_agrees_with_creation(net))
    assert refused > 500


def argument(net, name):
    return next(each for op in net.op for each in op.arg if each.name == name)


def as_text(net):
    step = argument(net, "step_net")
    step.s = text_format.MessageToBytes(step.n)
    step.ClearField("n")


def add_to_step(net, *definition, **arguments):
    argument(net, "step_net").n.op.append(core.CreateOperator(*definition, **arguments))


@pytest.mark.parametrize("stored", [lambda net: None, as_text], ids=["message", "text"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda net: argument(net, "link_offset").ints.pop(),
        lambda net: add_to_step(net, "BoxWithNMSLimit", "timestep", "out"),
        lambda net: add_to_step(net, "Save", "timestep", [], db="db", db_type="minidb"),
        lambda net: net.external_output.append("unheard_of"),
    ],
    ids=["links", "operator", "place", "output"],
)
def test_check_refuses_the_recurrent_nets_that_creation_refuses(stored, damage):
    net = Stack(forward_only=True).net.Proto()
    damage(net)
    stored(net)
    assert assert_check_agrees_with_creation(net)


@pytest.mark.parametrize("engine", ["STEPWISE", "LAYERWISE"])
def test_check_needs_neither_the_gpu_nor_the_blobs_of_a_recurrent_net(engine):
    with core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA, 99)):
        net = Stack(use_cudnn=True).net.Proto()
    for op in net.op:
        op.engine = engine if op.type.startswith("RecurrentNetwork") else op.engine
    if engine == "STEPWISE":
        add_to_step(net, "Copy", "only_in_the_workspace", "out")
    found = survey(net)
    assert (found.problems, found.warnings, len(found.dropouts)) == ({}, [], 2)


def test_check_reports_an_operator_in_a_step_net_once():
    add_to_step(net := Stack().net.Proto(), "Scale", "timestep", "out", engine="UNHEARD_OF")
    assert len(survey(net).warnings) == 1
    add_to_step(net, "Scale", "timestep", "other", scael=2.0)
    assert [len(labels) for labels in survey(net).problems.values()] == [1]


def test_check_touches_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = core.Net("files")
    for kind, inputs, outputs in (("CreateDB", [], "reader"), ("Load", [], "x"), ("Save", "x", [])):
        getattr(net, kind)(inputs, outputs, db="db", db_type="minidb")
    net.Print("x", [], to_file=1)
    assert (survey(net.Proto()).problems, list(tmp_path.iterdir())) == ({}, [])


def test_check_of_a_missing_file(tmp_path, capsys):
    code, report = checked(capsys, tmp_path / "absent.pb")
    assert code == 2
    assert "absent.pb" in report
