"""Chooses a variant of fused.cuh, and fills in its job."""

import math
from typing import Literal, NamedTuple

import torch

from c2dropout.kernels.backends.cuda.dropout.masking import are_aligned, masking_for
from c2dropout.kernels.backends.cuda.runtime.launcher import Launcher
from c2dropout.kernels.backends.cuda.variants import THREADS, Kernel, Mask, make_kernel, template
from c2dropout.kernels.backends.jobs import ACTIVATIONS, FusedJob
from c2dropout.kernels.operands import real_type
from c2dropout.kernels.plans import Operand, Plan

Bias = Literal["kNone", "kVectors", "kElements"]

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
    indirect: bool
    aligned: bool
    octets: int

    def kernel(self) -> Kernel:
        enumerations = (
            f"Activation({ACTIVATIONS.index(self.activation)})",
            f"Bias::{self.bias}",
            self.second,
            f"Mask::{self.mask}",
        )
        name = self.wide, "fused", "backward" if self.backward else "forward"
        call = template("fused", *self[:3], *enumerations, *self[7:], THREADS)
        return make_kernel(name, "fused.cuh", call, "FusedJob", 1)


def _octets_in_flight(job: FusedJob) -> int:
    """What was fastest on an H200."""
    return 1 if job.source.dtype.itemsize > 2 else 4 if job.second is None else 2


def launch(launcher: Launcher, plan: Plan, job: FusedJob) -> Operand | None:
    """Returns the parts of the column sums, if there are to be any."""
    source, target, size, width = job.source, job.target, job.source.size, job.width
    in_flight, octets, period = _octets_in_flight(job), -(-size // 8), width // math.gcd(width, 8)
    threads = min(_SUMMING_THREADS, -(-octets // _FEWEST_SUMMED)) if job.sums else -(-octets // in_flight)
    stride = -(-threads // period) * period
    parts = job.sums and plan.new([8 * stride], real_type(source.dtype))

    masking = masking_for(plan, job, job.bits)
    narrow, wide = (target.dtype, source.dtype) if job.backward else (source.dtype, target.dtype)
    bias: Bias = "kNone" if not job.bias else "kVectors" if width % 8 == 0 and are_aligned(job.bias) else "kElements"
    keeps, aligned = bool(job.sums or job.saved_bits), size % 8 == 0 and are_aligned(source, target, job.second)
    form = narrow, wide, job.backward, job.activation, bias, job.second is not None
    variant = masking.applied_to(FusedVariant(*form, masking.mask, keeps, masking.indirect, aligned, in_flight))
    fields = dict(second=job.second, bias=job.bias, saved_bits=job.saved_bits, sums=parts, width=width, stride=stride)
    launcher.launch(plan, variant, stride, dict(masking=masking.fields, **fields))
    return parts
