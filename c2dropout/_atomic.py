"""Replaces a file in one step, so that a kill or a full disk leaves the old one whole.

The new content goes into a hidden draft, which its writer keeps locked. So a draft with no lock is a killed writer's.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_NAME_LENGTH = 40
_SECONDS_FOR_OTHER_HOSTS = 3600
"""Some network file systems show a lock only to its own host, so another's draft must also have lain idle so long."""


@contextlib.contextmanager
def replacing(target: Path, *, make_folder: bool = False) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `target` if the block ends without an error.

    With `make_folder`, its folder may be absent, and then appears only with the whole file in it.
    """
    new = target.parent if make_folder and not target.parent.exists() else target
    _clear_dead_drafts(new)
    with _locked_draft(new) as (draft, file):
        yield file
        file.flush()
        os.fsync(file.fileno())
        if new == target:
            draft.replace(target)
        else:
            _move_with_folder(draft, target)
    # Syncing the folder makes the new name survive a power cut. Some file systems refuse, and the file is whole anyway.
    for folder in {target.parent, new.parent}:
        with contextlib.suppress(OSError), _opened(folder) as descriptor:
            os.fsync(descriptor)


def _move_with_folder(draft: Path, target: Path) -> None:
    (folder := draft.with_suffix(".folder")).mkdir()
    try:
        inside = draft.rename(folder / target.name)
        try:
            folder.rename(target.parent)
        except OSError:  # Another writer has made the folder.
            inside.replace(target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


@contextlib.contextmanager
def _locked_draft(target: Path) -> Iterator[tuple[Path, BinaryIO]]:
    while True:
        draft = target.with_name(f".{target.name[:_NAME_LENGTH]}.{secrets.token_hex(8)}.c2dropout-{_host()}.tmp")
        try:
            with draft.open("xb") as file:
                with contextlib.suppress(OSError):  # Where there are no locks, no draft is ever taken for dead.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():  # Another writer may have cleared it before it was locked.
                    yield draft, file
                    return
        finally:
            draft.unlink(missing_ok=True)


def _clear_dead_drafts(target: Path) -> None:
    """Those of other names too, since each of a run's checkpoints has its own. It is no error if one must stay."""
    unmarked = re.escape(target.name[:_NAME_LENGTH]) + r"\.[0-9a-f]{16}"  # As version 0.1.0 named them.
    drafts = re.compile(rf"\.(?:.+\.c2dropout-(?P<host>[0-9a-f]{{8}})|{unmarked})\.tmp", re.DOTALL)
    with contextlib.suppress(OSError):
        for found in filter(None, map(drafts.fullmatch, os.listdir(target.parent))):
            with contextlib.suppress(OSError), _opened(draft := target.with_name(found[0])) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                idle = time.time() - os.fstat(descriptor).st_mtime
                if found["host"] in (None, _host()) or idle > _SECONDS_FOR_OTHER_HOSTS:
                    draft.unlink()
