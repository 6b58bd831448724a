"""Launches fused.cuh."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from c2dropout.kernels.cuda.job import MASKING, are_aligned, masking_for
from c2dropout.kernels.cuda.launcher import Launcher
from c2dropout.kernels.cuda.variants import THREADS, Kernel, Mask, make_kernel, template
from c2dropout.kernels.jobs import FusedJob, address_of, real_type

Bias = Literal["kNone", "kVectors", "kElements"]

_NAMES = {None: "kNone", "relu": "kRelu", "gelu": "kGelu", "gelu_tanh": "kGeluTanh", "silu": "kSilu"}
# For column sums: enough threads to fill a large GPU, but few enough that their sums are a small part of the traffic.
# Neither depends on the GPU, so neither does the order of the additions.
_SUMMING_THREADS = 1 << 19
_FEWEST_SUMMED = 8


class FusedVariant(NamedTuple):
    narrow: torch.dtype
    wide: torch.dtype
    backward: bool
    activation: str | None
    bias: Bias
    second: bool
    mask: Mask
    keeps: bool
    general: bool
    aligned: bool
    octets: int

    def kernel(self) -> Kernel:
        enumerations = f"Activation::{_NAMES[self.activation]}", f"Bias::{self.bias}", self.second, f"Mask::{self.mask}"
        name = self.wide, "fused", "backward" if self.backward else "forward"
        call = template("fused", *self[:3], *enumerations, *self[7:], THREADS)
        return make_kernel(name, "fused.cuh", call, ("FusedJob", f"{MASKING}6Q"), 1)


def _octets_in_flight(job: FusedJob) -> int:
    """What was fastest on an H200."""
    return 1 if job.source.itemsize > 2 else 4 if job.second is None else 2


def run(launcher: Launcher, job: FusedJob) -> Tensor | None:
    source, target, size, width = job.source, job.target, job.source.numel(), job.width
    in_flight, octets, period = _octets_in_flight(job), -(-size // 8), width // math.gcd(width, 8)
    threads = min(_SUMMING_THREADS, -(-octets // _FEWEST_SUMMED)) if job.sums else -(-octets // in_flight)
    stride = -(-threads // period) * period
    sums = source.new_empty(8 * stride, dtype=real_type(source.dtype)) if job.sums else None

    mask, general, fields = masking_for(source, target, job.masking, job.saved_key)
    narrow, wide = (target.dtype, source.dtype) if job.backward else (source.dtype, target.dtype)
    bias: Bias = (
        "kNone" if job.bias is None else "kVectors" if width % 8 == 0 and are_aligned(job.bias) else "kElements"
    )
    keeps, aligned = job.sums or job.saved_bits is not None, size % 8 == 0 and are_aligned(source, target, job.second)
    variant = FusedVariant(
        narrow,
        wide,
        job.backward,
        job.activation,
        bias,
        job.second is not None,
        mask,
        keeps,
        general,
        aligned,
        in_flight,
    )
    addresses = map(address_of, (job.second, job.bias, job.saved_bits, sums))
    launcher.launch_drawing(variant, stride, (*fields, *addresses, width, stride), job.masking.runs, size)
    return sums
