"""Hands fused passes to fused.cc and norm.cc."""

import torch
from torch import Tensor

from c2dropout.kernels import _native
from c2dropout.kernels.checks import DTYPES
from c2dropout.kernels.jobs import ACTIVATIONS, FusedJob, NormJob, address_of, real_type, save_key
from c2dropout.kernels.key import Key
from c2dropout.kernels.rules import rule_for
from c2dropout.kernels.shards import Runs

_MOST_PARTS = 128


def _parts_for(size: int, width: int) -> int:
    """How many separate sums to make. Threads share them out, so the order of the additions is the same for any."""
    return max(1, min(_MOST_PARTS, size // max(16 * width, 16384)))


def draws_for(key: Key | None, runs: Runs) -> tuple[bool, int, int, Runs]:
    return (False, 0, 0, runs) if key is None else (True, key.seed, key.offset // 4, runs)


def _describe(job: FusedJob) -> _native.FusedJob:
    ratio, key, bits, runs = job.masking
    narrow, wide = (job.target, job.source) if job.backward else (job.source, job.target)
    save_key(key, job.saved_key)
    rule = rule_for(0.0 if key is None and bits is None else ratio)
    tensors = DTYPES.index(wide.dtype), job.source.data_ptr(), job.target.data_ptr(), wide.numel()
    options = DTYPES.index(narrow.dtype), job.backward, ACTIVATIONS.index(job.activation)
    others = address_of(job.second), address_of(job.bias), address_of(job.saved_bits)
    return _native.FusedJob(*tensors, rule, address_of(bits), draws_for(key, runs), *options, *others, job.width)


def run_fused(isa: int, job: FusedJob) -> Tensor | None:
    parts = _parts_for(job.source.numel(), job.width) if job.sums else 0
    sums = job.source.new_zeros(parts, job.width, dtype=real_type(job.source.dtype)) if parts else None
    _native.run_fused(isa, torch.get_num_threads(), _describe(job), address_of(sums), parts)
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
    _native.run_norm(
        isa,
        torch.get_num_threads(),
        _describe(dropout),
        addresses,
        width,
        job.centred,
        job.eps,
        address_of(sums),
        parts,
    )
    return sums
