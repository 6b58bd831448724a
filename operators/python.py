"""The Python operator, which calls a user's function with its blobs as NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from c2dropout.core import Arguments, Gradient, Operator, register_gradient, register_operator
from c2dropout.core.datatypes import torch_dtype
from c2dropout.core.python_functions import Function, functions_for
from c2dropout.core.registry import Run
from c2dropout.operators.common import EVERY_INPUT, host_array, unknown_shapes

_ARGUMENTS = ("token", "grad_input_indices", "grad_output_indices")


class HostTensor:
    """What the function gets for each input and output."""

    def __init__(self, name: str, array: NDArray[Any] | None = None) -> None:
        self._name = name
        self._array = array

    @property
    def data(self) -> NDArray[Any]:
        if self._array is None:
            raise ValueError(f'output "{self._name}" has no shape yet; call its reshape, init or feed first')
        return self._array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    def fetch(self) -> NDArray[Any]:
        """A copy of the values."""
        return self.data.copy()

    def feed(self, array: NDArray[Any]) -> None:
        """Takes a copy of `array`, with its shape and type."""
        if not isinstance(array, np.ndarray | np.generic):
            raise TypeError(f'"{self._name}" must be fed a NumPy array, got {type(array).__name__}')
        self._array = np.array(array, array.dtype.newbyteorder("="), order="C")

    def init(self, dims: Sequence[int], data_type: int) -> None:
        """Becomes zeros of this shape and DataType."""
        self._array = torch.zeros(tuple(dims), dtype=torch_dtype(data_type), device="cpu").numpy()

    def reshape(self, dims: Sequence[int]) -> None:
        """Keeps the type, or takes float32. The values are kept if their number is, and are zeros if not."""
        fresh = np.zeros(tuple(dims), np.float32 if self._array is None else self._array.dtype)
        fits = self._array is not None and self._array.size == fresh.size
        self._array = self.data.reshape(fresh.shape) if fits else fresh

    def to_torch(self) -> torch.Tensor:
        """A tensor that shares the memory of `data`."""
        return torch.from_numpy(self.data)


def _token(args: Arguments) -> str:
    if "pickled_builder" in args or "pickled_grad_builder" in args:
        raise ValueError("holds pickled code, which is never loaded; build the operator with net.Python")
    return args.string("token")


def _backward(args: Arguments) -> Function:
    token = _token(args)
    if (function := functions_for(token).backward) is None:
        raise ValueError(f'function "{token}" has no gradient; pass grad_f to net.Python')
    return function


def _calling(op: Operator, function: Function) -> Run:
    names = list(op.definition.input)

    def run(*values: object) -> None:
        # By name, so that an output which is also an input is the same object.
        tensors = {name: HostTensor(name, host_array(value, name)) for name, value in zip(names, values, strict=True)}
        results = [tensors.get(output.name) or HostTensor(output.name) for output in op.outputs]
        function([tensors[name] for name in names], list(results))
        for output, result in zip(op.outputs, results, strict=True):
            if result._array is None:
                output.set(None)
            elif result._array.dtype.kind in "OSU":
                strings = [item.encode() if isinstance(item, str) else bytes(item) for item in result._array.flat]
                output.set(np.array(strings, dtype=object).reshape(result.shape))
            else:
                output.copy(result.to_torch())

    return run


_OPTIONS: dict[str, Any] = dict(
    inputs=(0, None),
    outputs=(0, None),
    arguments=_ARGUMENTS,
    in_place=True,
    opaque=EVERY_INPUT,
    shapes=unknown_shapes,
    side_effects=True,
)


@register_operator("Python", **_OPTIONS)
def python(op: Operator) -> Run:
    """Calls the function that `token` names. `Net.Python` makes these operators."""
    return _calling(op, functions_for(_token(op.args)).forward)


@register_operator("PythonGradient", **_OPTIONS)
def python_gradient(op: Operator) -> Run:
    return _calling(op, _backward(op.args))


def _positions(g: Gradient, argument: str, count: int) -> Sequence[int]:
    positions = g.args.ints(argument, ())
    if not all(0 <= position < count for position in positions):
        raise ValueError(f"{argument} must be between 0 and {count - 1}, got {positions}")
    return positions or range(count)


@register_gradient("Python")
def python_rule(g: Gradient) -> None:
    _backward(g.args)
    slopes = [g.output_grad(position) for position in _positions(g, "grad_output_indices", len(g.outputs))]
    results = [g.input_grad(position) for position in _positions(g, "grad_input_indices", len(g.inputs))]
    g.emit("PythonGradient", [*g.inputs, *g.outputs, *slopes], results)
