"""utils, net_drawer and dyndep, where tests/recorded does not cover them."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from c2dropout import core, workspace
from c2dropout.compat import dyndep, net_drawer, utils
from c2dropout.proto import caffe2_pb2


@pytest.fixture
def net():
    net = core.Net("small")
    net.Relu("x", "a:0")
    net.Tanh("a:0", "b")
    net.Add(["b", "a:0"], "b")
    return net


@pytest.mark.parametrize("dtype", ["float16", "bool", "int32", ">f4"])
@pytest.mark.parametrize("values", [[[-1.5, 0, 2]], 3, []])
def test_arrays_survive_a_round_trip(dtype, values):
    array = np.array(values).astype(dtype)
    back = utils.Caffe2TensorToNumpyArray(utils.NumpyArrayToCaffe2Tensor(array))
    assert (back.dtype.name, back.shape, back.tolist()) == (array.dtype.name, array.shape, array.tolist())


def test_bad_tensors():
    with pytest.raises(TypeError, match="got complex128"):
        utils.NumpyArrayToCaffe2Tensor(np.array([1j]))
    with pytest.raises(TypeError, match="got STRING"):
        utils.Caffe2TensorToNumpyArray(caffe2_pb2.TensorProto(data_type="STRING"))
    with pytest.raises(ValueError, match=r"1 elements, which do not make shape \[1099511627776\]"):
        utils.Caffe2TensorToNumpyArray(caffe2_pb2.TensorProto(dims=[2**40], float_data=[1]))


def test_both_forms_of_a_caffe_blob():
    old = SimpleNamespace(num=1, channels=2, height=1, width=1, data=[1, 2])
    new = SimpleNamespace(num=0, shape=SimpleNamespace(dim=[2]), data=[1, 2])
    assert [utils.CaffeBlobToNumpyArray(blob).shape for blob in (old, new)] == [(1, 2, 1, 1), (2,)]


def test_messages_are_read_as_text_or_binary(net, tmp_path):
    proto, counters = net.Proto(), {caffe2_pb2.NetDef: lambda found: len(found.op)}
    for form in (str(proto), str(proto).encode(), proto.SerializeToString()):
        assert utils.TryReadProtoWithClass(caffe2_pb2.NetDef, form) == proto
        assert utils.GetContentFromProtoString(form, counters) == 3
    assert [utils.GetContentFromProto(each, counters) for each in (proto, proto.op[0])] == [3, None]
    (tmp_path / "text").write_text(str(proto))
    utils.ConvertProtoToBinary(caffe2_pb2.NetDef, tmp_path / "text", tmp_path / "binary")
    assert (tmp_path / "binary").read_bytes() == proto.SerializeToString()
    with pytest.raises(DecodeError, match="not a binary NetDef, nor the text of one"):
        utils.TryReadProtoWithClass(caffe2_pb2.NetDef, proto.SerializeToString()[:-1])
    with pytest.raises(DecodeError, match="none of NetDef"):
        utils.GetContentFromProtoString("op {", counters)


def test_resetting_a_blob_frees_it():
    workspace.FeedBlob("x", np.ones(3))
    utils.ResetBlobs(["x"])
    assert workspace.GetBlobSizeBytes("x") == 0


def test_drawings(net):
    pytest.importorskip("pydot")

    def edges(graph):
        return [(edge.get_source().strip('"'), edge.get_destination().strip('"')) for edge in graph.get_edges()]

    relu, tanh, add = "Relu (op#0)", "Tanh (op#1)", "Add (op#2)"
    assert edges(net_drawer.GetPydotGraph(net)) == [
        *(("x#0", relu), (relu, "a:0#0"), ("a:0#0", tanh), (tanh, "b#0")),
        *(("b#0", add), ("a:0#0", add), (add, "b#1")),
    ]
    assert edges(net_drawer.GetPydotGraphMinimal(net.Proto())) == [(relu, tanh), (relu, add), (tanh, add)]
    fewest = net_drawer.GetPydotGraphMinimal(net.Proto().op, minimal_dependency=True)
    assert edges(fewest) == [(relu, tanh), (tanh, add)]


def test_drawing_without_pydot_names_the_extra(net, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydot", None)
    with pytest.raises(ModuleNotFoundError, match=r"c2dropout\[drawing\]"):
        net_drawer.GetPydotGraph(net)


def test_dyndep_warns_once_for_each_library(tmp_path):
    with pytest.warns(UserWarning, match="is not loaded") as caught:
        for _ in range(2):
            dyndep.InitOpsLibrary(tmp_path / "ops.so")
    assert len(caught) == 1
    assert str(tmp_path / "ops.so") in dyndep.GetImportedOpsLibraries()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_net_is_read_as_windows_saves_it(net, encoding):
    text = f"{net.Proto()}device_option {{ cuda_gpu_id: 1 }}".replace("\n", "\r\n")
    net.Proto().device_option.device_id = 1
    assert utils.TryReadProtoWithClass(caffe2_pb2.NetDef, text.encode(encoding)) == net.Proto()


def test_gpu_memory_counts_a_blob_only_on_a_gpu(device):
    before = utils.GetGPUMemoryUsageStats()["total"]
    workspace.FeedBlob("x", np.zeros(1 << 18, np.float32))
    stats = utils.GetGPUMemoryUsageStats()
    assert stats["total"] - before == (1 << 20) * (device == "cuda")
    assert stats["max_by_gpu"].sum() == stats["max_total"] >= stats["total"] == stats["total_by_gpu"].sum()
