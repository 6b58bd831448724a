"""Writes a database of either type, or reads it: once through, or round and round."""

import itertools
import os
import threading
from collections.abc import Iterable, Iterator

from c2dropout._forks import Renewable
from c2dropout.files import lmdb_folder, minidb
from c2dropout.files.open_files import Database, Record

TYPES: dict[str, type[Database]] = {"minidb": minidb.Minidb, "lmdb": lmdb_folder.Lmdb}
Appender = minidb.Appender | lmdb_folder.Appender


def checked_type(db_type: str) -> str:
    if db_type.lower() not in TYPES:
        raise ValueError(f'db_type must be "minidb" or "lmdb", got "{db_type}"')
    return db_type.lower()


def write(path: str, db_type: str, records: Iterable[Record]) -> None:
    (lmdb_folder.write if checked_type(db_type) == "lmdb" else minidb.write)(path, records)


def open_appender(path: str, db_type: str) -> Appender:
    return (lmdb_folder.Appender if checked_type(db_type) == "lmdb" else minidb.Appender)(path)


def open_database(path: str, db_type: str) -> Database:
    return TYPES[checked_type(db_type)](path)


def records(database: Database) -> Iterator[Record]:
    """Every record in order. There must be at least one."""
    found = database.records()
    if (first := next(found, None)) is None:
        raise ValueError(f'"{database.path}" is empty')
    return itertools.chain([first], found)


class DBReader(Renewable):
    """An endless cursor over every `num_shards`-th record from `shard_id`. Threads may share it."""

    def __init__(
        self, source: str, db_type: str, num_shards: int = 1, shard_id: int = 0, position: int = 0, *, place: str = ""
    ) -> None:
        """`place` is where a saved reader's file was. If nothing is there, as in a project that moved, `source` is."""
        if not 0 <= shard_id < num_shards:
            raise ValueError(f"shard_id must be from 0 to num_shards - 1, got {shard_id} of {num_shards}")
        if position < 0:
            raise ValueError(f"a reader's position must not be negative, got {position}")
        self.source, self.db_type = source, checked_type(db_type)
        self.num_shards, self.shard_id = num_shards, shard_id
        self.position = position
        """How many of the shard's records this pass has given."""
        self._place = place
        self._database: Database | None = None
        super().__init__()

    def renew(self) -> None:
        """A forked child finds its position again, since one of its parent's threads may have been within a read."""
        self._rest: Iterator[Record] | None = None
        self._lock = threading.Lock()

    def database(self) -> Database:
        """Opens the file, which then stays open."""
        if self._database is None:
            self._database = open_database(self._place if os.path.isfile(self._place) else self.source, self.db_type)
        return self._database

    def place(self) -> str:
        return self._place if self._database is None else self._database.place()

    def _from_position(self) -> Iterator[Record]:
        shard = itertools.islice(records(self.database()), self.shard_id, None, self.num_shards)
        return itertools.islice(shard, self.position, None)

    def read(self) -> Record:
        with self._lock:
            # It is put back only on success, so that damage is reported again and never taken for the end.
            rest, self._rest = self._rest or self._from_position(), None
            if (record := next(rest, None)) is None:
                self.position = 0
                record = next(rest := self._from_position(), None)
            if record is None:
                raise ValueError(f'"{self.source}" has too few records for shard {self.shard_id}')
            self._rest = rest
            self.position += 1
            return record
