"""Keeps compiled kernels on disk. Any number of processes may share the folder, and need no locks for it."""

import contextlib
import errno
import hashlib
import os
import re
import secrets
import time
from pathlib import Path

from c2dropout._warnings import warn_once

LIMIT_BYTES = 128 * 2**20
_DRAFT_SECONDS = 3600  # An older draft is one whose writer was killed.
_DIGEST_BYTES = hashlib.sha256().digest_size
_OUR_NAMES = re.compile(r"[0-9a-f]{64}\.(bin|[0-9a-f]{16}\.tmp)")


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
        _replace(path, _digest(path, image) + image)
    except OSError as error:
        obstacle = f", at {error.filename2}" if error.errno == errno.EISDIR else ""
        warn_once(
            f"cannot write the kernel cache in {directory()} ({error.strerror}{obstacle}), so each process compiles "
            "its kernels again; set C2DROPOUT_CACHE_DIR to a writable folder"
        )


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
    try:
        # Not tempfile's: its files are private, and an image is often built by one user and run by another.
        with draft.open("xb") as file:
            file.write(content)
        with contextlib.suppress(OSError):
            path.rmdir()  # An empty folder may be in the way.
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _make_room(folder: Path, needed: int) -> None:
    """Touches only files with our names, since the user chooses the folder. Others may be removing them too."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            if _OUR_NAMES.fullmatch(path.name):
                status = path.lstat()
                if path.suffix == ".bin":
                    entries.append((status.st_mtime, status.st_size, path))
                elif status.st_mtime < time.time() - _DRAFT_SECONDS:
                    path.unlink()
    for _, size, path in sorted(entries, reverse=True):
        needed += size
        if needed > LIMIT_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
