"""Keeps the position of every replica's random numbers in blobs, so that any one process can write a whole checkpoint.

The masks' blob is int64, of shape [replicas, dropouts, 2]: the bits of each stream's seed and offset, with a replica's
streams in the net's order. The generators' blob has a parcel for each replica: the number of its fills, the state of
each one's generator, and then for each operator on MT19937 its seed and generators. Both are empty until the net has
run, and both keep what they hold for replicas that are not taking part.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from c2dropout.core import Operator, Output, Run, register_operator
from c2dropout.core.runtime.blobs import BlobTable
from c2dropout.core.runtime.randomness import Twisters
from c2dropout.kernels import Key
from c2dropout.operators.collectives import parcels
from c2dropout.operators.collectives.handshakes import Handshake, task_facts
from c2dropout.operators.collectives.parcels import Parcels, Words
from c2dropout.operators.collectives.world import ARGUMENTS, World
from c2dropout.operators.common import unknown_shapes

_register = functools.partial(
    register_operator, arguments=(*ARGUMENTS, "model", "net"), shapes=unknown_shapes, side_effects=True
)
_TASK = "sharing the masks' position"
_TWISTER_WORDS = 632


@dataclass
class Ledger:
    """Who uses a masks' blob. A model is known by a digest of what it computes, and its net by name."""

    model: str
    """The model that the blob is named for. Others of the same name get blobs with a tag."""
    values: list[Tensor] = field(default_factory=list)
    writer: tuple[str, str] = ("", "")
    """The model and the net that wrote `values`, which the two blobs hold until something else is put there."""
    by_net: dict[str, Parcels] = field(default_factory=dict)
    """For a model that is built twice: each of its nets has its own position."""


def ledger_for(blobs: BlobTable, name: str, model: str) -> Ledger:
    ledgers: dict[str, Ledger] = vars(blobs).setdefault("_ledgers", {})
    return ledgers.setdefault(name, Ledger(model))


class _Positions:
    """Moves positions between the two blobs and parcels, each of which is a replica's masks and then its generators."""

    def __init__(self, op: Operator, name: str) -> None:
        self._name = name
        self._writer = op.args.string("model", ""), op.args.string("net", "")
        model = self._writer[0]
        self._ledger = Ledger(model) if op.device.type == "meta" else ledger_for(op.workspace, name, model)

    def read(self, table: Tensor, generators: Tensor | None, generators_name: str) -> Parcels:
        ledger = self._ledger
        if list(map(id, ledger.values)) == [id(each) for each in (table, generators) if each is not None]:
            if ledger.writer[0] != self._writer[0]:
                raise ValueError(
                    f'"{self._name}" is in use by another model, that of net "{ledger.writer[1]}"; give the two '
                    "models different names"
                )
            return ledger.by_net.get(self._writer[1], {})
        if table.numel() and (table.dtype is not torch.int64 or table.dim() != 3 or table.shape[2] != 2):
            raise ValueError(
                f'"{self._name}" must be int64 of shape [replicas, dropouts, 2], got {table.dtype} {list(table.shape)}'
            )
        rows = dict(enumerate(table.numpy(force=True).reshape(len(table), -1).copy())) if table.numel() else {}
        others = {} if generators is None else parcels.unpack_blob(generators.clone(), generators_name)
        return {each: [rows.get(each, np.zeros(0, np.int64)), *others.get(each, ())] for each in {*rows, *others}}

    def write(self, outputs: Sequence[Output], positions: Parcels) -> None:
        """A net that release 0.1.0 built has no output for the generators."""
        width = max((len(items[0]) for items in positions.values()), default=0)
        rows = np.zeros((max(positions, default=-1) + 1, width), np.int64)
        for replica, items in positions.items():
            rows[replica, : len(items[0])] = items[0]
        others = parcels.pack({replica: items[1:] for replica, items in positions.items() if items[1:]})
        values = [torch.from_numpy(rows.reshape(len(rows), width // 2, 2)), torch.from_numpy(others)][: len(outputs)]
        for output, value in zip(outputs, values, strict=True):
            output.share(value)
        self._ledger.values, self._ledger.writer = values, self._writer
        self._ledger.by_net[self._writer[1]] = positions


class _Replica:
    """What one replica of a created net draws from."""

    def __init__(self, op: Operator, number: int) -> None:
        self.streams = [each for each in op.randomness.streams if each.replica == number]
        self._fills = [each for each in op.randomness.fills if each.replica == number]
        self._twisters = [each for each in op.randomness.all_twisters if each.replica == number]

    def position(self, width: int) -> list[Words]:
        masks = [number for each in self.streams for number in (each.seed, each.offset)]
        items = [np.array(masks + [0] * (2 * width - len(masks)), np.uint64).view(np.int64)]
        if self._fills or self._twisters:
            items.append(np.array([len(self._fills)], np.int64))
            items += [each.generator.get_state().numpy().view(np.int64) for each in self._fills]
            for each in self._twisters:
                states = (generator.get_state().numpy().view(np.uint64) for generator in each.generators)
                items.append(np.concatenate([np.array([each.seed], np.uint64), *states]).view(np.int64))
        return items

    def seek(self, items: list[Words]) -> None:
        """What `items` has nothing for stays where it is. Zeros stand for a replica that has not been heard from."""
        for each, (seed, offset) in zip(self.streams, items[0].view(np.uint64).reshape(-1, 2).tolist(), strict=False):
            if (seed or offset) and (seed, offset) != (each.seed, each.offset):
                key = Key(seed, offset)
                each.seed, each.offset = key.seed, key.offset
        end = 2 + int(items[1][0]) if items[1:] else 0
        for fill, words in zip(self._fills, items[2:end], strict=False):
            if not np.array_equal(words, fill.generator.get_state().numpy().view(np.int64)):
                fill.generator.set_state(fill.mark_from(words.tobytes()))
        for own, words in zip(self._twisters, items[max(end, 2) :], strict=False):
            steps = [state.tobytes() for state in words[1:].reshape(-1, _TWISTER_WORDS)]
            restored = Twisters.from_state({"seed": int(words.view(np.uint64)[0]), "steps": steps})
            own.seed, own.generators = restored.seed, restored.generators


def _replicas(op: Operator, world: World) -> Callable[[], tuple[dict[int, _Replica], int]]:
    """This process's replicas, and the most dropouts that one has. They are known once the whole net is bound."""

    @functools.cache
    def find() -> tuple[dict[int, _Replica], int]:
        replicas = {number: _Replica(op, number) for number in world.replicas}
        return replicas, max(len(each.streams) for each in replicas.values())

    return find


def _merged(positions: Parcels, handshake: Handshake) -> Parcels:
    return positions | {
        replica: items for words in handshake.wait() for replica, items in parcels.unpack(words).items()
    }


@_register("_SeekMasks", inputs=(1, 2), outputs=1, any_device=[0, 1])
def seek_masks(op: Operator) -> Run:
    """pending = _SeekMasks(masks[, generators]). A run starts from those, unless its state has just been set."""
    names, shared, own = op.definition.input, op.randomness.shared, _replicas(op, World(op))
    blobs = _Positions(op, names[0])

    def run(table: Tensor, generators: Tensor | None = None) -> None:
        (replicas, width), positions = own(), blobs.read(table, generators, names[-1])
        was_set, shared.was_set = shared.was_set, False
        if table.numel() and table.shape[1] != width:
            if not was_set:
                raise ValueError(
                    f'"{names[0]}" must be int64 of shape [replicas, {width}, 2], for a model with {width} dropouts, '
                    f"got {table.dtype} {list(table.shape)}; if it is another model's, leave it out when loading, or "
                    "give the two models different names"
                )
            positions = {}
        for number in () if was_set else replicas.keys() & positions.keys():
            replicas[number].seek(positions[number])
        op.outputs[0].set(positions)

    return run


@_register("_GatherMasks", inputs=1, outputs=1, in_place=True, opaque=[0])
def gather_masks(op: Operator) -> Run:
    """Follows the last random operator, and does not wait. Offsets must be sent: longer sequences draw more."""
    world = World(op)
    own = _replicas(op, world)

    def run(positions: Parcels) -> None:
        replicas, width = own()
        words = parcels.pack({number: each.position(width) for number, each in replicas.items()})
        facts = task_facts(world, _TASK, [("the number of dropouts", str(width))])
        op.outputs[0].set((positions, Handshake(world, facts, words)))

    return run


@_register("_RecordMasks", inputs=1, outputs=(2, 3), in_place=[(0, 1)], opaque=[0], writes_to_host=True)
def record_masks(op: Operator) -> Run:
    """masks, pending[, generators] = _RecordMasks(pending). Ends a run, with what _GatherMasks has brought."""
    blobs = _Positions(op, op.outputs[0].name)

    def run(pending: tuple[Parcels, Handshake]) -> None:
        blobs.write(op.outputs[::2], _merged(*pending))
        op.outputs[1].set(b"")  # Save can write this.

    return run


@_register("_ShareMasks", inputs=2, outputs=2, in_place=True, any_device=[0, 1], writes_to_host=True)
def share_masks(op: Operator) -> Run:
    """masks, generators = _ShareMasks(masks, generators), for processes whose runs record only their own replicas."""
    world, names = World(op), op.definition.input
    blobs = _Positions(op, names[0])

    def run(table: Tensor, generators: Tensor) -> None:
        positions = blobs.read(table, generators, names[1])
        words = parcels.pack({number: positions[number] for number in world.replicas if number in positions})
        blobs.write(op.outputs, _merged(positions, Handshake(world, task_facts(world, _TASK), words)))

    return run
