"""The values of blobs, to and from a database's records of BlobProtos."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from c2dropout.core.devices import torch_device
from c2dropout.core.runtime.blobs import unpacked
from c2dropout.files import tensors
from c2dropout.files.databases import DBReader
from c2dropout.files.open_files import Record
from c2dropout.operators.optim.learning_rate import Mutex
from c2dropout.proto import as_message, caffe2_pb2, to_bytes

CHUNK_MARK = "#%"
"""What separates a tensor's name from its chunk's number, in a key."""

_TENSOR, _STRING, _MUTEX, _READER = "Tensor", "std::string", "std::unique_ptr<std::mutex>", "DBReader"
_COUNTER = "std::unique_ptr<Counter<int64_t>>"
# Caffe2 lacks these dtypes. Each is stored as one that it has, and named in `content`, which it ignores for tensors.
_STAND_INS = {
    b"bfloat16": (torch.bfloat16, torch.float32),
    b"uint32": (torch.uint32, torch.int64),
    b"uint64": (torch.uint64, torch.int64),
}


def to_records(name: str, value: object, chunk_size: int | None) -> Iterator[Record]:
    if isinstance(value := unpacked(value), Tensor | np.ndarray):
        try:
            yield from _tensor_records(name, value, chunk_size or sys.maxsize)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f'blob "{name}" cannot be saved: {error}') from error
        return
    proto = caffe2_pb2.BlobProto(name=name)
    if isinstance(value, bytes):
        proto.type, proto.content = _STRING, value
    elif isinstance(value, Mutex):
        proto.type, proto.content = _MUTEX, b""
    elif isinstance(value, tensors.Counter):
        proto.type = _COUNTER
        proto.tensor.MergeFrom(caffe2_pb2.TensorProto(name=name, dims=[1], data_type="INT64", int64_data=[value.value]))
    elif isinstance(value, DBReader):
        reader = caffe2_pb2.DBReaderProto(name=name, source=value.source, db_type=value.db_type)
        proto.type, proto.content = _READER, reader.SerializeToString()
        # Caffe2 has no place for these, and ignores `tensor` in a reader.
        proto.tensor.int64_data.extend([value.num_shards, value.shard_id, value.position])
        proto.tensor.byte_data = os.fsencode(value.place())
    else:
        raise TypeError(f'blob "{name}" holds a {type(value).__name__}, which cannot be saved')
    yield name.encode(), to_bytes(proto, f'blob "{name}"')


def _tensor_records(name: str, value: Tensor | tensors.Array, chunk_size: int) -> Iterator[Record]:
    option, true_dtype = caffe2_pb2.DeviceOption(device_type=caffe2_pb2.CPU), None
    if isinstance(value, Tensor):
        if value.is_cuda:
            option.device_type, option.device_id = caffe2_pb2.CUDA, value.device.index
        tensors.check_axes(value.dim())
        value = value.cpu()
        for label, (dtype, stand_in) in _STAND_INS.items():
            if value.dtype is dtype:
                value, true_dtype = value.to(stand_in), label
        if value.is_complex() or (value.is_floating_point() and value.itemsize == 1):
            raise TypeError(f"Caffe2's files have no type for {value.dtype}")
        value = value.numpy(force=True)
    for number, chunk in enumerate(tensors.encode(value, chunk_size)):
        chunk.name = name
        chunk.device_detail.CopyFrom(option)
        proto = caffe2_pb2.BlobProto(name=name, type=_TENSOR, tensor=chunk, content=true_dtype)
        yield f"{name}{CHUNK_MARK}{number}".encode(), to_bytes(proto, "one chunk")


class SavedBlob:
    """Gathers one blob's records."""

    def __init__(self) -> None:
        self._chunks: list[tensors.Chunk] = []
        self._whole: object = None
        self._option = caffe2_pb2.DeviceOption()
        self._true_dtype = b""

    def add(self, record: bytes) -> None:
        proto = as_message(record, caffe2_pb2.BlobProto)
        if self._whole is not None or (self._chunks and proto.type != _TENSOR):
            raise ValueError("it is stored twice")
        if proto.type == _TENSOR:
            self._chunks.append(tensors.decode_chunk(proto.tensor))
            self._option.CopyFrom(proto.tensor.device_detail)
            self._true_dtype = proto.content
        elif proto.type == _STRING:
            self._whole = proto.content
        elif proto.type == _MUTEX:
            self._whole = Mutex()
        elif proto.type == _COUNTER:
            self._whole = _counter(proto)
        elif proto.type == _READER:
            self._whole = _reader(proto)
        else:
            raise ValueError(
                f"its type, {proto.type[:80]!r}, is not a tensor, string, mutex, counter or database reader"
            )

    def value(self, device: torch.device | None) -> object:
        """A tensor goes to `device`, or with None to the one that it was saved from."""
        if self._whole is not None:
            return self._whole
        array = tensors.join(self._chunks)
        self._chunks.clear()
        if array.dtype == object:
            return array
        tensor = torch.from_numpy(array)
        if self._true_dtype in _STAND_INS:
            tensor = tensor.to(_STAND_INS[self._true_dtype][0])
        return tensor.to(device or torch_device(self._option))


def _counter(proto: Any) -> tensors.Counter:
    if len(counts := proto.tensor.int64_data) != 1:
        raise ValueError(f"it is a counter with {len(counts)} counts")
    return tensors.Counter(counts[0])


def _reader(proto: Any) -> DBReader:
    saved = as_message(proto.content, caffe2_pb2.DBReaderProto)
    if saved.HasField("key"):
        raise ValueError("it is a reader that Caffe2 saved at a key, which is not supported; make it with CreateDB")
    if not isinstance(saved.source, str) or not isinstance(saved.db_type, str):
        raise ValueError("it is a reader whose source or type is not UTF-8")
    place = os.fsdecode(proto.tensor.byte_data)
    reader = DBReader(saved.source, saved.db_type, *proto.tensor.int64_data[:3], place=place)
    # The weights beside it must load where the data set is absent. Its first read tries again, and raises.
    with contextlib.suppress(OSError, ValueError, ImportError):
        reader.database()
    return reader
