"""NumPy arrays to and from TensorProtos, whole or in chunks. Strings are arrays of bytes objects."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from c2dropout.proto import caffe2_pb2

Array = NDArray[Any]
_Proto = caffe2_pb2.TensorProto
_MOST_AXES = 32 if np.__version__.startswith("1.") else 64
"""NumPy's own limit."""


class _Storage(NamedTuple):
    dtype: str
    field: str
    field_dtype: str


_STORAGE = {
    _Proto.FLOAT: _Storage("float32", "float_data", "float32"),
    _Proto.DOUBLE: _Storage("float64", "double_data", "float64"),
    _Proto.INT64: _Storage("int64", "int64_data", "int64"),
    _Proto.STRING: _Storage("object", "string_data", "object"),
    **{
        getattr(_Proto, name.upper()): _Storage(name, "int32_data", "int32")
        for name in ("int32", "bool", "uint8", "int8", "uint16", "int16", "float16")
    },
}
_NARROW = ("bool", "uint8", "int8", "uint16", "int16", "float16")
"""Types that may be in `byte_data` instead, little-endian."""
_TYPE_NUMBERS = {storage.dtype: number for number, storage in _STORAGE.items()}


class Counter(NamedTuple):
    """What Caffe2's CreateCounter makes. No operator here changes one, but it can be loaded, fetched and saved."""

    value: int


def check_axes(count: int) -> None:
    if count > _MOST_AXES:
        raise ValueError(f"it has {count} axes, and NumPy's limit is {_MOST_AXES}")


def encode(array: Array, chunk_size: int) -> Iterator[caffe2_pb2.TensorProto]:
    """One message for every `chunk_size` elements, and one for an empty array."""
    if (number := _TYPE_NUMBERS.get(array.dtype.name)) is None:
        raise TypeError(f"Caffe2's files have no type for {array.dtype}")
    flat = array.reshape(-1)
    if number == _Proto.FLOAT16:
        flat = flat.view(np.uint16)
    elif number == _Proto.BOOL:
        flat = flat.view(np.uint8)
    for begin in range(0, max(flat.size, 1), chunk_size):
        end = min(begin + chunk_size, flat.size)
        proto = _Proto(dims=array.shape, data_type=number, segment=_Proto.Segment(begin=begin, end=end))
        getattr(proto, _STORAGE[number].field).extend(flat[begin:end].tolist())
        yield proto


class Chunk(NamedTuple):
    shape: tuple[int, ...]
    begin: int
    values: Array


def _values(proto: caffe2_pb2.TensorProto) -> Array:
    """The elements that are present. Nothing here depends on the sizes that the message claims."""
    if proto.data_format == _Proto.FMT_BFLOAT16 and proto.data_type == _Proto.FLOAT:
        if len(proto.raw_data) % 2:
            raise ValueError("its bfloat16 data has an odd number of bytes")
        return (np.frombuffer(proto.raw_data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if proto.data_format != _Proto.FMT_PROTOBUF:
        raise ValueError(f"its data format, {proto.data_format}, is not supported")
    if proto.data_type == _Proto.BYTE:
        return np.frombuffer(proto.byte_data, np.uint8)
    if proto.data_type == _Proto.UNDEFINED and 0 in proto.dims:  # A tensor that nothing has written to.
        return np.zeros(0, np.float32)
    if proto.data_type not in _STORAGE:
        raise ValueError(f"its data type, {_Proto.DataType.Name(proto.data_type)}, is not supported")
    storage = _STORAGE[proto.data_type]
    if storage.dtype in _NARROW and (content := proto.byte_data):
        packed = np.dtype("uint8" if storage.dtype == "bool" else storage.dtype).newbyteorder("<")
        if len(content) % packed.itemsize:
            raise ValueError(f"its {storage.dtype} data has an odd number of bytes")
        return np.frombuffer(content, packed).astype(storage.dtype, copy=False)
    field = getattr(proto, storage.field)
    values = np.array(list(field) if proto.data_type == _Proto.STRING else field, storage.field_dtype)
    if proto.data_type == _Proto.FLOAT16:
        return values.astype(np.uint16).view(np.float16)
    return values.astype(storage.dtype, copy=False)


def decode_chunk(proto: caffe2_pb2.TensorProto) -> Chunk:
    shape = tuple(proto.dims)
    check_axes(len(shape))
    values = _values(proto)
    # NumPy refuses a shape whose other axes overflow, even if one is 0.
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) * values.itemsize >= 2**63:
        raise ValueError(f"its shape, {list(shape)}, is impossible")
    size = math.prod(shape)
    begin, end = (proto.segment.begin, proto.segment.end) if proto.HasField("segment") else (0, size)
    if not 0 <= begin <= end <= size:
        raise ValueError(f"it has a chunk from {begin} to {end}, outside its shape {list(shape)}")
    if values.size != end - begin:
        raise ValueError(f"it claims {end - begin} elements of shape {list(shape)}, but holds {values.size}")
    return Chunk(shape, begin, values)


def join(chunks: Sequence[Chunk]) -> Array:
    """A new array from chunks in any order, which must hold each element once."""
    if len({(chunk.shape, chunk.values.dtype) for chunk in chunks}) > 1:
        raise ValueError("its chunks differ in shape or type")
    ordered = sorted(chunks, key=lambda chunk: chunk.begin)
    shape, present = chunks[0].shape, sum(chunk.values.size for chunk in chunks)
    if present < math.prod(shape):
        raise ValueError(f"it has only {present} of its {math.prod(shape)} elements, so the file may be truncated")
    reached = 0
    for chunk in ordered:
        if chunk.begin != reached:
            raise ValueError("some of its elements are stored twice")
        reached += chunk.values.size
    return np.concatenate([chunk.values for chunk in ordered]).reshape(shape)


def decode(proto: caffe2_pb2.TensorProto) -> Array:
    return join([decode_chunk(proto)])
