"""Fills in the job of problem.cuh, and launches attention's kernels."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from c2dropout.kernels.backends.cuda.attention.kernels import AttentionVariant, Pass
from c2dropout.kernels.backends.cuda.runtime.launcher import Launcher
from c2dropout.kernels.backends.cuda.variants import VECTOR_BYTES, divisor
from c2dropout.kernels.backends.jobs import AttentionGradients, AttentionJob
from c2dropout.kernels.mask.key import DeviceKey
from c2dropout.kernels.plans import Operand, Plan

_WIDEST_TILE = 128
_CACHED_BYTES = 16 * 2**20  # What a GPU's cache can be expected to hold.
_FEWEST_KEY_ROWS = 256 * 128  # Enough for two blocks on each multiprocessor of a large GPU.


def forward(launcher: Launcher, plan: Plan, job: AttentionJob) -> None:
    _Launches(launcher, plan, job).add("forward", output=_matrices(job.output), saved_key=job.saved_key)


def backward(launcher: Launcher, plan: Plan, job: AttentionJob, gradients: AttentionGradients) -> None:
    launches, bias = _Launches(launcher, plan, job), gradients.mask
    (batches, heads, queries, _), (_, key_heads, keys, _) = job.query.shape, job.key.shape
    launches.fields.update(
        output=_matrices(_in_chunks(plan, job.output)),
        output_grad=_matrices(_in_chunks(plan, gradients.output)),
        terms=plan.new([batches, heads, 3, queries + -queries % 32], torch.float32),
        bias_grad=bias and _matrices(bias),
    )
    # Whichever kernel can add up the bias's gradient in its registers writes it.
    writer: Pass | None = None
    if bias is not None:
        is_shared = bias.shape[:2] != (batches, heads)
        writer = "key_gradient" if bias.shape[2] == 1 else "bias_gradient" if is_shared else "query_gradient"
    if writer == "query_gradient" and job.causal:
        plan.call(Tensor.zero_, bias)
    launches.add("query_gradient", writer, query_grad=_matrices(gradients.query))
    if bias is not None and writer == "bias_gradient":
        launches.add(writer, writer, summed_batches=batches // bias.shape[0], summed_heads=heads // bias.shape[1])

    # With few keys, one block for a whole group of heads would leave most of the GPU idle.
    apart = heads > key_heads and (writer == "key_gradient" or batches * key_heads * keys < _FEWEST_KEY_ROWS)
    wholes = dict(key_grad=gradients.key, value_grad=gradients.value)
    parts = {
        name: plan.new([batches, heads, *each.shape[2:]], each.dtype) if apart else each
        for name, each in wholes.items()
    }
    if bias is not None and writer == "key_gradient":
        wholes["bias_grad"], parts["bias_grad"] = bias, plan.new([batches, heads, 1, keys], torch.float32)
    targets = {name: _matrices(each) for name, each in parts.items()}
    launches.add("key_gradient", writer, summed_heads=1 if apart else heads // key_heads, **targets)
    for name, whole in wholes.items():
        if parts[name] is not whole:
            plan.call(_add_up, parts[name], whole)


class _Launches:
    """The kernels of one call, which share most of a job."""

    def __init__(self, launcher: Launcher, plan: Plan, job: AttentionJob) -> None:
        self._launcher, self._plan, self._job = launcher, plan, job
        (_, heads, queries, key_size), (_, key_heads, keys, value_size) = job.query.shape, job.value.shape
        query, key, value = (_in_chunks(plan, each) for each in (job.query, job.key, job.value))
        self._sizes = key.shape[3], value.shape[3]
        self._heads_in_cache = _CACHED_BYTES // (max(queries, keys) * sum(self._sizes) * key.dtype.itemsize)
        self.fields: dict[str, Any] = dict(
            query=_matrices(query),
            key=_matrices(key),
            value=_matrices(value),
            statistics=job.statistics,
            bits=job.bits,
            start=job.place.start,
            batch_step=job.place.batch,
            head_step=job.place.head,
            first_query=job.place.first_query,
            heads=heads,
            queries=queries,
            keys=keys,
            key_size=key_size,
            value_size=value_size,
            group=_divisor(heads // key_heads),
            summed_batches=1,
            summed_heads=1,
            scale=job.scale,
        )
        if job.mask is not None:
            varies = job.mask.shape[3] > 1 and job.mask.strides[3] != 0
            bias = _in_chunks(plan, job.mask, None if varies else min(keys, _WIDEST_TILE))
            self.fields.update(bias=_matrices(bias), bias_columns=bias.shape[3], bias_step=varies)

    def add(self, name: Pass, bias_writer: Pass | None = None, **own_fields: Any) -> None:
        plan, job, fields = self._plan, self._job, self.fields | own_fields
        dtype, queries, keys = job.query.dtype, fields["queries"], fields["keys"]
        length = keys if name == "key_gradient" else queries
        variant = AttentionVariant(
            name,
            dtype,
            *self._sizes,
            bias=job.mask and job.mask.dtype,
            causal=job.causal,
            draws=plan.draws,
            indirect=plan.key_type is DeviceKey,
            ragged=plan.draws and keys % 8 != 0,
            bias_gradient=name == bias_writer,
            sums_heads=fields["summed_heads"] > 1,
            warpgroups=self._launcher.has_warpgroups and dtype is not torch.float32,
        ).fitted(self._launcher.most_shared_bytes, length)
        rows, columns = variant.tiling[:2]
        pieces = -(-length // rows) * (-(-keys // columns) if name == "bias_gradient" else 1)
        heads = fields["heads"] // fields["summed_heads"]
        results = job.query.shape[0] // fields["summed_batches"] * heads
        together = next((n for n in range(min(self._heads_in_cache, 128), 1, -1) if results % n == 0), 1)
        fields.update(together=_divisor(together), pieces=_divisor(pieces), result_heads=_divisor(heads))
        self._launcher.launch(plan, variant, results * pieces, fields)


def _divisor(number: int) -> dict[str, int]:
    return dict(number=number, **divisor(number, huge=False))


def _matrices(operand: Operand) -> dict[str, Any]:
    batch, head, row = (step * operand.dtype.itemsize for step in _steps(operand)[:3])
    if row >= 2**32:
        raise ValueError(f"attention's rows must be less than 4 GiB apart, but those of {operand.name} are {row} bytes")
    return dict(start=operand, batch=batch, head=head, row=row)


def _steps(operand: Operand) -> list[int]:
    return [step if size > 1 else 0 for size, step in zip(operand.shape, operand.strides, strict=True)]


def _in_chunks(plan: Plan, operand: Operand, width: int | None = None) -> Operand:
    """The operand if each row is whole, aligned chunks, and otherwise a copy that is padded with zeros.

    Axes that repeat stay so. With `width`, the last axis must repeat, and is written out to that size.
    """
    *steps, last = (step * operand.dtype.itemsize for step in _steps(operand))
    unaligned = math.gcd(*steps, operand.misalignment, operand.shape[3] * operand.dtype.itemsize) % VECTOR_BYTES
    if last == operand.dtype.itemsize and not unaligned and steps[2] < 2**32:
        return operand
    shape, columns = [size if step else 1 for size, step in zip(operand.shape, steps, strict=False)], operand.shape[3]
    width = columns if width is None else width
    padding = -width % (VECTOR_BYTES // operand.dtype.itemsize)
    made = plan.new([*shape, width + padding], operand.dtype, zeroed=padding > 0)
    plan.call(functools.partial(_copy, (*map(slice, shape), slice(width))), operand, made)
    return made


def _copy(part: tuple[slice, ...], source: Tensor, target: Tensor) -> None:
    target[part].copy_(source.detach()[part])


def _add_up(parts: Tensor, whole: Tensor) -> None:
    """Over each group of heads, and over the batch if `whole` has none."""
    axes = (0, 2) if len(whole) < len(parts) else (2,)
    whole.copy_(parts.unflatten(1, (whole.shape[1], -1)).sum(axes))
