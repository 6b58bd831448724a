"""What must hold of tensors and numbers before a kernel sees their addresses."""

import numbers

import torch
from torch import Tensor

from c2dropout.kernels import packing, torch_private

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_ratio(p: float, name: str = "p") -> float:
    if type(p) is not float and not isinstance(p, numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(p).__name__}")
    if not 0 <= p <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {p}")
    return float(p)


def _extent(tensor: Tensor) -> int:
    """The bytes from the start of the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum([(size - 1) * stride for size, stride in steps])) * tensor.itemsize


def check_storage(name: str, **operands: object) -> None:
    """Refuses any tensor whose storage was freed, as sharded training does. Torch's own operators would crash on it."""
    if not torch.compiler.is_dynamo_compiling():
        for role, operand in operands.items():
            if isinstance(operand, Tensor) and (memory := torch_private.memory_of(operand)) is not None:
                _check_extent(memory, f"{name}: {role}")


def _check_extent(tensor: Tensor, name: str) -> None:
    needed, held = tensor.storage_offset() * tensor.itemsize + _extent(tensor), tensor.untyped_storage().nbytes()
    if held < needed and tensor.numel():
        raise ValueError(f"{name} needs {needed} bytes of storage, but has {held}")


def check_plain(tensor: Tensor, name: str) -> None:
    """Requires ordinary memory behind every element."""
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        raise TypeError(f"{name} must be a plain torch.Tensor, got {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if tensor.is_nested else tensor.layout} one")
    if not tensor.numel():
        return
    _check_extent(tensor, name)
    address, itemsize = tensor.data_ptr(), tensor.itemsize
    if address in (0, tensor.storage_offset() * itemsize) and not tensor.is_meta:
        raise ValueError(f"{name} has no memory behind it")
    if address % itemsize:
        raise ValueError(f"{name} must start at a multiple of its element size, {itemsize} bytes")


def check_input(x: Tensor, name: str = "the input") -> None:
    check_plain(x, name)
    if x.dtype not in DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}")


def is_expanded(tensor: Tensor) -> bool:
    """Whether an axis visits one place in memory several times."""
    if tensor.is_contiguous():
        return False
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def check_output(out: Tensor, x: Tensor) -> None:
    """`out` may be the checked tensor `x`, or another view of just its elements."""
    if out is not x:
        check_plain(out, "the output")
        if out.shape != x.shape or out.dtype != x.dtype or out.device != x.device:
            raise ValueError(f"the output must be like the input, {describe(x)}, got {describe(out)}")
        if overlap(x, out) and not _coincide(x, out):
            raise ValueError("the output must be the input itself, or share no memory with it")
    if out.is_neg():
        raise ValueError("the output must not be a negated view")
    if is_expanded(out):
        raise ValueError("the output must not be an expanded tensor, whose elements share memory")


def check_bits(bits: Tensor | None, count: int, x: Tensor, out: Tensor | None) -> None:
    """`bits` must fit a mask of `count` elements for the checked tensor `x`."""
    if bits is None:
        raise TypeError("the packed mask must be a torch.Tensor, got None")
    check_plain(bits, "the packed mask")
    size = packing.packed_size(count)
    if bits.dtype != torch.uint8 or bits.numel() != size or bits.device != x.device or not bits.is_contiguous():
        raise ValueError(f"the packed mask must be contiguous uint8 [{size}] on {x.device}, got {describe(bits)}")
    if overlap(bits, x) or (out is not None and out is not x and overlap(bits, out)):
        raise ValueError("the packed mask must share no memory with the input or the output")


def check_key_tensor(both: Tensor, device: torch.device) -> None:
    check_plain(both, "the key")
    if (both.shape, both.dtype, both.device, both.stride()) != ((2,), torch.int64, device, (1,)):
        raise ValueError(f"a key in a tensor must be two contiguous int64s on {device}, got {describe(both)}")


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the stretches of memory that two tensors on one device span share any byte."""
    return -_extent(a) < a.data_ptr() - b.data_ptr() < _extent(b) and not a.is_meta and a.numel() * b.numel() > 0


def _coincide(a: Tensor, b: Tensor) -> bool:
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return a.data_ptr() == b.data_ptr() and all(size == 1 or first == second for size, first, second in strides)


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} on {tensor.device}"
