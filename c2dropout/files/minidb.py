"""minidb: records one after another, each two little-endian int32 lengths, a key and a value."""

import os
import struct
import weakref
from collections.abc import Iterable, Iterator

from c2dropout.files.drafts import draft_of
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
    with draft_of(path) as file:
        for key, value in records:
            file.writelines((_lengths(key, value), key, value))


class Appender:
    def __init__(self, path: str) -> None:
        for _ in read(path) if os.path.exists(path) else ():  # Raises for damage, which would hide new records.
            pass
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        self.fileno = self._file.fileno
        self.close = weakref.finalize(self, self._file.close)

    def put(self, key: bytes, value: bytes) -> None:
        """Adds a whole record, or nothing: after part of one, no later record could be read."""
        rest, end = memoryview(b"".join((_lengths(key, value), key, value))), self._file.seek(0, os.SEEK_END)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except BaseException:
            self._file.truncate(end)
            raise

    def sync(self) -> None:
        os.fsync(self._file.fileno())


def _lengths(key: bytes, value: bytes) -> bytes:
    if not (0 < len(key) <= _LONGEST and 0 < len(value) <= _LONGEST):
        raise ValueError(f"a minidb's keys and values take 1 to {_LONGEST} bytes, got {len(key)} and {len(value)}")
    return _LENGTHS.pack(len(key), len(value))
