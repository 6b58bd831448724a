"""Checks a call, picks the back end for its device, and hands it contiguous tensors."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from c2dropout.kernels import checks, cpu, cuda, packing, stream
from c2dropout.kernels.fallback import warn_once
from c2dropout.kernels.portable import PortableBackend


class Backend(Protocol):
    """Computes y = x * (kept ? scale : 0) on checked, contiguous, non-empty tensors."""

    name: str

    def draw(self, x: Tensor, y: Tensor, bits: Tensor | None, p: float, key: Any, start: int) -> None:
        """Draws the mask, and packs it into `bits` if given."""

    def apply(self, x: Tensor, y: Tensor, bits: Tensor, p: float) -> None:
        """Reads the mask from `bits`."""


@functools.cache
def backend_for(device: torch.device) -> Backend:
    if device.type == "cpu":
        return cpu.backend()
    reason = f"c2dropout has no kernel for {device.type} devices"
    if device.type == "cuda":
        try:
            return cuda.CudaBackend(device.index)
        except cuda.UnavailableError as error:
            reason = str(error)
    warn_once(f"{reason}; dropout on {device} gives the same results from plain torch operators, far more slowly")
    return PortableBackend()


def draw(
    x: Tensor,
    p: float,
    key: cuda.AnyKey,
    *,
    out: Tensor | None = None,
    bits: Tensor | None = None,
    start: int = 0,
    backend: Backend | None = None,
) -> Tensor:
    """Drops the elements of `x` that `key` names: the forward pass, or a backward pass that kept only the key.

    `out` may be `x`. `bits`, if given, receives the packed mask. `start` is the stream's index for the first element.
    """
    p = checks.check_ratio(p)
    checks.check_input(x)
    chosen = backend or backend_for(x.device)
    _check_key(key, x, chosen)
    if type(start) is not int or not 0 <= start <= stream.INDEX_LIMIT - x.numel():
        raise ValueError(f"start must be an int that keeps every index between 0 and 2**63 - 1, got {start!r}")
    return run_contiguous(lambda x, y: chosen.draw(x, y, bits, p, key, start), x, out, bits)


def _check_key(key: cuda.AnyKey, x: Tensor, backend: Backend) -> None:
    if type(key) is stream.Key:
        return
    if type(key) is not cuda.DeviceKey or not isinstance(backend, cuda.CudaBackend):
        raise TypeError(f"key must be a Key, got {type(key).__name__}")
    checks.check_plain(base := key.base, "the key")
    if (base.shape, base.dtype, base.device, base.stride()) != ((2,), torch.int64, x.device, (1,)):
        raise ValueError(f"a key on the device must be two contiguous int64s on {x.device}")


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
    p = checks.check_ratio(p)
    checks.check_input(x)
    chosen = backend or backend_for(x.device)
    _check_key(key, x, chosen)
    if x.dim() == 0 or offset_step not in (0, stream.OFFSET_STEP):
        raise ValueError(f"steps need an axis, and offsets 0 or 8 apart; got shape {list(x.shape)} and {offset_step}")

    def in_whole_bytes(x: Tensor, y: Tensor, bits: Tensor) -> None:
        if isinstance(chosen, cuda.CudaBackend):
            chosen.draw_steps(x, y, bits, p, key, offset_step)
            return
        assert isinstance(key, stream.Key)
        for step, parts in enumerate(zip(x.unbind(), y.unbind(), bits.view(len(x), -1).unbind(), strict=True)):
            chosen.draw(*parts, p, stream.Key(key.seed, key.offset + step * offset_step), 0)

    def kernel(x: Tensor, y: Tensor) -> None:
        x, y = x.detach().view(len(x), -1), y.detach().view(len(x), -1)
        width = x.shape[1]
        if width % 8 == 0:
            in_whole_bytes(x, y, bits)
            return
        padded = torch.nn.functional.pad(x, (0, -width % 8))
        padded_bits = packing.empty_bits(padded.numel(), x.device)
        in_whole_bytes(padded, padded, padded_bits)
        y.copy_(padded[:, :width])
        bits.copy_(packing.pack(packing.unpack(padded_bits, padded.shape)[:, :width]))

    return run_contiguous(kernel, x, out, bits)


def apply(x: Tensor, p: float, bits: Tensor, *, out: Tensor | None = None, backend: Backend | None = None) -> Tensor:
    """Drops the elements of `x` whose bits are clear: the backward pass. `out` may be `x`."""
    p = checks.check_ratio(p)
    checks.check_input(x)
    if bits is None:
        raise TypeError("the packed mask must be a torch.Tensor, got None")
    chosen = backend or backend_for(x.device)
    return run_contiguous(lambda x, y: chosen.apply(x, y, bits, p), x, out, bits)


def run_contiguous(
    kernel: Callable[[Tensor, Tensor], None], x: Tensor, out: Tensor | None, bits: Tensor | None
) -> Tensor:
    """Calls `kernel(x, y)` on row-major tensors, copying where `x` or `out` has another layout."""
    if bits is not None:
        checks.check_bits(bits, x)
    if out is None:
        out = torch.empty_like(x)
        if out.is_cpu:
            cpu.advise_huge_pages(out)
    else:
        checks.check_output(out, x)
    if x.numel() == 0:
        return out

    source, target = x.resolve_neg(), out
    if not (x.is_contiguous() and out.is_contiguous()):
        warn_once("dropout copies a tensor that is not contiguous, which takes an extra pass over it")
        source = source.contiguous()
        target = torch.empty_like(source)
    elif checks.overlap(source, target) and source.data_ptr() != target.data_ptr():
        raise ValueError("the output must be the input itself, or share no memory with it")
    if bits is not None and (checks.overlap(bits, source) or checks.overlap(bits, target)):
        raise ValueError("the packed mask must share no memory with the input or the output")

    kernel(source, target)
    if target is out:
        increment_version(out)  # Autograd cannot see a write through a pointer.
    else:
        out.detach().copy_(target)
    return out
