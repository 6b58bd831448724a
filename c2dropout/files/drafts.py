"""Replaces a database's file whole, and keeps its owner and permissions."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from c2dropout._atomic import replacing


@contextlib.contextmanager
def draft_of(path: str | os.PathLike[str], member: str = "") -> Iterator[BinaryIO]:
    """A file that replaces `path`, or the file `member` in that folder. On any failure the old one stays as it was."""
    if not (folder := Path(os.path.realpath(path)).parent).is_dir():
        raise FileNotFoundError(f'cannot write "{path}": there is no folder "{folder}"')
    target = Path(os.path.realpath(Path(path, member)))
    if target.exists() and not target.is_file():
        raise ValueError(f'cannot write "{Path(path, member)}": it exists, and is not a regular file')
    try:
        _check_writable(target)
        with replacing(target, make_folder=bool(member)) as file:
            _copy_access(target, file.fileno())
            yield file
            _check_writable(target)
    except OSError as error:
        raise OSError(error.errno, f'cannot write "{path}", which is unchanged: {error.strerror or error}') from error


def _check_writable(target: Path) -> None:
    """A rename asks only for the folder's permission."""
    if target.exists() and not os.access(target, os.W_OK, effective_ids=True):
        raise PermissionError(errno.EACCES, "it is write-protected; choose another name, or allow it with `chmod u+w`")


def _copy_access(target: Path, draft: int) -> None:
    if target.exists():
        old = target.stat()
        for owner in (-1, old.st_uid):  # Only root may give a file away, but a member of its group may keep that.
            with contextlib.suppress(OSError):
                os.fchown(draft, owner, old.st_gid)
        os.fchmod(draft, stat.S_IMODE(old.st_mode))
