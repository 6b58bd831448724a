"""The mask stream's constants and seeds, in Python integers. docs/mask-stream.md defines the stream."""

import hashlib
import re

ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
OFFSET_STEP = 8
"""How far one call advances the offset, whatever its size."""
INDEX_LIMIT = 2**63

_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF
_DEVICE_SCOPE = re.compile(r"(?:cpu|gpu)_\d+/")


def threshold(p: float) -> int:
    """An element is kept if its 32-bit draw is at least this."""
    return int(p * 2**32 + 0.5)


def scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def round_keys(seed: int) -> list[tuple[int, int]]:
    return [((seed + i * _KEY_STEPS[0]) & _WORD, ((seed >> 32) + i * _KEY_STEPS[1]) & _WORD) for i in range(ROUNDS)]


def _philox(seed: int, counter: int, block: int) -> tuple[int, int, int, int]:
    words = (counter & _WORD, counter >> 32, block & _WORD, block >> 32)
    for key in round_keys(seed):
        first, second = words[0] * MULTIPLIERS[0], words[2] * MULTIPLIERS[1]
        words = (second >> 32 ^ words[1] ^ key[0], second & _WORD, first >> 32 ^ words[3] ^ key[1], first & _WORD)
    return words


def folded_seed(seed: int, offset: int, n: int) -> int:
    """The seed of Key(seed, offset).fold_in(n). It comes from a block that no mask reaches."""
    words = _philox(seed, offset // 4, INDEX_LIMIT + n)
    return words[0] | words[1] << 32


def without_device_scope(name: str) -> str:
    return _DEVICE_SCOPE.sub("", name, count=1)


def operator_seed(random_seed: int, mask_name: str, occurrence: int = 0, replica: int = 0) -> int:
    """The seed of the operator that writes a net's `occurrence`-th mask of this name."""
    text = f"{random_seed}:{replica}:{occurrence}:{without_device_scope(mask_name)}"
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")
