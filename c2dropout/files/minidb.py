"""minidb: records one after another, each two little-endian int32 lengths, a key and a value."""

import contextlib
import errno
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from c2dropout._atomic import replacing
from c2dropout.files.open_files import Database, Record

_LENGTHS = struct.Struct("<ii")
_LONGEST = 2**31 - 1


class Minidb(Database):
    def __init__(self, path: str) -> None:
        if not os.path.exists(path):
            raise FileNotFoundError(f'there is no file "{path}"')
        if not os.path.isfile(path):
            raise ValueError(f'"{path}" is not a regular file, as a minidb is; for an lmdb folder, pass db_type="lmdb"')
        super().__init__(path)

    def records(self) -> Iterator[Record]:
        size, offset = self.status().st_size, 0

        def take(count: int) -> bytes:
            nonlocal offset
            if count > size - offset or len(data := self.read(offset, count)) < count:
                raise ValueError(
                    f'"{self.path}" is truncated, or is not a minidb: '
                    f"it needs {count} bytes at offset {offset}, but has {self.status().st_size} in all"
                )
            offset += count
            return data

        while offset < size:
            key_length, value_length = _LENGTHS.unpack(take(_LENGTHS.size))
            if min(key_length, value_length) <= 0:
                raise ValueError(
                    f'"{self.path}" is damaged, or is not a minidb: '
                    f"the record at offset {offset - _LENGTHS.size} has lengths {key_length} and {value_length}"
                )
            yield take(key_length), take(value_length)


def read(path: str) -> Iterator[Record]:
    return Minidb(path).records()


def write(path: str | os.PathLike[str], records: Iterable[Record]) -> None:
    """Replaces the file at `path` with these keys and values, or on any failure leaves it as it was."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f'cannot write "{path}": there is no folder "{target.parent}"')
    if target.exists() and not target.is_file():
        raise ValueError(f'cannot write "{path}": it exists, and is not a regular file')
    try:
        _check_writable(target)
        with replacing(target) as file:
            _copy_access(target, file.fileno())
            for key, value in records:
                file.writelines((_lengths(key, value), key, value))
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


def append(file: BinaryIO, key: bytes, value: bytes) -> None:
    """Adds a whole record to an unbuffered file, or nothing: after part of one, no later record could be read."""
    rest, end = memoryview(b"".join((_lengths(key, value), key, value))), file.seek(0, os.SEEK_END)
    try:
        while rest:
            rest = rest[file.write(rest) :]
    except BaseException:
        file.truncate(end)
        raise


def _lengths(key: bytes, value: bytes) -> bytes:
    if not (0 < len(key) <= _LONGEST and 0 < len(value) <= _LONGEST):
        raise ValueError(f"a minidb's keys and values take 1 to {_LONGEST} bytes, got {len(key)} and {len(value)}")
    return _LENGTHS.pack(len(key), len(value))
