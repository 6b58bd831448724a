import copy
import gc
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from c2dropout import core, proto, workspace
from c2dropout.proto import caffe2_pb2
from tests.support import ROOT, run_python

FOLDER = Path(caffe2_pb2.__file__).parent
TEXT = 'name: "text" op { type: "ConstantFill" output: "y" arg { name: "value" f: 2 } }'


def test_the_compiled_descriptor_is_up_to_date(tmp_path):
    pytest.importorskip("grpc_tools")
    run_python("-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={tmp_path / 'out'}", "caffe2.proto", cwd=FOLDER)
    assert (tmp_path / "out").read_bytes() == (FOLDER / "caffe2.binpb").read_bytes(), "run `make proto`"


def test_messages_pickle():
    for message in (text_format.Parse(TEXT, caffe2_pb2.NetDef()), caffe2_pb2.TensorProto.Segment(begin=1, end=2)):
        assert pickle.loads(pickle.dumps(message)) == message


def test_another_copy_of_the_proto_can_load_beside_ours_and_its_messages_are_accepted():
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("caffe2.NetDef")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorSet.FromString((FOLDER / "caffe2.binpb").read_bytes()).file[0])
    # All are kept, as a generated module keeps them: protobuf 4.22 crashes on a field whose class was collected.
    classes = message_factory.GetMessageClassesForFiles(["caffe2.proto"], pool)
    foreign = text_format.Parse(TEXT, classes["caffe2.NetDef"]())
    assert not isinstance(foreign, caffe2_pb2.NetDef)
    for form in (foreign, foreign.SerializeToString(), core.Net(foreign)):
        workspace.ResetWorkspace()
        workspace.RunNetOnce(form)
        assert workspace.FetchBlob("y") == 2
    with core.DeviceScope(foreign.device_option):
        assert workspace.RunOperatorOnce(foreign.op[0])


def test_other_things_are_refused():
    with pytest.raises(ValueError, match="not a serialized OperatorDef"):
        workspace.RunOperatorOnce(b"\xff\xff\xff")
    with pytest.raises(TypeError, match="expected a NetDef, got OperatorDef"):
        workspace.RunNetOnce(caffe2_pb2.OperatorDef())


def test_damaged_messages_are_refused_alike_by_every_parser():
    step = b""
    for _ in range(2000):
        step = b"\x12" + bytes([len(step) & 127 | 128, len(step) >> 7]) + step  # As the substep of another.
    with pytest.raises(ValueError, match="not a serialized ExecutionStep"):
        proto.as_message(step, caffe2_pb2.ExecutionStep)
    with pytest.raises(ValueError, match="not a serialized OperatorDef"):
        proto.as_message(b"\x0a\x01\xff\xff", caffe2_pb2.OperatorDef)


def test_fields_that_we_do_not_know_are_kept():
    extra = b"\xda\x3e\x03new"  # Field 1003.
    net = core.Net(text_format.Parse(TEXT, caffe2_pb2.NetDef()).SerializeToString() + extra).Proto()
    for each in (net, proto.copy_of(net), copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert each.SerializeToString().endswith(extra)


def test_a_blob_is_serialized_only_if_it_could_be_read_again(monkeypatch):
    workspace.FeedBlob("x", np.ones(100, np.float32))
    monkeypatch.setattr(proto, "LARGEST_FILE", len(workspace.SerializeBlob("x")))
    workspace.DeserializeBlob("y", workspace.SerializeBlob("x"))
    workspace.FeedBlob("x", np.ones(101, np.float32))
    with pytest.raises(ValueError, match=r'blob "x" cannot be saved: one chunk needs more than \d+ bytes'):
        workspace.SerializeBlob("x")


@pytest.mark.slow
def test_a_blob_beyond_protobufs_limit():
    workspace.FeedBlob("text", bytes(2**31))
    with pytest.raises(ValueError, match='blob "text" needs more than 2147483647 bytes'):
        workspace.SerializeBlob("text")


def test_the_pure_python_back_end():
    """Platforms for which protobuf has no wheel get it."""
    tests = ["tests/proto/test_proto.py", "tests/proto/test_net_files.py", "tests/files/test_frozen.py"]
    options = ["-q", "-m", "not slow", "-k", "not pure_python and not up_to_date"]
    environment = {**os.environ, "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}
    assert " passed" in run_python("-m", "pytest", *options, *tests, cwd=ROOT, env=environment).stdout


def test_the_class_of_every_field_outlives_a_collection():
    gc.collect()
    unseen, seen = [getattr(caffe2_pb2, name)() for name in caffe2_pb2.DESCRIPTOR.message_types_by_name], set()
    while unseen:
        message = unseen.pop()
        assert type(message).__module__ == caffe2_pb2.__name__
        for field in message.DESCRIPTOR.fields:
            if field.message_type and field.full_name not in seen:
                seen.add(field.full_name)
                value = getattr(message, field.name)
                unseen.append(value.add() if hasattr(value, "add") else value)
    assert "caffe2.TensorProto.segment" in seen
