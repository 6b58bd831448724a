"""Repeats a call without its checks and decisions, which for a small tensor cost several times what the kernel does.

A signature holds all that those may depend on: the values of the options, the types, layouts and alignments of the
tensors, and the grad mode. Once one has come up a few times, the next such call is recorded as a list of steps:
allocations, launches and the like. Later calls only take those steps, on their own tensors and keys.

Torch's functions are recorded as they are called. Anything else that has an effect, or that reads a key or any state,
must go through `step`. A call that does anything that cannot be repeated is left to run in full each time.
"""

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from c2dropout.kernels import _native, torch_private
from c2dropout.kernels.key import Key

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])

RECORDED_CALL = 3
"""Which call with a signature is recorded. That costs as much as several calls, so one-off shapes are spared it."""

_VARIABLE = (Tensor, Key, torch.Generator)
# Of torch's functions and attributes: those whose answers the signature settles, and those that make or fill a tensor
# whose type and layout it settles.
_SETTLED = {
    "device", "dim", "dtype", "get_device", "is_contiguous", "is_cpu", "is_cuda", "is_floating_point", "is_meta",
    "is_neg", "is_nested", "itemsize", "layout", "nbytes", "numel", "promote_types", "requires_grad", "shape",
    "storage_offset", "stride", "untyped_storage",
}  # fmt: skip
_REPEATABLE = {
    "__getitem__", "contiguous", "copy_", "detach", "empty_like", "new_empty", "new_zeros", "pad", "resolve_neg", "sum",
    "to", "unbind", "view",
}  # fmt: skip


class _Number(int):
    """A result that can be told from an equal constant by its identity."""


class _Recorder(TorchFunctionMode):
    """Makes a `Program` of replay.cc. It knows arguments and results by their identities."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()
        self._spoiled = False
        self._count = len(arguments)
        self._places = {id(each): place for place, each in enumerate(arguments) if isinstance(each, _VARIABLE)}
        self._wanted: dict[int, tuple[Callable[..., Any], tuple[Any, ...]]] = {}
        """How to get values that need a step only if another step uses them."""
        self._addresses: dict[int, int] = {}
        self._alive: list[Any] = []  # So that no identity is used twice.
        self._constants: list[Any] = []
        self._steps: list[tuple[Callable[..., Any] | None, list[int]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if _state.recorder is not self:  # Within a step.
            return result
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        if name == "data_ptr":
            if id(args[0]) not in self._addresses:
                self._addresses[id(args[0])] = self._if_wanted(result, func, args)
            return self._addresses[id(args[0])]
        if name not in _REPEATABLE or any(map(self._varies, (kwargs or {}).values())):
            self._spoiled |= name not in _SETTLED
        elif result is not args[0] or name == "copy_":
            return self.note(result, functools.partial(func, **kwargs) if kwargs else func, args)
        return result

    def note(self, result: Any, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Adds a step, and returns what the call should go on with in the place of its result."""
        result = _Number(result) if type(result) is int else result
        place = self._add(function, arguments)
        if type(result) is tuple:
            whole = object()
            self._places[id(whole)] = place
            return tuple(self._if_wanted(part, operator.getitem, (whole, i)) for i, part in enumerate(result))
        if result is not None:
            self._places[id(result)] = place
            self._alive.append(result)
        return result

    def program_for(self, result: Any) -> _native.Program | None:
        place = self._place_of(result)
        return None if self._spoiled else _native.Program(self._count, self._constants, self._steps, place)

    def _add(self, function: Callable[..., Any] | None, arguments: Sequence[Any]) -> int:
        self._steps.append((function, [self._place_of(each) for each in arguments]))
        return self._count + len(self._steps) - 1

    def _if_wanted(self, value: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        value = _Number(value) if type(value) is int else value
        self._wanted[id(value)] = function, arguments
        self._alive.append(value)
        return value

    def _varies(self, value: Any) -> bool:
        if isinstance(value, (tuple, list)):
            return any(map(self._varies, value))
        return isinstance(value, _VARIABLE) or id(value) in self._places or id(value) in self._wanted

    def _place_of(self, value: Any) -> int:
        if id(value) in self._wanted and id(value) not in self._places:
            self._places[id(value)] = self._add(*self._wanted[id(value)])
        if id(value) in self._places:
            return self._places[id(value)]
        if type(value) in (tuple, list) and self._varies(value):
            return self._add(None, value)
        self._spoiled |= self._varies(value)
        self._constants.append(value)
        return -len(self._constants)


class _State(threading.local):
    recorder: _Recorder | None = None


_state = _State()
_signer = _native.Signer(torch_private.OBSERVERS, Key, torch_private.is_capturing)


def is_recording() -> bool:
    return _state.recorder is not None


def step(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls a function, as every repetition will. What it returns may be passed on, but nothing computed from that."""
    if (recorder := _state.recorder) is None:
        return function(*arguments)
    _state.recorder = None
    try:
        result = function(*arguments)
    finally:
        _state.recorder = recorder
    return cast(_Result, recorder.note(result, function, arguments))


class _History:
    """Of one signature."""

    calls = 0
    program: _native.Program | None = None


@functools.lru_cache(maxsize=2048)
def history_of(function: Callable[..., Any], signature: bytes) -> _History:
    return _History()


def _record(function: Callable[..., Any], arguments: Sequence[Any], history: _History) -> Any:
    recorder = _Recorder(arguments)
    try:
        _state.recorder = recorder
        with recorder:
            result = function(*arguments)
    except BaseException:  # As when a checkpoint stops early. The next call is recorded instead.
        history.calls = RECORDED_CALL - 1
        raise
    finally:
        _state.recorder = None
    history.program = recorder.program_for(result)
    return result


def repeatable(function: _Function) -> _Function:
    """For a function of positional arguments: tensors, a key or a generator, and plain options."""

    @functools.wraps(function)
    @torch_private.never_compiled_alone
    def repeating(*arguments: Any) -> Any:
        if is_dynamo_compiling() or _state.recorder is not None or (signature := _signer.sign(arguments)) is None:
            return function(*arguments)
        history = history_of(function, signature)
        if history.program is not None:
            return history.program.run(arguments)
        if torch_private.function_modes_are_off():  # The recorder would take addresses for constants.
            return function(*arguments)
        history.calls += 1
        return _record(function, arguments, history) if history.calls == RECORDED_CALL else function(*arguments)

    return cast(_Function, repeating)
