import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from c2dropout.kernels import Key
from c2dropout.kernels.mask import stream
from tests.spec import mask_stream

VECTORS = [
    json.loads(line) for line in Path(mask_stream.__file__).with_name("mask_vectors.jsonl").read_text().splitlines()
]
MASK_VECTORS = [vector for vector in VECTORS if "bits" in vector]


def test_reference_is_philox4x32_10():
    """Known answers published with Random123."""
    zeros = mask_stream.philox4x32_10(0, 0, np.array([0], np.uint64))[0]
    ones = mask_stream.philox4x32_10(2**64 - 1, 2**64 - 1, np.array([2**64 - 1], np.uint64))[0]
    assert zeros.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert ones.tolist() == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@pytest.mark.parametrize("vector", VECTORS)
def test_vectors(vector):
    if "bits" in vector:
        kept = mask_stream.keep(*(vector[name] for name in ("n", "p", "seed", "offset", "start")))
        assert mask_stream.packed(kept).hex() == vector["bits"]
    elif "fold_in" in vector:
        seed, offset, n = vector["fold_in"]
        assert Key(seed, offset).fold_in(n) == Key(vector["result"])
    else:
        assert stream.operator_seed(*vector["operator_seed"]) == vector["result"]


@given(st.integers(0, 2**64 - 1), st.integers(0, 2**62 - 1), st.integers(0, 2**63 - 1))
def test_fold_in_equals_the_reference(seed, counter, n):
    assert Key(seed, 4 * counter).fold_in(n).seed == mask_stream.fold_in(seed, 4 * counter, n)


@pytest.mark.parametrize("arguments", [(-1,), (2**64,), (0, 2), (0, -4), (0, 2**64), (1.5,), ("1",), (0, None)])
def test_bad_keys_are_refused(arguments):
    with pytest.raises((TypeError, ValueError), match=r"Key: (seed|offset) must"):
        Key(*arguments)
