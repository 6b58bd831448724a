"""core.C.create_db, SerializeBlob and DeserializeBlob. recorded/script_cases.py compares them with the original's."""

from pathlib import Path

import numpy as np
import pytest
import torch

from c2dropout import core, workspace
from c2dropout.files import minidb
from c2dropout.proto import caffe2_pb2
from tests.files.support import cases

Mode = core.C.Mode


def opened(mode, db_type="minidb"):
    return core.C.create_db(db_type, "db", mode)


def test_records_are_readable_while_their_transaction_lives():
    transaction = opened(Mode.new).new_transaction()
    assert not opened(Mode.read).new_cursor().valid()
    transaction.put("é", b"\xff")
    assert list(minidb.read("db")) == [("é".encode(), b"\xff")]
    transaction.put(b"b", "text")
    transaction.commit()
    assert list(minidb.read("db"))[1:] == [(b"b", b"text")]


def put_after_closing():
    transaction = (db := opened(Mode.write)).new_transaction()
    db.close()
    transaction.put("k", "v")


def read_past_the_end():
    (cursor := opened(Mode.read).new_cursor()).next()
    cursor.value()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: opened("w"), "mode must be core.C.Mode"),
        (lambda: opened(Mode.new, "leveldb"), 'must be "minidb" or "lmdb"'),
        (lambda: opened(Mode.new, "leveldb"), 'got "leveldb"'),
        (lambda: core.C.create_db("minidb", "absent", Mode.read), 'no file "absent"'),
        (lambda: opened(Mode.read).new_transaction(), "must be opened with Mode.write"),
        (lambda: opened(Mode.write).new_cursor(), "must be opened with Mode.read"),
        (lambda: opened(Mode.write).new_transaction().put("k", caffe2_pb2.TensorProtos()), "SerializeToString"),
        (lambda: opened(Mode.write).new_transaction().put("k", b""), "take 1 to"),
        (put_after_closing, "has been closed"),
        (read_past_the_end, "past the last record"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_file(mistake, message):
    minidb.write("db", [(b"key", b"value")])
    with pytest.raises((OSError, RuntimeError, TypeError, ValueError), match=message):
        mistake()
    assert list(minidb.read("db")) == [(b"key", b"value")]


@pytest.mark.parametrize("content", [b"Some notes, and no database.", b"\1\0\0\0\1\0\0\0kv\1\0\0\0\2\0\0\0kv"])
def test_nothing_is_appended_to_a_file_that_could_not_be_read_back(content):
    Path("db").write_bytes(content)
    with pytest.raises(ValueError, match="truncated"):
        opened(Mode.write)
    assert Path("db").read_bytes() == content


@pytest.mark.parametrize("name", cases.BLOBS)
def test_a_serialized_blob_comes_back(device, name):
    workspace.FeedBlob("x", cases.BLOBS[name])
    workspace.DeserializeBlob("y", workspace.SerializeBlob("x"))
    np.testing.assert_array_equal(workspace.FetchBlob("y"), cases.BLOBS[name], strict=True)


def test_a_tensor_larger_than_a_chunk_comes_back_to_its_device(device):
    x = torch.arange(1_000_001, device=device)
    workspace.feed_tensor("x", x)
    workspace.DeserializeBlob("y", workspace.SerializeBlob("x"))
    assert torch.equal(workspace.fetch_tensor("y"), x)


def test_blobs_that_cannot_be_serialized_or_deserialized():
    workspace.FeedBlob("x", np.ones(3))
    content = workspace.SerializeBlob("x")
    for bad in (b"", content[:-1], b"\xff"):
        with pytest.raises(ValueError, match='blob "y" cannot be deserialized'):
            workspace.DeserializeBlob("y", bad)
    with pytest.raises(RuntimeError, match='no blob "y"'):
        workspace.SerializeBlob("y")
    workspace.CreateBlob("y")
    with pytest.raises(RuntimeError, match="holds nothing yet"):
        workspace.SerializeBlob("y")
