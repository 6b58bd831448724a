import errno
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from c2dropout import core, workspace
from c2dropout.files import minidb, tensors
from c2dropout.proto import caffe2_pb2
from tests.files.support import RECORDED, cases, damaged, load, run, save
from tests.support import ROOT, run_python

WHOLE = (RECORDED / "blobs.minidb").read_bytes()


def feed(**values):
    for name, value in values.items():
        workspace.FeedBlob(name, np.array(value))


def tensor_record(**fields):
    return b"x#%0", caffe2_pb2.BlobProto(type="Tensor", tensor=caffe2_pb2.TensorProto(**fields)).SerializeToString()


def test_the_originals_file_loads(device):
    load([], RECORDED / "blobs.minidb", load_all=True)
    assert set(workspace.Blobs()) == {*cases.BLOBS, "mutex"}
    for name, value in cases.BLOBS.items():
        np.testing.assert_array_equal(workspace.FetchBlob(name), value, strict=True)
    assert workspace.fetch_tensor("float32").device.type == device
    load(["float32"], RECORDED / "bfloat16.minidb", keep_device=True)
    np.testing.assert_array_equal(workspace.fetch_tensor("float32").numpy(), cases.BLOBS["float32"], strict=True)


def test_we_write_the_originals_records():
    def parsed(path):
        protos = {key: caffe2_pb2.BlobProto.FromString(value) for key, value in minidb.read(str(path))}
        for proto in protos.values():
            if proto.HasField("tensor"):
                proto.tensor.ClearField("data_format")
        return {key: proto.SerializeToString() for key, proto in protos.items()}

    for name, value in cases.BLOBS.items():
        workspace.FeedBlob(name, value)
    run("CreateMutex", [], "mutex")
    save(workspace.Blobs(), chunk_size=4)
    assert parsed("db") == parsed(RECORDED / "blobs.minidb")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint32, torch.uint64])
def test_dtypes_that_caffe2_lacks_come_back(dtype):
    x = torch.tensor([[1, -1], [3, 2**40]]).to(dtype).T
    workspace.feed_tensor("x", x)
    save("x")
    load("y", source_blob_names=["x"])
    assert (workspace.fetch_tensor("y").dtype, workspace.fetch_tensor("y").tolist()) == (dtype, x.tolist())


def test_a_mask_is_saved_as_bools(device):
    feed(x=np.ones(50, np.float32))
    run("Dropout", "x", ["y", "mask"], is_test=0)
    save("mask")
    load("mask")
    np.testing.assert_array_equal(workspace.FetchBlob("mask"), workspace.FetchBlob("y") != 0, strict=True)


def test_names_and_several_files():
    feed(**{"a/gpu_0/w": 1, "b": 2})
    save(["a/gpu_0/w", "b"], "one", strip_prefix="gpu_0/")
    save("b", "two", blob_name_overrides=["old/c"])
    workspace.ResetWorkspace()
    load([], dbs=["one", "two"], load_all=True, strip_prefix="old/", add_prefix="new/")
    assert dict(workspace.blobs) == {"new/w": 1, "new/b": 2, "new/c": 2}
    feed(kept=7)
    load(["w", "kept"], "one", allow_incomplete=True)
    assert workspace.FetchBlobs(["w", "kept"]) == [1, 7]
    with pytest.raises(core.OperatorError, match="in an earlier file too"):
        load("w", dbs=["one", "./one"])


def test_a_blob_that_an_incomplete_file_lacks_is_absent_until_it_is_written():
    feed(x=1)
    save("x")
    net = core.Net("loading")
    net.Load([], ["x", "late"], db="db", db_type="minidb", allow_incomplete=True)
    net.Copy("x", "copy")
    workspace.CreateNet(net)
    workspace.RunNet(net)
    assert (dict(workspace.blobs), len(workspace.blobs)) == ({"x": 1, "copy": 1}, 2)
    with pytest.raises(RuntimeError, match='no blob "late"'):
        workspace.FetchBlob("late")
    save(workspace.Blobs(), blob_name_overrides=["x", "late"])
    workspace.RunNet(net)
    assert workspace.FetchBlob("late") == 1


def test_checkpoints_go_under_the_root_folder():
    workspace.ResetWorkspace("root")
    net = core.Net("train")
    net.Checkpoint(net.Iter([], "iter"), [], db="/at%03d", db_type="minidb", every=2)
    workspace.CreateNet(net)
    workspace.RunNet(net, 5)
    assert sorted(os.listdir("root")) == ["at002", "at004"]
    load("iter", "at002", absolute_path=False)
    workspace.RunNet(net)
    assert workspace.FetchBlob("iter") == 3


@pytest.mark.parametrize(
    ("operator_type", "arguments", "message"),
    [
        ("Save", {"db_type": "leveldb"}, 'got "leveldb"'),
        ("Save", {"db_type": "leveldb"}, "db_type must be"),
        ("Save", {"db": "nowhere/db"}, "there is no folder"),
        ("Save", {"db": "."}, "not a regular file"),
        ("Save", {"options": b""}, "options is not supported"),
        ("Save", {"blob_name_overrides": ["a", "a"]}, "used for two blobs"),
        ("Save", {"blob_name_overrides": ["a"]}, "1 names for 2 blobs"),
        ("Save", {"blob_name_overrides": ["a", "b#%0"]}, "must not be empty or contain"),
        ("Checkpoint", {"db": "%s"}, "only fields such as"),
        ("Checkpoint", {"every": 0}, "must be positive"),
        ("Checkpoint", {}, "one int64"),
    ],
)
def test_bad_arguments(operator_type, arguments, message):
    feed(x=1.0, y=2)
    with pytest.raises(core.OperatorError, match=message):
        run(operator_type, ["x", "y"], [], **{"db": "db", "db_type": "minidb", **arguments})
    assert os.listdir() == []


def test_a_full_disk_leaves_the_old_file(monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("db").write_bytes(WHOLE)
    feed(x=1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(core.OperatorError, match="unchanged: No space"):
        save("x")
    assert (os.listdir(), Path("db").read_bytes()) == (["db"], WHOLE)


def test_a_process_that_dies_while_writing_leaves_the_old_file(tmp_path):
    Path("db").write_bytes(WHOLE)
    records = "((b'k', bytes(10**5)) if n < 3 else os._exit(0) for n in range(4))"
    script = f"import os; from c2dropout.files import minidb; minidb.write({str(tmp_path / 'db')!r}, {records})"
    run_python("-c", script, cwd=ROOT)
    assert len(os.listdir()) == 2
    assert Path("db").read_bytes() == WHOLE


def test_save_keeps_links_and_permissions():
    Path("real").touch(0o600)
    Path("db").symlink_to("real")
    feed(x=1)
    save("x")
    assert Path("real").stat().st_size > 0
    assert Path("real").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (WHOLE[:-1], "truncated"),
        (WHOLE + b"\x01", "truncated"),
        (struct.pack("<ii", 2**31 - 1, 2**31 - 1), "needs 2147483647 bytes"),
        (struct.pack("<ii", -1, 1), "has lengths -1 and 1"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (WHOLE, 'no blob "x" in "db"'),
        ([(b"x", b"\xff")], "not a serialized BlobProto"),
        ([(b"x", b"\x12\x06pickle")], "'pickle', is not a tensor"),
        ([tensor_record(dims=[2**50], float_data=[1])], "but holds 1"),
        ([tensor_record(dims=[2**50], float_data=[1], segment={"begin": 0, "end": 1})], "only 1 of its"),
        ([tensor_record(dims=[2], float_data=[1], segment={"begin": 0, "end": 1})] * 2, "stored twice"),
        ([tensor_record(dims=[-1, -1], float_data=[1])], "impossible"),
        ([tensor_record(dims=[2], data_type="INT16", byte_data=b"abc")], "odd number of bytes"),
        ([tensor_record(dims=[2], data_type="UINT8", byte_data=b"abc")], "but holds 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_the_cause_and_changes_no_blob(content, message):
    if isinstance(content, list):
        minidb.write("db", [*minidb.read(str(RECORDED / "blobs.minidb")), *content])
    else:
        Path("db").write_bytes(content)
    feed(int32=5, x=6)
    with pytest.raises(core.OperatorError, match=message):
        load(["int32", "x"], load_all=True)
    assert dict(workspace.blobs) == {"int32": 5, "x": 6}


@settings(max_examples=300)
@given(damaged("blobs.minidb"))
def test_a_damaged_file_loads_or_is_refused_whole(content):
    workspace.ResetWorkspace()
    Path("db").write_bytes(content)
    try:
        load([], load_all=True)
    except core.OperatorError as error:
        assert isinstance(error.__cause__, ValueError)
        assert '"db"' in str(error)
        assert workspace.Blobs() == []


SIZES = st.integers(-1, 3) | st.integers(-(2**63), 2**63 - 1)


@settings(max_examples=300)
@given(
    st.builds(
        caffe2_pb2.TensorProto,
        dims=st.lists(SIZES, max_size=3),
        data_type=st.sampled_from(caffe2_pb2.TensorProto.DataType.values()),
        data_format=st.sampled_from([0, 0, 1, 2]),
        int32_data=st.lists(st.integers(-(2**31), 2**31 - 1), max_size=3),
        raw_data=st.binary(max_size=4),
        byte_data=st.binary(max_size=4),
        segment=st.none() | st.fixed_dictionaries({"begin": SIZES, "end": SIZES}),
    )
)
def test_no_tensor_is_larger_than_its_message(proto):
    try:
        array = tensors.decode(proto)
    except ValueError as error:
        assert str(error).startswith(("it ", "its "))
    else:
        assert list(array.shape) == proto.dims
        assert array.size <= proto.ByteSize()
