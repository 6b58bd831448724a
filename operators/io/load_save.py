"""Save, Checkpoint and Load."""

import collections
import contextlib
import re
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from c2dropout.core.errors import suggestion
from c2dropout.core.registry import Run, stops_gradient
from c2dropout.core.runtime.blobs import Blob, Output
from c2dropout.core.runtime.operator import Operator
from c2dropout.files import databases
from c2dropout.files.open_files import Database
from c2dropout.operators.common import register_io
from c2dropout.operators.io import checkpoint_names
from c2dropout.operators.io.saved_blobs import CHUNK_MARK, SavedBlob, to_records

_FILE_ARGUMENTS = {
    "db": "The file, or an lmdb's folder",
    "db_type": "`minidb` or `lmdb`",
    "absolute_path": "Takes the name as it is, and not as one under `workspace.RootFolder()`",
    "strip_prefix": "Removes the first match of this text, and all before it, from each blob's name",
}
_SAVE_ARGUMENTS = {
    **_FILE_ARGUMENTS,
    "blob_name_overrides": "The name to store each input under",
    "chunk_size": "Elements in a record (a million). 0 stores each tensor whole",
}
_CHECKPOINT_ARGUMENTS = {**_SAVE_ARGUMENTS, "every": "Saves when the first input is a multiple of this (1)"}
_LOAD_ARGUMENTS = {
    **_FILE_ARGUMENTS,
    "dbs": "Several files, in place of `db`",
    "load_all": "Loads every blob, and not only the outputs",
    "keep_device": "Puts each tensor on the device that it was saved from",
    "allow_incomplete": "An output that is not in the file is no error, and keeps its value",
    "add_prefix": "Goes before each stored name",
    "source_blob_names": "The stored name of each output",
}
_CHUNK_SIZE = 1_000_000
_ITERATION_FIELD = re.compile(r"%%|%(\d{0,2})l{0,2}[diu]")


def _path(op: Operator, name: str) -> str:
    if not name:
        raise ValueError("argument db must name a file")
    # Caffe2 puts even a name that starts with a slash under the root folder.
    return name if op.args.bool("absolute_path", False) else f"{op.workspace.root_folder}/{name}"


@contextlib.contextmanager
def _explaining_paths(op: Operator) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        if op.args.bool("absolute_path", False):
            raise
        raise FileNotFoundError(
            f'{error}. Without absolute_path=True, even a name that starts with "/" is under workspace.RootFolder()'
        ) from error


def _stripped(name: str, prefix: str) -> str:
    """As in Caffe2, the prefix may be anywhere in the name, and all that precedes it goes too."""
    return name.split(prefix, 1)[-1] if prefix else name


def _check_names(names: Sequence[str], count: int, argument: str) -> None:
    if len(names) != count:
        raise ValueError(f"{argument} has {len(names)} names for {count} blobs")
    if repeated := [name for name, uses in collections.Counter(names).items() if uses > 1]:
        raise ValueError(f'the name "{repeated[0]}" is used for two blobs')


def _saver(op: Operator) -> Callable[[str, Sequence[object]], None]:
    db_type = databases.checked_type(op.args.string("db_type"))
    if "options" in op.args:
        raise ValueError("argument options is not supported; chunk_size is")
    prefix, overrides = op.args.string("strip_prefix", ""), op.args.strings("blob_name_overrides", None)
    if prefix and overrides:
        raise ValueError("give strip_prefix or blob_name_overrides, not both")
    names = overrides or [_stripped(name, prefix) for name in op.definition.input]
    _check_names(names, op.input_count, "blob_name_overrides")
    for name in names:
        if not name or CHUNK_MARK in name:
            raise ValueError(f'a saved name must not be empty or contain "{CHUNK_MARK}", got "{name}"')
    asked = op.args.int("chunk_size", -1)
    if asked < -1:
        raise ValueError(f"chunk_size must be positive, 0 for no chunks or -1 for the default, got {asked}")
    chunk_size = _CHUNK_SIZE if asked == -1 else asked or None

    def write(path: str, values: Sequence[object]) -> None:
        blobs = zip(names, values, strict=True)
        records = (record for name, value in blobs for record in to_records(name, value, chunk_size))
        with _explaining_paths(op):
            databases.write(path, db_type, records)

    return write


@register_io("Save", inputs=(1, None), outputs=0, arguments=_SAVE_ARGUMENTS)
def save(op: Operator) -> Run:
    write, path = _saver(op), _path(op, op.args.string("db"))
    return lambda *values: write(path, values)


@register_io("Checkpoint", inputs=(1, None), outputs=0, arguments=_CHECKPOINT_ARGUMENTS)
def checkpoint(op: Operator) -> Run:
    """Saves its inputs when the first, a counter, is a multiple of `every`. A `%d` in `db` becomes the count."""
    write, pattern, every = _saver(op), op.args.string("db"), op.args.int("every", 1)
    if every < 1:
        raise ValueError(f"every must be positive, got {every}")
    if not pattern or "%" in _ITERATION_FIELD.sub("", pattern):
        raise ValueError(f'db must name a file, with only fields such as %d or %05d, got "{pattern}"')

    def run(counter: object, *others: object) -> None:
        if not isinstance(counter, Tensor) or counter.dtype is not torch.int64 or counter.numel() != 1:
            raise TypeError("the first input must be the iteration, as one int64")
        if (count := int(counter.item())) % every == 0:
            name = _ITERATION_FIELD.sub(lambda field: "%" if field[1] is None else f"{count:{field[1]}d}", pattern)
            write(_path(op, name), [counter, *others])

    return run


@contextlib.contextmanager
def _naming(name: str, path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f'blob "{name}" in "{path}" cannot be loaded: {error}') from error


def _sources(op: Operator) -> list[tuple[str, str]]:
    """The path and type of each database that the arguments name."""
    paths = [_path(op, name) for name in op.args.strings("dbs", None) or [op.args.string("db")]]
    if len(set(paths)) < len(paths):
        raise ValueError("dbs names a file twice")
    return [(path, databases.checked_type(op.args.string("db_type"))) for path in paths]


def _database_of(reader: object) -> Database:
    if not isinstance(reader, databases.DBReader):
        raise TypeError(f"the inputs must come from CreateDB, got {type(reader).__name__}")
    return reader.database()


@register_io("Load", inputs=(0, None), outputs=(0, None), arguments=_LOAD_ARGUMENTS)
def load(op: Operator) -> Run:
    """Reads its outputs, or with `load_all` every blob, from the files named or from its inputs' databases."""
    args, outputs = op.args, list(op.definition.output)
    named_sources = [] if op.input_count else _sources(op)
    load_all, allow_incomplete = args.bool("load_all", False), args.bool("allow_incomplete", False)
    add_prefix, strip_prefix = args.string("add_prefix", ""), args.string("strip_prefix", "")
    device = None if args.bool("keep_device", False) else op.device
    renamed = args.strings("source_blob_names", None)
    if renamed and (load_all or strip_prefix):
        raise ValueError("source_blob_names cannot be used with load_all or strip_prefix")
    _check_names(renamed or outputs, len(outputs), "source_blob_names")
    targets = dict(zip(renamed or outputs, outputs, strict=True))
    stems = set() if allow_incomplete else set(map(checkpoint_names.stem, targets)) - {None}

    def read(database: Database, seen: set[str]) -> dict[str, object]:
        path = database.path
        saved: dict[str, SavedBlob] = collections.defaultdict(SavedBlob)
        for key, record in databases.records(database):
            name = add_prefix + _stripped(key.decode(errors="replace").partition(CHUNK_MARK)[0], strip_prefix)
            seen.add(name)
            if load_all or name in targets or (stems and checkpoint_names.stem(name) in stems):
                with _naming(name, path):
                    saved[name].add(record)
        values = {}
        for name, blob in saved.items():
            with _naming(name, path):
                values[name] = blob.value(device)
        return values

    def run(*readers: object) -> None:
        with _explaining_paths(op):
            sources = [databases.open_database(*source) for source in named_sources]
        sources += map(_database_of, readers)
        values: dict[str, object] = {}
        seen: set[str] = set()
        for database in sources:
            found = read(database, seen)
            if repeated := found.keys() & values.keys():
                raise ValueError(f'blob "{min(repeated)}" is in "{database.path}" and in an earlier file too')
            values.update(found)
        if stems:
            values |= checkpoint_names.stand_ins(targets, values)
            values = {name: value for name, value in values.items() if load_all or name in targets}
        if not allow_incomplete and (missing := [name for name in targets if name not in values]):
            names, paths = '", "'.join(missing), '" or "'.join(each.path for each in sources)
            raise ValueError(f'there is no blob "{names}" in "{paths}"{suggestion(missing[0], seen)}')
        # Nothing below can fail, so a failed Load has changed no blob.
        blobs = {blob.name: blob for blob in op.output_blobs}
        for name, value in values.items():
            blob = blobs[targets[name]] if name in targets else op.workspace.setdefault(name, Blob(name))
            Output(blob, op.device).set(value)
        for blob in op.output_blobs:
            blob.withdrawn = blob.value is None

    return run


stops_gradient("Load")
