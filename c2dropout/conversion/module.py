"""The module that a net becomes, and what its `forward` calls besides torch."""

import functools
import linecache
import math
import operator
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from c2dropout import _torch


def check_input(name: str, tensor: object, shape: Sequence[int | None], dtype: torch.dtype) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f'input "{name}" must be a tensor, got {type(tensor).__name__}')
    if tensor.dtype.is_floating_point != dtype.is_floating_point:  # Div, for one, rounds only integers.
        raise TypeError(f'input "{name}" must have a type like its example\'s {dtype}, got {tensor.dtype}')
    if tensor.dim() != len(shape) or any(n is not None and n != tensor.shape[i] for i, n in enumerate(shape)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f'input "{name}" must have shape [{wanted}], got {list(tensor.shape)}')


def run_steps(
    step: Callable[..., list[Tensor]], states: list[Tensor], sequences: list[Tensor], shared: list[Tensor]
) -> list[Tensor]:
    """Each state after every step. `step(*states, *rows, *shared)` gives the next states from each sequence's row."""
    if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():  # Python's loop fixes the length.
        # Torch's loop takes no tensors that share memory, and ONNX has no form for its gradient.
        own = Tensor.detach if torch.onnx.is_in_onnx_export() else lambda tensor: tensor
        groups = [
            [own(each).clone(memory_format=torch.contiguous_format) for each in group]
            for group in (states, sequences, shared)
        ]
        return list(_torch.scan(lambda *tensors: [each.clone() for each in step(*tensors) * 2], *groups)[len(states) :])
    history = [states]
    for rows in zip(*[sequence.unbind() for sequence in sequences], strict=True):
        history.append(step(*history[-1], *rows, *shared))
    return [torch.stack(each)[1:] for each in zip(*history, strict=True)]


def apply(module: torch.nn.Module, x: Tensor) -> Any:
    return module(x)


GLOBALS: dict[str, Any] = dict(torch=torch, ops=_torch.ops, math=math, operator=operator, inf=math.inf, nan=math.nan)
GLOBALS |= {function.__name__: function for function in (apply, check_input, run_steps)}


class ConvertedNet(torch.nn.Module):
    """A net's weights, with a `forward` that was written for it."""

    source: str
    """The Python code of `forward`."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return blank, (self.source,), self.__dict__

    def extra_repr(self) -> str:
        return "\n".join(f"({name}): {list(each.shape)}" for name, each in self.named_parameters(recurse=False))


RESERVED = {"", "_like", "source", *dir(ConvertedNet()), *dir(ConvertedNet)}
"""The names that no weight can have."""


@functools.lru_cache(maxsize=64)
def _class_for(source: str) -> type[ConvertedNet]:
    """Torch's exporters and its compiler find `forward`, and the names of its arguments, in the class."""
    file, scope = f"<converted net {zlib.crc32(source.encode()):08x}>", dict(GLOBALS)
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), scope)
    return type("ConvertedNet", (ConvertedNet,), {"forward": scope["forward"], "source": source})


def blank(source: str) -> ConvertedNet:
    return _class_for(source)()


def assemble(source: str, members: Mapping[str, Any]) -> ConvertedNet:
    module = blank(source)
    # It follows `to()`, and so says where the tensors that `forward` makes belong.
    module.register_buffer("_like", torch.empty(0, dtype=torch.float32, device="cpu"), persistent=False)
    for name, member in members.items():
        if isinstance(member, torch.nn.Parameter | torch.nn.Module):
            setattr(module, name, member)
        else:
            module.register_buffer(name, member, persistent=not name.startswith("_constant_"))
    return module.eval()
