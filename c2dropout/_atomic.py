"""Replaces a file in one step, so that a kill or a full disk leaves the old one whole.

The new content goes into a hidden draft, which its writer keeps locked. So a draft with no lock is a killed writer's.
"""

import contextlib
import fcntl
import os
import re
import secrets
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_NAME_LENGTH = 40
_SECONDS_FOR_OTHER_HOSTS = 3600
"""Some network file systems show a lock only to its own host, so another's draft must also have lain idle so long."""


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `target` if the block ends without an error."""
    _clear_dead_drafts(target)
    with _locked_draft(target) as (draft, file):
        yield file
        file.flush()
        os.fsync(file.fileno())
        draft.replace(target)
    # Syncing the folder makes the new name survive a power cut. Some file systems refuse, and the file is whole anyway.
    with contextlib.suppress(OSError), _opened(target.parent) as folder:
        os.fsync(folder)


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
