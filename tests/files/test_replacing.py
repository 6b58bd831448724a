"""What a save does to the file that it replaces, and to the drafts of other saves."""

import errno
import fcntl
import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest

from c2dropout import _atomic, core, workspace
from c2dropout.files import minidb
from tests.files.support import load, run, save
from tests.stress.support import in_child

RECORD = (b"key", b"value")
NOBODY = 65534


@pytest.fixture(autouse=True)
def a_blob(in_a_scratch_folder):
    workspace.FeedBlob("x", np.int64([1]))


def killed_while_saving(name):
    def records():
        yield RECORD
        os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            minidb.write(name, records())
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.parametrize(
    "write",
    [
        lambda: save("x"),
        lambda: save("x", "link"),
        lambda: run("Checkpoint", "x", [], db="db", db_type="minidb"),
        lambda: core.C.create_db("minidb", "db", core.C.Mode.new),
    ],
    ids=["Save", "through a link", "Checkpoint", "Mode.new"],
)
def test_a_write_protected_file_stays(write):
    def as_an_ordinary_user():
        if os.getuid() == 0:
            os.seteuid(NOBODY)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            Path("link").symlink_to("db")
            minidb.write("db", [RECORD])
            os.chmod("db", 0o444)
            with pytest.raises((core.OperatorError, PermissionError), match=r"write-protected.*chmod"):
                write()
            kept = list(minidb.read("db")), sorted(os.listdir())
            os.chmod("db", 0o644)
            write()
            return kept, RECORD in minidb.read("db")

    save("x")  # Imports what it needs, while it may read everything.
    assert in_child(as_an_ordinary_user) == (([RECORD], ["db", "link"]), False)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_a_file_keeps_its_owner():
    save("x")
    os.chown("db", NOBODY, NOBODY)
    save("x")
    assert (os.stat("db").st_uid, os.stat("db").st_gid) == (NOBODY, NOBODY)


@pytest.mark.parametrize("name", ["db", "at100", "é" * 100, "a\nb [*]"])
def test_killed_saves_leave_one_draft_until_the_next_save(name):
    for _ in range(3):
        killed_while_saving(name)
        assert len(os.listdir()) == 1
    save("x")
    assert os.listdir() == ["db"]


def test_only_our_drafts_are_cleared():
    others = [".db.tmp", ".db.notes.tmp", "db.0123456789abcdef.tmp", ".other.0123456789abcdef.tmp"]
    for name in [*others, ".db.0123456789abcdef.tmp"]:
        Path(name).touch()
    save("x")
    assert sorted(os.listdir()) == sorted([*others, "db"])


@pytest.mark.parametrize("elsewhere", [in_child, lambda work: work()], ids=["another process", "this process"])
@pytest.mark.parametrize("name", ["db", "other"])
def test_a_save_that_is_under_way_is_left_alone(name, elsewhere):
    def records():
        yield RECORD
        elsewhere(lambda: save("x", name))
        assert Path(name).exists()
        yield RECORD

    minidb.write("db", records())
    assert list(minidb.read("db")) == [RECORD] * 2


def test_a_draft_that_is_cleared_before_it_is_locked_is_made_again(monkeypatch):
    real = fcntl.flock

    def after_another_save(*arguments):
        monkeypatch.setattr(fcntl, "flock", real)
        save("x", "other")
        assert os.listdir() == ["other"]
        real(*arguments)

    monkeypatch.setattr(fcntl, "flock", after_another_save)
    minidb.write("db", [RECORD])
    assert (sorted(os.listdir()), list(minidb.read("db"))) == (["db", "other"], [RECORD])


def test_another_hosts_draft_is_cleared_only_when_it_is_old(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_atomic, "_host", lambda: "0" * 8)
        killed_while_saving("db")
    (draft,) = os.listdir()
    save("x")
    os.utime(draft, (0, 0))
    save("x")
    assert os.listdir() == ["db"]


def test_without_locks_a_save_works_and_clears_nothing(monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    killed_while_saving("db")
    monkeypatch.setattr(fcntl, "flock", unsupported)
    save("x")
    load("x")
    assert len(os.listdir()) == 2


def test_a_path_that_was_meant_as_absolute_gets_the_cure(tmp_path):
    save("x")
    for attempt in (save, load):
        with pytest.raises(core.OperatorError, match="absolute_path=True"):
            attempt("x", str(tmp_path / "db"), absolute_path=False)
