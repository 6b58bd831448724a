"""A kernel cache that is damaged, read-only, full or contended. None of this needs a GPU."""

import contextlib
import os
import stat
import sys
import warnings
from pathlib import Path

import pytest

from c2dropout._warnings import PerformanceWarning
from c2dropout.kernels.backends.cuda.runtime import cache, compiler
from tests.stress.support import forked, in_child

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs NVRTC and fork")
SOURCE = 'extern "C" __global__ void nothing() {}'
NOBODY = 65534


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("C2DROPOUT_CACHE_DIR", str(tmp_path))
    return tmp_path


def edited(change):
    return lambda entry: entry.write_bytes(change(entry.read_bytes()))


def replaced_by(make):
    return lambda entry: (entry.unlink(), make(entry))


def another_kernel(entry):
    cache.write(b"another", b"kernel")
    (other,) = set(entry.parent.iterdir()) - {entry}
    other.rename(entry)


DAMAGE = {
    "empty": edited(lambda data: b""),
    "truncated": edited(lambda data: data[:-9]),
    "zeros": edited(lambda data: bytes(len(data))),
    "one wrong byte": edited(lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:]),
    "another kernel": another_kernel,
    "a folder": replaced_by(Path.mkdir),
    "a pipe": replaced_by(os.mkfifo),
    "a link to itself": replaced_by(lambda entry: entry.symlink_to(entry)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_compiled_again_once(folder, monkeypatch, damage):
    image, calls, real = compiler.compile_cached(SOURCE, "sm_90"), [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *arguments: calls.append(arguments) or real(*arguments))
    (entry,) = folder.iterdir()
    DAMAGE[damage](entry)
    assert [compiler.compile_cached(SOURCE, "sm_90") for _ in range(2)] == [image, image]
    assert len(calls) == 1 and list(folder.iterdir()) == [entry]


def test_a_folder_with_files_in_an_entrys_place_is_named_and_kept(folder):
    image = compiler.compile_cached(SOURCE, "sm_90")
    (entry,) = folder.iterdir()
    replaced_by(Path.mkdir)(entry)
    (entry / "precious").touch()
    with pytest.warns(PerformanceWarning, match=f"cannot write the kernel cache.*{entry.name}"):
        assert compiler.compile_cached(SOURCE, "sm_90") == image
    assert sorted(folder.rglob("*")) == [entry, entry / "precious"]


def test_a_file_in_the_folders_place_only_warns(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("C2DROPOUT_CACHE_DIR", str(folder / "file" / "below"))
    with pytest.warns(PerformanceWarning, match="cannot write the kernel cache"):
        assert compiler.compile_cached(SOURCE, "sm_90").startswith(b"\x7fELF")


def test_a_user_with_no_home_gets_a_warning_and_no_stray_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    for name in ("C2DROPOUT_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(Path, "expanduser", lambda _, real=Path.expanduser: real(Path("~no such user")))
    with pytest.warns(PerformanceWarning, match="no home folder"):
        cache.write(b"a", b"image")
    assert cache.read(b"a") is None and not list(folder.iterdir())


def read_only(folder):
    folder.chmod(0o555)
    os.chdir(folder)
    os.environ["C2DROPOUT_CACHE_DIR"] = "."
    if os.getuid() == 0:  # Root may write anywhere.
        os.setuid(NOBODY)


def full(folder):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


@pytest.mark.parametrize(("hinder", "reason"), [(read_only, "Permission denied"), (full, "File too large")])
def test_a_cache_that_cannot_be_written_still_serves_and_warns_once(folder, hinder, reason):
    def work():
        os.umask(0o022)
        cache.write(b"old", b"image")
        hinder(folder)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for identity in (b"new", b"newer"):
                cache.write(identity, bytes(50_000))
        return cache.read(b"old"), cache.read(b"new"), [str(each.message) for each in caught]

    old, new, (message,) = in_child(work)
    assert (old, new) == (b"image", None) and reason in message and "C2DROPOUT_CACHE_DIR" in message
    (entry,) = folder.iterdir()
    assert entry.stat().st_mode & stat.S_IROTH


def test_the_least_recently_used_go_and_no_one_elses_files(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 3500)
    abandoned, in_progress = (folder / f".0.{digit * 16}.c2dropout-{'0' * 8}.tmp" for digit in "ab")
    for path in (abandoned, in_progress, foreign := folder / "weights.bin"):
        path.write_bytes(bytes(5000))
    for path in (abandoned, foreign):
        os.utime(path, (0, 0))
    for age, identity in enumerate([b"a", b"b", b"c"]):
        cache.write(identity, bytes(1000))
        os.utime(cache._path_for(identity), (age, age))
    cache.read(b"a")
    cache.write(b"d", bytes(1000))
    assert [each for each in (b"a", b"b", b"c", b"d") if cache.read(each)] == [b"a", b"c", b"d"]
    assert [path.exists() for path in (abandoned, in_progress, foreign)] == [False, True, True]


def test_many_processes_write_read_and_evict_at_once(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 350_000)

    def work():
        hits = 0
        for number in range(100):
            identity = b"%d" % (number % 5)
            cache.write(identity, identity * 100_000)
            found = cache.read(identity)
            assert found in (None, identity * 100_000)
            hits += found is not None
        return hits

    with contextlib.ExitStack() as stack:
        results = [stack.enter_context(forked(work)) for _ in range(8)]
        assert all(result() for result in results)
    cache.write(b"last", bytes(100_000))
    assert {path.suffix for path in folder.iterdir()} == {".bin"}
    assert sum(path.stat().st_size for path in folder.iterdir()) <= cache.LIMIT_BYTES
