"""The copies of a model that one process holds: their devices, names and scopes."""

import contextlib
import numbers
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from c2dropout import core, workspace
from c2dropout.core import BlobReference
from c2dropout.core.runtime.randomness import REPLICA_MARK
from c2dropout.data_parallel_model.processes import Processes, from_environment
from c2dropout.model_helper import ModelHelper
from c2dropout.proto import caffe2_pb2

HOST = core.DeviceOption(caffe2_pb2.CPU)


def scope_name(option: caffe2_pb2.DeviceOption) -> str:
    return f"{'gpu' if core.IsGPUDeviceType(option.device_type) else 'cpu'}_{option.device_id}"


def checked_devices(devices: Iterable[int] | None, on_cpu: bool, processes: Processes | None) -> list[int]:
    if devices is None:
        local_rank = from_environment("LOCAL_RANK")
        if on_cpu:
            return list(range(os.cpu_count() or 1)) if processes is None else [0]
        if local_rank is not None and (from_environment("LOCAL_WORLD_SIZE") or 1) > 1:
            return [local_rank]
        if not workspace.NumCudaDevices():
            raise RuntimeError("torch finds no CUDA device; use Parallelize_CPU, or cpu_device=True")
        return list(range(workspace.NumCudaDevices()))
    listed = list(devices) if isinstance(devices, Iterable) else []
    are_ids = all(isinstance(each, numbers.Integral) and each >= 0 for each in listed)
    if not listed or not are_ids or len(set(listed)) < len(listed):
        raise ValueError(f"devices must list one or more different device numbers, such as [0, 1], got {devices!r}")
    return [int(each) for each in listed]


class Records(NamedTuple):
    """The checkpoint's blobs for what differs between replicas: mask positions, generators and other state."""

    masks: str
    generators: str
    replicas: str


@dataclass
class Replicas:
    options: list[caffe2_pb2.DeviceOption]
    """One for each device. The first replica leads: it holds sums, and talks to other processes."""
    processes: Processes | None
    fingerprint: str = ""
    losses: list[str] = field(default_factory=list)
    """Those of all replicas."""
    records: Records | None = None
    own_state: list[str] = field(default_factory=list)
    """The state that summed gradients do not keep alike."""
    block_nets: tuple[core.Net, core.Net] | None = None
    """For BMUF, the net that sets up the global model, and the one that ends a block."""
    warmup: tuple[int, core.Net] | None = None

    def __post_init__(self) -> None:
        self.prefixes = [f"{scope_name(option)}/" for option in self.options]
        self.total = len(self.options) * (self.processes.num_shards if self.processes else 1)
        first = len(self.options) * (self.processes.shard_id if self.processes else 0)
        self.numbers = range(first, first + len(self.options))

    @contextlib.contextmanager
    def scope(self, position: int) -> Iterator[None]:
        with core.DeviceScope(self.options[position]), core.NameScope(scope_name(self.options[position]), reset=True):
            yield

    def owner(self, name: str) -> int | None:
        """The position of the replica that a blob belongs to. A mask's name may have `_` before its scope."""
        name = name.lstrip("_")
        return next((position for position, prefix in enumerate(self.prefixes) if name.startswith(prefix)), None)

    def counterparts(self, name: str) -> list[str]:
        """A blob of the first replica, and then those that match it. Any other blob is on its own."""
        if not name.startswith(self.prefixes[0]):
            return [name]
        # A name made from another blob's, such as f"{param}_momentum", has the scope twice.
        return [name.replace(self.prefixes[0], prefix) for prefix in self.prefixes]

    def assign_replica(self, operators: Iterable[caffe2_pb2.OperatorDef], position: int | None = None) -> None:
        """Sets whose random numbers each operator draws, unless that is set: replica `position`, or its output's owner.

        An operator whose output no replica owns gets the first replica's.
        """
        for op in operators:
            owner = self.owner(op.output[0]) if position is None and op.output else position
            notes = op.device_option.extra_info
            if not any(note.startswith(REPLICA_MARK) for note in notes):
                notes.append(f"{REPLICA_MARK}{self.numbers[owner or 0]}")

    def collective(
        self, kind: str, inputs: Sequence[str], outputs: Sequence[str], **arguments: Any
    ) -> caffe2_pb2.OperatorDef:
        """An operator on the first device that knows the other processes."""
        known = {**(self.processes._asdict() if self.processes else {}), "num_devices": len(self.options)}
        return operator(kind, inputs, outputs, self.options[0], **{**known, **arguments})


def operator(
    kind: str, inputs: Sequence[str], outputs: Sequence[str], option: caffe2_pb2.DeviceOption, **arguments: Any
) -> caffe2_pb2.OperatorDef:
    """Creates an operator whose blob names ignore the current name scope."""
    return core.CreateOperator(
        kind, map(BlobReference, inputs), map(BlobReference, outputs), device_option=option, **arguments
    )


def replicas_of(model: ModelHelper) -> Replicas:
    if not isinstance(model, ModelHelper):
        raise TypeError(f"the model must be a ModelHelper, got {type(model).__name__}")
    found: Replicas | None = vars(model).get("_replicas")
    if found is None:
        raise ValueError(f'model "{model.name}" is not data-parallel; build it with Parallelize first')
    return found
