"""An LSTM layer over a sequence, with Caffe2's gate order: input, forget, output, candidate.

Each step is one matrix product and one cell. The cell is one kernel on CUDA, and in float32 on the CPU.
Otherwise it is a few ATen calls.
"""

import bisect
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from c2dropout.kernels import checks, torch_private
from c2dropout.kernels.cpu import CpuBackend
from c2dropout.kernels.cuda import CudaBackend
from c2dropout.kernels.cuda.variants import CellVariant
from c2dropout.kernels.dropout import backend_for
from c2dropout.kernels.fallback import warn_once
from c2dropout.kernels.torch_private import aten

_FEWEST_WEIGHTS_FOR_ONEDNN = 4 * 256 * 256
_BATCHES_FOR_ONEDNN = range(4, 129)
# oneDNN keeps about 0.6 MiB of generated code for each shape of product, and only the user's settings can shrink its
# cache. So batches are padded to a few sizes, and there is a limit on the shapes that it is given.
_ONEDNN_ROWS = (*range(4, 32, 4), *range(32, 129, 8))
_MOST_ONEDNN_SHAPES = 64
"""Each is used by a product and by its gradient."""
_onednn_shapes: set[tuple[int, ...]] = set()


@dataclass
class Tape:
    """A layer's values over T steps of N sequences with H units."""

    gates: Tensor
    """[T, N, 4H]: the input's part of the gates at first, and the activated gates after `forward`."""
    h: Tensor
    """[T + 1, N, H], the initial state first."""
    c: Tensor
    lengths: Tensor | None
    """[N], int64. A sequence keeps its state from its length on, or with `drop_states` has zeros."""
    first_step: int
    drop_states: bool

    def check(self) -> None:
        count, batch, width = self.h.shape
        _check_sequence(self.gates, (count - 1, batch, 4 * width), self.h)
        for state in (self.h, self.c):
            _check_sequence(state, self.h.shape, self.h)
        if self.lengths is not None:
            checks.check_plain(self.lengths, "the lengths")
            found = self.lengths.shape, self.lengths.dtype, self.lengths.device, self.lengths.is_contiguous()
            if found != ((batch,), torch.int64, self.h.device, True):
                raise ValueError(f"the lengths must be contiguous int64 [{batch}] on {self.h.device}")

    def finished(self, step: int) -> Tensor | None:
        return None if self.lengths is None else (self.lengths <= self.first_step + step).unsqueeze(1)


def _check_sequence(tensor: Tensor, shape: tuple[int, ...], model: Tensor) -> None:
    checks.check_input(tensor)
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, model.dtype, model.device) or not tensor.is_contiguous():
        raise ValueError(
            f"expected contiguous {model.dtype} {list(shape)} on {model.device}, "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )


@dataclass
class Slopes:
    """The gradients of a layer's values."""

    gates: Tensor
    h: Tensor
    """[N, H]: of the last state at first, and of the initial state after `backward`."""
    c: Tensor
    h_above: Tensor | None
    """[T, N, H]: of every step's state, from whatever read it."""
    c_above: Tensor | None

    def check(self, tape: Tape) -> None:
        _check_sequence(self.gates, tape.gates.shape, tape.h)
        for carried, above in ((self.h, self.h_above), (self.c, self.c_above)):
            _check_sequence(carried, tape.h.shape[1:], tape.h)
            if above is not None:
                _check_sequence(above, (len(tape.gates), *carried.shape), tape.h)


def _by_step(gates: Tensor) -> list[tuple[Tensor, ...]]:
    """Each step's views of the three logistic gates together, and of the four gates. Made at once, they cost less."""
    parts = gates[..., : gates.shape[2] // 4 * 3], *gates.tensor_split(4, 2)
    return list(zip(*(part.unbind() for part in parts), strict=True))


class _AtenCell:
    def __init__(self, tape: Tape, slopes: Slopes | None) -> None:
        self._tape, self._slopes = tape, slopes
        self._gates, self._h, self._c = _by_step(tape.gates), tape.h.unbind(), tape.c.unbind()
        self._dgates = [] if slopes is None else _by_step(slopes.gates)

    def forward(self, t: int) -> None:
        (logistic, i, f, o, g), h, c = self._gates[t], self._h[t + 1], self._c[t + 1]
        logistic.sigmoid_()
        torch.mul(f, self._c[t], out=c).addcmul_(i, g.tanh_())
        torch.tanh(c, out=h).mul_(o)
        if (finished := self._tape.finished(t)) is None:
            return
        for state, before in ((h, self._h[t]), (c, self._c[t])):
            if self._tape.drop_states:
                state.masked_fill_(finished, 0)
            else:
                torch.where(finished, before, state, out=state)

    def backward(self, t: int) -> None:
        tape, slopes = self._tape, self._slopes
        assert slopes is not None
        dh = slopes.h if slopes.h_above is None else slopes.h.add_(slopes.h_above[t])
        dc = slopes.c if slopes.c_above is None else slopes.c.add_(slopes.c_above[t])
        (logistic, i, f, o, g), (dlogistic, di, df, do, dg) = self._gates[t], self._dgates[t]
        squashed = self._c[t + 1].tanh()
        torch.mul(dh, squashed, out=do)
        total = aten.tanh_backward.default(dh, squashed)
        torch.addcmul(dc, total, o, out=total)
        torch.mul(total, g, out=di)
        torch.mul(total, self._c[t], out=df)
        aten.tanh_backward.grad_input(torch.mul(total, i, out=squashed), g, grad_input=dg)
        aten.sigmoid_backward.grad_input(dlogistic, logistic, grad_input=dlogistic)

        finished = tape.finished(t)
        if finished is None or tape.drop_states:
            torch.mul(total, f, out=dc)
            dh.zero_()
        else:
            torch.where(finished, dc, total.mul_(f), out=dc)
            dh.masked_fill_(~finished, 0)
        if finished is not None:
            slopes.gates[t].masked_fill_(finished, 0)
            if tape.drop_states:
                dc.masked_fill_(finished, 0)


class _FusedCell:
    def __init__(self, tape: Tape, slopes: Slopes | None, kernel: Callable[[list[int]], None]) -> None:
        self._kernel = kernel
        size = tape.h[0].numel()
        stride = size * tape.h.itemsize

        def moving(tensor: Tensor | None, skip: int = 0, gates: int = 1) -> tuple[int, int]:
            return (0, 0) if tensor is None else (tensor.data_ptr() + skip * stride, gates * stride)

        # Each field of `Cell` in lstm.cuh, at step 0 and its increase with each step.
        fields = [moving(tape.gates, gates=4), moving(tape.c), moving(tape.c, 1), moving(tape.h), moving(tape.h, 1)]
        if slopes is None:
            fields += [(0, 0)] * 5
        else:
            fields += [moving(slopes.h_above), moving(slopes.c_above), moving(slopes.h, gates=0)]
            fields += [moving(slopes.c, gates=0), moving(slopes.gates, gates=4)]
        fields += [moving(tape.lengths, gates=0), (tape.first_step, 1)]
        self._fields = [*fields, (size, 0), (tape.h.shape[2], 0), (int(tape.drop_states), 0)]

    def forward(self, t: int) -> None:
        self._kernel([start + t * step for start, step in self._fields])

    backward = forward


def _cell(tape: Tape, slopes: Slopes | None) -> _AtenCell | _FusedCell:
    tape.check()
    if slopes is not None:
        slopes.check(tape)
    backend = backend_for(tape.h.device) if tape.h.numel() and not tape.h.is_meta else None
    if isinstance(backend, CudaBackend):
        variant = CellVariant(tape.h.dtype, forward=slopes is None)
        return _FusedCell(tape, slopes, functools.partial(backend.launcher.launch, variant, tape.h[0].numel()))
    if isinstance(backend, CpuBackend) and tape.h.dtype is torch.float32:
        return _FusedCell(tape, slopes, backend.lstm_cell)
    return _AtenCell(tape, slopes)


@functools.cache
def _is_amd_with_avx512() -> bool:
    # Only AMD's designs have SSE4a.
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and bool(torch.cpu.get_capabilities().get("sse4a"))


def _suits_onednn(weight: Tensor, batch: int) -> bool:
    """Whether oneDNN beats MKL at a step's products. Its calls cost more, which small products do not repay."""
    large = weight.numel() >= _FEWEST_WEIGHTS_FOR_ONEDNN and batch in _BATCHES_FOR_ONEDNN
    if not (large and weight.is_cpu and weight.dtype is torch.float32 and weight.is_contiguous()):
        return False
    return torch_private.onednn_is_on() and _is_amd_with_avx512()


def _onednn_product(weight: Tensor, batch: int, transposed: bool) -> Callable[[Tensor], Tensor] | None:
    """x -> x @ weight.T, or with `transposed` x @ weight. None if the product is left to MKL."""
    if not _suits_onednn(weight, batch):
        return None
    rows = _ONEDNN_ROWS[bisect.bisect_left(_ONEDNN_ROWS, batch)]
    if (shape := (rows, *weight.shape, torch.get_num_threads())) not in _onednn_shapes:
        if len(_onednn_shapes) >= _MOST_ONEDNN_SHAPES:
            warn_once(
                f"this process has run wide LSTMs in {_MOST_ONEDNN_SHAPES} shapes; further shapes use MKL, which is "
                "slower on this processor, so that the code which oneDNN keeps stays bounded"
            )
            return None
        _onednn_shapes.add(shape)
    weight = weight.t() if transposed else weight
    if rows == batch:
        return lambda x: torch_private.onednn_linear(x, weight)
    padded = weight.new_zeros(rows, weight.shape[1])
    used = padded[:batch]

    def product(x: Tensor) -> Tensor:
        used.copy_(x)
        return torch_private.onednn_linear(padded, weight)[:batch]

    return product


def _product(weight: Tensor, steps: int, batch: int) -> Callable[[Tensor, Tensor], object]:
    """A function that adds h @ weight.T to the gates."""
    if product := _onednn_product(weight, batch, transposed=False):
        return lambda gates, h: gates.add_(product(h))
    if steps > 1 and batch and (packed := torch_private.packed_linear(weight, batch)):
        # Left to itself, MKL lays the weights out again at every step, which takes longer than the product.
        return lambda gates, h: gates.add_(packed(h))
    transposed = weight.t()
    return lambda gates, h: gates.addmm_(h, transposed)


def _product_gradient(weight: Tensor, batch: int) -> Callable[[Tensor, Tensor, Tensor | None], object]:
    """A function that adds dgates @ weight to dh, times a factor if there is one."""
    if (product := _onednn_product(weight, batch, transposed=True)) is None:
        return lambda dh, dgates, by: dh.addmm_(dgates, weight) if by is None else dh.addcmul_(dgates @ weight, by)
    return lambda dh, dgates, by: dh.add_(product(dgates)) if by is None else dh.addcmul_(product(dgates), by)


def forward(tape: Tape, weight: Tensor | None, factors: Tensor | None = None) -> None:
    """Fills in the tape. Each step adds (h * factors[t]) @ weight.T to its gates, if there are weights."""
    cell = _cell(tape, None)
    add_product = None if weight is None else _product(weight, *tape.gates.shape[:2])
    for t, (gates, h) in enumerate(zip(tape.gates.unbind(), tape.h.unbind(), strict=False)):
        if add_product is not None:
            add_product(gates, h if factors is None else h * factors[t])
        cell.forward(t)


def backward(tape: Tape, slopes: Slopes, weight: Tensor | None, factors: Tensor | None = None) -> None:
    """Fills in the gates' gradients, and takes those of the state back to the start."""
    cell = _cell(tape, slopes)
    add_gradient = None if weight is None else _product_gradient(weight, len(slopes.h))
    for t, dgates in reversed(list(enumerate(slopes.gates.unbind()))):
        cell.backward(t)
        if add_gradient is not None:
            add_gradient(slopes.h, dgates, None if factors is None else factors[t])
