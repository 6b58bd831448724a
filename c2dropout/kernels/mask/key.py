"""The name of one mask."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from c2dropout import _torch
from c2dropout.kernels.mask import stream

_SIGN, _WRAP = 2**63, 2**64


def integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    return operator.index(value)


def signed(word: int) -> int:
    return word if word < _SIGN else word - _WRAP


class Key:
    """Names one mask: equal keys give equal masks, on every device. A key is immutable, and using it changes nothing.

    Args:
        seed: From 0 to 2**64 - 1.
        offset: A multiple of 4 in that range. A mask also reads the numbers at offset + 4, so keys with one seed are
            independent if their offsets are at least 8 apart.

    Raises:
        TypeError, ValueError: One of them is no int, or is out of range.
    """

    __module__ = "c2dropout"
    __slots__ = ("_words",)

    # The seed and the offset as signed numbers, which is all that torch's operators can take. After them come the
    # numbers that compiled code has folded in: it may not know their values yet, so they are folded when read.
    _words: tuple[int, ...]

    def __init__(self, seed: int, offset: int = 0) -> None:
        if type(seed) is not int or type(offset) is not int:
            seed, offset = integer(seed, "Key: seed"), integer(offset, "Key: offset")
        if not 0 <= seed < _WRAP:
            raise ValueError(f"Key: seed must be between 0 and 2**64 - 1, got {seed}")
        if not 0 <= offset < _WRAP or offset % 4:
            raise ValueError(f"Key: offset must be a multiple of 4 between 0 and 2**64 - 4, got {offset}")
        self._words = signed(seed), signed(offset)
        if not torch.compiler.is_dynamo_compiling():  # So that no compiled code is ever for one key alone.
            self._words = tuple(map(_torch.dynamic, self._words))

    @property
    def seed(self) -> int:
        seed, offset, *folded = to_words(self)
        for n in folded:
            seed, offset = stream.folded_seed(seed % _WRAP, offset % _WRAP, n), 0
        return seed % _WRAP

    @property
    def offset(self) -> int:
        return int(self._words[1]) % _WRAP if len(self._words) == 2 else 0

    def fold_in(self, n: int) -> "Key":
        """A key that is independent of this one, and of the one for any other `n`, such as a step or a layer."""
        if type(n) is not int:
            n = integer(n, "Key.fold_in: n")
        if not 0 <= n < stream.INDEX_LIMIT:
            raise ValueError(f"Key.fold_in: n must be between 0 and 2**63 - 1, got {n}")
        if not torch.compiler.is_dynamo_compiling():
            return Key(stream.folded_seed(self.seed, self.offset, n))
        return from_signed(*self._words, n)

    def __eq__(self, other: object) -> bool:
        return (self.seed, self.offset) == (other.seed, other.offset) if isinstance(other, Key) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.seed, self.offset))

    def __reduce__(self) -> tuple[type["Key"], tuple[int, int]]:
        return Key, (self.seed, self.offset)

    def __repr__(self) -> str:
        return f"Key(seed={self.seed}, offset={self.offset})"


@dataclass(frozen=True, slots=True)
class DeviceKey:
    """A key that the kernel reads when it runs, so that each replay of a CUDA graph can have another."""

    base: torch.Tensor
    """A seed and an offset, as two contiguous int64s on the GPU."""
    offset: int = 0
    """Added to the base's."""


AnyKey = Key | DeviceKey


def save_key(key: AnyKey | None, to: torch.Tensor) -> None:
    """Writes a seed and an offset into two int64s. No key is saved as zeros."""
    if isinstance(key, DeviceKey):
        to.copy_(key.base)[1:].add_(key.offset)
    else:
        seed, offset = to_words(Key(0) if key is None else Key(key.seed, key.offset))
        # Unlike a copy from the host, fills neither wait for the GPU nor break the capture of a graph.
        to.fill_(offset)[:1].fill_(seed)


def to_words(key: Key) -> list[int]:
    """The key as an operator's argument."""
    return [int(each) for each in key._words]


def from_signed(*words: int) -> Key:
    """The key that holds these words. It looks at none of them, so compiled code needs no guard on their values."""
    key = Key.__new__(Key)
    key._words = words
    return key


def from_words(words: Sequence[int]) -> Key:
    if len(words) < 2:
        raise ValueError(f"a key is a seed, an offset and any numbers to fold in, got {words}")
    key = Key(words[0] % _WRAP, words[1] % _WRAP)
    for n in words[2:]:
        key = key.fold_in(n)
    return key
