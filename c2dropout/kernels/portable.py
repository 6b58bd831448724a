"""The portable back end: the same masks and values from ordinary torch operators, on any device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from c2dropout.kernels import packing, stream

_CHUNK = 1 << 22  # Elements at a time, which bounds the int64 scratch. A multiple of 8.
_WORD = 0xFFFFFFFF


class PortableBackend:
    name = "portable"

    def draw(self, x: Tensor, y: Tensor, bits: Tensor | None, p: float, key: stream.Key, start: int) -> None:
        for elements, packed in _chunks(x.numel()):
            kept = _keep(start + elements.start, start + elements.stop, p, key, x.device)
            _scale(x, y, elements, kept, p)
            if bits is not None:
                bits[packed] = packing.pack(kept)

    def apply(self, x: Tensor, y: Tensor, bits: Tensor, p: float) -> None:
        for elements, packed in _chunks(x.numel()):
            _scale(x, y, elements, packing.unpack(bits[packed], [elements.stop - elements.start]), p)


def _chunks(count: int) -> Iterator[tuple[slice, slice]]:
    for begin in range(0, count, _CHUNK):
        end = min(begin + _CHUNK, count)
        yield slice(begin, end), slice(begin // 8, packing.packed_size(end))


def _scale(x: Tensor, y: Tensor, elements: slice, kept: Tensor, p: float) -> None:
    real = torch.promote_types(x.dtype, torch.float32)
    y.detach().view(-1)[elements] = x.detach().view(-1)[elements].to(real) * (kept.to(real) * stream.scale(p))


def _keep(begin: int, end: int, p: float, key: stream.Key, device: torch.device) -> Tensor:
    blocks = torch.arange(begin // 8, (end + 7) // 8, dtype=torch.int64, device=device)
    draws = _halves(key.seed, key.offset // 4, blocks) << 16 | _halves(key.seed, key.offset // 4 + 1, blocks)
    return draws[begin % 8 :][: end - begin] >= stream.threshold(p)


def _halves(seed: int, counter: int, blocks: Tensor) -> Tensor:
    """The eight 16-bit halves of each Philox block."""
    words = [torch.full_like(blocks, counter & _WORD), torch.full_like(blocks, counter >> 32)]
    words += [blocks & _WORD, blocks >> 32]
    for key in stream.round_keys(seed):
        # A product can wrap past int64's sign, which leaves its 64 bits as they should be.
        first, second = words[0] * stream.MULTIPLIERS[0], words[2] * stream.MULTIPLIERS[1]
        words = [(second >> 32 ^ words[1] ^ key[0]) & _WORD, second, (first >> 32 ^ words[3] ^ key[1]) & _WORD, first]
    return torch.stack([word >> shift & 0xFFFF for word in words for shift in (0, 16)], 1).view(-1)
