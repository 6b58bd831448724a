"""Keeps compiled kernels on disk. Any number of processes may share the folder."""

import contextlib
import errno
import hashlib
import os
import re
from pathlib import Path

from c2dropout._atomic import replacing
from c2dropout._warnings import warn_once

LIMIT_BYTES = 128 * 2**20
_DIGEST_BYTES = hashlib.sha256().digest_size
_OUR_NAMES = re.compile(r"[0-9a-f]{64}\.(bin|[0-9a-f]{16}\.tmp)")  # Entries, and the drafts of release 0.1.0.


def directory() -> Path:
    if chosen := os.environ.get("C2DROPOUT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "c2dropout"


def _path_for(identity: bytes) -> Path:
    try:
        return directory().expanduser() / f"{hashlib.sha256(identity).hexdigest()}.bin"
    except RuntimeError:
        raise OSError(errno.ENOENT, "this user has no home folder") from None


def _digest(path: Path, image: bytes) -> bytes:
    """It covers the name, so that a whole entry in another's place counts as damage too."""
    return hashlib.sha256(path.name.encode() + image).digest()


def read(identity: bytes) -> bytes | None:
    """The image that was written for `identity`, unless it is missing or damaged."""
    try:
        path = _path_for(identity)
        entry = path.read_bytes() if path.is_file() else b""
    except OSError:
        return None
    digest, image = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if digest != _digest(path, image):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Marks it as recently used.
    return image


def write(identity: bytes, image: bytes) -> None:
    """Adds an entry, and removes the least recently used to stay within LIMIT_BYTES. A failure only warns."""
    try:
        path = _path_for(identity)
        path.parent.mkdir(parents=True, exist_ok=True)
        _make_room(path.parent, _DIGEST_BYTES + len(image))
        with contextlib.suppress(OSError):
            path.rmdir()  # An empty folder may be in the way.
        with replacing(path) as file:
            file.write(_digest(path, image) + image)
    except OSError as error:
        obstacle = f", at {error.filename2}" if error.errno == errno.EISDIR else ""
        warn_once(
            f"cannot write the kernel cache in {directory()} ({error.strerror}{obstacle}), so each process compiles "
            "its kernels again; set C2DROPOUT_CACHE_DIR to a writable folder"
        )


def _make_room(folder: Path, needed: int) -> None:
    """Touches only files with our names, since the user chooses the folder. Others may be removing them too."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            if _OUR_NAMES.fullmatch(path.name):
                status = path.lstat()
                entries.append((status.st_mtime, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        needed += size
        if needed > LIMIT_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
