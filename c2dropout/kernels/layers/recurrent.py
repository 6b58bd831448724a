"""A recurrent layer over a sequence: an LSTM, a GRU of either form, or a plain one with tanh or ReLU.

A time step is one matrix product and one cell. A GRU whose reset gate comes before its last product has two of each.
The weights are [G * H, H], for G gates of H units.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from c2dropout.kernels.layers.cells import GATES, Settings, Values, cell
from c2dropout.kernels.layers.products import product_by_steps


class Tape(NamedTuple):
    """What the backward pass needs."""

    settings: Settings
    values: Values
    weights: Tensor


class Gradients(NamedTuple):
    input: Tensor
    weights: Tensor
    bias: Tensor


def _history(initial: Tensor, like: Tensor, width: int) -> Tensor:
    history = like.new_empty((like.shape[0] + 1, like.shape[1], width))
    history[:1] = initial
    return history


def forward(
    settings: Settings,
    input: Tensor,
    initial: Sequence[Tensor],
    weights: Tensor,
    bias: Tensor,
    factors: Tensor | None = None,
    lengths: Tensor | None = None,
) -> tuple[list[Tensor], Tape]:
    """Returns each state's history, [T + 1, N, H], which starts with its `initial` value. `Values` has the others."""
    kind, (steps, batch, wide), width = settings.kind, input.shape, weights.shape[1]
    h, *c = histories = [_history(each, input, width) for each in initial]
    fed, scratch = h[:-1], input.new_empty((batch, wide))
    values = Values(fed, h[1:], input=input, product=scratch, bias=bias, lengths=lengths)
    if c:
        values = values._replace(c_before=c[0][:-1], c=c[0][1:], gates=torch.empty_like(input))
    elif GATES[kind] > 1:
        values = values._replace(c=torch.empty_like(fed), gates=torch.empty_like(input))
    if factors is not None:
        fed = torch.empty_like(fed)
        torch.mul(h[:-1][:1], factors[:1], out=fed[:1])
        values = values._replace(factors=factors, fed=fed)

    if kind == "gru":
        assert values.c is not None
        stages = [
            product_by_steps(fed, weights[: 2 * width].t(), scratch[:, : 2 * width]),
            cell(settings._replace(kind="gru_reset"), values),
            product_by_steps(values.c, weights[2 * width :].t(), scratch[:, 2 * width :]),
            cell(settings, values),
        ]
    else:
        stages = [product_by_steps(fed, weights.t(), scratch), cell(settings, values)]
    for t in range(steps):
        for stage in stages:
            stage(t)
    return histories, Tape(settings, values._replace(input=None, product=None, bias=None), weights)


def backward(tape: Tape, carried: list[Tensor], above: list[Tensor | None], results: Gradients) -> None:
    """Fills in `results`.

    Args:
        carried: For each state, [N, H]. It holds the gradient of the last value, and receives the initial value's.
        above: For each state, the gradient of its value at every step.
    """
    settings, values, weights = tape
    dh, dgates, width = carried[0], results.input, weights.shape[1]
    dproduct = torch.empty_like(dgates) if settings.kind == "linear_gru" else dgates
    scratch, fed = torch.empty_like(dh), values.h_before if values.fed is None else values.fed
    values = values._replace(product=scratch, dh=dh, dh_above=above[0], dgates=dgates)
    if settings.kind == "lstm":
        values = values._replace(dc=carried[1], dc_above=above[1])
    elif settings.kind == "linear_gru":
        values = values._replace(dproduct=dproduct)

    # Each product's gates, and what it read.
    parts = [(slice(None), fed)]
    stages = [cell(settings, values)]
    if settings.kind == "gru":
        assert values.c is not None
        parts = [(slice(2 * width), fed), (last := slice(2 * width, None), values.c)]
        stages += [
            product_by_steps(dgates[..., last], weights[last], scratch),
            cell(settings._replace(kind="gru_reset"), values),
        ]
    stages.append(product_by_steps(dproduct[..., parts[0][0]], weights[parts[0][0]], scratch))
    for t in reversed(range(len(dgates))):
        for stage in stages:
            stage(t)
    if len(dgates):
        dh.add_(scratch) if values.factors is None else dh.addcmul_(scratch, values.factors[0])

    rows = dproduct.flatten(0, 1)
    for gates, read in parts:
        torch.mm(rows[:, gates].t(), read.flatten(0, 1), out=results.weights[gates])
    torch.sum(rows, 0, out=results.bias)
