"""DTensors: each rank runs the usual kernels on its own shard, with the masks that its position gives it.

A sharding rule for our operators would not do, since it could not tell them where the part lies.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from c2dropout import _torch
from c2dropout._warnings import warn_once
from c2dropout.functional import eager, keys
from c2dropout.functional.keys import blocks
from c2dropout.functional.ops import registration
from c2dropout.functional.ops.dropout import DRAW_KEY
from c2dropout.kernels.mask.key import AnyKey, DeviceKey

_PACKAGE = "torch.distributed.tensor"  # It is slow to import, and nobody has a DTensor until they have imported it.


def is_dtensor(value: object) -> bool:
    usual = type(value) is Tensor or not isinstance(value, Tensor)
    return not usual and _PACKAGE in sys.modules and isinstance(value, torch.distributed.tensor.DTensor)


def is_elsewhere(x: Any) -> bool:
    """Whether it is a DTensor on a mesh without this rank. Operations on it then do nothing here."""
    return is_dtensor(x) and x.device_mesh.get_coordinate() is None


def nothing_of(x: Any) -> tuple[Tensor, tuple[int, ...]]:
    """An empty part, and its shard, with which a rank outside the mesh of `x` takes a key as those inside do."""
    return x.to_local().detach().flatten(), (x.numel(), 0)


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

    def matched(self, name: str, role: str, operand: Any) -> Any:
        """An operand, redistributed to match this split."""
        if operand is None:
            return None
        if not is_dtensor(operand) or operand.device_mesh != self.mesh:
            raise mixed(name, role)
        wanted = self.placements(operand.shape, _replica)
        return operand if list(operand.placements) == wanted else operand.redistribute(self.mesh, wanted)

    def local(self, operand: Any) -> Any:
        """This rank's part of a matched operand. Where that is whole but the input is not, the gradients add up."""
        if operand is None:
            return None
        placements = self.placements(operand.shape, _addend)
        return (
            operand.to_local(grad_placements=placements)
            if is_compiling()
            else _torch.bare_apply(_Part)(operand, placements)
        )

    def shard(self) -> tuple[int, ...]:
        """As shards.py has it. A DTensor is cut as torch.chunk would cut it, and the last parts may be empty."""
        sizes, start = list(self.shape), [0] * len(self.shape)
        for dimension, (axis, position) in enumerate(zip(self.axes, self.mesh.get_coordinate(), strict=True)):
            if axis is not None:
                step = -(-sizes[axis] // self.mesh.size(dimension))
                before = min(sizes[axis], step * position)
                start[axis], sizes[axis] = start[axis] + before, min(step, sizes[axis] - before)
        return *self.shape, *start

    def joined(self, local: Tensor, like: Tensor | None = None) -> Any:
        """The DTensor that has this part here, laid out as `like` is, or else contiguous."""
        stride = None if like is None or like.is_contiguous() else like.stride()
        return _from_local(local, self.mesh, self.placements(self.shape, _replica), self.shape, stride)


def _from_local(local: Tensor, mesh: Any, placements: list[Any], shape: torch.Size, like: Sequence[int] | None) -> Any:
    """A dense DTensor, with its axes in the order of the strides `like`.

    The part's own strides are no guide: those of a small one fit several layouts, and the ranks must agree.
    """
    layout = torch.empty(shape, device="meta")
    if like is None:
        local = local.contiguous()
    else:
        layout = torch.empty_like(layout.new_empty_strided(shape, like))
        order = list(layout.dim_order())
        local = local.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
    return torch.distributed.tensor.DTensor.from_local(local, mesh, placements, shape=shape, stride=layout.stride())


class _Part(torch.autograd.Function):
    """`to_local`, whose own gradient has wrong strides if shards are uneven, and in torch 2.11 has no gradient."""

    @staticmethod
    def forward(ctx: Any, whole: Any, placements: list[Any]) -> Any:
        ctx.whole = whole.device_mesh, placements, whole.shape, None if whole.is_contiguous() else whole.stride()
        return whole.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, None]:
        return _from_local(grad, *ctx.whole), None


class _Watched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, wholes: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*wholes)
        return local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        _ = ctx.saved_tensors
        return grad, None


def watched(local: Tensor, *wholes: Tensor | None) -> Tensor:
    """Makes the backward pass of `local` raise if one of these DTensors, whose parts it has saved, is overwritten.

    Autograd would not notice, since a write to a DTensor leaves the version of its part as it was.
    """
    if is_compiling() or not local.requires_grad:
        return local
    return _torch.bare_apply(_Watched)(local, [each.detach() for each in wholes if each is not None])  # type: ignore[no-any-return]


def mixed(name: str, role: str) -> TypeError:
    return TypeError(
        f"{name}: the tensors must all be DTensors on one mesh, or else none of them, but the {role} is not. "
        "Use torch.distributed.tensor.distribute_tensor, or distribute_module for a module's parameters"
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
        raise mixed(name, "input")
    axes: list[int | None] = []
    for placement in x.placements:
        plain = type(placement) is torch.distributed.tensor.Shard
        axes.append(placement.dim % x.dim() if plain and placement.dim % x.dim() < x.dim() - whole_axes else None)
        if axes[-1] is None and not (placement.is_replicate() or placement.is_partial() or is_compiling()):
            warn_once(f"{name} cannot work on the parts of {placement!r} here, so it gathers them on every rank")
    return Split(x.device_mesh, x.shape, axes)


def common_key(x: Any, p: float | Tensor, generator: torch.Generator | None) -> AnyKey | None:
    """The key for a DTensor that was given none, or None if nothing is to be drawn, as in a `keyed()` block.

    Every rank draws one, so that its generator moves as on one device, and all then take that of the mesh's first rank.
    """
    mesh, is_traced = x.device_mesh, is_dynamo_compiling() or _torch.is_recorded() or _torch.is_fake(x.to_local())
    if generator is None and blocks.decides(x):
        return None
    if not x.numel() or ((not isinstance(p, Tensor) or (p.is_cpu and not is_traced)) and p == 0):
        return None
    keys.check_generator(generator, x)
    both = DRAW_KEY(registration.fresh_token(x.device), generator)
    if is_traced:  # The compiler keeps the order of a DTensor's own collectives alike on all ranks.
        rows = [torch.distributed.tensor.Shard(0)] * mesh.ndim
        return DeviceKey(torch.distributed.tensor.DTensor.from_local(both[None], mesh, rows).full_tensor()[0])
    if mesh.size() > 1 and not x.is_meta:
        both = both.clone()  # A selective checkpoint may have kept it.
        for dimension in range(mesh.ndim):
            dist.broadcast(both, group=mesh.get_group(dimension), group_src=0)
    return DeviceKey(both) if x.is_meta or eager.is_watched() else keys.from_tensor(both)
