"""Fits the fused modules to torch's SequenceParallel, whose hooks expect one input and one output."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from c2dropout.functional.adapters.dtensor import is_dtensor


def is_input_hook(hook: Callable[..., Any]) -> bool:
    """Whether it is from `distribute_module`, which every parallel style calls."""
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.tensor")


def prepare_all(
    hook: Callable[..., Any], module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Runs such a hook. If it returns only the input, the other operands follow, as DTensors that fit the input."""
    prepared = hook(module, args)
    if not is_dtensor(prepared):
        return None if prepared is None else (prepared if isinstance(prepared, tuple) else (prepared,), kwargs)
    named = {name: _beside(prepared, each) for name, each in kwargs.items()}
    return (prepared, *[_beside(prepared, each) for each in args[1:]]), named


def _beside(x: Any, operand: Any) -> Any:
    """A plain tensor is this rank's part along an axis where it has the size of the part of `x`, and else a replica."""
    if not isinstance(operand, Tensor) or is_dtensor(operand):
        return operand
    tensors, shape, part = torch.distributed.tensor, list(operand.shape), x.to_local().shape
    placements: list[Any] = []
    for placement in x.placements:
        axis = placement.dim % x.dim() - x.dim() if isinstance(placement, tensors.Shard) else None
        if axis is not None and -axis <= operand.dim() and operand.shape[axis] == part[axis]:
            shape[axis] = x.shape[axis]
            placements.append(tensors.Shard(operand.dim() + axis))
        else:
            placements.append(tensors.Replicate())
    whole = torch.empty(shape, device="meta")
    return tensors.DTensor.from_local(
        operand.contiguous(), x.device_mesh, placements, shape=whole.shape, stride=whole.stride()
    )


class _Results(NamedTuple):
    normalised: Any
    total: Any

    def to_local(self) -> tuple[Tensor, Tensor]:
        """For `use_local_output`."""
        return self.normalised.to_local(), self.total.to_local()


def as_output(input: Any, results: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return _Results(*results) if is_dtensor(input) else results
