"""One operator, bound to its blobs, its device and an engine."""

import collections
import functools
import weakref
from collections.abc import Collection, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from c2dropout.core import registry
from c2dropout.core.arguments import Arguments
from c2dropout.core.devices import device_kind, torch_device
from c2dropout.core.errors import OperatorError, blame, suggestion
from c2dropout.core.runtime.blobs import Blob, BlobTable, Output, unpacked
from c2dropout.core.runtime.prepared import Prepared, Reading
from c2dropout.core.runtime.randomness import MaskStream, Randomness
from c2dropout.proto import caffe2_pb2

_PATIENCE = 4
"""After so many runs in a row that could not use their kept steps, only one in so many spends time on keeping them."""


@dataclass
class Clock:
    """What the operators inside a RecurrentNetwork know of time."""

    whole_sequence: bool
    """Whether a run covers many steps, along the first axis, and not one."""
    step: int = 0
    """The first step of this run."""


class Operator:
    """What an engine is given when a net is created: `args`, `outputs`, `input_count`, `device` and `label`."""

    def __init__(
        self,
        definition: caffe2_pb2.OperatorDef,
        option: caffe2_pb2.DeviceOption,
        label: str,
        blobs: MutableMapping[str, Blob],
        randomness: Randomness,
        device: torch.device | None = None,
        clock: Clock | None = None,
    ) -> None:
        """Creates the output blobs in `blobs`. `device` overrides the option's, for shape inference."""
        self.definition = definition
        self.label = label
        self.schema = registry.entry(definition.type).schema
        self.schema.check(definition)
        self.args = Arguments(definition.arg)
        self.option = option
        self.device = device or torch_device(option)
        self.random_seed: int | None = option.random_seed if option.HasField("random_seed") else None
        self.randomness = randomness.within(option.extra_info)
        self.clock = clock
        self.inner_operators: list[Operator] = []
        self.protected_inputs: Collection[str] = ()
        """Those that a Python function must not change, because of a tie that another net has made."""
        self.engine = registry.DEFAULT
        """The engine that last ran. One that hands a run over to another says so here."""

        self._blobs = blobs
        self._is_prepared = False
        self._misses = 0
        self._readings: list[Reading] = []
        self._masks: MaskStream | None = None
        self.input_blobs: list[Blob] = []
        for name in definition.input:
            self.also_read(name)
        self.input_count = len(self.input_blobs)
        self.output_blobs = [blobs.setdefault(name, Blob(name)) for name in definition.output]
        self.outputs = [Output(blob, self.device, self.input_blobs) for blob in self.output_blobs]

    def also_read(self, name: str) -> Blob:
        """Adds a blob after the inputs that the definition lists."""
        if name not in self._blobs:
            raise ValueError(f'input "{name}" is not in the workspace{suggestion(name, self._blobs)}')
        self.input_blobs.append(self._blobs[name])
        return self._blobs[name]

    @property
    def workspace(self) -> BlobTable:
        """All the blobs of the workspace that the net was created in, for an operator that reads or writes files."""
        blobs = self._blobs
        while isinstance(blobs, collections.ChainMap):
            blobs = blobs.maps[-1]
        if not isinstance(blobs, BlobTable):
            raise ValueError("needs a workspace, and cannot run inside another operator")
        return blobs

    @property
    def mask_stream(self) -> MaskStream:
        """The keys for the mask in the last output."""
        # Not a cached_property: before Python 3.12 that has a lock, which a forked child may inherit held.
        if self._masks is None:
            self._masks = self.randomness.mask_stream(self.random_seed, self.outputs[-1].name, self.device)
        return self._masks

    def choose_engine(self) -> registry.Run:
        """Returns the engine's function, which the caller must keep for as long as it calls `run`.

        That function holds the operator. Were it held in turn, a net's memory would wait for the cycle collector.
        """
        for name, factory in registry.engines_to_try(self.definition, self.option, self.label):
            self.engine = name
            if (run := factory(self)) is not None:
                if not self.definition.is_gradient_op:  # Only the set-up knows the defaults that this goes by.
                    self.schema.check_arguments(self.args, self.label)
                kept = run if type(run).__weakrefoffset__ else functools.partial(run)
                self._run: Any = weakref.proxy(kept)
                self._is_prepared = isinstance(run, Prepared)
                return kept
        raise ValueError(f"has no engine for {device_kind(self.option.device_type)} devices")

    def read(self, tensor: Tensor) -> Any:
        """`tensor.tolist()`, for a prepared function. It is prepared again whenever these values change."""
        self._readings.append((tensor.tolist, values := tensor.tolist()))
        return values

    def forget_steps(self) -> None:
        if self._is_prepared:
            self._run.forget()

    def run(self) -> None:
        values = None
        try:
            if self._is_prepared and (kept := self._run.kept) is not None and kept.run():
                self._misses = 0
                return
            kept = None  # Its memory may be needed.
            self._readings.clear()
            values, device = [blob.value for blob in self.input_blobs], self.device
            # Steps may keep only views of the inputs. A conversion is a copy, and so may be the reshaping of a tensor
            # that is not plainly laid out.
            may_keep = self._is_prepared and (self._misses < _PATIENCE or self._misses % _PATIENCE == 0)
            self._misses += 1
            for position, value in enumerate(values):
                if type(value) is not Tensor or value.device != device:
                    values[position] = self._convert_input(position, value)
                    may_keep = may_keep and values[position] is value
                if may_keep and isinstance(value, Tensor) and (not value.is_contiguous() or value.is_neg()):
                    may_keep = False
            steps = self._run(*values)
            if may_keep and not any([blob.tie for blob in self.output_blobs]):  # noqa: C419
                self._run.keep(steps, self.input_blobs, values, self.output_blobs, self._readings)
        except BaseException as error:
            if values is not None:
                self._restore_inputs(values)
            if isinstance(error, OperatorError) or not isinstance(error, Exception):
                raise
            blame(self.label, error)

    def _restore_inputs(self, values: list[Any]) -> None:
        """A failed run may have swapped the value of a blob that it updates for new memory, and not filled that."""
        written = set(self.output_blobs)
        for blob, value in zip(self.input_blobs, values, strict=True):
            if blob in written and blob.value is not value:
                blob.hold(value)

    def _convert_input(self, position: int, value: Any) -> Any:
        """Handles an input that is not a tensor on the operator's device."""
        name = self.input_blobs[position].name
        if value is None:
            raise ValueError(f'input "{name}" has no value: nothing has fed or written it')
        if position in self.schema.opaque:
            return value
        if not isinstance(value := unpacked(value), Tensor):
            raise TypeError(f'input "{name}" must be a tensor of numbers, got {type(value).__name__}')
        if value.device != self.device and position not in self.schema.any_device and self.device.type != "meta":
            raise ValueError(f'input "{name}" is on {value.device}, but the operator runs on {self.device}')
        return value
