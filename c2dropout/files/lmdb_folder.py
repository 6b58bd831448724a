"""Reads an lmdb, through the optional `lmdb` package."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

from c2dropout._forks import Guard
from c2dropout.files.lmdb_pages import is_truncated
from c2dropout.files.open_files import Database, Record

# lmdb allows a process to open each file only once, so readers share it.
_open: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()
_opening = Guard()


class Lmdb(Database):
    def __init__(self, path: str) -> None:
        """`path` is the folder, or the file of data itself."""
        try:
            import lmdb
        except ImportError as error:
            raise ImportError('reading lmdb needs the lmdb package: pip install "c2dropout[lmdb]"') from error

        data = path if os.path.isfile(path) else os.path.join(path, "data.mdb")
        if not os.path.isfile(data):
            raise FileNotFoundError(f'"{path}" is not an lmdb folder: there is no file "{data}"')
        super().__init__(data)
        self._source, self._library_error = path, lmdb.Error
        status = self._checked_status()
        with self._naming_errors(), _opening.lock:
            self._environment: Any = _open.get(identity := (status.st_dev, status.st_ino))
            if self._environment is None:
                self._environment = _open[identity] = lmdb.open(data, subdir=False, readonly=True, lock=False)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except self._library_error as error:
            if "already open" in str(error):
                raise ValueError(
                    f'this process still has "{self._source}" open; call env.close() on it first'
                ) from error
            raise ValueError(f'"{self._source}" is truncated, damaged or not an lmdb: {error}') from error

    def _checked_status(self) -> os.stat_result:
        status = self.status()
        if is_truncated(self):
            raise ValueError(f'"{self.path}" is truncated: it ends after {status.st_size} bytes, before its last data')
        return status

    def records(self) -> Iterator[Record]:
        size = self._checked_status().st_size
        with self._naming_errors(), self._environment.begin() as transaction:
            version = transaction.id()
            for key, value in transaction.cursor():
                yield bytes(key), bytes(value)
                # Without locks, which would need write access, a writer may reuse the pages that come next.
                if self.status().st_size < size or self._environment.info()["last_txnid"] != version:
                    raise ValueError(
                        f'"{self._source}" was changed or truncated while it was being read; finish writing it first'
                    )
