"""`core.C`: the handles through which scripts write and read a data set, one record at a time."""

import enum
import os
import weakref
from typing import BinaryIO

from c2dropout.files import databases, minidb

__all__ = ["Mode", "create_db"]


class Mode(enum.Enum):
    read = 0
    write = 1
    """Adds to the records that are there."""
    new = 2


class Cursor:
    def __init__(self, path: str, db_type: str) -> None:
        self._path, self._db_type = path, db_type
        self.seek_to_first()

    def supports_seek(self) -> bool:
        """False: a cursor cannot go to a given key."""
        return False

    def seek_to_first(self) -> None:
        """Moves back to the first record."""
        self._rest = databases.any_records(self._path, self._db_type)
        self.next()

    def next(self) -> None:
        """Moves to the next record, or past the last."""
        self._record = next(self._rest, None)

    def valid(self) -> bool:
        """Whether it is on a record, and not past the last."""
        return self._record is not None

    def key(self) -> bytes:
        """The current record's key."""
        return self._current()[0]

    def value(self) -> bytes:
        """The current record's value."""
        return self._current()[1]

    def _current(self) -> minidb.Record:
        if self._record is None:
            raise RuntimeError(f'the cursor is past the last record of "{self._path}"; ask valid() first')
        return self._record


class Transaction:
    """Each record is in the file once `put` returns, since scripts end a transaction just by dropping it."""

    def __init__(self, db: "DB") -> None:
        self._db = db

    def put(self, key: str | bytes, value: str | bytes) -> None:
        """Appends a record. Neither part may be empty."""
        file = self._db._writer()
        minidb.append(file, _as_bytes(key), _as_bytes(value))
        file.flush()

    def commit(self) -> None:
        """Waits until the records are on the disk."""
        os.fsync(self._db._writer().fileno())


def _as_bytes(part: object) -> bytes:
    if not isinstance(part, str | bytes):
        raise TypeError(
            f"put takes strings or bytes, got {type(part).__name__}; for a message, call SerializeToString()"
        )
    return part.encode() if isinstance(part, str) else part


class DB:
    def __init__(self, db_type: str, path: str, mode: Mode) -> None:
        self._db_type, self._path = db_type, path
        self._closed = False
        self._file: BinaryIO | None = None
        if mode is not Mode.read:
            databases.check_writable(db_type)
            if mode is Mode.write and os.path.exists(path):
                for _ in minidb.read(path):  # Raises for damage, after which new records could never be read.
                    pass
            self._file = open(path, "wb" if mode is Mode.new else "ab")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        else:
            next(databases.any_records(path, db_type), None)  # A wrong path should fail here.

    def _check_open(self, for_writing: bool) -> None:
        if self._closed:
            raise RuntimeError(f'"{self._path}" has been closed')
        if for_writing != (self._file is not None):
            needed = "write or Mode.new" if for_writing else "read"
            raise RuntimeError(f'"{self._path}" must be opened with Mode.{needed} for this')

    def _writer(self) -> BinaryIO:
        self._check_open(for_writing=True)
        assert self._file is not None
        return self._file

    def new_transaction(self) -> Transaction:
        """A handle for adding records. It needs Mode.write or Mode.new."""
        self._check_open(for_writing=True)
        return Transaction(self)

    def new_cursor(self) -> Cursor:
        """A cursor on the first record. It needs Mode.read."""
        self._check_open(for_writing=False)
        return Cursor(self._path, self._db_type)

    def close(self) -> None:
        """Closes the file, after which no transaction or cursor can be started."""
        self._closed = True
        if self._file is not None:
            self._file.close()


def create_db(db_type: str, source: str | os.PathLike[str], mode: Mode) -> DB:
    """Opens a database. A minidb can be read or written, and an lmdb only read."""
    if not isinstance(mode, Mode):
        raise TypeError(f"create_db: mode must be core.C.Mode.read, write or new, got {mode!r}")
    return DB(db_type, os.fspath(source), mode)
