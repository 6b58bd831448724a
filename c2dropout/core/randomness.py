"""Where a net's random numbers come from, and how its position is saved."""

import collections
import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from c2dropout.core.blobs import allocate
from c2dropout.core.devices import HOST
from c2dropout.kernels import Key, cudnn, stream
from c2dropout.kernels.cuda import AnyKey, DeviceKey
from c2dropout.kernels.handover import Handover

STATE_VERSION = 1
REPLICA_MARK = "replica:"
"""In a device option's `extra_info`, this precedes the index of the operator's replica, counted over all hosts."""


def marked_replica(extra_info: Sequence[str]) -> int | None:
    marks = [each.removeprefix(REPLICA_MARK) for each in extra_info if each.startswith(REPLICA_MARK)]
    return int(marks[-1]) if marks and marks[-1].isdecimal() else None


@dataclass
class MaskStream:
    """The keys of one operator's masks, one after another."""

    mask_name: str
    seed: int
    device: torch.device
    offset: int = 0
    replica: int | None = None
    uploaded: DeviceKey | None = None
    """Where DeviceKeys has put this stream's seed and offset, and that offset."""

    def next_key(self, steps: int = 1) -> AnyKey:
        """The key for the first of so many masks."""
        offset, base = self.offset, self.uploaded
        self.offset += steps * stream.OFFSET_STEP
        return Key(self.seed, offset) if base is None else DeviceKey(base.base, offset - base.offset)


class Twisters:
    """One operator's Mersenne Twisters. The original has one for each step of a recurrent net, all seeded alike."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.generators: list[torch.Generator] = []

    def at(self, step: int) -> torch.Generator:
        while len(self.generators) <= step:
            self.generators.append(torch.Generator().manual_seed(self.seed))
        return self.generators[step]

    def get_state(self) -> dict[str, Any]:
        return {"seed": self.seed, "steps": [each.get_state().numpy().tobytes() for each in self.generators]}

    @staticmethod
    def from_state(saved: Mapping[str, Any]) -> "Twisters":
        made = Twisters(Key(saved["seed"]).seed)
        for content in saved["steps"]:
            state = torch.from_numpy(np.frombuffer(content, np.uint8).copy())
            try:
                made.generators.append(torch.Generator().set_state(state))
            except RuntimeError as error:
                raise ValueError(f"the dropout state holds a damaged MT19937 generator ({error})") from None
        return made


@dataclass
class Notes:
    """What all replicas of a net know."""

    drawn_seed: int | None = None
    was_set: bool = False
    """Whether `set_state` has been called since a data-parallel net last ran."""
    recorded: list[Any] | None = None
    """The position that such a net last wrote into its blob."""


class Randomness:
    """Hands out seeds to the operators of one net, in the order in which they ask."""

    def __init__(self, one_off: bool) -> None:
        self._one_off = one_off
        self.notes = Notes()
        self._occurrences: collections.Counter[tuple[int, str]] = collections.Counter()
        self.replica: int | None = None
        self.streams: list[MaskStream] = []
        self.cudnn_states: dict[tuple[torch.device, int | None], cudnn.State] = {}
        self.all_twisters: list[Twisters] = []

    def within(self, extra_info: Sequence[str]) -> "Randomness":
        """This, as the operators of the replica that `extra_info` names see it. All replicas share its lists."""
        if (replica := marked_replica(extra_info)) is None:
            return self
        view = copy.copy(self)
        view.replica = replica
        return view

    def _next_seed(self, random_seed: int, name: str) -> int:
        replica = self.replica or 0
        counted = replica, stream.without_device_scope(name)
        self._occurrences[counted] += 1
        return stream.operator_seed(random_seed, name, self._occurrences[counted] - 1, replica)

    def mask_stream(self, random_seed: int | None, mask_name: str, device: torch.device) -> MaskStream:
        if random_seed is None:
            if self.notes.drawn_seed is None:
                self.notes.drawn_seed = int(torch.randint(2**63 - 1, (), device=HOST))
            random_seed = self.notes.drawn_seed
        made = MaskStream(mask_name, self._next_seed(random_seed, mask_name), device, replica=self.replica)
        self.streams.append(made)
        return made

    def generator(self, random_seed: int | None, output_name: str) -> torch.Generator | None:
        """A CPU generator for a seeded operator's output. Without a seed, torch's default generators serve."""
        if random_seed is None:
            return None
        return torch.Generator().manual_seed(self._next_seed(random_seed, output_name))

    def twisters(self, seed: int) -> Twisters:
        self.all_twisters.append(Twisters(seed))
        return self.all_twisters[-1]

    def cudnn_state(self, device: torch.device, random_seed: int | None, masks: MaskStream) -> cudnn.State:
        """The state shared by the operators with this device and seed. The first of them seeds it."""
        if (device, random_seed) not in self.cudnn_states:
            shared = self._one_off and random_seed is None
            state = cudnn.shared_state(device) if shared else cudnn.State(device, masks.seed)
            self.cudnn_states[device, random_seed] = state
        return self.cudnn_states[device, random_seed]

    def get_state(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "streams": [{"mask": each.mask_name, "seed": each.seed, "offset": each.offset} for each in self.streams],
            "cudnn": [state.to_bytes() for state in self.cudnn_states.values()],
            **({"mt19937": [each.get_state() for each in self.all_twisters]} if self.all_twisters else {}),
        }

    def set_state(self, saved: Mapping[str, Any]) -> None:
        """Checks all of `saved` before it changes anything."""
        try:
            if saved["version"] != STATE_VERSION:
                raise ValueError(
                    f"the dropout state has version {saved['version']!r}; this release reads {STATE_VERSION}"
                )
            names = [stream.without_device_scope(each["mask"]) for each in saved["streams"]]
            keys = [Key(each["seed"], each["offset"]) for each in saved["streams"]]
            contents = [bytes(memoryview(each)) for each in saved["cudnn"]]
            twisters = [Twisters.from_state(each) for each in saved.get("mt19937", ())]
        except (KeyError, TypeError) as error:
            raise ValueError(f"this is not a state from get_dropout_state ({type(error).__name__}: {error})") from None
        if len(twisters) != len(self.all_twisters):
            raise ValueError(
                f"the dropout state is for {len(twisters)} operators on the MT19937 engine, but the net has "
                f"{len(self.all_twisters)}"
            )
        expected = [stream.without_device_scope(each.mask_name) for each in self.streams]
        if names != expected:
            raise ValueError(f"the dropout state is for the masks {names}, but the net has {expected}")
        states = list(self.cudnn_states.values())
        if len(contents) != len(states):
            raise ValueError(
                f"the dropout state holds {len(contents)} cuDNN states, but the net uses {len(states)}: "
                "it was saved with other engines or devices"
            )
        for state, content in zip(states, contents, strict=True):
            state.check_bytes(content)

        for state, content in zip(states, contents, strict=True):
            state.restore(content)
        for each, key in zip(self.streams, keys, strict=True):
            each.seed, each.offset = key.seed, key.offset
        for own, restored in zip(self.all_twisters, twisters, strict=True):
            own.seed, own.generators = restored.seed, restored.generators
        self.notes.was_set = True


class DeviceKeys:
    """Keeps the keys of a net's masks in a GPU's memory, where the kernels of a CUDA graph read them at each replay."""

    def __init__(self, randomness: Randomness, device: torch.device) -> None:
        self._streams = [each for each in randomness.streams if each.device == device]
        self._table = allocate((len(self._streams), 2), torch.int64, device)
        self._rows = self._table.unbind()
        self._hidden = [Handover(self._table), *(state.memory for state in randomness.cudnn_states.values())]
        self._starts: list[int] = []
        self._uploaded: list[tuple[int, int]] = []

    def start_run(self) -> None:
        self._starts = [each.offset for each in self._streams]
        for memory in self._hidden:
            memory.claim()
        self.upload()

    def upload(self) -> None:
        """Brings the GPU's copy up to date, on the current stream."""
        keys = [(each.seed, each.offset) for each in self._streams]
        if keys == self._uploaded:
            return
        self._uploaded = []  # In case of an interrupt.
        for each, row in zip(self._streams, self._rows, strict=True):
            each.uploaded = DeviceKey(row, each.offset)
        # CUDA takes its own copy of pageable memory before this returns.
        self._table.copy_(torch.from_numpy(np.array(keys, np.uint64).view(np.int64)), non_blocking=True)
        self._uploaded = keys

    def rewind(self) -> list[int]:
        """Goes back to the start of the run, and returns how far each stream had come."""
        distances = [each.offset - start for each, start in zip(self._streams, self._starts, strict=True)]
        self.advance([-distance for distance in distances])
        return distances

    def advance(self, distances: Sequence[int]) -> None:
        for each, distance in zip(self._streams, distances, strict=True):
            each.offset += distance

    def close(self) -> None:
        for each in self._streams:
            each.uploaded = None
