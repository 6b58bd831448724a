"""What must hold of tensors and numbers before a kernel sees their addresses."""

import numbers

import torch
from torch import Tensor

from c2dropout.kernels import packing

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_ratio(p: float, name: str = "p") -> float:
    if type(p) is not float and not isinstance(p, numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(p).__name__}")
    if not 0 <= p <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {p}")
    return float(p)


def check_plain(tensor: Tensor, name: str) -> None:
    """Requires ordinary memory behind every element."""
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        raise TypeError(f"{name} must be a plain torch.Tensor, got {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if tensor.is_nested else tensor.layout} one")
    count = tensor.numel()
    if count == 0 or tensor.is_meta:
        return
    if not tensor.is_contiguous():
        count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    # Sharded training frees a parameter by shrinking its storage, and leaves the shape as it was.
    needed, held = (tensor.storage_offset() + count) * tensor.itemsize, tensor.untyped_storage().nbytes()
    if held < needed:
        raise ValueError(f"{name} needs {needed} bytes of storage, but has {held}")
    address = tensor.data_ptr()
    if address == 0:
        raise ValueError(f"{name} has no memory behind it")
    if address % tensor.itemsize:
        raise ValueError(f"{name} must start at a multiple of its element size, {tensor.itemsize} bytes")


def check_input(x: Tensor) -> None:
    check_plain(x, "the input")
    if x.dtype not in DTYPES:
        raise TypeError(f"the input must be float16, bfloat16, float32 or float64, got {x.dtype}")


def check_output(out: Tensor, x: Tensor) -> None:
    check_plain(out, "the output")
    if out.shape != x.shape or out.dtype != x.dtype or out.device != x.device:
        raise ValueError(f"the output must be like the input, {_describe(x)}, got {_describe(out)}")
    if out.is_neg():
        raise ValueError("the output must not be a negated view")


def check_bits(bits: Tensor, x: Tensor) -> None:
    check_plain(bits, "the packed mask")
    size = packing.packed_size(x.numel())
    if bits.dtype != torch.uint8 or bits.shape != (size,) or bits.device != x.device or not bits.is_contiguous():
        raise ValueError(f"the packed mask must be contiguous uint8 [{size}] on {x.device}, got {_describe(bits)}")


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two contiguous tensors on one device share any byte."""
    distance = a.data_ptr() - b.data_ptr()
    return -a.nbytes < distance < b.nbytes and not a.is_meta


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} on {tensor.device}"
