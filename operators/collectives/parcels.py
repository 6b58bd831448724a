"""Packs what each replica has of its own into one run of int64 words, to be sent or saved.

A replica's parcel is the format's version, the replica's number, the number of its items, their lengths, and the items.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

VERSION = 1
Words: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]
Parcels = dict[int, list[Words]]


def pack(parcels: Mapping[int, Sequence[Words]]) -> Words:
    pieces: list[Words] = [np.zeros(0, np.int64)]
    for replica, items in parcels.items():
        pieces += [np.array([VERSION, replica, len(items), *map(len, items)], np.int64), *items]
    return np.concatenate(pieces)


def unpack(words: Words) -> Parcels:
    """The items are views."""
    parcels: Parcels = {}
    end = 0

    def take(count: int) -> Words:
        nonlocal end
        if not 0 <= count <= len(words) - end:
            raise ValueError("it is damaged")
        end += count
        return words[end - count : end]

    while end < len(words):
        version, replica, count = take(3).tolist()
        if version != VERSION:
            raise ValueError(f"it has version {version}; this release reads {VERSION}")
        parcels[replica] = [take(length) for length in take(count).tolist()]
    return parcels


def unpack_blob(value: Tensor, name: str) -> Parcels:
    try:
        if value.numel() and (value.dtype is not torch.int64 or value.dim() != 1):
            raise ValueError(f"it must be a vector of int64, got {value.dtype} {list(value.shape)}")
        return unpack(value.numpy(force=True)) if value.numel() else {}
    except ValueError as error:
        raise ValueError(f'"{name}" cannot be read: {error}') from None


def to_words(tensor: Tensor) -> Words:
    """Its bytes, and zeros up to a whole word. It may be a view."""
    flat = tensor.cpu().contiguous().as_strided([tensor.numel()], [1])  # A single element may have any stride.
    content = flat.view(torch.uint8).numpy() if tensor.numel() else np.zeros(0, np.uint8)
    return (np.pad(content, (0, -len(content) % 8)) if len(content) % 8 else content).view(np.int64)


def from_words(words: Words, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu")
    if tensor.numel():
        tensor.view(-1).view(torch.uint8).numpy()[:] = words.view(np.uint8)[: tensor.nbytes]
    return tensor


def to_json(value: object) -> Words:
    text = json.dumps(value).encode()
    return np.frombuffer(bytearray(text + b" " * (-len(text) % 8)), np.int64)


def from_json(words: Words) -> Any:
    return json.loads(words.tobytes())
