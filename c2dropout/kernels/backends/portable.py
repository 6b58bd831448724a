"""The portable back end: the same masks and values from ordinary torch operators, on any device."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from c2dropout.kernels import activations
from c2dropout.kernels.backends.jobs import DropoutJob, FusedJob, MaskJob, NormJob
from c2dropout.kernels.mask import packing, stream
from c2dropout.kernels.mask.key import AnyKey, DeviceKey, Key, save_key
from c2dropout.kernels.mask.rules import Rule, rule_for
from c2dropout.kernels.mask.shards import Runs
from c2dropout.kernels.operands import real_type
from c2dropout.kernels.plans import KEY, RULE, Operand, Plan

_CHUNK = 1 << 22  # Elements at a time, which bounds the int64 scratch. A multiple of 8.
_WORD = 0xFFFFFFFF


class PortableBackend:
    name = "portable"
    has_attention = False  # It would build the matrix of scores, and the caller's separate operators do that already.

    def dropout(self, plan: Plan, job: DropoutJob) -> None:
        _add(plan, _strided if job.layout else _steps if job.step_bytes else _flat, job)

    def draw_mask(self, plan: Plan, job: MaskJob) -> None:
        _add(plan, _only_bits, job)

    def fused(self, plan: Plan, job: FusedJob) -> None:
        _add(plan, functools.partial(_fused, job.width), job)

    def norm(self, plan: Plan, job: NormJob) -> None:
        _add(plan, _norm, job)


def _add(plan: Plan, function: Callable[[Any, Rule, AnyKey | None], None], job: Any) -> None:
    """At each run, `function` gets the job with tensors in the place of its operands."""
    operands = {name: value for name, value in job._asdict().items() if isinstance(value, Operand)}

    def run(rule: Rule | None, key: AnyKey | None, *tensors: Tensor) -> None:
        function(
            job._replace(**dict(zip(operands, map(Tensor.detach, tensors), strict=True))), rule or rule_for(0.0), key
        )

    plan.call(run, RULE, KEY, *operands.values())


def _flat(job: Any, rule: Rule, key: AnyKey | None) -> None:
    source, target = (each.as_strided([each.numel()], [1]) for each in (job.source, job.target))
    for elements, kept in _masks(len(source), source.device, rule, key, job.bits, job.runs):
        target[elements] = _masked(source[elements], kept, rule, job.shifted)


def _only_bits(job: Any, rule: Rule, key: AnyKey | None) -> None:
    list(_masks(job.size, job.bits.device, rule, key, job.bits, job.runs))


def _steps(job: Any, rule: Rule, key: Any) -> None:
    count = len(job.source)
    bits = job.bits[: count * job.step_bytes].view(count, -1)
    for step, (source, target, packed) in enumerate(zip(job.source, job.target, bits, strict=True)):
        offset = key.offset + 4 * step * job.step_counter
        own = DeviceKey(key.base, offset) if isinstance(key, DeviceKey) else Key(key.seed, offset)
        _flat(job._replace(source=source, target=target, bits=packed), rule, own)


def _strided(job: Any, rule: Rule, key: AnyKey | None) -> None:
    layout = job.layout
    kept = torch.cat([part for _, part in _masks(layout.mask_size, job.source.device, rule, key, job.bits, job.runs)])
    sizes, *strides = zip(layout.along, layout.across, *layout.outer, strict=True)
    tensors = zip((job.source, job.target, kept), strides, strict=True)
    source, target, kept = (each.as_strided(sizes, steps) for each, steps in tensors)
    target.copy_(_masked(source, kept, rule, job.shifted))


def _fused(width: int, job: Any, rule: Rule, key: AnyKey | None) -> None:
    real = real_type(job.source.dtype)
    values = job.source.to(real).view(-1, width)
    bias, second = (None if each is None else each.to(real).view(-1, width) for each in (job.bias, job.second))
    kept, rule = _whole_mask(job, rule, key, job.bits, values)
    if job.backward:
        values = _masked(values, kept, rule)
        if job.activation == "relu":
            values = values.where(kept, 0)
        elif job.activation is not None and second is not None:
            values = activations.times_slope(job.activation, second if bias is None else second + bias, values)
    else:
        values = values if bias is None else values + bias
        if job.saved_bits is not None:
            packed = packing.pack(kept & ~(values <= 0) if job.activation == "relu" else kept)
            job.saved_bits[: len(packed)] = packed
        values = _masked(activations.activate(job.activation, values), kept, rule)
        values = values if second is None else values + second
    job.target.view_as(values).copy_(values)
    if job.sums is not None:
        job.sums.view(-1).copy_(values.sum(0))


def _norm(job: Any, rule: Rule, key: AnyKey | None) -> None:
    def rows(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, job.weight.numel())

    real, statistics = job.statistics.dtype, job.statistics.view(-1, 3)
    estimate, missed, inverse = statistics.split(1, 1)
    source, weight = rows(job.source).to(real), rows(job.weight).to(real)
    extra = 0 if job.extra is None else rows(job.extra)
    kept, rule = _whole_mask(job, rule, key, None, source)
    if job.residual_grad is None:
        total = rows(job.total).copy_(_masked(source, kept, rule) + extra).to(real)
        statistics.zero_()
        for part in (estimate, missed) if job.centred else ():
            total = total - part.copy_(total.mean(1, keepdim=True))
        inverse.copy_((total.square().mean(1, keepdim=True) + job.eps).rsqrt())
        rows(job.target).copy_(total * inverse * weight + (0 if job.bias is None else rows(job.bias).to(real)))
        return
    normal, weighted = (rows(job.total).to(real) - estimate - missed) * inverse, source * weight
    level = weighted.mean(1, keepdim=True) if job.centred else 0
    grad = (weighted - level - normal * (weighted * normal).mean(1, keepdim=True)) * inverse + extra
    rows(job.residual_grad).copy_(grad)
    rows(job.target).copy_(_masked(grad, kept, rule))
    targets = job.sums if job.bias_sums is None else (job.sums, job.bias_sums)
    for target, terms in zip(targets, (source * normal, source), strict=True):
        target.view(-1).copy_(terms.sum(0))


def _whole_mask(job: Any, rule: Rule, key: AnyKey | None, bits: Tensor | None, like: Tensor) -> tuple[Tensor, Rule]:
    if job.saved_key is not None:
        save_key(key, job.saved_key)
    if key is None and bits is None:
        return torch.ones_like(like, dtype=torch.bool), rule_for(0.0)
    if job.ratio is not None and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("without the CUDA kernels, a CUDA graph cannot follow a p that is a tensor; pass a number")
    rule = rule if job.ratio is None else rule_for(job.ratio.item())
    parts = [part for _, part in _masks(like.numel(), like.device, rule, key, bits, job.runs)]
    return torch.cat(parts).view_as(like), rule


def _masks(
    count: int, device: torch.device, rule: Rule, key: AnyKey | None, bits: Tensor | None, runs: Runs
) -> Iterator[tuple[slice, Tensor]]:
    for begin in range(0, count, _CHUNK):
        end = min(begin + _CHUNK, count)
        packed = None if bits is None else bits[begin // 8 : packing.packed_size(end)]
        if key is None:
            assert packed is not None
            kept = packing.unpack(packed, [end - begin])
        else:
            kept = _draws(begin, end, key, runs, device) >= rule.threshold
            if packed is not None:
                packed.copy_(packing.pack(kept))
        yield slice(begin, end), kept


def _masked(x: Tensor, kept: Tensor, rule: Rule, shifted: bool = False) -> Tensor:
    real = real_type(x.dtype)
    y = x.to(real) * (kept.to(real) * rule.scale)
    return y + torch.where(kept, y.new_full((), rule.kept_shift), rule.dropped_shift) if shifted else y


def _draws(begin: int, end: int, key: AnyKey, runs: Runs, device: torch.device) -> Tensor:
    if not runs.gaps:
        first = runs.start + begin
        blocks = torch.arange(first // 8, (runs.start + end + 7) // 8, dtype=torch.int64, device=device)
        return _whole_blocks(key, blocks)[first % 8 :][: end - begin]
    positions = torch.arange(begin, end, dtype=torch.int64, device=device)
    indices = sum((positions // period * gap for period, gap in runs.gaps), positions + runs.start)
    if indices.is_cuda and torch.cuda.is_current_stream_capturing():  # Counting the blocks would wait for the GPU.
        return _whole_blocks(key, indices // 8).take(8 * (positions - begin) + indices % 8)
    blocks, which = torch.unique_consecutive(indices // 8, return_inverse=True)
    return _whole_blocks(key, blocks).take(8 * which + indices % 8)


def _whole_blocks(key: AnyKey, blocks: Tensor) -> Tensor:
    seed: int | Tensor
    counter: int | Tensor
    if isinstance(key, DeviceKey):  # Its offset is unsigned, though held in an int64.
        seed, counter = key.base[0], (key.base[1] >> 2 & 2**62 - 1) + key.offset // 4
    else:
        seed, counter = key.seed, key.offset // 4
    return _halves(seed, counter, blocks) << 16 | _halves(seed, counter + 1, blocks)


def _halves(seed: Any, counter: int | Tensor, blocks: Tensor) -> Tensor:
    """The eight 16-bit halves of each Philox block. The seed and the counter are ints, or else 0-d tensors."""
    zeros = torch.zeros_like(blocks)
    words = [zeros + (counter & _WORD), zeros + (counter >> 32), blocks & _WORD, blocks >> 32]
    for key in stream.round_keys(seed):
        # A product can wrap past int64's sign, which leaves its 64 bits as they should be.
        first, second = words[0] * stream.MULTIPLIERS[0], words[2] * stream.MULTIPLIERS[1]
        words = [(second >> 32 ^ words[1] ^ key[0]) & _WORD, second, (first >> 32 ^ words[3] ^ key[1]) & _WORD, first]
    return torch.stack([word >> shift & 0xFFFF for word in words for shift in (0, 16)], 1).view(-1)
