"""Where a net's random numbers come from, and how its position is saved."""

import collections
import copy
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from c2dropout.core.devices import HOST
from c2dropout.core.runtime.blobs import allocate
from c2dropout.kernels import Key
from c2dropout.kernels.backends import cudnn
from c2dropout.kernels.backends.cuda.runtime.stream_order import StreamOrdered
from c2dropout.kernels.mask import stream
from c2dropout.kernels.mask.key import AnyKey, DeviceKey

RANDOM_FILLS = ("UniformFill", "UniformIntFill", "GaussianFill", "XavierFill", "MSRAFill")
_CUDA_STATE_BYTES = 16


def as_bytes(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def _restored(generator: torch.Generator, content: bytes, kind: str) -> torch.Generator:
    try:
        return generator.set_state(torch.from_numpy(np.frombuffer(content, np.uint8).copy()))
    except RuntimeError as error:
        raise ValueError(f"the dropout state holds a damaged {kind} generator ({error})") from None


@dataclass
class FillGenerator:
    """The generator of one random fill."""

    output_name: str
    generator: torch.Generator
    replica: int | None

    def mark_from(self, content: bytes) -> Tensor:
        """The state that lets this generator go on from a saved one.

        The CPU's and a GPU's cannot continue each other, so there the saved state seeds a new sequence.
        """
        trial = torch.Generator(self.generator.device)
        if (len(content) == _CUDA_STATE_BYTES) != (trial.device.type == "cuda"):
            return trial.manual_seed(int.from_bytes(hashlib.sha256(content).digest()[:8], "little")).get_state()
        return _restored(trial, content, "fill").get_state()


class Twisters:
    """One operator's Mersenne Twisters. The original has one for each step of a recurrent net, all seeded alike."""

    def __init__(self, seed: int, replica: int | None = None) -> None:
        self.seed, self.replica = seed, replica
        self.generators: list[torch.Generator] = []

    def at(self, step: int) -> torch.Generator:
        while len(self.generators) <= step:
            self.generators.append(torch.Generator().manual_seed(self.seed))
        return self.generators[step]

    def get_state(self) -> dict[str, Any]:
        return {"seed": self.seed, "steps": [as_bytes(each) for each in self.generators]}

    @staticmethod
    def from_state(saved: Mapping[str, Any]) -> "Twisters":
        made = Twisters(Key(saved["seed"]).seed)
        made.generators = [_restored(torch.Generator(), content, "MT19937") for content in saved["steps"]]
        return made


REPLICA_MARK = "replica:"
"""In a device option's `extra_info`, this precedes the index of the operator's replica, counted over all hosts."""


def marked_replica(extra_info: Sequence[str]) -> int | None:
    marks = [each.removeprefix(REPLICA_MARK) for each in extra_info if each.startswith(REPLICA_MARK)]
    return int(marks[-1]) if marks and marks[-1].isdecimal() else None


def lasting_name(name: str) -> str:
    """A blob's name without its scopes and its net's name, which gains a number when a script builds it again."""
    return re.sub(r".*(/|_blob_(?=\d))", "", name)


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


@dataclass
class SharedState:
    """What all replicas of a net know."""

    drawn_seed: int | None = None
    was_set: bool = False
    """Whether `set_state` has been called since a data-parallel net last ran."""


class Randomness:
    """Hands out seeds to the operators of one net, in the order in which they ask."""

    def __init__(self) -> None:
        self.shared = SharedState()
        self._occurrences: collections.Counter[tuple[int, str]] = collections.Counter()
        self._cudnn_seeds: dict[tuple[torch.device, int | None], int] = {}
        self.replica: int | None = None
        self.streams: list[MaskStream] = []
        # Each net has its own, or restoring one net's checkpoint would rewind another.
        self.cudnn_states: dict[tuple[torch.device, int | None], cudnn.State] = {}
        self.all_twisters: list[Twisters] = []
        self.fills: list[FillGenerator] = []

    def within(self, extra_info: Sequence[str]) -> "Randomness":
        """This, as the operators of the replica that `extra_info` names see it. All replicas share its lists."""
        if (replica := marked_replica(extra_info)) is None:
            return self
        view = copy.copy(self)
        view.replica = replica
        return view

    def _next_seed(self, random_seed: int | None, name: str) -> int:
        if random_seed is None:
            if self.shared.drawn_seed is None:
                self.shared.drawn_seed = int(torch.randint(2**63 - 1, (), device=HOST))
            random_seed = self.shared.drawn_seed
        replica = self.replica or 0
        counted = replica, stream.without_device_scope(name)
        self._occurrences[counted] += 1
        return stream.operator_seed(random_seed, name, self._occurrences[counted] - 1, replica)

    def mask_stream(self, random_seed: int | None, mask_name: str, device: torch.device) -> MaskStream:
        made = MaskStream(mask_name, self._next_seed(random_seed, mask_name), device, replica=self.replica)
        self.streams.append(made)
        return made

    def fill(self, random_seed: int | None, output_name: str, device: torch.device) -> FillGenerator | None:
        """A random fill's own generator. None leaves it to torch's default ones, which all ranks may have seeded alike.

        A seeded one is on the CPU, so that every device gets the same values.
        """
        if random_seed is not None:
            seed, device = self._next_seed(random_seed, output_name), HOST
        elif self.replica is not None and device.type != "meta":
            # Under another name, so that it is not counted among the seeded operators that write this blob.
            seed = self._next_seed(None, f"unseeded {output_name}")
        else:
            return None
        self.fills.append(FillGenerator(output_name, torch.Generator(device).manual_seed(seed), self.replica))
        return self.fills[-1]

    def twisters(self, seed: int) -> Twisters:
        self.all_twisters.append(Twisters(seed, self.replica))
        return self.all_twisters[-1]

    def reserve_cudnn_seed(self, device: torch.device, random_seed: int | None, masks: MaskStream) -> int:
        """The seed of the state that operators with this device and seed share: the first one's, even if it is idle."""
        return self._cudnn_seeds.setdefault((device, random_seed), masks.seed)

    def cudnn_state(self, device: torch.device, random_seed: int | None, masks: MaskStream) -> cudnn.State:
        """The state shared by the operators with this device and seed."""
        seed = self.reserve_cudnn_seed(device, random_seed, masks)
        if (device, random_seed) not in self.cudnn_states:
            self.cudnn_states[device, random_seed] = cudnn.State(device, seed)
        return self.cudnn_states[device, random_seed]

    def mark_fills(self) -> list[Tensor]:
        """Where the fills' generators stand, for `rewind_fills`."""
        return [each.generator.get_state() for each in self.fills]

    def rewind_fills(self, marks: Sequence[Tensor]) -> None:
        for each, mark in zip(self.fills, marks, strict=True):
            each.generator.set_state(mark)

    def continue_from(self, earlier: "Randomness") -> None:
        """Goes on where a net with the same operators has stopped. A change of engine starts the masks afresh."""
        if len(self.streams) == len(earlier.streams):
            for each, old in zip(self.streams, earlier.streams, strict=True):
                each.seed, each.offset = old.seed, old.offset
        self.rewind_fills(earlier.mark_fills())
        if len(self.all_twisters) == len(earlier.all_twisters):
            for own, other in zip(self.all_twisters, earlier.all_twisters, strict=True):
                own.seed, own.generators = other.seed, other.generators
        for key in self.cudnn_states.keys() & earlier.cudnn_states.keys():
            self.cudnn_states[key].memory.claim().copy_(earlier.cudnn_states[key].memory.claim())
        self.shared.was_set = earlier.shared.was_set

    def _cudnn_in_order(self) -> list[cudnn.State]:
        return [self.cudnn_states[key] for key in self._cudnn_seeds if key in self.cudnn_states]

    def get_state(self) -> dict[str, Any]:
        """It has the lowest version that can hold it."""
        fills = [{"output": each.output_name, "generator": as_bytes(each.generator)} for each in self.fills]
        return {
            "version": 2 if fills else 1,
            "streams": [{"mask": each.mask_name, "seed": each.seed, "offset": each.offset} for each in self.streams],
            "cudnn": [state.to_bytes() for state in self._cudnn_in_order()],
            **({"mt19937": [each.get_state() for each in self.all_twisters]} if self.all_twisters else {}),
            **({"fills": fills} if fills else {}),
        }

    def set_state(self, saved: Mapping[str, Any]) -> None:
        """Checks all of `saved` before it changes anything."""
        try:
            fills = self._saved_fills(saved)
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
        states = self._cudnn_in_order()
        if len(contents) == len(self._cudnn_seeds):  # Release 0.1.0 also kept states for operators with a ratio of 0.
            contents = [each for key, each in zip(self._cudnn_seeds, contents, strict=True) if key in self.cudnn_states]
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
        self.rewind_fills(fills)
        self.shared.was_set = True

    def _saved_fills(self, saved: Mapping[str, Any]) -> list[Tensor]:
        """Marks for `rewind_fills`. Version 1 knows of no fills, and leaves them where they are."""
        if saved["version"] == 1:
            return self.mark_fills()
        if saved["version"] != 2 or "fills" not in saved:
            raise ValueError(
                f"the dropout state has version {saved['version']!r}; this release reads 1, and 2 with its fills"
            )
        names, expected = [each["output"] for each in saved["fills"]], [each.output_name for each in self.fills]
        if list(map(lasting_name, names)) != list(map(lasting_name, expected)):
            raise ValueError(f"the dropout state is for the random fills {names}, but the net has {expected}")
        return [own.mark_from(each["generator"]) for own, each in zip(self.fills, saved["fills"], strict=True)]


class DeviceKeys:
    """Keeps the keys of a net's masks in a GPU's memory, where the kernels of a CUDA graph read them at each replay."""

    def __init__(self, randomness: Randomness, device: torch.device) -> None:
        self._streams = [each for each in randomness.streams if each.device == device]
        self._table = allocate((len(self._streams), 2), torch.int64, device)
        self._rows = self._table.unbind()
        self._hidden = [StreamOrdered(self._table), *(state.memory for state in randomness.cudnn_states.values())]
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
