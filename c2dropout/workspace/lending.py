"""Remembers whose memory `fetch_tensor` has handed out, so that a blob does not write into what comes back."""

import weakref

import torch
from torch import Tensor

from c2dropout._forks import Guard
from c2dropout.core.runtime.blobs import Blob, share_memory

_lenders: "weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[Blob]]" = weakref.WeakKeyDictionary()
_guard = Guard()


def lend(blob: Blob, tensor: Tensor) -> None:
    if blob.owned or blob.tie:
        with _guard.lock:
            _lenders[tensor.untyped_storage()] = weakref.ref(blob)


def give_up_if_lent(blob: Blob) -> None:
    if isinstance(value := blob.value, Tensor) and value.untyped_storage() in _lenders:
        blob.owned = False


def stop_writing_into(tensor: Tensor) -> None:
    """Makes the blob that lent this memory, if one did, take new memory at its next write."""
    storage = tensor.untyped_storage()
    with _guard.lock:
        # Memory that has come through NumPy or DLPack has another storage, which is not resizable.
        is_known = storage.resizable() or storage in _lenders
        suspects = [_lenders.get(storage)] if is_known else list(_lenders.values())
    for suspect in suspects:
        blob = suspect() if suspect else None
        if blob is not None and isinstance(value := blob.value, Tensor) and share_memory(value, tensor):
            blob.owned = False
