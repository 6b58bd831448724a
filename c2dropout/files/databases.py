"""Reads a database of either type: once through, or round and round."""

import itertools
import threading
from collections.abc import Iterator

from c2dropout._forks import Renewable
from c2dropout.files import lmdb_folder, minidb
from c2dropout.files.minidb import Record

_READERS = {"minidb": minidb.read, "lmdb": lmdb_folder.read}


def checked_type(db_type: str) -> str:
    if db_type.lower() not in _READERS:
        raise ValueError(f'db_type must be "minidb" or "lmdb", got "{db_type}"')
    return db_type.lower()


def check_writable(db_type: str) -> None:
    if checked_type(db_type) != "minidb":
        raise ValueError(f'only db_type "minidb" can be written, got "{db_type}"')


def any_records(path: str, db_type: str) -> Iterator[Record]:
    return _READERS[checked_type(db_type)](path)


def records(path: str, db_type: str) -> Iterator[Record]:
    """Every record in order. There must be at least one."""
    found = any_records(path, db_type)
    if (first := next(found, None)) is None:
        raise ValueError(f'"{path}" is empty')
    return itertools.chain([first], found)


class DBReader(Renewable):
    """An endless cursor over every `num_shards`-th record from `shard_id`. Threads may share it."""

    def __init__(self, source: str, db_type: str, num_shards: int = 1, shard_id: int = 0, position: int = 0) -> None:
        if not 0 <= shard_id < num_shards:
            raise ValueError(f"shard_id must be from 0 to num_shards - 1, got {shard_id} of {num_shards}")
        if position < 0:
            raise ValueError(f"a reader's position must not be negative, got {position}")
        self.source, self.db_type = source, checked_type(db_type)
        self.num_shards, self.shard_id = num_shards, shard_id
        self.position = position
        """How many of the shard's records this pass has given."""
        super().__init__()

    def renew(self) -> None:
        """A forked child opens the file again, or it would move its parent's place in it."""
        self._rest: Iterator[Record] | None = None
        self._lock = threading.Lock()

    def _from_position(self) -> Iterator[Record]:
        shard = itertools.islice(records(self.source, self.db_type), self.shard_id, None, self.num_shards)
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
