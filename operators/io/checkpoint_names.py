"""The names of the blobs in which a data-parallel model keeps its own state, and how Load finds them in any checkpoint.

A name is the model's, then the kind of state, and then a tag if another model in the workspace has that name too.
"""

import re
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from c2dropout.core.devices import HOST

MASKS, GENERATORS, REPLICAS = "_dropout_state", "_data_parallel_generators", "_data_parallel_replicas"
_NAME = re.compile(rf"(.+(?:{MASKS}|{GENERATORS}|{REPLICAS}))(?:_[0-9a-f]{{8}})?")


def stem(name: str) -> str | None:
    """The name without its tag, if it is that of such a blob."""
    return match[1] if (match := _NAME.fullmatch(name)) else None


def stand_ins(wanted: Collection[str], stored: Mapping[str, object]) -> dict[str, object]:
    """Values for those of the `wanted` blobs that a checkpoint has under another tag, or may lack.

    Release 0.1.0 saved only the masks' position. An empty blob says that there is nothing to go on from.
    """
    found: dict[str, object] = {}
    for name in wanted:
        if name in stored or (own := stem(name)) is None:
            continue
        namesakes = [value for other, value in stored.items() if stem(other) == own]
        if len(namesakes) == 1 and isinstance(namesakes[0], Tensor):
            found[name] = namesakes[0].clone()
        elif not namesakes and not own.endswith(MASKS):
            found[name] = torch.empty(0, dtype=torch.int64, device=HOST)
    return found
