"""The masks of many time steps in one call."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from c2dropout.kernels import checks, cuda, packing, replay, stream
from c2dropout.kernels.backend import Backend
from c2dropout.kernels.dropout import backend_for, check_key
from c2dropout.kernels.key import Key
from c2dropout.kernels.rules import Rule, rule_for
from c2dropout.kernels.shards import WHOLE


def draw_steps(
    x: Tensor,
    p: float,
    key: cuda.AnyKey,
    offset_step: int,
    *,
    out: Tensor,
    bits: Tensor,
    backend: Backend | None = None,
) -> Tensor:
    """As `draw`, but x[t] gets the mask that it would get alone, with t * `offset_step` added to the key's offset."""
    return _draw_steps(x, p, key, offset_step, out, bits, backend)


@replay.repeatable
def _draw_steps(
    x: Tensor, p: float, key: cuda.AnyKey, offset_step: int, out: Tensor, bits: Tensor, backend: Backend | None
) -> Tensor:
    rule = rule_for(p)
    checks.check_input(x)
    chosen = backend or backend_for(x.device)
    check_key(key, x, chosen)
    if x.dim() == 0 or offset_step not in (0, stream.OFFSET_STEP):
        raise ValueError(f"steps need an axis, and offsets 0 or 8 apart; got shape {list(x.shape)} and {offset_step}")
    checks.check_output(out, x)
    checks.check_bits(bits, x.numel(), x, out)
    if not x.numel():
        return out

    def in_whole_bytes(x: Tensor, y: Tensor, bits: Tensor) -> None:
        if isinstance(chosen, cuda.CudaBackend):
            chosen.run(x, y, rule, key, bits, WHOLE, (bits.numel() // x.shape[0], offset_step // 4))
        else:
            replay.step(_one_by_one, chosen, x, y, rule, key, offset_step, bits)

    width = x.numel() // x.shape[0]
    if width % 8 == 0 and x.is_contiguous() and not x.is_neg() and out.is_contiguous():
        in_whole_bytes(x, out, bits)
        replay.step(increment_version, out)
        return out
    padded = torch.nn.functional.pad(x.detach().resolve_neg().reshape(-1, width), (0, -width % 8)).contiguous()
    padded_bits = packing.empty_bits(padded.numel(), x.device)
    in_whole_bytes(padded, padded, padded_bits)
    out.detach().copy_(padded[:, :width].unflatten(1, x.shape[1:] or [1]).view_as(out))
    bits.copy_(packing.pack(packing.unpack(padded_bits, padded.shape)[:, :width]))
    return out


def _one_by_one(
    backend: Backend, x: Tensor, y: Tensor, rule: Rule, key: cuda.AnyKey, offset_step: int, bits: Tensor
) -> None:
    assert isinstance(key, Key)
    rows = (each.detach().view(len(x), -1) for each in (x, y, bits))
    for step, (source, target, packed) in enumerate(zip(*rows, strict=True)):
        backend.run(source, target, rule, Key(key.seed, key.offset + step * offset_step), packed, WHOLE)
