"""Nets in files as people save them, files that are not nets, and `c2dropout check`."""

import codecs
import contextlib
import gzip

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from c2dropout import cli, core
from c2dropout.proto import caffe2_pb2, net_files, read_net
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


def nested(depth):
    return b'op { type: "If" arg { n { ' * depth + b"} } } " * depth


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no operators"),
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
    step.op.append(core.CreateOperator("RoIAlign", "x", "y"))
    net.op.extend(core.CreateOperator(kind, "x", "y") for kind in ("Int8Conv", "RoIAlign", "Add"))
    net.op.append(core.CreateOperator("Dropout", "x", ["y", "m"], is_test=0, ratio=2.0))
    net.op.append(core.CreateOperator("Dropout", "x", ["y", "m"], is_test=0, raito=0.2))
    net.op.append(core.CreateOperator("Relu", "x", "y", device_option=core.DeviceOption(3)))
    code, report = checked(capsys, saved(net.SerializeToString()))
    assert code == 1
    assert report.count("engine DEFAULT") == 3
    for part in ["and 1 more: there is no operator RoIAlign", "no operator Int8Conv", "takes 2 inputs", "got 2.0"]:
        assert part in report.partition("Not supported:")[2]
    assert "must be CPU (0) or CUDA (1), got 3" in report
    assert "did you mean ratio?" in report.partition("Not supported:")[0]


def test_check_of_a_missing_file(tmp_path, capsys):
    code, report = checked(capsys, tmp_path / "absent.pb")
    assert code == 2
    assert "absent.pb" in report
