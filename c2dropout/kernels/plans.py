"""The one way into the kernels.

A planner is a pure function, `planner(*options, plan, *operands)`. Its options are hashable values, and its operands
describe the call's tensors. It checks them, writes into `plan` what to allocate and to launch, and returns the operands
that are the call's results. `run` calls it once for each combination of options and layouts, and the binding takes the
plan's steps at every call. A plan holds no tensor, address, ratio or key, so nothing in it can go stale.
"""

import functools
import math
import operator
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch

from c2dropout import _torch
from c2dropout.kernels import _native
from c2dropout.kernels.mask.key import DeviceKey, Key

MOST_PLANS = 8192
"""Beyond so many, the oldest plan is dropped."""


class Operand(NamedTuple):
    """All that a plan knows of a tensor."""

    slot: int
    """Where a run keeps the tensor."""
    name: str
    """For messages. It comes from the planner's parameter."""
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int
    contiguous: bool
    misalignment: int = 0
    """The address modulo 64. A tensor that the plan makes starts at a multiple of 16, at least."""
    overlaps: Mapping[int, bool] = {}
    """The slots whose memory it spans too, and whether each starts at the same address."""
    negated: bool = False
    requires_grad: bool = False
    """Whether autograd records it. Only the eager route looks."""

    @property
    def steps(self) -> list[int]:
        """The strides, but 0 along an axis of one element, so that it broadcasts."""
        return [step if size > 1 else 0 for size, step in zip(self.shape, self.strides, strict=True)]


class Address(NamedTuple):
    """A pointer or a count in a job: the address in `slot` if there is one, + offset + time step * stride."""

    slot: int | None
    offset: int = 0
    stride: int = 0


RULE, KEY = Address(0), Address(1)
"""These give a `call` the run's rule and its key."""


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[int | None, ...]
    result: int | None = None
    result_bytes: int = 0


class Launch(NamedTuple):
    kernel: _native.Kernel
    blocks: int
    """On the CPU, elements."""
    job: bytes
    addresses: Sequence[tuple[int, Address]]
    """Each with its position in the job."""
    draw_at: int | None
    """The position of the job's `Draw`, if it has one."""


def _slots(operands: Iterable[Operand | Address | None]) -> tuple[int | None, ...]:
    return tuple([None if each is None else each.slot for each in operands])


class Plan:
    """The steps of a call, in order."""

    def __init__(self, operands: Sequence[Operand | None], key_type: type, backend: Any) -> None:
        self._known = [each for each in operands if each]
        self._given = self._slots = 2 + len(operands)
        self.device, self.key_type, self.backend = self._known[0].device, key_type, backend
        """`backend` is None unless the caller has chosen one."""
        self.steps: list[Call | Launch] = []
        self.results: tuple[int | None, ...] = ()
        self.overwritten: list[int] = []
        self.time_steps = 1
        """A run names one of so many, and its addresses move accordingly."""
        self.form = "plain"
        """Of the rule that the eager route gives a run."""
        self.gradient: Any = None
        self.saved: tuple[int | None, ...] = ()

    @property
    def draws(self) -> bool:
        """Whether the call has a key."""
        return self.key_type is not type(None)

    @property
    def elements(self) -> int:
        """Those of the largest tensor."""
        return max(each.size for each in self._known)

    def forget_key(self) -> None:
        """For a backward pass that has the forward pass's key, but also its bits."""
        self.key_type = type(None)

    def new(self, shape: Sequence[int], dtype: torch.dtype, *, zeroed: bool = False) -> Operand:
        """Allocates a contiguous tensor."""
        shape, here = tuple(shape), [each for each in self._known if each.device == self.device]
        for each in () if zeroed else here:
            if each.contiguous and each.dtype is dtype and each.shape == shape:
                return self.new_like(each)  # Which takes torch the least time.
        strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
        allocate = operator.methodcaller("new_zeros" if zeroed else "new_empty", shape, dtype=dtype)
        return self._made(allocate, here[0], dtype, shape, strides, True)

    def new_like(self, like: Operand) -> Operand:
        """Allocates as torch.empty_like does: with the same strides if they leave no gaps."""
        if like.contiguous or not like.size or _is_dense(like):
            return self._made(torch.empty_like, like, like.dtype, like.shape, like.strides, like.contiguous)
        dense = torch.empty_like(torch.empty_strided(like.shape, like.strides, device="meta"))
        return self.new_strided(like.shape, dense.stride(), like.dtype)

    def new_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Operand:
        """The strides must leave no gaps."""
        here = [each for each in self._known if each.device == self.device]
        for each in here:
            if (each.dtype, each.shape, each.strides, each.negated) == (dtype, shape, strides, False):
                return self.new_like(each)
        contiguous = all(shape[axis] == 1 or step == math.prod(shape[axis + 1 :]) for axis, step in enumerate(strides))
        allocate = operator.methodcaller("new_empty_strided", shape, strides, dtype=dtype)
        return self._made(allocate, here[0], dtype, shape, strides, contiguous)

    def _made(self, allocate: Callable[..., Any], beside: Operand, dtype: torch.dtype, *layout: Any) -> Operand:
        shape, strides, contiguous = layout
        made = Operand(self._slots, "a result", dtype, self.device, shape, strides, math.prod(shape), contiguous)
        self.steps.append(Call(allocate, (beside.slot,), made.slot, made.size * dtype.itemsize))
        self._slots += 1
        return made

    def call(self, function: Callable[..., object], *arguments: Operand | Address | None) -> None:
        """Calls a Python function on the tensors. It must not let autograd record anything."""
        if isinstance(function, FunctionType):  # A backward pass may run inside a compiled function.
            _torch.never_compiled_alone(function)
        given = [None if each is KEY and not self.draws else each for each in arguments]
        self.steps.append(Call(function, _slots(given)))

    def launch(self, kernel: _native.Kernel, blocks: int, layout: "Struct", fields: Mapping[str, Any]) -> None:
        """The fields are numbers, operands, addresses, and mappings or lists for inner structs. The rest are zero."""
        job, addresses = bytearray(layout.size), list[tuple[int, Address]]()
        _fill(job, addresses, 0, layout, fields)
        self.steps.append(Launch(kernel, blocks, bytes(job), addresses, layout.draw_at))

    def overwrites(self, operand: Operand) -> None:
        """Tells autograd of a write to one of the caller's tensors."""
        if operand.slot < self._given:
            self.overwritten.append(operand.slot)

    def keep_for_backward(self, gradient: Any, *saved: Operand | None) -> None:
        """For the eager route, which functional/eager.py describes."""
        self.gradient, self.saved = gradient, _slots(saved) if any(saved) else ()


def _is_dense(operand: Operand) -> bool:
    span = 1
    for stride, size in sorted(zip(operand.strides, operand.shape, strict=True)):
        if size > 1 and stride != span:
            return False
        span *= size
    return True


class Struct(NamedTuple):
    """The layout of a job, as backends/structs.py reads it from the header."""

    size: int
    alignment: int
    fields: Mapping[str, tuple[int, "struct.Struct | Struct"]]
    draw_at: int | None


def _fill(job: bytearray, addresses: list[Any], start: int, layout: Struct, fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        offset, kind = layout.fields[name]
        if value is None:
            continue
        if type(value) is Operand or type(value) is Address:
            addresses.append((start + offset, Address(value.slot) if type(value) is Operand else value))
        elif isinstance(kind, Struct):
            for index, part in enumerate(value if type(value) is list else [value]):
                _fill(job, addresses, start + offset + index * kind.size, kind, part)
        else:
            kind.pack_into(job, start + offset, value)


def _operand_name(planner: Callable[..., Any], options: tuple[Any, ...], position: int) -> str:
    names = planner.__code__.co_varnames[len(options) + 1 : planner.__code__.co_argcount]
    return "the " + names[position].replace("_", " ") if position < len(names) else f"operand {position}"


@_torch.never_compiled_alone
def _make_plan(
    planner: Callable[..., Any], options: tuple[Any, ...], described: list[Any], key_type: type, backend: Any
) -> Plan | None:
    operands = [
        each and Operand(name=_operand_name(planner, options, position), **each)
        for position, each in enumerate(described)
    ]
    if not any(operands):
        raise TypeError(f"{_operand_name(planner, options, 0)} must be a torch.Tensor, got None")
    plan = Plan(operands, key_type, backend)
    if (results := planner(*options, plan, *operands)) is None:
        return None
    plan.results = _slots(results)
    return plan


_native.use_profiler(*_torch.profiler_flag(), _torch.profiled_range)
runner = _native.Runner(_make_plan, _operand_name, Key, DeviceKey, MOST_PLANS)
run = runner.run
"""run(planner, options, tensors, rule=None, key=None, backend=None) gives the tuple of results."""
bind = functools.partial(_native.BoundCall, runner)
"""bind(planner, options, tensors, rule=None, backend=None) gives call(key=None, time_step=0), for many runs.

It saves finding the plan each time. The results are not returned, so they must be among the tensors.
"""
