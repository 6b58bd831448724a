"""Reads an lmdb folder, through the optional `lmdb` package."""

import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from c2dropout.files.minidb import Record
from c2dropout.files.pointers import refuse_lfs_pointer

# lmdb allows a process to open each file only once, so readers share it.
_open: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()
_opening = threading.Lock()


def read(path: str) -> Iterator[Record]:
    try:
        import lmdb
    except ImportError as error:
        raise ImportError('reading lmdb needs the lmdb package: pip install "c2dropout[lmdb]"') from error

    data = os.path.join(path, "data.mdb")
    if not os.path.isfile(data):
        raise FileNotFoundError(f'"{path}" is not an lmdb folder: there is no file "{data}"')
    with open(data, "rb") as file:
        refuse_lfs_pointer(file.read(64), f'"{data}"')
        status = os.fstat(file.fileno())
    try:
        with _opening:
            environment = _open.get(identity := (status.st_dev, status.st_ino))
            if environment is None:
                environment = _open[identity] = lmdb.open(path, readonly=True, lock=False)
        # The file is mapped into memory, where a read past its end would kill the process.
        needed = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
        if status.st_size < needed:
            raise ValueError(f'"{data}" is truncated: it has {status.st_size} of {needed} bytes')
        with environment.begin() as transaction:
            for key, value in transaction.cursor():
                yield bytes(key), bytes(value)
    except lmdb.Error as error:
        if "already open" in str(error):
            raise ValueError(f'this process still has "{path}" open; call env.close() on it first') from error
        raise ValueError(f'"{path}" is truncated, damaged or not an lmdb: {error}') from error
