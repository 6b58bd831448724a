"""CreateDB and TensorProtosDBInput, which feed a net from a data set."""

import numpy as np
import torch

from c2dropout.core.registry import Run, stops_gradient
from c2dropout.core.runtime.operator import Operator
from c2dropout.files import databases, tensors
from c2dropout.files.databases import DBReader
from c2dropout.operators.common import register_io
from c2dropout.proto import as_message, caffe2_pb2

_READER_ARGUMENTS = {
    "db": "The file, or an lmdb's folder",
    "db_type": "`minidb` or `lmdb`",
    "num_shards": "The reader gives one record in so many (1)",
    "shard_id": "The first record that it gives (0)",
}
_INPUT_ARGUMENTS = {"batch_size": "How many records to stack. 0, the default, gives one record as it is"}


@register_io("CreateDB", inputs=0, outputs=1, arguments=_READER_ARGUMENTS)
def create_db(op: Operator) -> Run:
    # Caffe2's default type is one that cannot be read here, and the error should say which.
    source, db_type = op.args.string("db"), databases.checked_type(op.args.string("db_type", "leveldb"))
    num_shards, shard_id = op.args.int("num_shards", 1), op.args.int("shard_id", 0)

    def run() -> None:
        reader = DBReader(source, db_type, num_shards, shard_id)
        databases.records(reader.database())  # An empty file, or one of another kind, should fail here.
        op.outputs[0].set(reader)

    return run


def _next_example(reader: DBReader, count: int) -> list[tensors.Array]:
    key, value = reader.read()
    try:
        protos = as_message(value, caffe2_pb2.TensorProtos).protos
        if len(protos) != count:
            raise ValueError(f"it has {len(protos)} tensors for {count} outputs")
        return [tensors.decode(proto) for proto in protos]
    except ValueError as error:
        raise ValueError(f'record {key[:80]!r} of "{reader.source}" cannot be read: {error}') from error


@register_io("TensorProtosDBInput", inputs=1, outputs=(1, None), arguments=_INPUT_ARGUMENTS)
def tensor_protos_db_input(op: Operator) -> Run:
    """Has an output for each tensor of a record."""
    batch_size = op.args.int("batch_size", 0)
    if batch_size < 0:
        raise ValueError(f"batch_size must not be negative, got {batch_size}")

    def run(reader: object) -> None:
        if not isinstance(reader, DBReader):
            raise TypeError(f"the input must come from CreateDB, got {type(reader).__name__}")
        examples = [_next_example(reader, len(op.outputs)) for _ in range(batch_size or 1)]
        batches = []
        for output, arrays in zip(op.outputs, zip(*examples, strict=True), strict=True):
            if len(kinds := {(array.dtype, array.shape) for array in arrays}) > 1:
                found = " and ".join(sorted(f"{dtype} {list(shape)}" for dtype, shape in kinds))
                raise ValueError(f'the records of "{reader.source}" differ in "{output.name}": {found}')
            batches.append(np.stack(arrays) if batch_size else arrays[0])
        for output, batch in zip(op.outputs, batches, strict=True):
            if batch.dtype == object:
                output.set(batch)
            else:
                output.copy(torch.from_numpy(batch))

    return run


stops_gradient("CreateDB", "TensorProtosDBInput")
