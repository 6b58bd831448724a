"""Operators that move tensors between processes. Those whose names start with `_` are data_parallel_model's own."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from c2dropout.core import Operator, Run, register_operator
from c2dropout.core.runtime.blobs import unpacked
from c2dropout.operators.collectives.buckets import Buckets, History, Sums
from c2dropout.operators.collectives.handshakes import Handshake, describe, exchange, gather_rows, task_facts
from c2dropout.operators.collectives.world import ARGUMENTS, FileStoreHandler, World
from c2dropout.operators.common import EVERY_INPUT, check_integers, register_io, unknown_shapes

_register = functools.partial(
    register_operator, arguments=ARGUMENTS, in_place=True, any_device=EVERY_INPUT, side_effects=True
)
_STORE_ARGUMENTS = {
    "path": "The folder through which processes find each other",
    "prefix": "Tells one run from another in that folder",
}


def _quoted(names: Sequence[str]) -> list[str]:
    return [f'"{name}"' for name in names]


@register_io("FileStoreHandlerCreate", inputs=0, outputs=1, arguments=_STORE_ARGUMENTS)
def file_store_handler_create(op: Operator) -> Run:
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
    world, name, history = World(op), op.definition.input[0], History()
    is_last = op.args.bool("last", False)

    def run(x: Tensor, sums: Sums | None = None) -> None:
        sums = sums or Sums(world, history)
        sums.add_term(name, op.outputs[0].copy(x, x.device), is_last)
        op.outputs[1].set(sums)

    return run


@_register("_FinishSums", inputs=(2, None), outputs=(1, None), opaque=[0], shapes=lambda args, sums, *xs: xs)
def finish_sums(op: Operator) -> Run:
    """X... = _FinishSums(sums, X...)"""
    return lambda sums, *_: sums.finish()


@_register(
    "_Broadcast",
    inputs=(1, None),
    outputs=(1, None),
    arguments=(*ARGUMENTS, "resize"),
    opaque=EVERY_INPUT,  # So that all ranks hear of it when one has no tensor.
    shapes=lambda args, *xs: xs,
)
def broadcast(op: Operator) -> Run:
    """Gives each blob rank 0's values, and with `resize` its shape too."""
    world, names, resize = World(op), _quoted(op.definition.input), op.args.bool("resize", False)

    def run(*values: Any) -> None:
        tensors = list(map(unpacked, values))
        kinds = [
            describe(x.dtype, None if resize else x.shape, x.device) if isinstance(x, Tensor) else type(x).__name__
            for x in tensors
        ]
        own = [list(x.shape) for x in tensors if isinstance(x, Tensor)]
        facts = task_facts(world, "broadcasting", zip(names, kinds, strict=True))
        shapes = exchange(world, facts, own if resize else None)[0] or own
        for name, x in zip(names, tensors, strict=True):
            if not isinstance(x, Tensor):
                raise TypeError(f"input {name} must be a tensor of numbers, got {type(x).__name__}")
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
        joined = [torch.cat(rows), torch.cat(slices)]
        if not world.is_local:
            kinds = [f"rows of {describe(each.dtype, each.shape[1:], each.device)}" for each in joined]
            counts = exchange(
                world, task_facts(world, "joining slices", zip(names, kinds, strict=True)), len(joined[0])
            )
            joined = [torch.cat(gather_rows(world, each, counts)) for each in joined]
        for output, each in zip(op.outputs, joined, strict=True):
            output.set(each)

    return run


@_register("_Barrier", inputs=0, outputs=0, shapes=unknown_shapes)
def barrier(op: Operator) -> Run:
    world = World(op)
    return lambda: Handshake(world, task_facts(world, "waiting for the others")).wait()
