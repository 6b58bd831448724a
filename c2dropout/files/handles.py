"""`core.C`: the handles through which scripts write and read a data set, one record at a time."""

import enum
import os

from c2dropout._forks import Guard
from c2dropout.files import databases
from c2dropout.files.open_files import Database, Record

__all__ = ["Mode", "create_db", "registered_dbs"]


class Mode(enum.Enum):
    read = 0
    write = 1
    """Adds to the records that are there."""
    new = 2
    """Puts an empty file in place of any old one, which its readers keep."""


class Cursor:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.seek_to_first()

    def supports_seek(self) -> bool:
        """False: a cursor cannot go to a given key."""
        return False

    def seek_to_first(self) -> None:
        """Moves back to the first record."""
        self._rest = self._database.records()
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

    def _current(self) -> Record:
        if self._record is None:
            raise RuntimeError(f'the cursor is past the last record of "{self._database.path}"; ask valid() first')
        return self._record


class Transaction:
    """Each record is in the file once `put` returns, since scripts end a transaction just by dropping it."""

    def __init__(self, db: "DB") -> None:
        self._db = db

    def put(self, key: str | bytes, value: str | bytes) -> None:
        """Adds a record. In an lmdb it replaces any other with its key."""
        with self._db._appending.lock:
            self._db._writer().put(_as_bytes(key), _as_bytes(value))

    def commit(self) -> None:
        """Waits until the records are on the disk."""
        self._db._writer().sync()


def _as_bytes(part: object) -> bytes:
    if not isinstance(part, str | bytes):
        raise TypeError(
            f"put takes strings or bytes, got {type(part).__name__}; for a message, call SerializeToString()"
        )
    return part.encode() if isinstance(part, str) else part


class DB:
    def __init__(self, db_type: str, path: str, mode: Mode) -> None:
        self._path = path
        self._closed = False
        self._database: Database | None = None
        self._file: databases.Appender | None = None
        self._appending = Guard()
        if mode is Mode.read:
            self._database = databases.open_database(path, db_type)
            next(self._database.records(), None)  # A file of another kind should fail here.
            return
        if mode is Mode.new:
            databases.write(path, db_type, [])
        self._file = databases.open_appender(path, db_type)

    def _check_open(self, for_writing: bool) -> None:
        if self._closed:
            raise RuntimeError(f'"{self._path}" has been closed')
        if for_writing != (self._file is not None):
            needed = "write or Mode.new" if for_writing else "read"
            raise RuntimeError(f'"{self._path}" must be opened with Mode.{needed} for this')

    def _writer(self) -> databases.Appender:
        self._check_open(for_writing=True)
        assert self._file is not None
        if not os.fstat(self._file.fileno()).st_nlink:
            raise RuntimeError(f'"{self._path}" was replaced or deleted while open for writing; call create_db again')
        return self._file

    def new_transaction(self) -> Transaction:
        """A handle for adding records. It needs Mode.write or Mode.new."""
        self._check_open(for_writing=True)
        return Transaction(self)

    def new_cursor(self) -> Cursor:
        """A cursor on the first record. It needs Mode.read."""
        self._check_open(for_writing=False)
        assert self._database is not None
        return Cursor(self._database)

    def close(self) -> None:
        """Closes the file, after which no transaction or cursor can be started."""
        self._closed, self._database = True, None
        if self._file is not None:
            self._file.close()


def create_db(db_type: str, source: str | os.PathLike[str], mode: Mode) -> DB:
    """Opens the database at `source`. Its `db_type` is "minidb" or "lmdb"."""
    if not isinstance(mode, Mode):
        raise TypeError(f"create_db: mode must be core.C.Mode.read, write or new, got {mode!r}")
    return DB(db_type, os.fspath(source), mode)


def registered_dbs() -> list[str]:
    """The values that `db_type` may have."""
    return list(databases.TYPES)
