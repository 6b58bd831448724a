"""Chooses a variant of norm.cuh, and fills in its job."""

from typing import NamedTuple

import torch

from c2dropout.kernels.backends.cuda.dropout.masking import are_aligned, masking_for
from c2dropout.kernels.backends.cuda.runtime.launcher import Launcher
from c2dropout.kernels.backends.cuda.variants import THREADS, Kernel, Mask, make_kernel, template
from c2dropout.kernels.backends.jobs import NormJob
from c2dropout.kernels.operands import converted
from c2dropout.kernels.plans import Operand, Plan

_LARGEST_TEAM = 512
_BEST_HELD = 2  # Octets for each thread.
_SUMMING_THREADS = 1 << 16  # As in fused.py, but these threads take more registers, so fewer fit.
_FEWEST_SUMMED = 4


class NormVariant(NamedTuple):
    narrow: torch.dtype
    wide: torch.dtype
    parameter: torch.dtype
    centred: bool
    mask: Mask
    indirect: bool
    aligned: bool
    team: int
    octets: int
    backward: bool

    def kernel(self) -> Kernel:
        name = "norm_backward" if self.backward else "norm_forward"
        call = template(name, *self[:4], f"Mask::{self.mask}", *self[5:9])
        threads = self.team if self.team > 32 else THREADS
        return make_kernel((self.wide, name), "norm.cuh", call, "NormJob", 1, threads)


def _team_for(width: int, backward: bool) -> tuple[int, int]:
    """The threads for a row, and the octets that each holds, or 0 if its registers cannot."""
    most, octets = 2 if backward else 4, -(-width // 8)
    team = min(_LARGEST_TEAM, 1 << (-(-octets // _BEST_HELD) - 1).bit_length())
    held = -(-octets // team)
    return team, held if held <= most else 0


def launch(launcher: Launcher, plan: Plan, job: NormJob) -> Operand | None:
    """Backward, it returns the parts of the gradients of the weight and the bias."""
    backward, width, wide, real = job.residual_grad is not None, job.weight.size, job.total.dtype, job.statistics.dtype
    rows, (team, held) = job.source.size // width, _team_for(width, backward)
    teams = min(_SUMMING_THREADS // team, -(-rows // _FEWEST_SUMMED)) if backward else rows
    parts = plan.new([teams, 2 * width], real) if backward else None
    parameter = wide if all(each.dtype is wide for each in (job.weight, job.bias) if each) else real
    weight, bias = (each and converted(plan, each, parameter) for each in (job.weight, job.bias))

    masking = masking_for(plan, job)
    tensors = dict(extra=job.extra, sum=job.total, residual_grad=job.residual_grad, weight=weight, bias=bias)
    aligned = width % 8 == 0 and are_aligned(job.source, job.target, *tensors.values())
    types = (job.target if backward else job.source).dtype, wide, parameter
    variant = NormVariant(*types, job.centred, masking.mask, masking.indirect, aligned, team, held, backward)
    fields = dict(statistics=job.statistics, sums=parts, rows=rows, width=width, teams=teams, eps=job.eps, **tensors)
    launcher.launch(plan, masking.applied_to(variant), teams * team, dict(masking=masking.fields, **fields))
    return parts
