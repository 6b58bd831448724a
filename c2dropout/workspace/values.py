"""Feeding and fetching blobs: NumPy arrays by copy, and torch tensors by sharing."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from google.protobuf.message import Message
from torch import Tensor

from c2dropout._forks import Guard
from c2dropout.core import scope
from c2dropout.core.building.references import BlobLike, blob_name
from c2dropout.core.devices import torch_device
from c2dropout.core.errors import suggestion
from c2dropout.core.runtime.blobs import Blob, Output, PackedMask, adding_blobs, share_memory
from c2dropout.core.runtime.cuda_graph import is_written_by_a_graph
from c2dropout.files.tensors import Counter
from c2dropout.kernels._native import check_plain
from c2dropout.proto import as_message, caffe2_pb2
from c2dropout.workspace.spaces import current

_NUMPY_DTYPES = {
    (dtype.kind, dtype.itemsize): dtype
    for dtype in map(np.dtype, ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"))
}


def Blobs() -> list[str]:
    """The names of the current workspace's blobs."""
    return [blob.name for blob in list(current().blobs.values()) if blob.exists]


def HasBlob(name: BlobLike) -> bool:
    """Whether the current workspace has this blob, with or without a value."""
    blob = current().blobs.get(blob_name(name))
    return blob is not None and blob.exists


def CreateBlob(name: BlobLike) -> bool:
    """Makes a blob with no value, unless it exists, so that a net which reads it can be created."""
    created_blob(name).withdrawn = False
    return True


def created_blob(name: BlobLike) -> Blob:
    """The blob of this name. A new one counts as absent until it has a value, so a feed that fails leaves nothing."""
    name, blobs = blob_name(name), current().blobs
    if name not in blobs:
        made = Blob(name)
        made.withdrawn = True
        with adding_blobs.lock:
            blobs.setdefault(name, made)
    return blobs[name]


def existing_blob(name: BlobLike) -> Blob:
    if not HasBlob(name := blob_name(name)):
        raise RuntimeError(f'there is no blob "{name}" in the workspace{suggestion(name, Blobs())}')
    return current().blobs[name]


def FeedBlob(name: BlobLike, arr: Any, device_option: caffe2_pb2.DeviceOption | None = None) -> bool:
    """Copies a value into a blob.

    Args:
        arr: A NumPy array, tensor, string or protobuf message. Anything else raises TypeError.
        device_option: Where numbers go. The default is the current device scope, or else the CPU.
    """
    if isinstance(arr, Message):
        arr = arr.SerializeToString()
    if isinstance(arr, str | bytes):
        Output(created_blob(name), torch_device(None)).set(_as_bytes(arr))
        return True
    if isinstance(arr, np.ndarray) and arr.dtype.kind in "OSUT":
        strings = np.array([_as_bytes(item) for item in np.asarray(arr).ravel()], dtype=object).reshape(arr.shape)
        Output(created_blob(name), torch_device(None)).set(strings)
        return True

    source = as_tensor(name, arr)
    option = scope.CurrentDeviceScope() if device_option is None else as_message(device_option, caffe2_pb2.DeviceOption)
    device, blob = torch_device(option), created_blob(name)
    _disown_if_lent(blob)
    before = blob.value
    try:
        Output(blob, device).copy(source)
    except BaseException as error:
        if blob.value is not before:
            blob.hold(before)
        if isinstance(error, RuntimeError):
            raise type(error)(f'FeedBlob: blob "{blob.name}": {error}') from error
        raise
    return True


def _as_bytes(item: object) -> bytes:
    if not isinstance(item, str | bytes):
        raise TypeError(f"FeedBlob: an array of objects must hold strings, got {type(item).__name__}")
    return item.encode() if isinstance(item, str) else bytes(item)


def as_tensor(name: BlobLike, value: object) -> Tensor:
    subject = f'the value for blob "{blob_name(name)}"'
    if isinstance(value, Tensor):
        check_plain(value, subject)
        if value.is_meta:
            raise TypeError(f"{subject} is a meta tensor, which holds nothing")
        return value.detach()
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"{subject} must be a NumPy array, a tensor or a string, got {type(value).__name__}")
    if (dtype := _NUMPY_DTYPES.get((value.dtype.kind, value.itemsize))) is None:
        raise TypeError(
            f"{subject} must hold booleans, integers, floats of 16 to 64 bits or strings, got {value.dtype}; "
            "convert it with astype"
        )
    # NumPy counts ulonglong as uint64, and ignores the strides of an empty array and of an axis of length one. Torch
    # does neither.
    array = np.require(value, dtype, ["C", "A", "W", "E"]).view(dtype)
    return torch.from_numpy(array.reshape(-1).reshape(array.shape) if array.size > 1 else array.copy())


def FetchBlob(name: BlobLike) -> Any:
    """Returns a NumPy copy of a blob. A mask comes as bools, and bfloat16, which NumPy lacks, as float32.

    Raises:
        RuntimeError: If there is no such blob.
    """
    return copy_of_value(existing_blob(name))


def copy_of_value(blob: Blob) -> Any:
    value = blob.value.to_bool() if isinstance(blob.value, PackedMask) else blob.checked_value()
    if isinstance(value, Tensor):
        dtype = torch.float32 if value.dtype is torch.bfloat16 else value.dtype
        return value.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).numpy(force=True)
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, bytes):
        return value
    if isinstance(value, Counter):
        return np.array([value.value], np.int64)
    # Scripts fetch every blob in a loop, and Caffe2 answers with a description where there is no tensor.
    return f"{blob.name}, {'uninitialized' if value is None else f'a {type(value).__name__}'}".encode()


def FetchBlobs(names: Iterable[BlobLike]) -> list[Any]:
    """What `FetchBlob` gives for each name."""
    return [FetchBlob(name) for name in names]


def feed_tensor(name: BlobLike, tensor: Tensor) -> None:
    """Makes a blob share `tensor`'s memory, on its device. Nets see later changes to it, and never write into it.

    An operator that writes the blob gives it memory of its own, which ends the sharing.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f'feed_tensor: blob "{blob_name(name)}" needs a torch.Tensor, got {type(tensor).__name__}')
    shared = as_tensor(name, tensor)
    if shared.is_cuda and is_written_by_a_graph(shared, created_blob(name)):
        shared = shared.clone()  # A graph's addresses are fixed, so it cannot be told to write elsewhere.
    _stop_writing_into(shared)
    blob = created_blob(name)
    blob.expose()
    blob.hold(shared)


def fetch_tensor(name: BlobLike) -> Tensor:
    """A blob's own tensor, with no copy. It is valid until the next run. A mask is unpacked into a new bool tensor."""
    blob = existing_blob(name)
    if isinstance(blob.value, PackedMask):
        return blob.value.to_bool()
    if not isinstance(blob.value, Tensor):
        raise RuntimeError(f'blob "{blob.name}" holds {"nothing yet" if blob.value is None else "no tensor"}')
    blob.expose()
    _note_lender(blob, blob.value)
    return blob.value.detach()


def GetBlobSizeBytes(name: BlobLike) -> int:
    """The bytes of tensor data in a blob. For a mask, that is one bit per element, and for strings their lengths."""
    value = existing_blob(name).value
    tensor = value.bits if isinstance(value, PackedMask) else value
    if isinstance(value, np.ndarray):
        return sum(map(len, value.flat))
    return tensor.nbytes if isinstance(tensor, Tensor) else 0


class _BlobMapping(Mapping[BlobLike, Any]):
    """`workspace.blobs[name]` fetches, and assigning to it feeds."""

    def __getitem__(self, name: BlobLike) -> Any:
        if not HasBlob(name):
            raise KeyError(name)
        return FetchBlob(name)

    def __setitem__(self, name: BlobLike, value: Any) -> None:
        FeedBlob(name, value)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, BlobLike) and HasBlob(name)

    def __iter__(self) -> Iterator[str]:
        return iter(Blobs())

    def __len__(self) -> int:
        return len(Blobs())


blobs = _BlobMapping()


# The blobs whose memory fetch_tensor has handed out, which must not write into it if it is fed back.
_lenders: "weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[Blob]]" = weakref.WeakKeyDictionary()
_lenders_guard = Guard()


def _note_lender(blob: Blob, tensor: Tensor) -> None:
    if blob.room is not None or blob.tie:
        with _lenders_guard.lock:
            _lenders[tensor.untyped_storage()] = weakref.ref(blob)


def _disown_if_lent(blob: Blob) -> None:
    if isinstance(value := blob.value, Tensor) and value.untyped_storage() in _lenders:
        blob.room = None


def _stop_writing_into(tensor: Tensor) -> None:
    """Makes the blob that lent this memory, if one did, take new memory at its next write."""
    storage = tensor.untyped_storage()
    with _lenders_guard.lock:
        # Memory that has come through NumPy or DLPack has another storage, which is not resizable.
        is_known = storage.resizable() or storage in _lenders
        suspects = [_lenders.get(storage)] if is_known else list(_lenders.values())
    for suspect in suspects:
        blob = suspect() if suspect else None
        if blob is not None and isinstance(value := blob.value, Tensor) and share_memory(value, tensor):
            blob.room = None


def SerializeBlob(name: BlobLike) -> bytes:
    """The bytes of one BlobProto that holds the blob, as Save would store it."""
    return serialized(existing_blob(name), blob_name(name))


def serialized(blob: Blob, name: str) -> bytes:
    from c2dropout.operators.io.saved_blobs import to_records  # Late, since it registers every operator.

    if blob.value is None:
        raise RuntimeError(f'blob "{blob.name}" holds nothing yet')
    return next(to_records(name, blob.checked_value(), None))[1]


def DeserializeBlob(name: BlobLike, serialized: bytes) -> None:
    """Gives a blob the value from SerializeBlob. A tensor goes to the device that it came from."""
    from c2dropout.operators.io.saved_blobs import SavedBlob

    saved = SavedBlob()
    try:
        saved.add(serialized)
        value = saved.value(None)
    except ValueError as error:
        raise ValueError(f'blob "{blob_name(name)}" cannot be deserialized: {error}') from error
    Output(created_blob(name), torch_device(None)).set(value)
