"""Save, Checkpoint, the exporter and create_db write an lmdb that the lmdb package reads."""

import os
import resource
import signal

import numpy as np
import pytest

from c2dropout import brew, core, model_helper, workspace
from c2dropout.files import databases, minidb
from c2dropout.predictor import predictor_exporter
from tests.files.support import load, run, save
from tests.stress.support import in_child
from tests.support import run_python

lmdb = pytest.importorskip("lmdb")
Mode = core.C.Mode
OLD = {b"key": b"value"}


def contents(path="db"):
    with lmdb.open(path, readonly=True, subdir=os.path.isdir(path)) as environment, environment.begin() as reader:
        return dict(reader.cursor())


def test_save_writes_a_minidbs_records_and_load_reads_them():
    workspace.FeedBlob("x", x := np.arange(25, dtype=np.float32))
    save("x", "mini", chunk_size=2)
    save("x", db_type="lmdb", chunk_size=2)
    assert contents() == dict(minidb.read("mini"))
    workspace.ResetWorkspace()
    load("x", db_type="lmdb")  # Chunk 10 comes before chunk 2.
    assert np.array_equal(workspace.FetchBlob("x"), x)


def test_checkpoint_makes_a_folder_for_each_count():
    for count in range(1, 5):
        workspace.FeedBlob("count", np.int64([count]))
        run("Checkpoint", "count", [], db="at_%02d.lmdb", db_type="lmdb", every=2)
    assert {name: os.listdir(name) for name in os.listdir()} == {f"at_0{n}.lmdb": ["data.mdb"] for n in (2, 4)}


def test_an_exported_model_replaces_the_one_that_was_loaded():
    model = model_helper.ModelHelper(name="m")
    brew.fc(model, "x", "y", 3, 2)
    meta = predictor_exporter.PredictorExportMeta(model.net, model.params, ["x"], ["y"], {"x": [1, 3], "y": [1, 2]})
    for _ in range(2):
        workspace.RunNetOnce(model.param_init_net)
        weight = workspace.FetchBlob("y_w")
        predictor_exporter.save_to_db("lmdb", "db", meta)
        workspace.ResetWorkspace()
        predictor_exporter.prepare_prediction_net("db", "lmdb")
        assert np.array_equal(workspace.FetchBlob("y_w"), weight)


@pytest.mark.parametrize("subdir", [True, False])
def test_another_program_may_hold_the_old_one_open(subdir):
    with lmdb.open("db", subdir=subdir) as old:
        for _ in range(2):
            with old.begin(write=True) as writer:
                writer.put(b"key", b"value")
        databases.write("db", "lmdb", [(b"new", b"1")])
        read = f"import lmdb; print(dict(lmdb.open('db', subdir={subdir}).begin().cursor()))"
        assert run_python("-c", read, cwd=os.getcwd()).stdout == "{b'new': b'1'}\n"
        with old.begin() as reader:
            assert dict(reader.cursor()) == OLD


def by_a_kill():
    def records():
        yield b"new", bytes(100_000)
        os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            databases.write("db", "lmdb", records())
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def by_a_full_disk():
    def attempt():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with pytest.raises(OSError, match="which is unchanged"):
            databases.write("db", "lmdb", [(b"new", bytes(100_000))])

    in_child(attempt)


def by_a_long_name():
    workspace.FeedBlob("x" * 600, np.int64([1]))
    with pytest.raises(core.OperatorError, match="keys take 1 to"):
        save("x" * 600, db_type="lmdb")


@pytest.mark.parametrize("fail", [by_a_kill, by_a_full_disk, by_a_long_name])
def test_a_failed_save_changes_nothing_and_the_next_clears_up(fail):
    fail()
    assert not os.path.exists("db")
    databases.write("db", "lmdb", OLD.items())
    fail()
    assert contents() == OLD
    databases.write("db", "lmdb", [])
    assert (os.listdir(), os.listdir("db"), contents()) == (["db"], ["data.mdb"], {})


def test_two_first_saves_at_once():
    def records():
        databases.write("db", "lmdb", [(b"other", b"1")])
        yield from OLD.items()

    databases.write("db", "lmdb", records())
    assert (os.listdir(), contents()) == (["db"], OLD)


def test_create_db_starts_afresh_or_adds():
    for mode, key, expected in ((Mode.write, "a", "a"), (Mode.new, "c", "c"), (Mode.write, "b", "bc")):
        db = core.C.create_db("lmdb", "db", mode)
        transaction = db.new_transaction()
        transaction.put(key, "value")
        if mode is Mode.new:
            transaction.commit()
        del transaction, db
        assert b"".join(contents()) == expected.encode()


@pytest.mark.parametrize("db_type", ["minidb", "lmdb"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_writer_whose_file_is_gone_raises_and_loses_no_record_silently(db_type, is_deleted):
    transaction = core.C.create_db(db_type, "db", Mode.new).new_transaction()
    transaction.put("first", "value")
    if is_deleted:
        os.unlink("db/data.mdb" if db_type == "lmdb" else "db")
    else:
        databases.write("db", db_type, OLD.items())
    for call in (lambda: transaction.put("second", "value"), transaction.commit):
        with pytest.raises(RuntimeError, match='"db" was replaced or deleted'):
            call()


def test_a_file_of_another_kind_is_not_replaced():
    minidb.write("db", OLD.items())
    with pytest.raises(ValueError, match="a file that is not an lmdb"):
        databases.write("db", "lmdb", [])
    assert dict(minidb.read("db")) == OLD
    os.truncate("db", 0)
    databases.write("db", "lmdb", OLD.items())
    assert contents() == OLD
