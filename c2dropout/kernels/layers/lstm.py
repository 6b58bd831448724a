"""An LSTM layer over a sequence, with Caffe2's gate order: input, forget, output, candidate.

Each step is one matrix product and one cell. The cell is one kernel on CUDA, and in float32 on the CPU. Otherwise it is
a few ATen calls, which are bound by launches on a GPU and by passes over cold memory on the CPU.
"""

import bisect
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout._torch import aten
from c2dropout._warnings import warn_once
from c2dropout.kernels import operands, plans
from c2dropout.kernels.backends import backend_for, backend_of
from c2dropout.kernels.backends.cpu import CpuBackend
from c2dropout.kernels.backends.cuda import CudaBackend
from c2dropout.kernels.backends.cuda.variants import CellVariant
from c2dropout.kernels.plans import Address, Operand, Plan

_FEWEST_WEIGHTS_FOR_ONEDNN = 4 * 256 * 256
_BATCHES_FOR_ONEDNN = range(4, 129)
# oneDNN keeps about 0.6 MiB of generated code for each shape of product, and only the user's settings can shrink its
# cache. So batches are padded to a few sizes, and there is a limit on the shapes that it is given. FC, whose shapes
# change more, stays with MKL.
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

    def finished(self, step: int) -> Tensor | None:
        return None if self.lengths is None else (self.lengths <= self.first_step + step).unsqueeze(1)


@dataclass
class LstmGradients:
    """The gradients of a layer's values."""

    gates: Tensor
    h: Tensor
    """[N, H]: of the last state at first, and of the initial state after `backward`."""
    c: Tensor
    h_above: Tensor | None
    """[T, N, H]: of every step's state, from whatever read it."""
    c_above: Tensor | None


def _by_step(gates: Tensor) -> list[tuple[Tensor, ...]]:
    """Each step's views of the three logistic gates together, and of the four gates. Made at once, they cost less."""
    parts = gates[..., : gates.shape[2] // 4 * 3], *gates.tensor_split(4, 2)
    return list(zip(*(part.unbind() for part in parts), strict=True))


class _AtenCell:
    def __init__(self, tape: Tape, gradients: LstmGradients | None) -> None:
        self._tape, self._gradients = tape, gradients
        self._gates, self._h, self._c = _by_step(tape.gates), tape.h.unbind(), tape.c.unbind()
        self._dgates = [] if gradients is None else _by_step(gradients.gates)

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
        tape, gradients = self._tape, self._gradients
        assert gradients is not None
        dh = gradients.h if gradients.h_above is None else gradients.h.add_(gradients.h_above[t])
        dc = gradients.c if gradients.c_above is None else gradients.c.add_(gradients.c_above[t])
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
            gradients.gates[t].masked_fill_(finished, 0)
            if tape.drop_states:
                dc.masked_fill_(finished, 0)


def _plan_cell(
    drop_states: bool,
    plan: Plan,
    gates: Operand,
    h: Operand,
    c: Operand,
    lengths: Operand | None,
    dgates: Operand | None = None,
    dh: Operand | None = None,
    dc: Operand | None = None,
    dh_above: Operand | None = None,
    dc_above: Operand | None = None,
) -> tuple[()]:
    """One time step, of the backward pass if there are `dgates`."""
    plan.time_steps, (batch, width) = gates.shape[0], h.shape[1:]
    operands.check_floats(plan, gates)
    operands.check_contiguous(plan, gates.dtype, (plan.time_steps, batch, 4 * width), gates, dgates)
    operands.check_contiguous(plan, gates.dtype, (plan.time_steps + 1, batch, width), h, c)
    operands.check_contiguous(plan, gates.dtype, (plan.time_steps, batch, width), dh_above, dc_above)
    operands.check_contiguous(plan, gates.dtype, (batch, width), dh, dc)
    operands.check_contiguous(plan, torch.int64, (batch,), lengths)

    def moving(operand: Operand | None, ahead: int = 0) -> Address | None:
        stride = operand.size // operand.shape[0] * operand.dtype.itemsize if operand else 0
        return operand and Address(operand.slot, ahead * stride, stride)

    fields: dict[str, Any] = dict(
        gates=moving(gates), c_before=moving(c), c=moving(c, 1), h_before=moving(h), h=moving(h, 1)
    )
    fields |= dict(dgates=moving(dgates), dh=dh, dc=dc, dh_above=moving(dh_above), dc_above=moving(dc_above))
    fields |= dict(lengths=lengths, step=Address(None, 0, 1), size=batch * width, width=width, drop_states=drop_states)
    if isinstance(backend := backend_of(plan), CudaBackend):
        backend.launcher.launch(plan, CellVariant(gates.dtype, forward=dgates is None), batch * width, fields)
    else:
        assert isinstance(backend, CpuBackend) and gates.dtype is torch.float32
        backend.launch(plan, "lstm", fields)
    return ()


def _cell(tape: Tape, gradients: LstmGradients | None) -> Callable[[int], object]:
    """A function that takes one time step: backward if there are `gradients`."""
    backend = backend_for(tape.h.device) if tape.h.numel() and not tape.h.is_meta else None
    if not (isinstance(backend, CudaBackend) or (isinstance(backend, CpuBackend) and tape.h.dtype is torch.float32)):
        return _AtenCell(tape, None).forward if gradients is None else _AtenCell(tape, gradients).backward
    lengths = tape.lengths - tape.first_step if tape.lengths is not None and tape.first_step else tape.lengths
    tensors = tape.gates, tape.h, tape.c, lengths, *(() if gradients is None else vars(gradients).values())
    return functools.partial(plans.run, _plan_cell, (tape.drop_states,), tensors, None, None, backend)


@functools.cache
def _is_amd_with_avx512() -> bool:
    # Only AMD's designs have SSE4a.
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and bool(torch.cpu.get_capabilities().get("sse4a"))


def _suits_onednn(weight: Tensor, batch: int) -> bool:
    """Whether oneDNN beats MKL at a step's products. Its calls cost more, which small products do not repay."""
    large = weight.numel() >= _FEWEST_WEIGHTS_FOR_ONEDNN and batch in _BATCHES_FOR_ONEDNN
    if not (large and weight.is_cpu and weight.dtype is torch.float32 and weight.is_contiguous()):
        return False
    return _torch.onednn_is_on() and _is_amd_with_avx512()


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
        return lambda x: _torch.onednn_linear(x, weight)
    padded = weight.new_zeros(rows, weight.shape[1])
    used = padded[:batch]

    def product(x: Tensor) -> Tensor:
        used.copy_(x)
        return _torch.onednn_linear(padded, weight)[:batch]

    return product


def _product(weight: Tensor, steps: int, batch: int) -> Callable[[Tensor, Tensor], object]:
    """A function that adds h @ weight.T to the gates."""
    if product := _onednn_product(weight, batch, transposed=False):
        return lambda gates, h: gates.add_(product(h))
    if steps > 1 and batch and (packed := _torch.packed_linear(weight, batch)):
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
        cell(t)


def backward(tape: Tape, gradients: LstmGradients, weight: Tensor | None, factors: Tensor | None = None) -> None:
    """Fills in the gates' gradients, and takes those of the state back to the start."""
    cell = _cell(tape, gradients)
    add_gradient = None if weight is None else _product_gradient(weight, len(gradients.h))
    for t, dgates in reversed(list(enumerate(gradients.gates.unbind()))):
        cell(t)
        if add_gradient is not None:
            add_gradient(gradients.h, dgates, None if factors is None else factors[t])
