"""A recurrent layer over a sequence: an LSTM, a GRU of either form, or a plain one with tanh or ReLU.

A time step is one matrix product and one cell. A GRU whose reset gate comes before its last product has two of each.
Both passes return functions that do the work, so that it can be done again on new values in the same tensors.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from c2dropout.kernels.layers import scratch
from c2dropout.kernels.layers.cells import GATES, Settings, Values, cell
from c2dropout.kernels.layers.products import Stage, Step, column_sums, product, product_by_steps


class Tape(NamedTuple):
    settings: Settings
    histories: list[Tensor]
    """Each state's, [T + 1, N, H], with the initial value first."""
    values: Values
    weights: Tensor
    """[G * H, H], for G gates of H units."""


class Gradients(NamedTuple):
    input: Tensor
    weights: Sequence[Tensor]
    """As one matrix, or as one for each gate."""
    biases: Sequence[Tensor]


def _loop(stages: list[Stage], times: Iterable[int]) -> None:
    for t in times:
        for stage in stages:
            stage(t)


def forward(
    settings: Settings,
    input: Tensor,
    initial: Sequence[Tensor],
    weights: Tensor,
    bias: Tensor,
    factors: Tensor | None = None,
    lengths: Tensor | None = None,
) -> tuple[list[Step], Tape]:
    """Returns the work, and the tape that it fills. An initial state may broadcast. `Values` has the other operands."""
    kind, (steps, batch, wide), width = settings.kind, input.shape, weights.shape[1]
    h, *c = histories = [scratch(input, steps + 1, batch, width) for _ in initial]
    work: list[Step] = [partial(history[:1].copy_, each) for history, each in zip(histories, initial, strict=True)]
    fed, latest = h[:-1], scratch(input, batch, wide)
    values = Values(fed, h[1:], input=input, product=latest, bias=bias, lengths=lengths)
    if c:
        values = values._replace(c_before=c[0][:-1], c=c[0][1:], gates=scratch(input, *input.shape))
    elif GATES[kind] > 1:
        values = values._replace(c=scratch(input, *fed.shape), gates=scratch(input, *input.shape))
    if factors is not None:
        fed = scratch(input, *fed.shape)
        work.append(partial(torch.mul, values.h_before[:1], factors[:1], out=fed[:1]))
        values = values._replace(factors=factors, fed=fed)

    phases = [(fed, weights.t(), latest, settings)]
    if kind == "gru":
        assert values.c is not None
        (first, last), (early, late) = weights.t().tensor_split([2 * width], 1), latest.tensor_split([2 * width], 1)
        phases = [(fed, first, early, settings._replace(kind="gru_reset")), (values.c, last, late, settings)]
    stages: list[Stage] = []
    for read, matrix, result, which in phases:
        before, stage = product_by_steps(read, matrix, result)
        work += before
        stages += [stage, cell(which, values)]
    tape = Tape(settings, histories, values._replace(input=None, product=None, bias=None), weights)
    return [*work, partial(_loop, stages, range(steps))], tape


def backward(tape: Tape, carried: Sequence[Tensor], above: Sequence[Tensor | None], results: Gradients) -> list[Step]:
    """Returns the work that fills in `results`.

    Args:
        carried: For each state, [N, H]. It holds the gradient of the last value, and receives the initial value's.
        above: For each state, the gradient of its value at every step.
    """
    settings, _, values, weights = tape
    dh, dgates, width = carried[0], results.input, weights.shape[1]
    dproduct = scratch(dgates, *dgates.shape) if settings.kind == "linear_gru" else dgates
    latest, fed = scratch(dh, *dh.shape), values.h_before if values.fed is None else values.fed
    values = values._replace(product=latest, dh=dh, dh_above=above[0], dgates=dgates)
    if settings.kind == "lstm":
        values = values._replace(dc=carried[1], dc_above=above[1])
    elif settings.kind == "linear_gru":
        values = values._replace(dproduct=dproduct)

    phases, read = [(settings, dproduct, weights)], [fed] * len(results.weights)
    if settings.kind == "gru":
        assert values.c is not None
        (first, last), (early, late) = weights.tensor_split([2 * width]), dgates.tensor_split([2 * width], 2)
        phases, read = (
            [(settings, late, last), (settings._replace(kind="gru_reset"), early, first)],
            [fed, fed, values.c],
        )
    work: list[Step] = []
    stages: list[Stage] = []
    for which, grads, matrix in phases:
        before, stage = product_by_steps(grads, matrix, latest)
        work += before
        stages += [cell(which, values), stage]
    work.append(partial(_loop, stages, range(len(dgates) - 1, -1, -1)))
    if len(dgates):
        work.append(
            partial(dh.add_, latest) if values.factors is None else partial(dh.addcmul_, latest, values.factors[0])
        )

    by_gate = dproduct.flatten(0, 1).tensor_split(len(read), 1)
    for grads, rows, dweight, dbias in zip(by_gate, read, results.weights, results.biases, strict=True):
        work += [product(grads.t(), rows.flatten(0, 1), dweight), column_sums(grads, dbias)]
    return work
