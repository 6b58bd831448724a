"""The CUDA back end. NVRTC compiles each variant of a kernel when it is first used, so users need no nvcc."""

import torch

from c2dropout.kernels.backends.cuda import attention
from c2dropout.kernels.backends.cuda.dropout import fused, norm, strided
from c2dropout.kernels.backends.cuda.dropout.masking import are_aligned, job_for
from c2dropout.kernels.backends.cuda.runtime.compiler import UnavailableError
from c2dropout.kernels.backends.cuda.runtime.launcher import Launcher
from c2dropout.kernels.backends.cuda.variants import FlatVariant, MaskVariant, SumVariant
from c2dropout.kernels.backends.jobs import AttentionGradients, AttentionJob, DropoutJob, FusedJob, MaskJob, NormJob
from c2dropout.kernels.mask.layout import Layout
from c2dropout.kernels.mask.packing import packed_size
from c2dropout.kernels.mask.shards import Runs
from c2dropout.kernels.plans import Operand, Plan

__all__ = ["CudaBackend", "UnavailableError"]

_MOST_SUMMED_ROWS = 1024  # A block would take too long over more, so they are first folded into fewer.


class CudaBackend:
    name = "nvrtc"

    def __init__(self, device_index: int) -> None:
        self.launcher = Launcher(device_index)
        self.has_attention = self.launcher.generation >= 80

    def dropout(self, plan: Plan, job: DropoutJob) -> None:
        if job.layout is not None:
            return self._strided(plan, job, job.layout)
        x, y, steps = job.source, job.target, dict(step_bytes=job.step_bytes, step_counter=job.step_counter)
        source = job_for(plan, x.size, job.bits, job.runs, x=x, y=y, **steps)
        variant = FlatVariant(
            x.dtype, source.mask, are_aligned(x, y), source.indirect or job.step_bytes > 0, job.shifted
        )
        return self.launcher.launch(plan, source.applied_to(variant), x.size, source.fields)

    def draw_mask(self, plan: Plan, job: MaskJob) -> None:
        source = job_for(plan, *job)
        self.launcher.launch(plan, source.applied_to(MaskVariant(source.indirect)), job.size, source.fields)

    def _strided(self, plan: Plan, job: DropoutJob, layout: Layout) -> None:
        x, y, bits, size = job.source, job.target, job.bits, layout.mask_size
        runs: Runs | None = job.runs
        tiling = strided.tiling_for(layout, x.dtype.itemsize, x.misalignment, y.misalignment)
        if plan.draws and (bits is not None or not tiling.draws):
            bits = bits or plan.new([packed_size(size)], torch.uint8)
            self.draw_mask(plan, MaskJob(size, bits, job.runs))
            # Drawing a tile's columns again is faster than gathering their bytes.
            bits, runs = (None, runs) if tiling.draws and tiling.geometry.walk in ("across", "ragged") else (bits, None)
        source = job_for(plan, size, bits, runs, x=x, y=y)
        variant = strided.StridedVariant(x.dtype, tiling.geometry, source.mask, source.indirect, job.shifted)
        self.launcher.launch(
            plan, source.applied_to(variant), tiling.fields["pieces"], dict(job=source.fields, **tiling.fields)
        )

    def fused(self, plan: Plan, job: FusedJob) -> None:
        self._add_up(plan, fused.launch(self.launcher, plan, job), job.sums)

    def norm(self, plan: Plan, job: NormJob) -> None:
        self._add_up(plan, norm.launch(self.launcher, plan, job), job.sums, job.bias_sums)

    def attention(self, plan: Plan, job: AttentionJob) -> None:
        attention.forward(self.launcher, plan, job)

    def attention_backward(self, plan: Plan, job: AttentionJob, gradients: AttentionGradients) -> None:
        attention.backward(self.launcher, plan, job, gradients)

    def _add_up(self, plan: Plan, parts: Operand | None, first: Operand | None, second: Operand | None = None) -> None:
        if parts is None or first is None:
            return
        width = first.size + (second.size if second else 0)
        if (rows := parts.size // width) > _MOST_SUMMED_ROWS:
            self._add_up(plan, parts, folded := plan.new([-(-rows // (_MOST_SUMMED_ROWS // 2)), width], parts.dtype))
            parts = folded
        fields = dict(parts=parts, size=parts.size, width=width, first=first, second=second, split=first.size)
        self.launcher.launch(plan, SumVariant(first.dtype), width, fields)
