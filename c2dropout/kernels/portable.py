"""The portable back end: the same masks and values from ordinary torch operators, on any device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from c2dropout.kernels import activations, packing, stream
from c2dropout.kernels.cuda import AnyKey, DeviceKey
from c2dropout.kernels.jobs import FusedJob, Masking, NormJob, real_type, save_key
from c2dropout.kernels.layout import Layout
from c2dropout.kernels.rules import Rule, rule_for
from c2dropout.kernels.shards import Runs

_CHUNK = 1 << 22  # Elements at a time, which bounds the int64 scratch. A multiple of 8.
_WORD = 0xFFFFFFFF


class PortableBackend:
    name = "portable"
    shortcut = None

    def run(self, x: Tensor, y: Tensor, rule: Rule, key: AnyKey | None, bits: Tensor | None, runs: Runs) -> None:
        source, target = (each.detach().as_strided([x.numel()], [1]) for each in (x, y))
        for elements, kept in _masks(x.numel(), x.device, rule, key, bits, runs):
            target[elements] = _masked(source[elements], kept, rule)

    def run_strided(
        self, x: Tensor, y: Tensor, layout: Layout, rule: Rule, key: AnyKey | None, bits: Tensor | None, runs: Runs
    ) -> None:
        kept = torch.cat([part for _, part in _masks(layout.mask_size, x.device, rule, key, bits, runs)])
        sizes, *strides = zip(layout.along, layout.across, *layout.outer, strict=True)
        source, target, kept = (
            each.detach().as_strided(sizes, steps) for each, steps in zip((x, y, kept), strides, strict=True)
        )
        target.copy_(_masked(source, kept, rule))

    def run_fused(self, job: FusedJob) -> Tensor | None:
        real = real_type(job.source.dtype)
        values, bias, second = (
            None if each is None else each.detach().to(real).view(-1, job.width)
            for each in (job.source, job.bias, job.second)
        )
        assert values is not None
        kept, rule = _whole_mask(job.masking, values, job.saved_key)
        if job.backward:
            values = _masked(values, kept, rule)
            if job.activation is not None and second is not None:
                values = activations.times_slope(job.activation, second if bias is None else second + bias, values)
        else:
            values = values if bias is None else values + bias
            if job.saved_bits is not None:
                job.saved_bits.copy_(packing.pack(kept & ~(values <= 0) if job.activation == "relu" else kept))
            values = _masked(activations.activate(job.activation, values), kept, rule)
            values = values if second is None else values + second
        job.target.detach().view_as(values).copy_(values)
        return values if job.sums else None

    def run_norm(self, job: NormJob) -> Tensor | None:
        def rows(tensor: Tensor) -> Tensor:
            return tensor.detach().view(-1, job.weight.numel())

        real, statistics = job.statistics.dtype, job.statistics.view(-1, 3)
        estimate, missed, inverse = statistics.split(1, 1)
        source, weight = rows(job.source).to(real), rows(job.weight).to(real)
        extra = 0 if job.extra is None else rows(job.extra)
        kept, rule = _whole_mask(job.masking, source, job.saved_key)
        if job.residual_grad is None:
            total = rows(job.total).copy_(_masked(source, kept, rule) + extra).to(real)
            statistics.zero_()
            for part in (estimate, missed) if job.centred else ():
                total = total - part.copy_(total.mean(1, keepdim=True))
            inverse.copy_((total.square().mean(1, keepdim=True) + job.eps).rsqrt())
            rows(job.target).copy_(total * inverse * weight + (0 if job.bias is None else rows(job.bias).to(real)))
            return None
        normal, weighted = (rows(job.total).to(real) - estimate - missed) * inverse, source * weight
        level = weighted.mean(1, keepdim=True) if job.centred else 0
        grad = (weighted - level - normal * (weighted * normal).mean(1, keepdim=True)) * inverse + extra
        rows(job.residual_grad).copy_(grad)
        rows(job.target).copy_(_masked(grad, kept, rule))
        return torch.stack([source * normal, source], 1)


def _whole_mask(masking: Masking, like: Tensor, saved_key: Tensor | None) -> tuple[Tensor, Rule]:
    ratio, key, bits, runs = masking
    if isinstance(key, DeviceKey) and saved_key is not None:
        saved_key.copy_(key.base)[1:].add_(key.offset)
    else:
        save_key(key, saved_key)
    if key is None and bits is None:
        return torch.ones_like(like, dtype=torch.bool), rule_for(0.0)
    rule = rule_for(ratio)
    return torch.cat([part for _, part in _masks(like.numel(), like.device, rule, key, bits, runs)]).view_as(like), rule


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


def _masked(x: Tensor, kept: Tensor, rule: Rule) -> Tensor:
    real = real_type(x.dtype)
    y = x.to(real) * (kept.to(real) * rule.scale)
    return y + torch.where(kept, y.new_full((), rule.kept_shift), rule.dropped_shift) if rule.shifted else y


def _draws(begin: int, end: int, key: AnyKey, runs: Runs, device: torch.device) -> Tensor:
    if not runs.leaps:
        first = runs.start + begin
        blocks = torch.arange(first // 8, (runs.start + end + 7) // 8, dtype=torch.int64, device=device)
        return _whole_blocks(key, blocks)[first % 8 :][: end - begin]
    positions = torch.arange(begin, end, dtype=torch.int64, device=device)
    indices = sum((positions // period * gap for period, gap in runs.leaps), positions + runs.start)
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
