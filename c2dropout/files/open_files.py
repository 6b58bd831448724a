"""A database's file, held open so that nothing which happens to its name affects those who read it."""

import os
import weakref
from collections.abc import Iterator

from c2dropout.proto.net_files import refuse_lfs_pointer

Record = tuple[bytes, bytes]


class Database:
    """It has no file position, so threads and forked children cannot disturb one another."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._first_place = os.path.realpath(path)
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        refuse_lfs_pointer(self.read(0, 128), f'"{path}"')

    def records(self) -> Iterator[Record]:
        """Every record, in order."""
        raise NotImplementedError

    def status(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def read(self, offset: int, count: int) -> bytes:
        """`count` bytes, or fewer where the file ends."""
        data = os.pread(self._file.fileno(), count, offset)
        while len(data) < count and (more := os.pread(self._file.fileno(), count - len(data), offset + len(data))):
            data += more
        return data

    def place(self) -> str:
        """The file's absolute path at present, or the one that it was opened by if it has been deleted."""
        present = os.path.realpath(f"/proc/self/fd/{self._file.fileno()}")
        return present if os.path.isfile(present) else self._first_place
