"""Operators that move tensors between processes. Those whose names start with `_` are data_parallel_model's own."""

import functools
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from c2dropout.core import Operator, register_operator
from c2dropout.core.devices import HOST
from c2dropout.core.registry import Run
from c2dropout.operators.collectives.buckets import Buckets
from c2dropout.operators.collectives.world import ARGUMENTS, FileStoreHandler, World
from c2dropout.operators.common import EVERY_INPUT, check_integers, unknown_shapes

_register = functools.partial(
    register_operator, arguments=ARGUMENTS, in_place=True, any_device=EVERY_INPUT, side_effects=True
)


def _describe(tensor: Tensor, shape: Sequence[int] | None = None) -> str:
    return f"{tensor.dtype} {list(tensor.shape if shape is None else shape)} on {tensor.device.type}"


def _quoted(names: Sequence[str]) -> list[str]:
    return [f'"{name}"' for name in names]


@register_operator(
    "FileStoreHandlerCreate",
    inputs=0,
    outputs=1,
    arguments=("path", "prefix"),
    shapes=unknown_shapes,
    side_effects=True,
)
def file_store_handler_create(op: Operator) -> Run:
    """Names the folder through which processes find each other. `prefix` tells one run from another."""
    path, prefix = op.args.string("path"), op.args.string("prefix", "")

    def run() -> None:
        os.makedirs(path, exist_ok=True)
        op.outputs[0].set(FileStoreHandler(os.path.abspath(path), prefix))

    return run


@_register(
    "_StartSum",
    inputs=(1, 2),
    outputs=2,
    arguments=(*ARGUMENTS, "last"),
    opaque=[1],
    shapes=lambda args, x, *_: [x, x.new_empty(0)],
)
def start_sum(op: Operator) -> Run:
    """X, sums = _StartSum(X[, sums]). Once _FinishSums has run, X is the sum over all processes."""
    world, names = World(op), _quoted(op.definition.input[:1])
    is_last = op.args.bool("last", False)

    def run(x: Tensor, sums: Buckets | None = None) -> None:
        world.agree([_describe(x)], names)
        sums = sums or Buckets(world, dist.all_reduce)
        sums.add(op.outputs[0].copy(x, x.device))
        if is_last:
            sums.flush()
        op.outputs[1].set(sums)

    return run


@_register("_FinishSums", inputs=(2, None), outputs=(1, None), opaque=[0], shapes=lambda args, sums, *xs: xs)
def finish_sums(op: Operator) -> Run:
    """X... = _FinishSums(sums, X...)"""
    world = World(op)

    def run(sums: Buckets, *_: Tensor) -> None:
        world.agree([], [])  # A rank with more sums than this one is checking the next of those.
        sums.finish()

    return run


@_register(
    "_Broadcast", inputs=(1, None), outputs=(1, None), arguments=(*ARGUMENTS, "resize"), shapes=lambda args, *xs: xs
)
def broadcast(op: Operator) -> Run:
    """Gives each blob rank 0's values, and with `resize` its shape too."""
    world, names, resize = World(op), _quoted(op.definition.input), op.args.bool("resize", False)

    def run(*tensors: Tensor) -> None:
        shapes = [list(x.shape) for x in tensors]
        world.agree([f"{x.dtype} on {x.device.type}" if resize else _describe(x) for x in tensors], names)
        if resize:
            shapes = world.exchange(shapes)[0]
        buckets = Buckets(world, functools.partial(dist.broadcast, src=0))
        for output, x, shape in zip(op.outputs, tensors, shapes, strict=True):
            # Until the transfer has worked, a blob keeps its values if it can.
            target = output.copy(x, x.device) if list(x.shape) == shape else output.empty(shape, x.dtype, x.device)
            if target.numel():
                buckets.add(target.view(-1).view(torch.uint8))  # Every back end carries bytes.
        buckets.finish()

    return run


@_register("_GatherSlices", inputs=(2, None), outputs=2, in_place=(), shapes=unknown_shapes)
def gather_slices(op: Operator) -> Run:
    """indices, values = _GatherSlices(indices, values, ...): the rows of every replica's sparse gradient, in order."""
    world, names = World(op), _quoted(op.definition.input[:2])

    def run(*inputs: Tensor) -> None:
        rows, slices = [], []
        for indices, values in zip(inputs[::2], inputs[1::2], strict=True):
            check_integers(indices, "the indices")
            rows.append(indices.reshape(-1).to(op.device))
            slices.append(values.reshape(indices.numel(), *values.shape[indices.dim() :]).to(op.device))
        joined = torch.cat(rows), torch.cat(slices)
        world.agree([f"rows of {_describe(each, each.shape[1:])}" for each in joined], names)
        for output, each in zip(op.outputs, joined, strict=True):
            output.set(each if world.is_local else torch.cat(world.gather_rows(each)))

    return run


@_register("_Barrier", inputs=0, outputs=0, shapes=unknown_shapes)
def barrier(op: Operator) -> Run:
    world = World(op)
    return lambda: world.gather(torch.zeros(1, device=HOST))
