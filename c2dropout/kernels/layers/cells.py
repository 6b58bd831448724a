"""The part of a recurrent layer's time step that lies between its matrix products, in either direction.

It is one kernel on CUDA, and in float32 on the CPU. Otherwise it is a few ATen calls. backends/cells.h has the kernel.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from c2dropout.kernels import layers, operands, plans
from c2dropout.kernels.backends.cuda.variants import CellVariant
from c2dropout.kernels.backends.jobs import CELLS, CellKind
from c2dropout.kernels.layers import products
from c2dropout.kernels.plans import Address, Operand, Plan

GATES: dict[CellKind, int] = {"lstm": 4, "gru_reset": 3, "gru": 3, "linear_gru": 3, "tanh": 1, "relu": 1}


class Settings(NamedTuple):
    kind: CellKind
    forget_bias: float = 0.0
    drop_states: bool = False
    """Whether a sequence has zeros from its length on. Otherwise it keeps its state."""
    carries: bool = True
    """Whether `dh` and `dc` start with gradients in them."""


class Values(NamedTuple):
    """Those of T steps of N sequences, with H units and G gates. Each is contiguous, and [T, N, H] unless it says not.

    With `dgates` the pass is backward.
    """

    h_before: Tensor
    h: Tensor | None = None
    c_before: Tensor | None = None
    c: Tensor | None = None
    """An LSTM's cell; what a GRU's reset gate lets through; or in a linear GRU, what that gate multiplies."""
    input: Tensor | None = None
    """[T, N, G * H]: the input's part of the gates."""
    product: Tensor | None = None
    """The latest product. Forward it is the state's part of the gates, [N, G * H], and backward it is [N, H]."""
    bias: Tensor | None = None
    """[G * H], which goes with the product."""
    gates: Tensor | None = None
    """[T, N, G * H], activated. A plain cell has none, since its state serves."""
    factors: Tensor | None = None
    """Dropout's, on the state that the products read."""
    fed: Tensor | None = None
    """`h_before` times those. A step writes the next step's."""
    lengths: Tensor | None = None
    """[N], int64."""
    dh_above: Tensor | None = None
    """The gradient of every step's state, from whatever read it."""
    dc_above: Tensor | None = None
    dh: Tensor | None = None
    """[N, H]: the gradient that goes from step to step, but for the part that is in `product`."""
    dc: Tensor | None = None
    dgates: Tensor | None = None
    """[T, N, G * H]: the gradient of `input`."""
    dproduct: Tensor | None = None
    """[T, N, G * H]: that of a linear GRU's products. Another cell's is `dgates`."""


def _plan_cell(settings: Settings, plan: Plan, *tensors: Operand | None) -> tuple[()]:
    named = {
        name: each._replace(name=f"the {name}") for name, each in zip(Values._fields, tensors, strict=True) if each
    }
    first, backward = named["h_before"], "dgates" in named
    plan.time_steps, batch, width = first.shape
    steps, wide = plan.time_steps, GATES[settings.kind] * width
    operands.check_floats(plan, first)
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("input", "gates", "dgates", "dproduct"), (steps, batch, wide))
    shapes |= dict(product=(batch, width if backward else wide), dh=(batch, width), dc=(batch, width))
    shapes |= dict(bias=(wide,), lengths=(batch,))

    addresses: dict[str, Address] = {}
    for name, each in named.items():
        shape = shapes.get(name, first.shape)
        operands.check_contiguous(plan, torch.int64 if name == "lengths" else first.dtype, shape, each)
        stride = each.size // steps * each.dtype.itemsize if len(shape) == 3 else 0
        if name != "fed":
            addresses[name] = Address(each.slot, 0, stride)
        if name in ("fed", "factors"):
            addresses[f"next_{name}"] = Address(each.slot, stride, stride)
    fields: dict[str, Any] = settings._asdict() | addresses | dict(kind=CELLS.index(settings.kind), backward=backward)
    fields |= dict(step=Address(None, 0, 1), steps=steps, size=batch * width, width=width)
    variant = CellVariant(first.dtype, settings.kind, backward)
    layers.launch(plan, "cell", variant, batch * width, fields, cost=4 * batch * wide)
    return ()


class _AtenCell:
    def __init__(self, settings: Settings, values: Values) -> None:
        self._settings, self._kind = settings, settings.kind
        self._v: Any = values

    def _split(self, gates: Tensor) -> tuple[Tensor, ...]:
        return gates.tensor_split(GATES[self._kind], -1)

    def _unless_ended(self, t: int, value: Tensor, kept: Tensor | None = None) -> Tensor:
        if self._v.lengths is None:
            return value
        otherwise = value.new_zeros(()) if kept is None or self._settings.drop_states else kept
        return torch.where((self._v.lengths > t).unsqueeze(1), value, otherwise)

    def _dropped(self, t: int, value: Tensor) -> Tensor:
        return value if self._v.factors is None else value * self._v.factors[t]

    def forward(self, t: int) -> None:
        v, kind, before = self._v, self._kind, self._v.h_before[t]
        recurrent: Any = None if v.product is None else v.product + v.bias
        sums = self._split(v.input[t] if recurrent is None else v.input[t] + recurrent)
        if kind == "gru_reset":
            v.c[t] = self._unless_ended(t, self._dropped(t, sums[0].sigmoid() * before))
            return
        if kind == "lstm":
            forget = sums[1] + self._settings.forget_bias
            i, f, o, g = gates = [sums[0].sigmoid(), forget.sigmoid(), sums[2].sigmoid(), sums[3].tanh()]
            c = f * v.c_before[t] + i * g
            v.c[t], h = self._unless_ended(t, c, v.c_before[t]), o * c.tanh()
        elif GATES[kind] == 3:
            r, u, candidate = sums[0].sigmoid(), sums[1].sigmoid(), sums[2]
            if kind == "linear_gru":
                v.c[t] = self._split(recurrent)[2]
                candidate = self._split(v.input[t])[2] + r * v.c[t]
            gates = [r, u, candidate.tanh()]
            h = torch.lerp(gates[2], before, u)
        else:
            h = sums[0].tanh() if kind == "tanh" else sums[0].relu()
        if v.gates is not None:
            torch.cat(gates, 1, out=v.gates[t])
        v.h[t] = self._unless_ended(t, h, before)
        if v.fed is not None and t + 1 < len(v.fed):
            v.fed[t + 1] = self._dropped(t + 1, v.h[t])

    def _arriving(self, t: int, carried: Tensor, above: Tensor | None) -> Tensor:
        total = carried if self._settings.carries else torch.zeros_like(carried)
        return total if above is None else total + above[t]

    def backward(self, t: int) -> None:
        v, kind, before = self._v, self._kind, self._v.h_before[t]
        if kind == "gru_reset":
            r, dfed = self._split(v.gates[t])[0], self._dropped(t, v.product)
            self._split(v.dgates[t])[0].copy_(self._unless_ended(t, dfed * before * r * (1 - r)))
            v.dh.add_(self._unless_ended(t, dfed * r))
            return
        dh = self._arriving(t, v.dh, v.dh_above)
        if t + 1 < len(v.dgates):
            dh = dh + self._dropped(t + 1, v.product)
        direct = torch.zeros_like(dh)
        if kind == "lstm":
            (i, f, o, g), squashed, dc = self._split(v.gates[t]), v.c[t].tanh(), self._arriving(t, v.dc, v.dc_above)
            total = dc + dh * o * (1 - squashed * squashed)
            slopes = [total * g * i * (1 - i), total * v.c_before[t] * f * (1 - f), dh * squashed * o * (1 - o)]
            slopes.append(total * i * (1 - g * g))
            v.dc.copy_(self._unless_ended(t, total * f, dc))
        elif GATES[kind] == 3:
            r, u, n = self._split(v.gates[t])
            slopes, direct = [direct, dh * (before - n) * u * (1 - u), dh * (1 - u) * (1 - n * n)], dh * u
            if kind == "linear_gru":
                slopes[0] = slopes[2] * v.c[t] * r * (1 - r)
                v.dproduct[t] = self._unless_ended(t, torch.cat([*slopes[:2], slopes[2] * r], 1))
        else:
            slopes = [dh * (1 - v.h[t] * v.h[t]) if kind == "tanh" else dh.masked_fill(v.h[t] <= 0, 0)]
        v.dgates[t] = self._unless_ended(t, torch.cat(slopes, 1))
        v.dh.copy_(self._unless_ended(t, direct, dh))


def cell(settings: Settings, values: Values) -> products.Stage:
    if (backend := layers.native_backend(values.h_before)) is not None:
        return functools.partial(plans.bind(_plan_cell, (settings,), values, None, backend), None)
    return _AtenCell(settings, values).forward if values.dgates is None else _AtenCell(settings, values).backward
