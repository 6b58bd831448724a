"""The CPU back end: chooses an instruction set, and fills in the jobs of job.h.

Each .cc file here is compiled once for each instruction set, over a few shims. A kernel draws the mask for 256 elements
and applies it at once, so that the arithmetic hides behind the memory traffic.
"""

import functools
import os
from collections.abc import Mapping
from typing import Any

import torch

from c2dropout._warnings import warn_once
from c2dropout.kernels import _native
from c2dropout.kernels.backends import structs
from c2dropout.kernels.backends.cpu import tiling
from c2dropout.kernels.backends.jobs import (
    ACTIVATIONS,
    AttentionGradients,
    AttentionJob,
    DropoutJob,
    FusedJob,
    MaskJob,
    NormJob,
)
from c2dropout.kernels.mask.key import save_key
from c2dropout.kernels.mask.packing import packed_size
from c2dropout.kernels.mask.shards import Runs
from c2dropout.kernels.operands import DTYPES, converted, real_type
from c2dropout.kernels.plans import KEY, Operand, Plan

JOBS = {
    **dict(plain="Job", strided="StridedJob", fused="FusedJob", norm="NormJob", sums="TypedSumJob"),
    **dict(cell="Cell<float>", product="ProductJob", momentum="Momentum<float>"),
    **dict(elementwise="ElementwiseJob", softmax_loss="SoftmaxLossJob"),
    **dict(attention="AttentionJob", attention_backward="AttentionBackwardJob"),
}
"""The struct that each kernel in dispatch.cc takes."""
_MOST_PARTS = 128

instruction_sets = _native.instruction_sets
"""Lists the instruction sets that this build can use on this processor, slowest first."""


class CpuBackend:
    has_attention = True

    def __init__(self, instruction_set: str, stream_from: int = _native.FEWEST_BYTES_TO_STREAM) -> None:
        """An existing output of `stream_from` bytes or more is written past the caches, which saves reading it."""
        self.name, self._stream_from = instruction_set, stream_from
        self._kernels = {name: _native.CpuKernel(name, instruction_set) for name in JOBS}

    def launch(self, plan: Plan, kernel: str, fields: Mapping[str, Any], cost: int | None = None) -> None:
        """`cost` decides whether threads start. It is the number of elements in a dropout that takes as long."""
        plan.launch(
            self._kernels[kernel],
            plan.elements if cost is None else cost,
            structs.layout_of("cpu", JOBS[kernel]),
            fields,
        )

    def dropout(self, plan: Plan, job: DropoutJob) -> None:
        source, target, shifted, bits, runs, layout = job[:6]
        fields: dict[str, Any] = dict(dtype=DTYPES.index(source.dtype), x=source, y=target, size=source.size)
        if layout is None:
            # A new tensor never streams, since the system has just cleared each page.
            exists = target.slot in plan.overwritten and target.slot != source.slot and not target.overlaps
            large = target.size * target.dtype.itemsize >= self._stream_from
            fields |= dict(streams=exists and large and not target.misalignment and not job.step_bytes)
            fields |= dict(shifted=shifted, step_bytes=job.step_bytes, step_counter=job.step_counter)
            return self.launch(plan, "plain", fields | _mask(plan, bits, runs))
        if (size := packed_size(layout.mask_size)) > structs.constant("cpu", "kSmallMask"):
            bits = bits or plan.new([size], torch.uint8)
        mask = dict(size=layout.mask_size, shifted=shifted) | _mask(plan, bits, runs)
        steps = layout.pieces(structs.constant("cpu", "kPieceWidth"), structs.constant("cpu", "kPieceHeight"))
        along, across, *axes = (axis._asdict() for axis in (layout.along, layout.across, *steps))
        fields |= dict(mask=mask, bytes=size, rank=len(axes), along=along, across=across, steps=axes)
        return self.launch(plan, "strided", fields)

    def draw_mask(self, plan: Plan, job: MaskJob) -> None:
        self.launch(plan, "plain", dict(size=job.size) | _mask(plan, job.bits, job.runs), job.size // 2)

    def fused(self, plan: Plan, job: FusedJob) -> None:
        parts = job.sums and _parts_for(plan, job.source, job.width, job.width)
        self.launch(plan, "fused", _fused(plan, job, parts))
        self._add_up(plan, parts, job.sums)

    def norm(self, plan: Plan, job: NormJob) -> None:
        width, real = job.weight.size, job.statistics.dtype
        weight, bias = (each and converted(plan, each, real) for each in (job.weight, job.bias))
        fields = dict(sum=job.total, weight=weight, bias=bias, statistics=job.statistics, width=width, eps=job.eps)
        if job.residual_grad is None:
            dropout = FusedJob(False, job.source, job.total, second=job.extra, runs=job.runs, saved_key=job.saved_key)
            fields |= dict(normalised=job.target)
        else:
            dropout = FusedJob(True, job.residual_grad, job.target, runs=job.runs)
            fields |= dict(normalised=job.source, sum_grad=job.extra, residual_grad=job.residual_grad)
        parts = job.sums and _parts_for(plan, job.source, width, 2 * width)
        self.launch(plan, "norm", fields | dict(dropout=_fused(plan, dropout, parts), centred=job.centred))
        self._add_up(plan, parts, job.sums, job.bias_sums)

    def attention(self, plan: Plan, job: AttentionJob) -> None:
        if job.saved_key is not None:
            plan.call(save_key, KEY, job.saved_key)
        self.launch(plan, "attention", tiling.forward_fields(plan, job), tiling.cost(job))

    def attention_backward(self, plan: Plan, job: AttentionJob, gradients: AttentionGradients) -> None:
        self.launch(plan, "attention_backward", tiling.backward_fields(plan, job, gradients), tiling.cost(job))

    def _add_up(self, plan: Plan, parts: Operand | None, first: Operand | None, second: Operand | None = None) -> None:
        if parts and first:
            job = dict(parts=parts, size=parts.size, width=parts.shape[1], first=first, second=second, split=first.size)
            self.launch(plan, "sums", dict(job=job, dtype=DTYPES.index(first.dtype)))


def _mask(plan: Plan, bits: Operand | None, runs: Runs) -> dict[str, Any]:
    gaps = [dict(period=period, length=length) for period, length in runs.gaps]
    return dict(bits=bits, draws=plan.draws, start=runs.start, gap_count=len(gaps), gaps=gaps)


def _parts_for(plan: Plan, gradient: Operand, width: int, columns: int) -> Operand:
    """Rows of separate sums. Threads share them out, so the order of the additions is the same for any number."""
    count = max(1, min(_MOST_PARTS, gradient.size // max(16 * width, 16384)))
    return plan.new([count, columns], real_type(gradient.dtype))


def _fused(plan: Plan, job: FusedJob, parts: Operand | None) -> dict[str, Any]:
    if job.saved_key is not None:
        plan.call(save_key, KEY, job.saved_key)
    narrow, wide = (job.target, job.source) if job.backward else (job.source, job.target)
    tensors = dict(dtype=DTYPES.index(wide.dtype), x=job.source, y=job.target, size=wide.size)
    return dict(
        mask=tensors | _mask(plan, job.bits, job.runs),
        narrow=DTYPES.index(narrow.dtype),
        backward=job.backward,
        activation=ACTIVATIONS.index(job.activation),
        second=job.second,
        bias=job.bias,
        saved_bits=job.saved_bits,
        width=job.width,
        sums=parts,
        parts=parts and parts.shape[0],
    )


@functools.cache
def backend() -> CpuBackend:
    """The back end for the instruction set in C2DROPOUT_ISA, or else the fastest."""
    available = instruction_sets()
    name = os.environ.get("C2DROPOUT_ISA", "").lower() or available[-1]
    if name not in available:
        raise ValueError(f"C2DROPOUT_ISA must be one of {', '.join(available)} on this processor, got {name!r}")
    if not _native.has_threads():
        warn_once("this build of torch has no OpenMP runtime, so c2dropout's CPU kernels use one thread")
    return CpuBackend(name)
