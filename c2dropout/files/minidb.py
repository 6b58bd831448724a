"""minidb: records one after another, each two little-endian int32 lengths, a key and a value."""

import os
import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from c2dropout.files.atomic import replacing
from c2dropout.files.pointers import refuse_lfs_pointer

Record = tuple[bytes, bytes]

_LENGTHS = struct.Struct("<ii")
_LONGEST = 2**31 - 1


def read(path: str) -> Iterator[Record]:
    if not os.path.exists(path):
        raise FileNotFoundError(f'there is no file "{path}"')
    if not os.path.isfile(path):
        raise ValueError(f'"{path}" is not a regular file, as a minidb is; for an lmdb folder, pass db_type="lmdb"')
    with open(path, "rb") as file:
        refuse_lfs_pointer(file.read(64), f'"{path}"')
        file.seek(0)
        size = os.fstat(file.fileno()).st_size

        def take(count: int) -> bytes:
            start = file.tell()
            if count > size - start or len(data := file.read(count)) < count:
                raise ValueError(
                    f'"{path}" is truncated, or is not a minidb: '
                    f"it needs {count} bytes at offset {start}, but has {size} in all"
                )
            return data

        while (offset := file.tell()) < size:
            key_length, value_length = _LENGTHS.unpack(take(_LENGTHS.size))
            if min(key_length, value_length) <= 0:
                raise ValueError(
                    f'"{path}" is damaged, or is not a minidb: '
                    f"the record at offset {offset} has lengths {key_length} and {value_length}"
                )
            yield take(key_length), take(value_length)


def write(path: str | os.PathLike[str], records: Iterable[Record]) -> None:
    """Replaces the file at `path` with these keys and values, or on any failure leaves it as it was."""
    with replacing(os.fspath(path)) as file:
        for key, value in records:
            append(file, key, value)


def append(file: BinaryIO, key: bytes, value: bytes) -> None:
    if not (0 < len(key) <= _LONGEST and 0 < len(value) <= _LONGEST):
        raise ValueError(f"a minidb's keys and values take 1 to {_LONGEST} bytes, got {len(key)} and {len(value)}")
    file.writelines((_LENGTHS.pack(len(key), len(value)), key, value))
