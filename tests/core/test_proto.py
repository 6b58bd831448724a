import pickle

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from c2dropout import core, workspace
from c2dropout.proto import caffe2_pb2
from tests.support import ROOT, run_python

FOLDER = ROOT / "c2dropout" / "proto"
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
    foreign = text_format.Parse(TEXT, message_factory.GetMessageClass(pool.FindMessageTypeByName("caffe2.NetDef"))())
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
