"""Fails unless the tests launched every CUDA kernel, with every value of each of its options.

Usage: python -m tests.sanitizing.forms FILE..., where the plugin's --launched has written the files.
"""

import sys
from pathlib import Path
from typing import get_args

import torch

from c2dropout.kernels import attention
from c2dropout.kernels.backends.cuda.attention.kernels import Pass
from c2dropout.kernels.backends.cuda.dropout import fused, masking, strided
from c2dropout.kernels.backends.jobs import ACTIVATIONS, CELLS, FUNCTIONS
from tests.support import DTYPES

BOTH = False, True
_PLAIN = {"dtype": DTYPES, "indirect": BOTH, "shifted": BOTH, "shard": BOTH}
_FUSED = {"narrow": DTYPES, "wide": DTYPES, "indirect": BOTH, "aligned": BOTH, "backward": BOTH, "shard": BOTH}
OPTIONS = {
    "FlatVariant": {**_PLAIN, "mask": ("kRead", "kDraw", "kDrawAndSave"), "aligned": BOTH},
    "MaskVariant": {"indirect": BOTH, "shard": BOTH},
    "StridedVariant": {**_PLAIN, "mask": ("kRead", "kDraw")},
    "Geometry": {"walk": get_args(strided.Walk), "gathered": BOTH, "huge": BOTH},
    "ShardForm": {"huge": BOTH, "ragged": BOTH, "long": BOTH},
    "FusedVariant": {
        **_FUSED,
        "mask": ("kAll", "kRead", "kDraw"),
        "activation": ACTIVATIONS,
        "bias": get_args(fused.Bias),
        "second": BOTH,
        "keeps": BOTH,
    },
    "NormVariant": {**_FUSED, "mask": ("kAll", "kDraw"), "centred": BOTH, "team": (1, 4, 64, 512), "octets": (0, 1, 2)},
    "AttentionVariant": {
        "name": get_args(Pass),
        "dtype": attention.DTYPES,
        "bias": (None, torch.bool, *attention.DTYPES),
        **dict.fromkeys(("causal", "draws", "indirect", "ragged", "bias_gradient", "sums_heads"), BOTH),
    },
    "Tiling": {"rows": (32, 64, 128), "columns": (32, 64), "stages": (1, 2, 3)},
    "SumVariant": {"dtype": DTYPES},
    "CellVariant": {"kind": CELLS, "backward": BOTH},
    "ProductVariant": {"tiles": (1, 5), "shares": (1, 16), "rounds": (4, 6)},
    "ElementwiseVariant": {"name": FUNCTIONS},
    "LossVariant": {"name": ["softmax_loss"]},
    "MomentumVariant": {"name": ["momentum"]},
    "ImageVariant": {"function": ("max_pool_gradient", "lrn", "lrn_gradient"), "huge": BOTH},
}


def choices_in(variant, shard=False):
    """Each option of a variant and of its parts, as a line of text."""
    if isinstance(variant, masking.ShardVariant):
        yield from choices_in(variant.whole, True)
        variant = variant.form
    for option, value in {**variant._asdict(), "shard": shard}.items():
        if isinstance(value, tuple):
            yield from choices_in(value)
        else:
            yield f"{type(variant).__name__} {option} {value}"


def main(*files):
    launched = {line for file in files for line in Path(file).read_text().splitlines()}
    wanted = {f"{kind} {name} {each}" for kind in OPTIONS for name, values in OPTIONS[kind].items() for each in values}
    if missing := sorted(wanted - launched):
        sys.exit("\n".join(["No test with the sanitize mark launched these:", *missing]))
    print(f"All {len(wanted)} choices of {len(OPTIONS)} kinds of variant were launched")


if __name__ == "__main__":
    main(*sys.argv[1:])
