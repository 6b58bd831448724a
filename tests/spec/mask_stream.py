"""Executable definition of the c2dropout mask stream, version 1 (see docs/mask-stream.md).

Slow on purpose: it always draws both halves of every number. Run it to print test vectors.
"""

import hashlib
import json
import math
import re

import numpy as np

_LOW = np.uint64(0xFFFFFFFF)
_32 = np.uint64(32)


def philox4x32_10(seed: int, counter: int, blocks: np.ndarray) -> np.ndarray:
    """Four 32-bit words per block, for key `seed` and the 128-bit counter `block << 64 | counter`."""
    blocks = blocks.astype(np.uint64)
    c0 = np.full_like(blocks, counter & 0xFFFFFFFF)
    c1 = np.full_like(blocks, counter >> 32 & 0xFFFFFFFF)
    c2, c3 = blocks & _LOW, blocks >> _32
    k0, k1 = seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF
    for _ in range(10):
        a, b = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = (b >> _32) ^ c1 ^ np.uint64(k0), b & _LOW, (a >> _32) ^ c3 ^ np.uint64(k1), a & _LOW
        k0, k1 = (k0 + 0x9E3779B9) & 0xFFFFFFFF, (k1 + 0xBB67AE85) & 0xFFFFFFFF
    return np.stack([c0, c1, c2, c3], axis=-1).astype("<u4")


def keep(n: int, p: float, seed: int, offset: int, start: int = 0) -> np.ndarray:
    """Whether each of the elements `start` to `start + n - 1` is kept."""
    assert offset % 4 == 0
    blocks = np.arange(start // 8, (start + n + 7) // 8, dtype=np.uint64)
    high = philox4x32_10(seed, offset // 4, blocks).view("<u2").ravel().astype(np.int64)
    low = philox4x32_10(seed, offset // 4 + 1, blocks).view("<u2").ravel().astype(np.int64)
    draws = (high << 16 | low)[start % 8 :][:n]
    return draws >= int(p * 2**32 + 0.5)


def fold_in(seed: int, offset: int, n: int) -> int:
    """The seed of `Key(seed, offset).fold_in(n)`, whose offset is 0. No mask reaches these blocks."""
    assert 0 <= n < 2**63
    words = philox4x32_10(seed, offset // 4, np.array([2**63 + n], dtype=np.uint64))[0]
    return int(words[1]) << 32 | int(words[0])


def keyed_mask(seed: int, offset: int, position: int, samples: range | None, shape: tuple, p: float) -> np.ndarray:
    """The flat mask of the dropout at `position` in `keyed(Key(seed, offset), samples)`, which shares no axis."""
    seed, size, start = fold_in(seed, offset, 2**63 - 1), math.prod(shape), 0
    if samples and shape and shape[0] % len(samples) == 0:
        start = samples.start * (size // len(samples))
    elif samples is not None:
        seed = fold_in(seed, 0, samples.start)
    return keep(size, p, seed, math.prod(shape[1:]) % (2**31 - 1) * 2**32 + 8 * position, start)


def operator_seed(random_seed: int, mask_name: str, occurrence: int = 0, replica: int = 0) -> int:
    """The seed of a net's operator.

    `occurrence` counts the net's earlier masks with the same name, once the device scope is removed.
    data_parallel_model counts them within a replica, and passes the replica's index over all hosts.
    """
    name = re.sub(r"(cpu|gpu)_\d+/", "", mask_name, count=1)
    digest = hashlib.sha256(f"{random_seed}:{replica}:{occurrence}:{name}".encode()).digest()
    return int.from_bytes(digest[:8], "little")


def packed(mask: np.ndarray) -> bytes:
    """Element i is bit i % 8 of byte i // 8; the unused bits of the last byte are zero."""
    return np.packbits(mask, bitorder="little").tobytes()


if __name__ == "__main__":
    # The last two ratios sit one step either side of element 0's draw, so only its low half decides.
    zero = np.zeros(1, dtype=np.uint64)
    first = (int(philox4x32_10(7, 0, zero)[0, 0]) & 0xFFFF) << 16 | int(philox4x32_10(7, 1, zero)[0, 0]) & 0xFFFF
    cases = [
        (64, 0.5, 0, 0, 0),
        (67, 0.1, 1701, 8, 0),
        (61, 0.9, 2**64 - 1, 2**34 - 4, 0),
        (64, 0.3, 42, 16, 2**35 - 21),
        (9, 0.0, 1, 0, 0),
        (9, 1.0, 1, 0, 0),
        (8, first / 2**32, 7, 0, 0),
        (8, (first + 1) / 2**32, 7, 0, 0),
    ]
    for n, p, seed, offset, start in cases:
        bits = packed(keep(n, p, seed, offset, start)).hex()
        print(json.dumps({"n": n, "p": p, "seed": seed, "offset": offset, "start": start, "bits": bits}))
    for args in [(0, 0, 0), (42, 16, 7)]:
        print(json.dumps({"fold_in": args, "result": fold_in(*args)}))
    for args in [(1701, "_drop1_mask", 0, 0), (1701, "gpu_3/_drop1_mask", 1, 3)]:
        print(json.dumps({"operator_seed": args, "result": operator_seed(*args)}))
