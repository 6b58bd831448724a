"""Keeps the position of every replica's masks in one blob, so that any one process can write a whole checkpoint.

The blob is int64, of shape [replicas, dropouts, 2]: the bits of each stream's seed and offset, with a replica's streams
in the net's order. It is empty until the net has run.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from c2dropout.core import Operator, register_operator
from c2dropout.core.devices import HOST
from c2dropout.core.randomness import MaskStream
from c2dropout.core.registry import Run
from c2dropout.kernels import Key
from c2dropout.operators.collectives.world import ARGUMENTS, World
from c2dropout.operators.common import unknown_shapes


def _by_replica(op: Operator, world: World) -> dict[int, list[MaskStream]]:
    own = range(world.rank * world.devices, (world.rank + 1) * world.devices)
    return {replica: [each for each in op.randomness.streams if each.replica == replica] for replica in own}


@register_operator(
    "_SeekMasks", inputs=1, outputs=1, arguments=ARGUMENTS, any_device=[0], shapes=unknown_shapes, side_effects=True
)
def seek_masks(op: Operator) -> Run:
    """Starts a run from the blob's position if that is news, unless set_dropout_state has just given another."""
    world, name, notes = World(op), op.definition.input[0], op.randomness.notes

    def run(table: Tensor) -> None:
        op.outputs[0].set(b"")
        was_set, notes.was_set = notes.was_set, False
        recorded, notes.recorded = notes.recorded, None  # After a run that fails, the blob is news again.
        if was_set or not table.numel() or table.tolist() == recorded:
            return
        replicas = _by_replica(op, world)
        width = max(map(len, replicas.values()))
        if table.dtype is not torch.int64 or table.shape[1:] != (width, 2):
            raise ValueError(
                f'"{name}" must be int64 of shape [replicas, {width}, 2], for a model with {width} dropouts, got '
                f"{table.dtype} {list(table.shape)}; if it is another model's, leave it out when loading, or give the "
                "two models different names"
            )
        saved = table.cpu().numpy().view(np.uint64).tolist()
        # A replica that the checkpoint did not have starts from the beginning of its own streams.
        moves = [
            (each, Key(*position))
            for replica, streams in replicas.items()
            if replica < len(saved)
            for each, position in zip(streams, saved[replica], strict=False)
        ]
        for each, key in moves:
            each.seed, each.offset = key.seed, key.offset

    return run


@register_operator(
    "_GatherMasks",
    inputs=1,
    outputs=1,
    arguments=ARGUMENTS,
    in_place=True,
    opaque=[0],
    shapes=unknown_shapes,
    side_effects=True,
)
def gather_masks(op: Operator) -> Run:
    """Follows the last dropout, and does not wait. Offsets must be sent: a rank with longer sequences draws more.

    It reads the output of _SeekMasks only so that a predictor cut from the net leaves it out.
    """
    world = World(op)

    def run(_: object) -> None:
        replicas = list(_by_replica(op, world).values())
        table = np.zeros((len(replicas), max(map(len, replicas)), 2), np.uint64)
        for rows, streams in zip(table, replicas, strict=True):
            for position, each in enumerate(streams):
                rows[position] = np.array([each.seed, each.offset], np.uint64)
        world.agree([str(table.shape[1])], ["the number of dropouts"])
        op.outputs[0].set(world.start_gather(torch.from_numpy(table.view(np.int64))))

    return run


@register_operator(
    "_RecordMasks",
    inputs=1,
    outputs=2,
    in_place=[(0, 1)],
    opaque=[0],
    shapes=unknown_shapes,
    writes_to_host=True,
    side_effects=True,
)
def record_masks(op: Operator) -> Run:
    """position, pending = _RecordMasks(pending). Ends a run, with what _GatherMasks has brought."""

    def run(wait: Callable[[], Tensor]) -> None:
        op.randomness.notes.recorded = op.outputs[0].copy(wait().flatten(0, 1), HOST).tolist()
        op.outputs[1].set(b"")  # A finished transfer would keep its connection and its store open.

    return run
