"""Fills in the `Job` of job.cuh, and turns a kernel that draws a mask into one that draws a shard's (runs.cuh)."""

from typing import Any, NamedTuple

import torch

from c2dropout.kernels.backends.cuda.variants import VECTOR_BYTES, FlatVariant, Kernel, Mask, Variant, divisor
from c2dropout.kernels.mask.key import DeviceKey
from c2dropout.kernels.mask.shards import Runs
from c2dropout.kernels.plans import Operand, Plan

_SMALL = 2**30  # Leaves room for the elements that a kernel counts past the end.
_LONG = 512
_SPARE = 32


class ShardForm(NamedTuple):
    gaps: int
    huge: bool
    ragged: bool
    long: bool


class ShardVariant(NamedTuple):
    """Macros make any kernel a shard's, so that whole tensors pay nothing."""

    whole: Variant
    form: ShardForm

    def kernel(self) -> Kernel:
        kernel, (gaps, huge, ragged, long) = self.whole.kernel(), self.form
        spare = _SPARE if long and type(self.whole) is FlatVariant else 0
        macros = {"GAPS": gaps, "INDEX": "u64" if huge else "u32", "RAGGED": int(ragged), "SPARE": spare}
        return kernel._replace(
            block_elements=kernel.block_elements - spare * kernel.threads // 32,
            name=f"{kernel.name}_shard",
            macros=tuple((f"C2D_{name}", str(value)) for name, value in macros.items()),
        )


class MaskSource(NamedTuple):
    """How a kernel gets its mask."""

    mask: Mask
    indirect: bool
    """Whether it reads the key or the ratio from the GPU's memory."""
    fields: dict[str, Any]
    shard: ShardForm | None

    def applied_to(self, variant: Variant) -> Variant:
        return variant if self.shard is None else ShardVariant(variant, self.shard)


def are_aligned(*operands: Operand | None) -> bool:
    return not any(each and each.misalignment % VECTOR_BYTES for each in operands)


def job_for(plan: Plan, size: int, bits: Operand | None, runs: Runs | None, **fields: Any) -> MaskSource:
    """For a mask of so many elements. Without `runs`, the kernel does not draw, even if the plan has a key."""
    fields.update(size=size, bits=bits)
    if runs is None or not plan.draws:
        return MaskSource("kAll" if bits is None else "kRead", False, fields, None)
    fields["start"], shard = runs.start, None
    ragged = any(number % 8 for number in sum(runs.gaps, (runs.start,)))
    if ragged or runs.gaps:
        unit, gaps = 1 if ragged else 8, runs.gaps or ((size + _LONG, 0),)
        shard = ShardForm(len(gaps), size // unit >= _SMALL, ragged, ragged and gaps[0][0] >= _LONG)
        listed = [dict(period=n // unit, length=length // unit, **divisor(n // unit, shard.huge)) for n, length in gaps]
        fields["runs"] = dict(gaps=listed)
    return MaskSource("kDraw" if bits is None else "kDrawAndSave", plan.key_type is DeviceKey, fields, shard)


def masking_for(plan: Plan, job: Any, bits: Operand | None = None) -> MaskSource:
    """The `Masking` of octets.cuh, for a FusedJob or a NormJob."""
    found = job_for(plan, job.source.size, bits, job.runs, x=job.source, y=job.target)
    ratio = {"ratio64" if job.ratio and job.ratio.dtype is torch.float64 else "ratio32": job.ratio}
    fields = dict(job=found.fields, saved_key=job.saved_key, **ratio)
    return found._replace(indirect=found.indirect or job.ratio is not None, fields=fields)
