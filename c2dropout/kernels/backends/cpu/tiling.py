"""Cuts attention into tasks, and fills in its jobs.

The tiles chosen here decide the order of every sum. They depend only on the shapes, so any number of threads gives the
same bits.
"""

import math
from typing import Any

import torch

from c2dropout.kernels.backends import structs
from c2dropout.kernels.backends.jobs import AttentionGradients, AttentionJob
from c2dropout.kernels.operands import DTYPES
from c2dropout.kernels.plans import Operand, Plan

_ENOUGH_TASKS = 64
# The axes of the backward pass's tasks, as in job.h.
_BATCH, _KEY_HEAD, _QUERIES, _KEYS, _GROUP = range(5)


def cost(job: AttentionJob) -> int:
    """The number of elements in a dropout that takes as long."""
    rows, keys = math.prod(job.query.shape[:3]), job.key.shape[2]
    return min(rows * (keys + 16) * (job.key.shape[3] + job.value.shape[3] + 32) // 16 + job.key.size, 2**62)


def forward_fields(plan: Plan, job: AttentionJob) -> dict[str, Any]:
    batch, heads, queries, key_size = job.query.shape
    _, key_heads, keys, value_size = job.value.shape
    tensors = dict(query=job.query, key=job.key, value=job.value, mask=job.mask, output=job.output)
    return {
        **{name: _matrices(each) for name, each in tensors.items() if each},
        **dict(statistics=job.statistics, bits=job.bits, draws=plan.draws, causal=job.causal, scale=job.scale),
        **dict(zip(("start", "batch_step", "head_step", "first_query"), job.place, strict=True)),
        **dict(batch=batch, key_heads=key_heads, group=heads // key_heads, queries=queries, keys=keys),
        **dict(key_size=key_size, value_size=value_size, tile_keys=_tile_keys(job)),
    }


def backward_fields(plan: Plan, job: AttentionJob, gradients: AttentionGradients) -> dict[str, Any]:
    batch, heads, queries, _ = job.query.shape
    key_heads, key_tiles = job.key.shape[1], _count(job.key.shape[2], _tile_keys(job))
    tile_queries = _tile_queries(job, batch * heads * key_tiles)
    grid = batch, key_heads, _count(queries, tile_queries), key_tiles, heads // key_heads
    fields = dict(
        forward=forward_fields(plan, job) | dict(tile_queries=tile_queries, tasks=math.prod(grid)),
        output=_matrices(gradients.output),
        query=_ordered_sum(plan, gradients.query, grid, [_KEYS]),
        key=_ordered_sum(plan, gradients.key, grid, [_QUERIES, _GROUP]),
        value=_ordered_sum(plan, gradients.value, grid, [_QUERIES, _GROUP]),
    )
    if mask := gradients.mask:
        axes = {_BATCH: 0, _KEY_HEAD: 1, _GROUP: 1, _QUERIES: 2}
        fields["mask"] = _ordered_sum(plan, mask, grid, [axis for axis, own in axes.items() if mask.shape[own] == 1])
    return fields


def _count(length: int, tile: int) -> int:
    return -(-length // tile)


def _tile_keys(job: AttentionJob) -> int:
    """The backward pass works on five matrices of so many rows, which should stay in the second-level cache."""
    most = structs.constant("cpu", "kMostKeys")
    return most if job.key.shape[3] + job.value.shape[3] <= 128 else most // 2


def _tile_queries(job: AttentionJob, other_tasks: int) -> int:
    """For the backward pass. Tall tiles copy the keys and values less often, but many cores need many tasks."""
    queries, strip = job.query.shape[2], structs.constant("cpu", "kStrip")
    fewest = _count(queries, structs.constant("cpu", "kMostQueries"))
    wanted = 2 * _ENOUGH_TASKS if job.causal else _ENOUGH_TASKS  # Up to half of the causal tiles are empty.
    tiles = max(fewest, min(_count(wanted, other_tasks), queries // (2 * strip)))
    return _count(queries, tiles * strip) * strip


def _matrices(operand: Operand) -> dict[str, Any]:
    kind = dict(boolean=True) if operand.dtype is torch.bool else dict(dtype=DTYPES.index(operand.dtype))
    return dict(zip(("batch", "head", "row", "column"), operand.steps, strict=True), data=operand, **kind)


def _ordered_sum(plan: Plan, target: Operand, grid: tuple[int, ...], axes: list[int]) -> dict[str, Any]:
    fields = dict(target=_matrices(target), summed_axes=sum(1 << axis for axis in axes))
    if (terms := math.prod(grid[axis] for axis in axes)) == 1:
        return fields
    partial = target if target.dtype is torch.float32 else plan.new([target.size], torch.float32)
    return fields | dict(partial=partial, turns=plan.new([math.prod(grid) // terms], torch.int64, zeroed=True))
