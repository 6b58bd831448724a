"""Checks a call, picks the back end for its device, and picks the kernel for its layout."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from c2dropout.kernels import checks, cpu, cuda, replay
from c2dropout.kernels.backend import Backend
from c2dropout.kernels.fallback import warn_once
from c2dropout.kernels.key import Key
from c2dropout.kernels.layout import Axes, layout_for, mask_size
from c2dropout.kernels.portable import PortableBackend
from c2dropout.kernels.rules import Rule, rule_for
from c2dropout.kernels.shards import WHOLE, Runs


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


def run(
    x: Tensor,
    rule: Rule,
    key: cuda.AnyKey | None,
    bits: Tensor | None = None,
    out: Tensor | None = None,
    axes: Axes = (),
    runs: Runs = WHOLE,
    backend: Backend | None = None,
) -> Tensor:
    """Applies `rule` to `x`, with a mask that is shared along `axes`. `out` may be `x`.

    With a key, it draws the mask from the stream's `runs`, and packs it into `bits` if given. Without one, it reads
    the mask from `bits`.
    """
    if not isinstance(x, Tensor):
        checks.check_input(x)
    backend = backend or backend_for(x.device)
    shortcut = None if axes or runs is not WHOLE or replay.is_recording() else backend.shortcut
    if shortcut is None or (y := shortcut.run(x, rule, key, bits, out)) is None:
        y = _run_in_python(x, rule, key, bits, out, axes, runs, backend)
    if out is not None:
        replay.step(increment_version, out)  # Autograd cannot see a write through a pointer.
    return y


def _run_in_python(
    x: Tensor,
    rule: Rule,
    key: cuda.AnyKey | None,
    bits: Tensor | None,
    out: Tensor | None,
    axes: Axes,
    runs: Runs,
    backend: Backend,
) -> Tensor:
    checks.check_input(x)
    if key is None:
        runs = WHOLE
    else:
        check_key(key, x, backend)
    if out is not None:
        checks.check_output(out, x)
    if key is None or bits is not None:
        checks.check_bits(bits, mask_size(x.shape, axes), x, out)

    x = x.resolve_neg()
    y = fresh_like(x) if out is None else out
    if not x.numel():
        if key is not None and bits is not None:
            bits.zero_()  # A shared mask has elements even so.
    elif (layout := layout_for(x.shape, x.stride(), y.stride(), axes)).flat:
        backend.run(x, y, rule, key, bits, runs)
    else:
        backend.run_strided(x, y, layout, rule, key, bits, runs)
    return y


def check_key(key: cuda.AnyKey, x: Tensor, backend: Backend) -> None:
    if isinstance(key, Key):
        return
    if type(key) is not cuda.DeviceKey or isinstance(backend, cpu.CpuBackend):
        raise TypeError(f"key must be a Key, got {type(key).__name__}")
    checks.check_key_tensor(key.base, x.device)


def fresh_like(x: Tensor) -> Tensor:
    """Room for a result, in the layout of `x` if that is dense."""
    y = torch.empty_like(x)
    cpu.advise_huge_pages(y)
    return y


def bits_for(x: Tensor, axes: Axes = ()) -> Tensor:
    """Room for a packed mask."""
    return x.new_empty(((mask_size(x.shape, axes) if axes else x.numel()) + 7) // 8, dtype=torch.uint8)


def draw(
    x: Tensor, p: float, key: cuda.AnyKey, *, bits: Tensor | None = None, out: Tensor | None = None, **options: Any
) -> Tensor:
    """Ordinary dropout with the mask that `key` names: the forward pass, or a backward pass that kept only the key."""
    return run(x, rule_for(p), key, bits, out, **options)


def apply(x: Tensor, p: float, bits: Tensor, *, out: Tensor | None = None, **options: Any) -> Tensor:
    """Ordinary dropout of the elements whose bits are clear: the backward pass."""
    return run(x, rule_for(p), None, bits, out, **options)
