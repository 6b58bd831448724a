"""Launches norm.cuh."""

from typing import NamedTuple

import torch
from torch import Tensor

from c2dropout.kernels.cuda.job import MASKING, are_aligned, masking_for
from c2dropout.kernels.cuda.launcher import Launcher
from c2dropout.kernels.cuda.variants import THREADS, Kernel, Mask, make_kernel, template
from c2dropout.kernels.jobs import NormJob, address_of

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
    general: bool
    aligned: bool
    team: int
    octets: int
    backward: bool

    def kernel(self) -> Kernel:
        name = "norm_backward" if self.backward else "norm_forward"
        call = template(name, *self[:4], f"Mask::{self.mask}", *self[5:9])
        threads = self.team if self.team > 32 else THREADS
        return make_kernel((self.wide, name), "norm.cuh", call, ("NormJob", f"{MASKING}10Qd"), 1, threads)


def _team_for(width: int, backward: bool) -> tuple[int, int]:
    """The threads for a row, and the octets that each holds, or 0 if its registers cannot."""
    most, octets = 2 if backward else 4, -(-width // 8)
    team = min(_LARGEST_TEAM, 1 << (-(-octets // _BEST_HELD) - 1).bit_length())
    held = -(-octets // team)
    return team, held if held <= most else 0


def run(launcher: Launcher, job: NormJob) -> Tensor | None:
    source, target, weight, bias = job.source, job.target, job.weight, job.bias
    backward, width = job.residual_grad is not None, weight.numel()
    rows, (team, held) = source.numel() // width, _team_for(width, backward)
    teams = min(_SUMMING_THREADS // team, -(-rows // _FEWEST_SUMMED)) if backward else rows
    sums = job.statistics.new_empty(teams, 2, width) if backward else None
    if weight.dtype not in (job.total.dtype, job.statistics.dtype) or (bias is not None and bias.dtype != weight.dtype):
        weight, bias = weight.to(job.statistics.dtype), None if bias is None else bias.to(job.statistics.dtype)

    mask, general, fields = masking_for(source, target, job.masking, job.saved_key)
    tensors = job.extra, job.total, job.residual_grad, weight, bias, job.statistics, sums
    aligned = width % 8 == 0 and are_aligned(source, target, *tensors[:5])
    types = (target if backward else source).dtype, job.total.dtype, weight.dtype
    variant = NormVariant(*types, job.centred, mask, general, aligned, team, held, backward)
    fields = *fields, *map(address_of, tensors), rows, width, teams, job.eps
    launcher.launch_drawing(variant, teams * team, fields, job.masking.runs, source.numel())
    return sums
