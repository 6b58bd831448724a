"""Hands fused passes to fused.cc and norm.cc."""

from torch import Tensor

from c2dropout.kernels import _native, replay
from c2dropout.kernels.checks import DTYPES
from c2dropout.kernels.cpu.calls import call, draws_for
from c2dropout.kernels.jobs import ACTIVATIONS, FusedJob, NormJob, address_of, real_type, save_key
from c2dropout.kernels.rules import rule_for

_MOST_PARTS = 128


def _parts_for(size: int, width: int) -> int:
    """How many separate sums to make. Threads share them out, so the order of the additions is the same for any."""
    return max(1, min(_MOST_PARTS, size // max(16 * width, 16384)))


def _describe(job: FusedJob) -> _native.FusedJob:
    ratio, key, bits, runs = job.masking
    narrow, wide = (job.target, job.source) if job.backward else (job.source, job.target)
    if job.saved_key is not None:
        replay.step(save_key, key, job.saved_key)
    rule = rule_for(0.0 if key is None and bits is None else ratio)
    tensors = DTYPES.index(wide.dtype), job.source.data_ptr(), job.target.data_ptr(), wide.numel()
    options = DTYPES.index(narrow.dtype), job.backward, ACTIVATIONS.index(job.activation)
    others = address_of(job.second), address_of(job.bias), address_of(job.saved_bits)
    mask = address_of(bits), draws_for(key, runs)
    return replay.step(_native.FusedJob, *tensors, rule, *mask, *options, *others, job.width)


def run_fused(isa: int, job: FusedJob) -> Tensor | None:
    parts = _parts_for(job.source.numel(), job.width) if job.sums else 0
    sums = job.source.new_zeros(parts, job.width, dtype=real_type(job.source.dtype)) if parts else None
    call(_native.run_fused, isa, _describe(job), address_of(sums), parts)
    return sums


def run_norm(isa: int, job: NormJob) -> Tensor | None:
    real, width = job.statistics.dtype, job.weight.numel()
    weight, bias = job.weight.to(real), None if job.bias is None else job.bias.to(real)
    if job.residual_grad is None:
        dropout = FusedJob(False, job.source, job.total, job.masking, None, None, job.extra, 1, saved_key=job.saved_key)
        normalised, sum_grad, parts = job.target, None, 0
    else:
        dropout = FusedJob(True, job.residual_grad, job.target, job.masking, None, None, None, 1)
        normalised, sum_grad, parts = job.source, job.extra, _parts_for(job.source.numel(), width)
    sums = job.statistics.new_zeros(parts, 2, width) if parts else None
    addresses = list(
        map(address_of, (job.total, normalised, sum_grad, job.residual_grad, weight, bias, job.statistics))
    )
    call(_native.run_norm, isa, _describe(dropout), addresses, width, job.centred, job.eps, address_of(sums), parts)
    return sums
