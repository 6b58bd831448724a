"""Reads and writes an lmdb, through the optional `lmdb` package.

lmdb maps its file, where a read past the end kills the process, so this first checks that all the pages are there.
The length alone cannot tell, since lmdb does not write the last pages if they are free, and the package has no call
that lists those. So this reads the list itself, in the 64-bit layouts of LMDB 0.9 and 1.0.
"""

import contextlib
import errno
import os
import struct
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from c2dropout._forks import Guard
from c2dropout.files.drafts import draft_of
from c2dropout.files.open_files import Database, Record

# lmdb allows a process to open each file only once, so readers share it.
_open: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()
_opening = Guard()
_DATA = "data.mdb"
_LARGEST = 1 << 40
"""Of a file that is being written. It reserves only addresses."""


def _package() -> Any:
    try:
        import lmdb
    except ImportError as error:
        raise ImportError('an lmdb needs the lmdb package: pip install "c2dropout[lmdb]"') from error
    return lmdb


def _data_file(path: str) -> str:
    """`path` is an lmdb's folder, or the file of data itself."""
    return path if os.path.isfile(path) else os.path.join(path, _DATA)


class Lmdb(Database):
    def __init__(self, path: str) -> None:
        lmdb, data = _package(), _data_file(path)
        if not os.path.isfile(data):
            raise FileNotFoundError(f'"{path}" is not an lmdb folder: there is no file "{data}"')
        super().__init__(data)
        self._source, self._library_error = path, lmdb.Error
        status = self._checked_status()
        try:
            with _opening.lock:
                self._environment: Any = _open.get(identity := (status.st_dev, status.st_ino))
                if self._environment is None:
                    self._environment = _open[identity] = lmdb.open(data, subdir=False, readonly=True, lock=False)
        except lmdb.Error as error:
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> ValueError:
        """As a context manager around `records`, this would make a cycle in Python 3.10 that keeps the file open."""
        if "already open" in str(error):
            return ValueError(
                f'this process still has "{self._source}" open; call env.close() or db.close() on it first'
            )
        return ValueError(f'"{self._source}" is truncated, damaged or not an lmdb: {error}')

    def _checked_status(self) -> os.stat_result:
        status = self.status()
        if is_truncated(self):
            raise ValueError(f'"{self.path}" is truncated: it ends after {status.st_size} bytes, before its last data')
        return status

    def records(self) -> Iterator[Record]:
        size = self._checked_status().st_size
        try:
            with self._environment.begin() as transaction:
                version = transaction.id()
                for key, value in transaction.cursor():
                    yield bytes(key), bytes(value)
                    # Without locks, which would need write access, a writer may reuse the pages that come next.
                    if self.status().st_size < size or self._environment.info()["last_txnid"] != version:
                        problem = "was changed or truncated while it was being read"
                        raise ValueError(f'"{self._source}" {problem}; finish writing it first')
        except self._library_error as error:
            raise self._explained(error) from error


@contextlib.contextmanager
def _as_os_errors(prefix: str = "") -> Iterator[None]:
    library_error = _package().Error
    try:
        yield
    except library_error as error:
        raise OSError(max(getattr(error, "code", 0), 0) or errno.EIO, f"{prefix}{error}") from error


def _put(environment: Any, records: Iterable[Record]) -> None:
    with environment.begin(write=True) as transaction:
        for key, value in records:
            if not 0 < len(key) <= (most := environment.max_key_size()):
                raise ValueError(f"an lmdb's keys take 1 to {most} bytes, got {len(key)}: {key[:80]!r}")
            transaction.put(key, value)


def write(path: str, records: Iterable[Record]) -> None:
    """Replaces the lmdb at `path` with these keys and values, or on any failure leaves it as it was."""
    lmdb, is_one_file = _package(), os.path.isfile(path)
    if is_one_file and (old := Database(path)).status().st_size and _header_size(old) is None:
        raise ValueError(f'cannot write "{path}": it is a file that is not an lmdb; remove it, or choose another name')
    with (
        draft_of(path, "" if is_one_file else _DATA) as draft,
        _as_os_errors(),
        lmdb.open(draft.name, _LARGEST, subdir=False, lock=False, sync=False) as environment,
    ):
        _put(environment, records)
    # While a program has the old data open, the old lock file would give its last transaction to readers of the new.
    with contextlib.suppress(OSError):
        os.unlink(f"{path}-lock" if is_one_file else os.path.join(path, "lock.mdb"))


class Appender:
    def __init__(self, path: str) -> None:
        self._prefix = f'cannot write "{path}": '
        if os.path.isfile(data := _data_file(path)):
            Lmdb(path)  # Raises if it is truncated.
        with _as_os_errors(self._prefix):
            self._environment = _package().open(path, _LARGEST, subdir=not os.path.isfile(path), sync=False)
        self._file = open(data, "rb")  # noqa: SIM115
        self.fileno = self._file.fileno
        closing = contextlib.ExitStack()
        closing.push(self._file)
        closing.push(self._environment)
        self.close = weakref.finalize(self, closing.close)

    def put(self, key: bytes, value: bytes) -> None:
        with _as_os_errors(self._prefix):
            _put(self._environment, [(key, value)])

    def sync(self) -> None:
        with _as_os_errors(self._prefix):
            self._environment.sync(True)


_MAGIC = struct.pack("=I", 0xBEEFC0DE)
_HEADER_SIZES = (16, 24)
"""Of a page, in 0.9 and in 1.0. Its last six bytes are the flags and the bounds of the free space."""
_NO_PAGE = 2**64 - 1
_BRANCH_PAGE = _VALUE_ELSEWHERE = 1


class _Meta(NamedTuple):
    page_size: int
    free_list_root: int
    last_page: int
    transaction: int


def _unpack(file: Database, layout: str, offset: int) -> tuple[int, ...]:
    if offset + (count := struct.calcsize(layout)) > file.status().st_size:
        raise EOFError
    return struct.unpack(layout, file.read(offset, count))


def _meta(file: Database, offset: int) -> _Meta:
    return _Meta(*_unpack(file, "=24xI36xQ48xQQ", offset))


def _free_pages(file: Database, header: int, meta: _Meta) -> Iterator[int]:
    """The list is a B-tree, each of whose values is a count and so many page numbers."""
    base = 0 if header == _HEADER_SIZES[0] else header  # What the offsets within a page start from.
    waiting, seen = [meta.free_list_root], {_NO_PAGE}
    while waiting:
        if (page := waiting.pop()) in seen:
            continue
        seen.add(page)
        start = page * meta.page_size
        page_flags, offsets_end = _unpack(file, "=HH", start + header - 6)
        for offset in _unpack(file, f"={max(base + offsets_end - header, 0) // 2}H", start + header):
            size, flags, key_size = _unpack(file, "=IHH", node := start + base + offset)
            if page_flags & _BRANCH_PAGE:
                waiting.append(flags << 32 | size)  # A branch's node has a page number in their place.
                continue
            value = node + 8 + key_size
            if flags & _VALUE_ELSEWHERE:
                value = _unpack(file, "=Q", value)[0] * meta.page_size + header
            count, *pages = _unpack(file, f"={max(size // 8, 1)}Q", value)
            yield from pages[:count]


def _header_size(file: Database) -> int | None:
    return next((each for each in _HEADER_SIZES if file.read(each, len(_MAGIC)) == _MAGIC), None)


def is_truncated(file: Database) -> bool:
    """False too for a file that is no lmdb, which the package refuses."""
    size = file.status().st_size
    if (header := _header_size(file)) is None:
        return size < max(_HEADER_SIZES) + len(_MAGIC)
    try:
        first = _meta(file, header)
        meta = max(first, _meta(file, first.page_size + header), key=lambda each: each.transaction)
        present = size // max(meta.page_size, 1)
        if present > meta.last_page:
            return False
        absent_but_free = {page for page in _free_pages(file, header, meta) if present <= page <= meta.last_page}
        return present + len(absent_but_free) <= meta.last_page
    except EOFError:
        return True
