"""Checks the operands of the fused kernels, and brings them into the forms that those take."""

import weakref

import torch
from torch import Tensor

from c2dropout.kernels import checks, cpu, cuda, dropout, torch_private
from c2dropout.kernels.backend import Backend
from c2dropout.kernels.fallback import warn_once
from c2dropout.kernels.jobs import Masking
from c2dropout.kernels.shards import WHOLE

_checked_ratios: "weakref.WeakKeyDictionary[torch.UntypedStorage, object]" = weakref.WeakKeyDictionary()


def check_beside(tensor: Tensor, x: Tensor, name: str) -> None:
    checks.check_input(tensor, name)
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, but the other operands are on {x.device}")


def check_alike(tensor: Tensor, x: Tensor, name: str) -> None:
    check_beside(tensor, x, name)
    if tensor.shape != x.shape:
        raise ValueError(f"{name} must have shape {list(x.shape)}, got {list(tensor.shape)}")


def narrow_type(dtype: torch.dtype, wide: torch.dtype) -> torch.dtype:
    """The type in which a kernel takes an input of type `dtype`. The only mixtures are those that autocast makes."""
    return dtype if wide is torch.float32 else wide


def dense(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    if tensor.dtype is dtype and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    if any(tensor.stride()):  # The gradient of a plain sum is one number, repeated. Nobody could avoid that.
        reason = "is not contiguous" if tensor.dtype is dtype else f"is {tensor.dtype} where {dtype} is needed"
        warn_once(f"fused dropout copies {name}, which {reason}. That takes an extra pass over it")
    return fresh(tensor, dtype).copy_(tensor.detach())


def fresh(like: Tensor, dtype: torch.dtype) -> Tensor:
    made = like.new_empty(like.shape, dtype=dtype)
    cpu.advise_huge_pages(made)
    return made


def target_for(out: Tensor | None, source: Tensor, dtype: torch.dtype, second: Tensor | None) -> Tensor:
    """`out` if a kernel can write it while reading the others, and otherwise a new tensor."""
    if out is None:
        return fresh(source, dtype)
    check_alike(out, source, "the output")
    if out.dtype is not dtype:
        raise TypeError(f"the result has type {dtype}, so it cannot be written over a tensor of type {out.dtype}")
    checks.check_output(out, out)
    if not out.is_contiguous():
        return fresh(source, dtype)
    for read in (source, second):
        if (
            read is not None
            and checks.overlap(read, out)
            and (read.data_ptr(), read.nbytes) != (out.data_ptr(), out.nbytes)
        ):
            raise ValueError("the output must be an operand itself, or share no memory with it")
    return out


def checked_masking(
    masking: Masking,
    source: Tensor,
    target: Tensor,
    backend: Backend,
    saved_bits: Tensor | None = None,
    saved_key: Tensor | None = None,
) -> Masking:
    ratio, key, bits, runs = masking
    if key is None:
        runs = WHOLE
    else:
        dropout.check_key(key, source, backend)
        bits = None
    for each in (bits, saved_bits):
        if each is not None:
            checks.check_bits(each, source.numel(), source, target)
    if saved_key is not None:
        checks.check_key_tensor(saved_key, source.device)
    if isinstance(ratio, Tensor) and ratio.device == source.device and isinstance(backend, cuda.CudaBackend):
        return Masking(_ratio_on_device(ratio), key, bits, runs)
    if isinstance(ratio, Tensor) and ratio.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("without the CUDA kernels, a CUDA graph cannot follow a p that is a tensor; pass a number")
    return Masking(read_ratio(ratio), key, bits, runs)


def read_ratio(ratio: float | Tensor, name: str = "p") -> float:
    if not isinstance(ratio, Tensor):
        return checks.check_ratio(ratio, name)
    if ratio.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {list(ratio.shape)}")
    checks.check_storage("dropout", p=ratio)
    return checks.check_ratio(ratio.item(), name)


def _ratio_on_device(ratio: Tensor) -> Tensor:
    """Reading its value waits for the GPU, so that is done once after each change, and never during a capture."""
    checks.check_plain(ratio, "p")
    # It is known by its storage, since a compiled backward pass gets another tensor for the same memory.
    storage, version = ratio.untyped_storage(), torch_private.version_of(ratio)
    state = ratio.storage_offset(), ratio.dtype, version
    known = version is not None and _checked_ratios.get(storage) == state
    if ratio.numel() != 1 or not (known or (ratio.is_cuda and torch.cuda.is_current_stream_capturing())):
        read_ratio(ratio)
        _checked_ratios[storage] = state
    return ratio.resolve_neg() if ratio.dtype in (torch.float32, torch.float64) else ratio.detach().double()
