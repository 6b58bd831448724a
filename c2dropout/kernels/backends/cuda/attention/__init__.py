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
from c2dropout.kernels.mask.packing import bytes_of_bits
from c2dropout.kernels.plans import Address, Operand, Plan

_WIDEST_TILE = 128
_CACHED_BYTES = 16 * 2**20  # What a GPU's cache can be expected to hold.
_FEWEST_ROWS = 256 * 128  # Enough for two blocks on each multiprocessor of a large GPU.
_ENOUGH_BIAS_TILES = 1024


def forward(launcher: Launcher, plan: Plan, job: AttentionJob) -> None:
    _Launches(launcher, plan, job).add("forward", output=_matrices(job.output), saved_key=job.saved_key)


def backward(launcher: Launcher, plan: Plan, job: AttentionJob, gradients: AttentionGradients) -> None:
    bias, (batches, heads, queries, _), (_, key_heads, keys, _) = gradients.mask, job.query.shape, job.key.shape
    # Whichever kernel can add up the bias's gradient in its registers writes it.
    writer: Pass | None = None
    if bias is not None:
        is_shared = bias.shape[:2] != (batches, heads)
        writer = "key_gradient" if bias.shape[2] == 1 else "bias_gradient" if is_shared else "query_gradient"
    if writer == "query_gradient" and job.causal:
        plan.call(Tensor.zero_, bias)

    # With few keys, one block for a whole group of heads would leave most of the GPU idle.
    apart = heads > key_heads and (writer == "key_gradient" or batches * key_heads * keys < _FEWEST_ROWS)
    wholes = dict(query_grad=gradients.query, key_grad=gradients.key, value_grad=gradients.value, bias_grad=bias)
    parts, summed = dict(wholes), 1 if apart else heads // key_heads
    if apart:
        parts["key_grad"] = plan.new([batches, heads, *job.key.shape[2:]], job.key.dtype)
        parts["value_grad"] = plan.new([batches, heads, *job.value.shape[2:]], job.key.dtype)
    if writer == "key_gradient":
        parts["bias_grad"] = plan.new([batches, heads, 1, keys], torch.float32)
    if bias is not None and writer == "bias_gradient":
        summed_batches = _batches_for_a_block(bias, batches)
        parts["bias_grad"] = plan.new([-(-batches // summed_batches), *bias.shape[1:]], torch.float32)

    launches = _Launches(launcher, plan, job, writer)
    launches.fields.update(
        {name: each and _matrices(each) for name, each in parts.items()},
        output=_matrices(_in_chunks(plan, job.output)),
        output_grad=_matrices(_in_chunks(plan, gradients.output)),
        terms=plan.new([batches, heads, 3, queries + -queries % 32], torch.float32),
    )
    for turn, bits in _turns(plan, job, summed):
        launches.add("query_gradient", turn, bits=bits)
        launches.add("key_gradient", turn, bits=bits, summed_heads=summed)
    if bias is not None and writer == "bias_gradient":
        launches.add(writer, summed_batches=summed_batches, summed_heads=heads // bias.shape[1])
    for name, whole in wholes.items():
        if parts[name] is not whole:
            plan.call(_add_up, parts[name], whole)


def _batches_for_a_block(bias: Operand, batches: int) -> int:
    """A small bias has too few tiles to fill a GPU, so its batch is summed in parts."""
    tiles = bias.shape[1] * -(-bias.shape[2] // 64) * -(-bias.shape[3] // 64)
    return -(-batches // max(_ENOUGH_BIAS_TILES // tiles, bias.shape[0]))


def _bytes_of_head(job: AttentionJob) -> int:
    return bytes_of_bits(job.query.shape[2], job.key.shape[2], job.causal and job.place.first_query == 0)


def _turns(plan: Plan, job: AttentionJob, unit: int) -> list[tuple[range, Operand | Address | None]]:
    """Runs of heads, counted through the batch in multiples of `unit`, and for each where the bits of head 0 would be.

    If the bits were not kept, the first kernel draws them and leaves them for the second. The heads then take turns
    with one buffer, which is no larger than the inputs. With too few heads for that, both kernels draw.
    """
    heads, queries, keys = job.query.shape[0] * job.query.shape[1], job.query.shape[2], job.key.shape[2]
    head_bytes = _bytes_of_head(job)
    room = sum(each.size * each.dtype.itemsize for each in (job.query, job.key, job.value))
    most = room // (head_bytes * unit) * unit
    if not plan.draws or (most < heads and min(most * queries, most // unit * keys) < _FEWEST_ROWS):
        return [(range(heads), job.bits)]
    turns = -(-heads // most)
    step = -(-heads // (turns * unit)) * unit
    bits = plan.new([step * head_bytes], torch.uint8)
    return [(range(n, min(n + step, heads)), Address(bits.slot, -n * head_bytes)) for n in range(0, heads, step)]


class _Launches:
    """The kernels of one call, which share most of a job."""

    def __init__(self, launcher: Launcher, plan: Plan, job: AttentionJob, bias_writer: Pass | None = None) -> None:
        self._launcher, self._plan, self._job, self._bias_writer = launcher, plan, job, bias_writer
        (batches, heads, queries, key_size), (_, key_heads, keys, value_size) = job.query.shape, job.value.shape
        query, key, value = (_in_chunks(plan, each) for each in (job.query, job.key, job.value))
        self._sizes = key.shape[3], value.shape[3]
        self._heads_in_cache = _CACHED_BYTES // (max(queries, keys) * sum(self._sizes) * key.dtype.itemsize)
        self.fields: dict[str, Any] = dict(
            query=_matrices(query),
            key=_matrices(key),
            value=_matrices(value),
            statistics=job.statistics,
            bits=job.bits,
            head_words=_bytes_of_head(job) // 4,
            start=job.place.start,
            batch_step=job.place.batch,
            head_step=job.place.head,
            first_query=job.place.first_query,
            batches=batches,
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

    def add(self, name: Pass, turn: range | None = None, **own_fields: Any) -> None:
        """Launches a kernel for the heads in `turn`, or else for all."""
        plan, job, fields = self._plan, self._job, self.fields | own_fields
        dtype, queries, keys = job.query.dtype, fields["queries"], fields["keys"]
        length = keys if name == "key_gradient" else queries
        draws = plan.draws and (name != "key_gradient" or fields["bits"] is None)
        variant = AttentionVariant(
            name,
            dtype,
            *self._sizes,
            bias=job.mask and job.mask.dtype,
            causal=job.causal,
            draws=draws,
            indirect=draws and plan.key_type is DeviceKey,
            ragged=draws and keys % 8 != 0,
            bias_gradient=name == self._bias_writer,
            sums_heads=fields["summed_heads"] > 1,
            warpgroups=self._launcher.has_warpgroups and dtype is not torch.float32,
        ).fitted(self._launcher.most_shared_bytes, length)
        rows, columns = variant.tiling[:2]
        pieces = -(-length // rows) * (-(-keys // columns) if name == "bias_gradient" else 1)
        summed = fields["summed_heads"]
        turn = turn or range(-(-fields["batches"] // fields["summed_batches"]) * fields["heads"])
        results = len(turn) // summed
        together = next((n for n in range(min(self._heads_in_cache, 128), 1, -1) if results % n == 0), 1)
        divisors = dict(together=together, pieces=pieces, result_heads=fields["heads"] // summed)
        fields.update({field: _divisor(each) for field, each in divisors.items()}, first_result=turn.start // summed)
        self._launcher.launch(plan, variant, results * pieces, fields)


def _divisor(number: int) -> dict[str, int]:
    return dict(number=number, **divisor(number, huge=False))


def _matrices(operand: Operand) -> dict[str, Any]:
    batch, head, row = (step * operand.dtype.itemsize for step in operand.steps[:3])
    if row >= 2**32:
        raise ValueError(f"attention's rows must be less than 4 GiB apart, but those of {operand.name} are {row} bytes")
    return dict(start=operand, batch=batch, head=head, row=row)


def _in_chunks(plan: Plan, operand: Operand, width: int | None = None) -> Operand:
    """The operand if each row is whole, aligned chunks, and otherwise a copy that is padded with zeros.

    Axes that repeat stay so. With `width`, the last axis must repeat, and is written out to that size.
    """
    *steps, last = (step * operand.dtype.itemsize for step in operand.steps)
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
    whole.copy_(parts if parts.shape == whole.shape else parts.unflatten(1, (whole.shape[1], -1)).sum(axes))
