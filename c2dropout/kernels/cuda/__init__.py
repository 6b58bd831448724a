"""The CUDA back end. Each variant of a kernel is compiled when it is first used."""

import torch
from torch import Tensor

from c2dropout.kernels import packing
from c2dropout.kernels.cuda import fused, norm, strided
from c2dropout.kernels.cuda.compiler import UnavailableError
from c2dropout.kernels.cuda.job import AnyKey, DeviceKey, Steps, job_for
from c2dropout.kernels.cuda.launcher import Launcher
from c2dropout.kernels.cuda.variants import VECTOR_BYTES, FlatVariant, MaskVariant
from c2dropout.kernels.jobs import FusedJob, NormJob
from c2dropout.kernels.layout import Layout
from c2dropout.kernels.rules import Rule
from c2dropout.kernels.shards import WHOLE, Runs

__all__ = ["AnyKey", "CudaBackend", "DeviceKey", "UnavailableError"]


class CudaBackend:
    name = "nvrtc"

    def __init__(self, device_index: int) -> None:
        self.launcher = Launcher(device_index)
        self.shortcut = self.launcher.shortcut()

    def run(
        self,
        x: Tensor,
        y: Tensor,
        rule: Rule,
        key: AnyKey | None,
        bits: Tensor | None,
        runs: Runs,
        steps: Steps = (0, 0),
    ) -> None:
        source, target, size = x.data_ptr(), y.data_ptr(), x.numel()
        mask, general, job = job_for(source, target, size, rule, key, bits, runs.start, steps)
        aligned = (source | target) % VECTOR_BYTES == 0
        self.launcher.launch_drawing(FlatVariant(x.dtype, mask, aligned, general, rule.shifted), size, job, runs, size)

    def run_strided(
        self, x: Tensor, y: Tensor, layout: Layout, rule: Rule, key: AnyKey | None, bits: Tensor | None, runs: Runs
    ) -> None:
        source, target, size = x.data_ptr(), y.data_ptr(), layout.mask_size
        plan = strided.plan_for(layout, x.itemsize, source % VECTOR_BYTES, target % VECTOR_BYTES)
        if key is not None and (bits is not None or not plan.draws):
            packed = x.new_empty(packing.packed_size(size), dtype=torch.uint8) if bits is None else bits
            _, general, job = job_for(0, 0, size, rule, key, packed, runs.start)
            self.launcher.launch_drawing(MaskVariant(general), size, job, runs, size)
            if not plan.draws or plan.geometry.walk not in ("across", "ragged"):
                key, bits, runs = None, packed, WHOLE
            else:
                bits = None  # Drawing a tile's columns again is faster than gathering their bytes.
        mask, general, job = job_for(source, target, size, rule, key, bits, runs.start)
        variant = strided.StridedVariant(x.dtype, plan.geometry, mask, general, rule.shifted)
        self.launcher.launch_drawing(variant, plan.pieces, (*job, plan.fields), runs, size)

    def run_fused(self, job: FusedJob) -> Tensor | None:
        return fused.run(self.launcher, job)

    def run_norm(self, job: NormJob) -> Tensor | None:
        return norm.run(self.launcher, job)
