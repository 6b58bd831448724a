"""The Python operator, which calls a user's function with its blobs as NumPy arrays."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from c2dropout.core import Arguments, Gradient, Operator, OperatorError, Output, Run, register_gradient
from c2dropout.core.building.python_functions import PASS_WORKSPACE, PROTECTED, FunctionOrBuilder, built, functions_for
from c2dropout.core.datatypes import torch_dtype
from c2dropout.core.runtime.blobs import PackedMask
from c2dropout.operators.common import host_array, register_io

_ARGUMENTS = {
    "token": "Names the function within this process. `net.Python` sets it",
    "grad_input_indices": "The inputs whose gradients `grad_f` writes (all)",
    "grad_output_indices": "The outputs whose gradients `grad_f` reads (all)",
    PASS_WORKSPACE: "Gives the function the workspace as a third argument (0)",
    PROTECTED: "The inputs that the function must not change. `AddGradientOperators` sets it",
}
_CHANGED_BY = "_changed_by"
"""An attribute of a tensor that a function changed as its input: that operator's token, inputs and outputs."""


class _Copy:
    """A blob's value in memory that a function may write. Only afterwards does a change go to the blob."""

    def __init__(self, value: Any, name: str) -> None:
        is_plain = type(value) is torch.Tensor and value.is_cpu and value.dtype is not torch.bfloat16
        self._original = np.asarray(value.numpy() if is_plain else host_array(value, name), order="C")
        # Comparing a bytearray is one memcmp, which needs no scratch, and takes a NaN to equal itself.
        self._bytes = None if self._original.dtype.hasobject else bytearray(self._original.data)
        shape, dtype = self._original.shape, self._original.dtype
        self.array = self._original.copy() if self._bytes is None else np.ndarray(shape, dtype, self._bytes)

    def is_changed(self) -> bool:
        if self._bytes is None:
            return not np.array_equal(self.array, self._original)
        return self._bytes != self._original.data


class HostTensor:
    """What the function gets for each input and output."""

    def __init__(self, name: str, value: Any = None, copy: _Copy | None = None) -> None:
        """An input comes with a `copy` of its blob's `value`. An output's is made only if the function reads it."""
        self._name, self._value, self._copy = name, value, copy
        self._array: NDArray[Any] | None = None if copy is None else copy.array
        self._is_lent = self._is_replaced = self._is_spoiled = False

    def _values(self) -> NDArray[Any]:
        if self._is_spoiled:
            raise ValueError(
                f'the gradient reads input "{self._name}", which the forward function has changed; '
                "change a copy from fetch() there, or make that blob an output too"
            )
        return self._loaded()

    def _loaded(self) -> NDArray[Any]:
        if self._array is None:
            if self._value is None:
                raise ValueError(f'output "{self._name}" has no shape yet; call its reshape, init or feed first')
            self._array = host_array(self._value, self._name)
        return self._array

    @property
    def data(self) -> NDArray[Any]:
        self._is_lent = True
        return self._values()

    @property
    def shape(self) -> tuple[int, ...]:
        is_unread = self._array is None and isinstance(self._value, torch.Tensor)
        return tuple((self._value if is_unread else self._loaded()).shape)

    def fetch(self) -> NDArray[Any]:
        """A copy of the values."""
        return self._values().copy()

    def feed(self, array: NDArray[Any]) -> None:
        """Takes a copy of `array`, with its shape and type."""
        if not isinstance(array, np.ndarray | np.generic):
            raise TypeError(f'"{self._name}" must be fed a NumPy array, got {type(array).__name__}')
        self._replace(np.array(array, array.dtype.newbyteorder("="), order="C"))

    def init(self, dims: Sequence[int], data_type: int) -> None:
        """Becomes zeros of this shape and DataType."""
        self._replace(torch.zeros(tuple(dims), dtype=torch_dtype(data_type), device="cpu").numpy())

    def reshape(self, dims: Sequence[int]) -> None:
        """Keeps the type and, if their number stays, the values. An output that is still unread is float32 zeros."""
        fresh = np.zeros(tuple(dims), np.float32 if self._array is None else self._array.dtype)
        if self._array is None or self._array.size != fresh.size:
            self._replace(fresh)
        else:
            self._array = self._array.reshape(fresh.shape)

    def to_torch(self) -> torch.Tensor:
        """A tensor that shares the memory of `data`."""
        return torch.from_numpy(self.data)

    def _replace(self, array: NDArray[Any]) -> None:
        self._array, self._is_replaced, self._is_spoiled = array, True, False

    def _is_changed(self) -> bool:
        assert self._copy is not None
        is_reshaped = self._loaded().shape != getattr(self._value, "shape", ())
        return self._is_replaced or is_reshaped or (self._is_lent and self._copy.is_changed())

    def _store(self, output: Output) -> None:
        array = self._loaded()
        if array.dtype.kind in "OSU":
            strings = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
            output.set(np.array(strings, dtype=object).reshape(array.shape))
        elif not self._is_replaced and isinstance(self._value, torch.Tensor):  # NumPy has no bfloat16.
            output.copy(torch.from_numpy(array).to(self._value.dtype))
        else:
            output.copy(torch.from_numpy(array))


def _token(args: Arguments) -> str:
    if "pickled_builder" in args or "pickled_grad_builder" in args:
        raise ValueError("holds pickled code, which is never loaded; build the operator with net.Python")
    return args.string("token")


def _backward(args: Arguments) -> FunctionOrBuilder:
    token = _token(args)
    if (function := functions_for(token).backward) is None:
        raise ValueError(f'function "{token}" has no gradient; pass grad_f to net.Python')
    return function


def _as_both(label: str, error: Exception) -> Exception:
    """An OperatorError that is also of the type which the function raised, since scripts catch either."""
    if isinstance(error, OperatorError | StopIteration | torch.OutOfMemoryError):
        return error
    members = {"__str__": BaseException.__str__, "__reduce__": lambda self: (OperatorError, self.args)}
    try:
        kind: Any = type(OperatorError.__name__, (type(error), OperatorError), members)
        made: Exception = kind.__new__(kind)
    except TypeError:  # An OperatorError is of that type already, or the type allows no subclass.
        return error
    made.__dict__.update(vars(error))
    made.args, made.__cause__ = (f"{label}: {str(error) or type(error).__name__}",), error
    return made


def _calling(op: Operator, given: FunctionOrBuilder, is_gradient: bool) -> Run:
    function, names, blobs = built(given), list(op.definition.input), list(op.input_blobs)
    signature = [_token(op.args), *names, *op.definition.output]
    protected = {name for position, name in enumerate(names) if position in op.args.ints(PROTECTED, ())}
    only_read = {blob.name: blob for blob in blobs if blob not in op.output_blobs}
    extra = []
    if op.args.bool(PASS_WORKSPACE, False):  # By name, since that layer imports this one.
        extra.append(importlib.import_module("c2dropout.workspace.objects").around(op.workspace))

    def inputs_of(values: Sequence[Any]) -> dict[str, HostTensor]:
        """By name, so that an output which is also an input is the same object. Tied blobs share their copy."""
        tensors: dict[str, HostTensor] = {}
        copies: dict[object, _Copy] = {}
        for blob, value in zip(blobs, values, strict=True):
            if (copy := copies.get(key := blob.tie or blob)) is None:
                copy = copies[key] = _Copy(value, blob.name)
            tensor = tensors[blob.name] = HostTensor(blob.name, value, copy)
            if blob.tie and hasattr(value, "shape"):
                tensor.reshape(value.shape)
            if (changer := getattr(value, _CHANGED_BY, None)) is not None:
                tensor._is_spoiled = is_gradient and changer == signature[: len(changer)]
                if changer == signature:
                    delattr(value, _CHANGED_BY)
        return tensors

    def store_inputs(changed: Sequence[HostTensor]) -> None:
        for name in (tensor._name for tensor in changed):
            if name in protected or name in op.protected_inputs:
                raise ValueError(
                    f'the function changes input "{name}", which a gradient depends on; '
                    "change a copy from fetch(), or write the result to an output"
                )
        for tensor in changed:
            blob = only_read[tensor._name]
            has_device = isinstance(tensor._value, torch.Tensor | PackedMask)
            tensor._store(Output(blob, tensor._value.device if has_device else op.device))
            if isinstance(blob.value, torch.Tensor) and not is_gradient:
                setattr(blob.value, _CHANGED_BY, signature)

    def run(*values: object) -> None:
        tensors = inputs_of(values)
        # A gradient that the function leaves unwritten must not be taken from the run before.
        results = [
            tensors.get(blob.name) or HostTensor(blob.name, None if is_gradient else blob.value)
            for blob in op.output_blobs
        ]
        try:
            function([tensors[name] for name in names], list(results), *extra)
        except Exception as error:
            raise _as_both(op.label, error)  # noqa: B904
        if changed := [tensors[name] for name in only_read if tensors[name]._is_changed()]:
            store_inputs(changed)
        for output, result in zip(op.outputs, results, strict=True):
            if result._array is not None:
                result._store(output)
            elif is_gradient:
                output.set(None)

    return run


@register_io("Python", inputs=(0, None), outputs=(0, None), arguments=_ARGUMENTS, in_place=True)
def python(op: Operator) -> Run:
    """Calls the function that `token` names. `Net.Python` makes these operators."""
    return _calling(op, functions_for(_token(op.args)).forward, is_gradient=False)


@register_io("PythonGradient", inputs=(0, None), outputs=(0, None), arguments=_ARGUMENTS, in_place=True)
def python_gradient(op: Operator) -> Run:
    return _calling(op, _backward(op.args), is_gradient=True)


def _positions(g: Gradient, argument: str, count: int) -> Sequence[int]:
    positions = g.args.ints(argument, ())
    if not all(0 <= position < count for position in positions):
        raise ValueError(f"{argument} must be between 0 and {count - 1}, got {positions}")
    return positions or range(count)


@register_gradient("Python")
def python_rule(g: Gradient) -> None:
    _backward(g.args)
    grads = [g.output_grad(position) for position in _positions(g, "grad_output_indices", len(g.outputs))]
    results = [g.input_grad(position) for position in _positions(g, "grad_input_indices", len(g.inputs))]
    g.emit("PythonGradient", [*g.inputs, *g.outputs, *grads], results)
