"""DTensors: each rank runs the usual kernels on its own shard, with the masks that its position gives it."""

import hashlib
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from c2dropout.kernels import torch_private
from c2dropout.kernels.fallback import warn_once

_PACKAGE = "torch.distributed.tensor"  # It is slow to import, and nobody has a DTensor until they have imported it.
_compared: "weakref.WeakKeyDictionary[Any, set[object]]" = weakref.WeakKeyDictionary()


def is_dtensor(value: object) -> bool:
    usual = type(value) is Tensor or not isinstance(value, Tensor)
    return not usual and _PACKAGE in sys.modules and isinstance(value, torch.distributed.tensor.DTensor)


def is_elsewhere(x: Any) -> bool:
    """Whether it is a DTensor on a mesh without this rank. Operations on it then do nothing here."""
    return is_dtensor(x) and x.device_mesh.get_coordinate() is None


class Split(NamedTuple):
    """How a tensor is spread over a mesh."""

    mesh: Any
    shape: torch.Size
    axes: list[int | None]
    """For each dimension of the mesh, the axis that it cuts, or None if it holds replicas."""

    def placements(self, shape: Sequence[int], otherwise: Any) -> list[Any]:
        """Those that match this split in an operand that broadcasts to it."""
        extra = len(self.shape) - len(shape)
        return [
            torch.distributed.tensor.Shard(axis - extra)
            if axis is not None and axis >= extra and shape[axis - extra] == self.shape[axis]
            else otherwise(axis)
            for axis in self.axes
        ]

    def local(self, name: str, operand: Any) -> Any:
        """This rank's part of an operand. Where the operand is whole but the input is not, the gradients add up."""
        if operand is None:
            return None
        if not is_dtensor(operand) or operand.device_mesh != self.mesh:
            raise TypeError(f"{name}: the tensors must all be DTensors on one mesh, or else none of them")
        wanted = self.placements(operand.shape, _replica)
        if list(operand.placements) != wanted:
            operand = operand.redistribute(self.mesh, wanted)
        return operand.to_local(grad_placements=self.placements(operand.shape, _addend))

    def shard(self) -> list[int]:
        """As shards.py has it. A DTensor is cut as torch.chunk would cut it, and the last parts may be empty."""
        sizes, start = list(self.shape), [0] * len(self.shape)
        for dimension, (axis, position) in enumerate(zip(self.axes, self.mesh.get_coordinate(), strict=True)):
            if axis is not None:
                step = -(-sizes[axis] // self.mesh.size(dimension))
                before = min(sizes[axis], step * position)
                start[axis], sizes[axis] = start[axis] + before, min(step, sizes[axis] - before)
        return [*self.shape, *start]

    def joined(self, local: Tensor, like: Tensor | None = None) -> Any:
        """The DTensor that has this part here, laid out as `like` is, or else contiguous.

        The part's own strides are no guide: those of a small one fit several layouts, and the ranks must agree.
        """
        layout = torch.empty(self.shape, device="meta")
        if like is not None and not like.is_contiguous():
            layout = torch.empty_like(layout.new_empty_strided(self.shape, like.stride()))
        placements = self.placements(self.shape, _replica)
        return torch.distributed.tensor.DTensor.from_local(
            local, self.mesh, placements, shape=self.shape, stride=layout.stride()
        )


def _replica(_: int | None) -> Any:
    return torch.distributed.tensor.Replicate()


def _addend(axis: int | None) -> Any:
    return _replica(axis) if axis is None else torch.distributed.tensor.Partial()


def split_of(name: str, x: Any, shard: Sequence[int], whole_axes: int = 0) -> Split:
    """The nearest split to that of `x` which has only shards and replicas, and cuts none of so many last axes."""
    if shard:
        raise ValueError(f"{name}: a DTensor knows its own place, so it takes no shard=")
    if not is_dtensor(x):
        raise TypeError(f"{name}: the tensors must all be DTensors on one mesh, or else none of them")
    axes: list[int | None] = []
    for placement in x.placements:
        plain = type(placement) is torch.distributed.tensor.Shard
        axes.append(placement.dim % x.dim() if plain and placement.dim % x.dim() < x.dim() - whole_axes else None)
        if axes[-1] is None and not (placement.is_replicate() or placement.is_partial() or is_compiling()):
            warn_once(f"{name} cannot work on the parts of {placement!r} here, so it gathers them on every rank")
    return Split(x.device_mesh, x.shape, axes)


@torch_private.runs_while_compiling
def check_in_step(name: str, mesh: Any, generator: torch.Generator | None) -> None:
    """At a mesh's first use, compares its ranks' generators. They all raise if any differ, and compare again later."""
    # Meshes are made and collected at times that differ between ranks. Their groups are not.
    groups = [mesh.get_group(dimension) for dimension in range(mesh.ndim)]
    known, use = _compared.setdefault(groups[0], set()), (*(each.group_name for each in groups), generator is None)
    if use in known:
        return
    if generator is None:
        on_cuda = mesh.device_type == "cuda"
        generator = torch.cuda.default_generators[torch.cuda.current_device()] if on_cuda else torch.default_generator
    with torch_private.outside_all_modes():
        digest = hashlib.blake2b(bytes(generator.get_state().tolist()), digest_size=7).digest()
        extremes = torch.tensor([int.from_bytes(digest, "little") * sign for sign in (1, -1)], device=mesh.device_type)
        for group in [dist.group.WORLD] if mesh.size() == dist.get_world_size() else groups:
            dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        spread = extremes.sum().item()
    if spread:
        raise RuntimeError(
            f"{name}: the ranks of this mesh have generators in different states, so their masks would not fit "
            "together. Seed them alike, as with the same torch.manual_seed on each, or pass them all the same key="
        )
    known.add(use)
