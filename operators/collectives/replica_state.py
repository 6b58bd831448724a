"""Keeps the blobs in which replicas differ, such as BMUF's momenta, in one blob on rank 0.

A replica's parcel has a JSON list of each tensor's name, type and shape, and then their bytes.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from c2dropout.core import Operator, Run
from c2dropout.operators.collectives import parcels
from c2dropout.operators.collectives.handshakes import Handshake, task_facts
from c2dropout.operators.collectives.world import ARGUMENTS, World
from c2dropout.operators.common import register_io


def _parcel(tensors: Mapping[str, Tensor]) -> list[parcels.Words]:
    index = [[name, str(each.dtype).removeprefix("torch."), each.shape] for name, each in tensors.items()]
    return [parcels.to_json(index), *map(parcels.to_words, tensors.values())]


def tensors_in(parcel: list[parcels.Words]) -> dict[str, Tensor]:
    try:
        described = zip(parcels.from_json(parcel[0]), parcel[1:], strict=True)
        return {name: parcels.from_words(words, vars(torch)[dtype], shape) for (name, dtype, shape), words in described}
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"the replicas' state in the checkpoint is damaged ({error})") from None


@register_io(
    "_RecordReplicas", inputs=(0, None), outputs=1, arguments=(*ARGUMENTS, "owners", "names"), writes_to_host=True
)
def record_replicas(op: Operator) -> Run:
    """`owners` has the position of each input's replica in this process, and `names` the name to keep it under."""
    world, owners, names = World(op), op.args.ints("owners", ()), op.args.strings("names", ())
    if not len(owners) == len(names) == op.input_count or not set(owners) <= set(range(world.devices)):
        raise ValueError("needs one of this process's replicas, and a name, for each input")

    def run(*values: object) -> None:
        tensors: list[dict[str, Tensor]] = [{} for _ in world.replicas]
        for owner, name, value in zip(owners, names, values, strict=True):
            if isinstance(value, Tensor):
                tensors[owner][name] = value
        words = parcels.pack(dict(zip(world.replicas, map(_parcel, tensors), strict=True)))
        found = Handshake(world, task_facts(world, "recording the replicas' state"), words, to_first=True).wait()
        if not world.is_local:
            words = np.zeros(0, np.int64) if world.rank else np.concatenate(found)
        op.outputs[0].set(torch.from_numpy(words))

    return run
