"""A reader stays with the file that it opened, and opens any sound lmdb."""

import gc
import os
import random
import resource
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from c2dropout import core, workspace
from c2dropout.files import lmdb_folder, minidb
from c2dropout.files.open_files import Database
from c2dropout.proto import caffe2_pb2
from tests.files.support import load, run, save
from tests.stress.support import in_child
from tests.support import run_python

Mode = core.C.Mode


@pytest.fixture(params=["minidb", "lmdb"])
def db_type(request):
    yield request.param
    workspace.ResetWorkspace()
    gc.collect()


def write(path, db_type, first):
    Path(path).parent.mkdir(exist_ok=True)
    examples = [caffe2_pb2.TensorProtos(protos=[{"data_type": "INT32", "int32_data": [first + n]}]) for n in range(3)]
    records = [(b"%d" % n, example.SerializeToString()) for n, example in enumerate(examples)]
    if db_type == "minidb":
        return minidb.write(path, records)
    with pytest.importorskip("lmdb").open(path) as environment, environment.begin(write=True) as transaction:
        transaction.cursor().putmulti(records)


def labels(count, reader="reader"):
    run("TensorProtosDBInput", reader, "label", batch_size=count)
    return workspace.FetchBlob("label").tolist()


def delete():
    (shutil.rmtree if os.path.isdir("data") else os.remove)("data")


def replace():
    inside = "/data.mdb" if os.path.isdir("data") else ""
    os.replace(f"../test/data{inside}", f"data{inside}")


MOVES = {
    "chdir": lambda: os.chdir("../test"),
    "rename": lambda: os.rename("data", "old"),
    "rename and replace": lambda: (os.rename("data", "old"), os.rename("../test/data", "data")),
    "rename the folder": lambda: os.rename("../train", "../moved"),
}
CHANGES = {**MOVES, "replace": replace, "delete": delete}


@pytest.fixture
def reader(db_type):
    write("train/data", db_type, 0)
    write("test/data", db_type, 10)
    os.chdir("train")
    run("CreateDB", [], "reader", db="data", db_type=db_type)


@pytest.mark.parametrize("before", [0, 1])
@pytest.mark.parametrize("change", CHANGES)
def test_a_reader_keeps_its_file_in_parent_and_child(reader, change, before):
    if before:
        labels(before)
    CHANGES[change]()
    expected = [(before + n) % 3 for n in range(7)]
    assert in_child(lambda: labels(7)) == expected
    assert labels(7) == expected


@pytest.mark.parametrize("change", CHANGES)
def test_a_cursor_keeps_its_file(reader, db_type, change):
    db = core.C.create_db(db_type, "data", Mode.read)
    first = (cursor := db.new_cursor()).value()
    CHANGES[change]()
    cursor.next()
    cursor.seek_to_first()
    assert cursor.value() == db.new_cursor().value() == first


def test_a_new_reader_gets_the_new_file(reader, db_type):
    replace()
    run("CreateDB", [], "second", db="data", db_type=db_type)
    assert (labels(1), labels(1, "second")) == ([0], [10])


@pytest.mark.parametrize("move", MOVES)
def test_a_saved_reader_finds_its_file(reader, move, tmp_path):
    labels(1)
    MOVES[move]()
    save("reader", str(tmp_path / "saved"), absolute_path=True)
    workspace.ResetWorkspace()
    os.chdir(tmp_path / "test")
    load("reader", tmp_path / "saved")
    shutil.rmtree(tmp_path / ("moved" if move == "rename the folder" else "train"))
    assert labels(3) == [1, 2, 0]


def test_a_saved_reader_moves_with_its_project(reader):
    labels(2)
    save("reader")
    workspace.ResetWorkspace()
    os.rename("../train", "../elsewhere")
    load("reader")
    assert labels(2) == [2, 0]


def test_weights_load_beside_a_reader_whose_file_is_gone(reader, db_type):
    labels(1)
    delete()
    workspace.FeedBlob("w", np.array(3))
    for _ in range(2):
        save(["reader", "w"])
        workspace.ResetWorkspace()
        load([], load_all=True)
    assert workspace.FetchBlob("w") == 3
    with pytest.raises(core.OperatorError, match='no file "data'):
        labels(1)
    write("data", db_type, 20)
    assert labels(1) == [21]


def test_load_reads_through_a_readers_own_file():
    for value in (1, 2):
        workspace.FeedBlob("w", np.array(value))
        save("w")
        if value == 1:
            run("CreateDB", [], "reader", db="db", db_type="minidb")
    run("Load", "reader", "w")
    assert workspace.FetchBlob("w") == 1


def test_readers_close_their_files(reader, db_type):
    before = len(os.listdir("/dev/fd"))
    for _ in range(20):
        run("CreateDB", [], "reader", db="data", db_type=db_type)
        labels(1)
    assert len(os.listdir("/dev/fd")) <= before


def test_mode_new_leaves_the_old_records_to_their_readers():
    write("data", "minidb", 0)
    run("CreateDB", [], "reader", db="data", db_type="minidb")
    core.C.create_db("minidb", "data", Mode.new).new_transaction().put("key", "value")
    assert (labels(4), list(minidb.read("data"))) == ([0, 1, 2, 0], [(b"key", b"value")])


def test_a_put_that_fails_halfway_leaves_a_sound_file():
    def fill_the_disk():
        transaction = core.C.create_db("minidb", "data", Mode.new).new_transaction()
        transaction.put("a", "1")
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with pytest.raises(OSError, match="too large"):
            transaction.put("b", bytes(200))
        transaction.put("c", "3")
        return True

    assert in_child(fill_the_disk)
    assert list(minidb.read("data")) == [(b"a", b"1"), (b"c", b"3")]


def all_records(path):
    cursor, found = core.C.create_db("lmdb", path, Mode.read).new_cursor(), {}
    while cursor.valid():
        found[cursor.key()] = cursor.value()
        cursor.next()
    return found


def churn(environment, draws, batches, most):
    for batch in range(batches):
        with environment.begin(write=True) as transaction:
            keys = [b"%04d%04d" % (batch, n) for n in range(draws.randrange(2, most))]
            for key in keys:
                transaction.put(key, draws.randbytes(draws.choice([500, 2500, 10_000])))
            for key in keys[draws.randrange(1, len(keys)) :]:
                transaction.delete(key)


@pytest.fixture(params=[{}, {"lib_version": 1}], ids=["0.9", "1.0"])
def new_lmdb(request):
    lmdb = pytest.importorskip("lmdb", minversion="3" if request.param else None)

    def new():
        shutil.rmtree("data", ignore_errors=True)
        return lmdb.open("data", map_size=1 << 30, sync=False, **request.param)

    return new


def test_every_free_page_of_an_lmdb_is_found(new_lmdb):
    # An open transaction keeps freed pages from being used again, so that their list grows.
    with new_lmdb() as environment, environment.begin():
        churn(environment, random.Random(0), 150, 6)
        for change in (lambda writer: writer.put(b"large", bytes(1 << 25)), lambda writer: writer.delete(b"large")):
            with environment.begin(write=True) as writer:
                change(writer)
        counts, last = environment.stat(), environment.info()["last_pgno"]
    file = Database("data/data.mdb")
    header = file.read(0, 32).index(struct.pack("=I", 0xBEEFC0DE))
    start = max((header, counts["psize"] + header), key=lambda at: lmdb_folder._meta(file, at).transaction)
    of_the_list = struct.unpack("=3Q", file.read(start + 32, 24))  # Its branch, leaf and overflow pages.
    assert all(of_the_list)
    used = 2 + sum(of_the_list) + sum(counts[f"{kind}_pages"] for kind in ("branch", "leaf", "overflow"))
    free = set(lmdb_folder._free_pages(file, header, lmdb_folder._meta(file, start)))
    assert (len(free) + used, max(free) <= last) == (last + 1, True)


@pytest.mark.parametrize("most", [60, 900])
def test_an_lmdb_opens_just_if_it_has_all_its_data(new_lmdb, most):
    for seed in range(100):
        with new_lmdb() as environment:
            churn(environment, random.Random(seed), 4, most)
            with environment.begin() as transaction:
                records = dict(transaction.cursor())
            unwritten = (
                environment.info()["last_pgno"] + 1 - os.path.getsize("data/data.mdb") // environment.stat()["psize"]
            )
        assert all_records("data") == records
        if unwritten > 0:
            break
    assert unwritten > 0

    def cut_shorter_and_shorter():
        size, refused = os.path.getsize("data/data.mdb"), 0
        for kept in [*range(size - 1, size - 20_000, -3000), *range(size - 20_000, 0, -size // 20), 5000, 100, 0]:
            os.truncate("data/data.mdb", min(kept, os.path.getsize("data/data.mdb")))
            try:
                assert all_records("data") == records
            except ValueError as error:
                assert "truncated" in str(error)
                refused += 1
        return refused

    assert in_child(cut_shorter_and_shorter) > 15


def test_an_lmdb_that_is_one_file():
    with pytest.importorskip("lmdb").open("one", subdir=False) as environment, environment.begin(write=True) as writer:
        writer.put(b"key", b"value")
    assert all_records("one") == {b"key": b"value"}


@pytest.mark.parametrize("db_type", ["lmdb"], indirect=True)
@pytest.mark.parametrize("before", [0, 1])
def test_an_lmdb_that_is_cut_under_its_reader(reader, before):
    def read_after_the_cut():
        if before:
            labels(before)
        os.truncate("data/data.mdb", 0)
        for _ in range(2):
            with pytest.raises(core.OperatorError, match="truncated"):
                labels(1)
        return True

    assert in_child(read_after_the_cut)


@pytest.mark.parametrize("db_type", ["lmdb"], indirect=True)
def test_an_lmdb_that_is_written_under_its_reader(reader):
    labels(1)
    run_python("-c", "import lmdb\nwith lmdb.open('data').begin(write=True) as writer: writer.delete(b'2')")
    with pytest.raises(core.OperatorError, match="changed or truncated while it was being read"):
        labels(1)
