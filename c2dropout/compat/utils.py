"""`caffe2.python.utils`: conversions between arrays and messages, and small tools for scripts."""

import functools
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray

from c2dropout import core, workspace
from c2dropout.core.arguments import MakeArgument
from c2dropout.core.building.references import BlobLike
from c2dropout.optimizer.base import ITERATION, ITERATION_MUTEX, iteration_counter
from c2dropout.proto import caffe2_pb2, copy_of
from c2dropout.proto.net_files import parse_net

__all__ = [
    "ITERATION_MUTEX_NAME", "NCHW2NHWC", "NHWC2NCHW", "OPTIMIZER_ITERATION_NAME", "ArgsToDict", "BuildUniqueMutexIter",
    "Caffe2TensorToNumpyArray", "CaffeBlobToNumpyArray", "ConvertProtoToBinary", "DebugMode", "EnumClassKeyVals",
    "GetContentFromProto", "GetContentFromProtoString", "GetGPUMemoryUsageStats", "MakeArgument",
    "NumpyArrayToCaffe2Tensor", "OpAlmostEqual", "ResetBlobs", "TryReadProtoWithClass", "debug", "raiseIfNotEqual",
]  # fmt: skip

OPTIMIZER_ITERATION_NAME = ITERATION
ITERATION_MUTEX_NAME = ITERATION_MUTEX

# By NumPy's name for a type: Caffe2's name, the field that holds the elements, and the type that they have there.
_STORAGE = {
    "float16": ("FLOAT16", "int32_data", "uint16"),
    "float32": ("FLOAT", "float_data", "float32"),
    "float64": ("DOUBLE", "double_data", "float64"),
    "int64": ("INT64", "int64_data", "int64"),
    "bool": ("BOOL", "int32_data", "uint8"),
    **{name: (name.upper(), "int32_data", name) for name in ("int8", "uint8", "int16", "uint16", "int32")},
}
_NUMPY_NAMES = {ours: numpy for numpy, (ours, _, _) in _STORAGE.items()}


def NumpyArrayToCaffe2Tensor(arr: NDArray[Any], name: str | None = None) -> caffe2_pb2.TensorProto:
    """The message for an array of numbers or bools."""
    if arr.dtype.name not in _STORAGE:
        raise TypeError(f"the array must hold one of {', '.join(_STORAGE)}, got {arr.dtype}")
    kind, field, stored = _STORAGE[arr.dtype.name]
    elements = arr.astype(arr.dtype.name, copy=False).ravel().view(stored).tolist()
    return caffe2_pb2.TensorProto(name=name or None, dims=arr.shape, data_type=kind, **{field: elements})


def Caffe2TensorToNumpyArray(tensor: caffe2_pb2.TensorProto) -> NDArray[Any]:
    """The numbers or bools in a message, with its shape and type."""
    kind = caffe2_pb2.TensorProto.DataType.Name(tensor.data_type)
    if kind not in _NUMPY_NAMES:
        raise TypeError(f"the tensor must hold one of {', '.join(_NUMPY_NAMES)}, got {kind}")
    _, field, stored = _STORAGE[_NUMPY_NAMES[kind]]
    return _shaped(getattr(tensor, field), list(tensor.dims), stored).view(_NUMPY_NAMES[kind])


def CaffeBlobToNumpyArray(blob: Any) -> NDArray[Any]:
    """The values of a Caffe 1 BlobProto, which has its sizes in `shape` or in four fields of their own."""
    shape = [blob.num, blob.channels, blob.height, blob.width] if blob.num else list(blob.shape.dim)
    return _shaped(blob.data, shape, "float32")


def _shaped(elements: Any, shape: list[int], dtype: str) -> NDArray[Any]:
    if min(shape, default=0) < 0 or math.prod(shape) != len(elements):
        raise ValueError(f"the message has {len(elements)} elements, which do not make shape {shape}")
    return np.array(elements, dtype).reshape(shape)


def NHWC2NCHW(tensor: NDArray[Any]) -> NDArray[Any]:
    """A view with the last axis moved to second place."""
    return np.moveaxis(tensor, -1, 1)


def NCHW2NHWC(tensor: NDArray[Any]) -> NDArray[Any]:
    """A view with the second axis moved to last place."""
    return np.moveaxis(tensor, 1, -1)


def TryReadProtoWithClass(cls: Any, s: str | bytes) -> Any:
    """A message of this class, from its text or its binary form. Raises DecodeError if `s` is neither."""
    if cls is caffe2_pb2.NetDef:
        try:
            return parse_net(s.encode() if isinstance(s, str) else s, "it")
        except ValueError as error:
            raise DecodeError(f"this is not a binary NetDef, nor the text of one: {error}") from None
    try:
        return text_format.Parse(s if isinstance(s, str) else s.decode("utf-8-sig"), cls())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        as_text = error
    try:
        return cls.FromString(s.encode() if isinstance(s, str) else s)
    except DecodeError:
        raise DecodeError(f"this is not a binary {cls.__name__}, nor the text of one: {as_text}") from None


def GetContentFromProto(obj: Message, function_map: Mapping[Any, Callable[[Any], Any]]) -> Any:
    """What the function for the message's class returns for it, or None if there is no such function."""
    return function_map[type(obj)](obj) if type(obj) in function_map else None


def GetContentFromProtoString(s: str | bytes, function_map: Mapping[Any, Callable[[Any], Any]]) -> Any:
    """Reads `s` as the first class that it fits, and returns what that class's function does."""
    for cls, function in function_map.items():
        try:
            message = TryReadProtoWithClass(cls, s)
        except DecodeError:
            continue
        return function(message)
    raise DecodeError(f"this is none of {', '.join(cls.__name__ for cls in function_map)}, as text or as binary")


def ConvertProtoToBinary(
    proto_class: Any, filename: str | os.PathLike[str], out_filename: str | os.PathLike[str]
) -> None:
    """Reads a message of this class from a text or binary file, and writes its binary form."""
    message = TryReadProtoWithClass(proto_class, Path(filename).read_bytes())
    Path(out_filename).write_bytes(message.SerializeToString())


def ArgsToDict(args: Iterable[caffe2_pb2.Argument]) -> dict[str, Any]:
    """Each argument's value by its name. An empty list is None."""
    return {
        argument.name: next((value for field, value in argument.ListFields() if field.name != "name"), None)
        for argument in args
    }


def OpAlmostEqual(
    op_a: caffe2_pb2.OperatorDef, op_b: caffe2_pb2.OperatorDef, ignore_fields: str | Iterable[str] | None = None
) -> bool:
    """Whether two operators are equal apart from these fields."""
    first, second = copy_of(op_a), copy_of(op_b)
    for field in [ignore_fields] if isinstance(ignore_fields, str) else ignore_fields or ():
        first.ClearField(field)
        second.ClearField(field)
    return bool(first == second)


def GetGPUMemoryUsageStats() -> dict[str, Any]:
    """The bytes in torch's tensors on each GPU, now and at their peak, and the sums of those over the GPUs."""
    now, peak = (
        np.array([count(gpu) for gpu in range(torch.cuda.device_count())], np.int64)
        for count in (torch.cuda.memory_allocated, torch.cuda.max_memory_allocated)
    )
    return {"total_by_gpu": now, "max_by_gpu": peak, "total": now.sum(), "max_total": peak.sum()}


def ResetBlobs(blobs: Iterable[BlobLike]) -> None:
    """Frees the values of blobs, which stay in the workspace."""
    for name in blobs:
        workspace.FeedBlob(name, np.empty(0, np.float32), core.DeviceOption(caffe2_pb2.CPU))


def BuildUniqueMutexIter(
    init_net: core.Net,
    net: core.Net,
    iter: BlobLike | None = None,
    iter_mutex: BlobLike | None = None,
    iter_val: int = 0,
) -> core.BlobReference:
    """The blob that counts the runs of `net`. Its operators are added unless `init_net` has it already."""
    return iteration_counter(init_net, net, iter or ITERATION, iter_mutex or ITERATION_MUTEX, iter_val)


def raiseIfNotEqual(a: object, b: object, msg: str) -> None:
    """Raises a ValueError that starts with `msg`, unless `a` equals `b`."""
    if a != b:
        raise ValueError(f"{msg}: {a} is not {b}")


def EnumClassKeyVals(cls: type) -> dict[str, str]:
    """A class's upper-case attributes that hold strings."""
    found = {name: getattr(cls, name) for name in dir(cls) if name.isupper()}
    return {name: value for name, value in found.items() if isinstance(value, str)}


class DebugMode:
    """Opens the debugger where a function fails."""

    @staticmethod
    def run(func: Callable[[], Any]) -> Any:
        """Returns `func()`. An exception is raised again after the debugger, which opens only at a terminal."""
        try:
            return func()
        except Exception:
            if sys.stdin is not None and sys.stdin.isatty():
                import pdb

                traceback.print_exc()
                pdb.post_mortem()
            raise


def debug(f: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that calls the function through `DebugMode.run`."""
    return functools.wraps(f)(lambda *args, **kwargs: DebugMode.run(functools.partial(f, *args, **kwargs)))
