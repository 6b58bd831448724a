"""Dropout by cuDNN, through ctypes. It draws its own stream, from a state that is set up once and then only restored.

Its reserve space has our packed layout, so either engine can read the other's mask.
"""

import functools
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from c2dropout._warnings import warn_once
from c2dropout.kernels import _native, dropout, operands, plans
from c2dropout.kernels.backends.cuda.runtime.stream_order import StreamOrdered
from c2dropout.kernels.backends.cudnn import library
from c2dropout.kernels.backends.cudnn.library import CudnnError
from c2dropout.kernels.mask import packing
from c2dropout.kernels.mask.rules import Rule, rule_for
from c2dropout.kernels.plans import KEY, RULE, Operand, Plan

__all__ = ["CudnnError", "State", "backward", "bind", "forward", "is_usable", "serves"]

MOST_ELEMENTS = 2**30
"""cuDNN accepts up to 2**31 - 1, but near that it gives wrong masks or strays out of bounds, and reports success."""


class _Handle:
    """One device's cuDNN handle and descriptors. The lock covers a call from describing to launching."""

    def __init__(self, device: torch.device) -> None:
        self.library = library.load()
        self.device = device
        self.lock = threading.Lock()
        self._as_current = torch.cuda.device(device)
        with torch.cuda.device(device):
            self.handle = library.create()
        self.tensor = library.create("TensorDescriptor")
        self.dropout = library.create("DropoutDescriptor")
        self.state_bytes = library.query_size("cudnnDropoutGetStatesSize", self.handle)

    def initialise(self, state: Tensor, seed: int) -> None:
        with self.lock, torch.cuda.device(self.device):
            self.library.cudnnSetStream(self.handle, _native.current_stream(self.device.index))
            self.library.cudnnSetDropoutDescriptor(self.dropout, self.handle, 0.5, state.data_ptr(), state.nbytes, seed)

    def reserve_bytes(self, x: Tensor) -> int:
        with self.lock:
            self._describe(x)
            return library.query_size("cudnnDropoutGetReserveSpaceSize", self.tensor)

    def _describe(self, x: Tensor) -> None:
        kind = library.DATA_TYPES[x.dtype]
        self.library.cudnnSetTensor4dDescriptor(self.tensor, library.NCHW, kind, 1, 1, 1, x.numel())

    def run(self, x: Tensor, y: Tensor, bits: Tensor, p: float, state: "State | None") -> None:
        """The forward pass if there is a state, and otherwise the backward pass."""
        cudnn, handle, tensor, dropout = self.library, self.handle, self.tensor, self.dropout
        room = bits.untyped_storage().nbytes() - bits.storage_offset()
        if bits.data_ptr() % 4 or room < packing.padded_size(x.numel()):
            raise ValueError("cuDNN needs a packed mask whose storage is whole 32-bit words")
        with self.lock, self._as_current:
            stream = _native.current_stream(self.device.index)
            cudnn.cudnnSetStream(handle, stream)
            self._describe(x)
            if state is None:
                cudnn.cudnnSetDropoutDescriptor(dropout, handle, p, None, 0, 0)
            else:
                memory = state.memory.claim()
                cudnn.cudnnRestoreDropoutDescriptor(dropout, handle, p, memory.data_ptr(), memory.nbytes, state.seed)
            launch = cudnn.cudnnDropoutBackward if state is None else cudnn.cudnnDropoutForward
            reserve = bits.data_ptr(), packing.padded_size(x.numel())
            launch(handle, dropout, tensor, x.data_ptr(), tensor, y.data_ptr(), *reserve)


_handle = functools.cache(_Handle)


class State:
    """cuDNN's generators on one device: a few MiB, and a few hundred microseconds to set up."""

    def __init__(self, device: torch.device, seed: int) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("cuDNN's dropout state cannot be set up while a CUDA graph is being captured")
        self.device, self.seed = device, seed
        with torch.inference_mode(False):
            memory = torch.empty(_handle(device).state_bytes, dtype=torch.uint8, device=device)
        self.memory, self._size = StreamOrdered(memory), memory.nbytes
        _handle(device).initialise(memory, seed)

    def to_bytes(self) -> bytes:
        return self.memory.claim().cpu().numpy().tobytes()

    def check_bytes(self, saved: bytes) -> None:
        if len(saved) != self._size:
            raise ValueError(f"the saved cuDNN state has {len(saved)} bytes, but this GPU and cuDNN use {self._size}")

    def restore(self, saved: bytes) -> None:
        self.check_bytes(saved)
        self.memory.claim().copy_(torch.frombuffer(bytearray(saved), dtype=torch.uint8))


@functools.cache
def is_usable(device: torch.device) -> bool:
    """Whether cuDNN loads, and packs its masks as we do. That layout is undocumented, so it is tried once."""
    try:
        # It has separate kernels for each type, and for each width of vector.
        samples = (
            torch.ones(size, dtype=dtype, device=device) for dtype in library.DATA_TYPES for size in (4096, 4099)
        )
        state = State(device, 0)
        if not all(_packs_as_we_do(ones, state) for ones in samples):
            raise CudnnError("this version of cuDNN lays out its dropout masks in a way that c2dropout cannot read")
    except CudnnError as error:
        warn_once(f"{error}; the CUDNN engine falls back to DEFAULT")
        return False
    return True


def _packs_as_we_do(ones: Tensor, state: State) -> bool:
    if _handle(ones.device).reserve_bytes(ones) != packing.padded_size(len(ones)):
        return False
    bits = packing.empty_bits(len(ones), ones.device)
    dropped = forward(ones, 0.5, state, bits=bits)
    unpacked = packing.unpack(bits, ones.shape)
    return torch.equal(unpacked, dropped != 0) and torch.equal(backward(ones, 0.5, bits), dropped)


def serves(x: Tensor, p: float) -> bool:
    """Whether cuDNN takes this input. It refuses bfloat16 and empty or huge tensors, and divides by 1 - p."""
    return x.is_cuda and x.dtype in library.DATA_TYPES and 0 < x.numel() <= MOST_ELEMENTS and p < 1 - 2**-25


def forward(x: Tensor, p: float, state: State, *, bits: Tensor, out: Tensor | None = None) -> Tensor:
    if state.device != x.device:
        raise ValueError(f"the cuDNN state is on {state.device}, but the input is on {x.device}")
    return _run(x, p, bits, out, state)


def backward(dy: Tensor, p: float, bits: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _run(dy, p, bits, out, None)


def bind(x: Tensor, p: float, state: State | None, bits: Tensor, out: Tensor) -> Callable[[], object]:
    """`forward` if there is a state, or else `backward`, for many runs on tensors that cuDNN `serves`."""
    return functools.partial(plans.bind(_plan, (), (x, bits, out), rule_for(p)), state)


def _launch(rule: Rule, state: State | None, x: Tensor, y: Tensor, bits: Tensor) -> None:
    _handle(x.device).run(x, y, bits, rule.ratio, state)


def _plan(plan: Plan, input: Operand, packed_mask: Operand, output: Operand | None) -> tuple[Operand]:
    dropout.check(plan, (), input, packed_mask, output)
    output = target = output or plan.new_like(input)
    if not (input.contiguous and output.contiguous):
        message = "the CUDNN engine copies a tensor that is not contiguous, which takes an extra pass over it"
        plan.call(functools.partial(warn_once, message))
        target = plan.new(input.shape, input.dtype)
    plan.call(_launch, RULE, KEY, operands.converted(plan, input, input.dtype), target, packed_mask)
    if target is not output:
        plan.call(operands.copy, target, output)
    return (output,)


def _run(x: Tensor, p: float, bits: Tensor, out: Tensor | None, state: State | None) -> Tensor:
    """The state takes the place of a key."""
    rule = rule_for(p)
    if not serves(x, p):
        raise ValueError(f"cuDNN cannot drop {x.numel()} elements of {x.dtype} on {x.device} at p = {p}")
    y: Tensor = plans.run(_plan, (), (x, bits, out), rule, state)[0]
    return y
