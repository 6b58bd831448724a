"""Caffe2's numbers for element types, and their torch equivalents."""

import enum

import torch

from c2dropout.proto import caffe2_pb2

DataType = enum.IntEnum("DataType", caffe2_pb2.TensorProto.DataType.items())  # type: ignore[misc]

_TORCH_DTYPES = {
    "FLOAT": torch.float32,
    "INT32": torch.int32,
    "BYTE": torch.uint8,
    "BOOL": torch.bool,
    "UINT8": torch.uint8,
    "INT8": torch.int8,
    "UINT16": torch.uint16,
    "INT16": torch.int16,
    "INT64": torch.int64,
    "FLOAT16": torch.float16,
    "DOUBLE": torch.float64,
}
_BY_NUMBER = {int(DataType[name]): dtype for name, dtype in _TORCH_DTYPES.items()}
_BY_DTYPE = {dtype: number for number, dtype in _BY_NUMBER.items()}


def torch_dtype(number: int) -> torch.dtype:
    if number not in _BY_NUMBER:
        raise ValueError(f"the data type must be one of core.DataType's {', '.join(_TORCH_DTYPES)}, got {number}")
    return _BY_NUMBER[number]


def data_type(dtype: torch.dtype) -> int:
    """Caffe2's number for a dtype, or UNDEFINED where it has none, as for bfloat16."""
    return _BY_DTYPE.get(dtype, 0)
