"""A whole recurrent layer as one operator. It is internal, and appears only in the nets that rewriting.py writes."""

from collections.abc import Generator, Sequence
from typing import Generic, TypeVar, cast

import torch
from torch import Tensor

from c2dropout.core import (
    Arguments,
    Gradient,
    Operator,
    Run,
    register_gradient,
    register_operator,
    stops_gradient,
)
from c2dropout.core.runtime.blobs import allocate
from c2dropout.core.runtime.operator import Clock
from c2dropout.core.runtime.prepared import Step, Steps, prepared, step
from c2dropout.kernels.backends.jobs import CellKind
from c2dropout.kernels.layers import recurrent
from c2dropout.kernels.layers.cells import GATES
from c2dropout.operators.common import check_bias_type, check_shape
from c2dropout.operators.recurrent.units import check_gates, flat_lengths, plain, settings_of

_T = TypeVar("_T")


class _Inputs(Generic[_T]):
    """A layer's inputs, or their names, by role. A GRU has weights and a bias for each gate, and the others for all."""

    def __init__(self, args: Arguments, inputs: Sequence[_T]) -> None:
        self.kind = cast(CellKind, args.string("cell"))
        states, products = 1 + (self.kind == "lstm"), 3 if GATES[self.kind] == 3 else 1
        self.gates, self.initial = inputs[0], inputs[1 : 1 + states]
        self.trained = inputs[: 1 + states + 2 * products]
        self.weights, self.biases = self.trained[1 + states :: 2], self.trained[2 + states :: 2]
        self.factors = inputs[len(self.trained)] if args.bool("has_factors") else None
        self.lengths = inputs[-1] if args.bool("sequence_lengths", True) else None


def _joined(parts: Sequence[Tensor]) -> Generator[Step, None, Tensor]:
    if len(parts) == 1:
        return plain(parts[0])
    whole = allocate((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype, parts[0].device)
    yield step(torch.cat, list(parts), out=whole)
    return whole


def _check(given: _Inputs[Tensor]) -> None:
    check_gates(given.kind, given.gates, given.initial)
    if strays := {each.device for each in given.trained} - {given.gates.device}:
        raise ValueError(f"a recurrent parameter is on {strays.pop()}, but the operator runs on {given.gates.device}")
    rows = given.gates.shape[2] // len(given.weights)
    for weight, bias in zip(given.weights, given.biases, strict=True):
        check_shape(weight, (rows, given.initial[0].shape[-1]), "the recurrent weights")
        if weight.dtype is not given.gates.dtype:
            raise TypeError(f"the gates are {given.gates.dtype}, but the recurrent weights are {weight.dtype}")
        if bias.numel() != rows:
            raise ValueError(f"the recurrent bias must have shape [{rows}], got {list(bias.shape)}")
        check_bias_type(bias, weight)


def _matrix(weight: Tensor) -> Tensor:
    return weight.flatten(1) if weight.dim() > 2 else weight


@register_operator("_Layer", inputs=(4, None), outputs=(3, 5), any_device=range(4, 10))
def layer(op: Operator) -> Run:
    """all, last, ..., tape = _Layer(input_gates, initial, ..., W, b, ...[, factors][, lengths])"""
    settings = settings_of(op, _Inputs(op.args, op.definition.input).kind)

    @prepared
    def run(*inputs: Tensor) -> Steps:
        given, remaining, clock = _Inputs(op.args, inputs), None, op.clock or Clock(whole_sequence=True)
        given.weights = [_matrix(each) for each in given.weights]
        _check(given)
        for blob in op.output_blobs:
            blob.hold(None)  # Frees the last tape before this one is made.
        if given.lengths is not None:
            # A plain cell compares its lengths with GT, where one may stand for all.
            lengths = flat_lengths(given.lengths, 1 if given.lengths.numel() == 1 else given.gates.shape[1])
            remaining = left = allocate(given.gates.shape[1:2], torch.int64, op.device)
            yield lambda: left.copy_(lengths - clock.step if clock.step else lengths)
        weights = yield from _joined(given.weights)
        bias = yield from _joined([each.reshape(-1) for each in given.biases])
        work, tape = recurrent.forward(
            settings, plain(given.gates), given.initial, weights, bias, given.factors, remaining
        )
        yield from work
        states = [part for history in tape.histories for part in (history[1:], history[-1:])]
        for blob, value in zip(op.output_blobs, (*states, tape), strict=True):
            blob.hold(value)

    return run


@register_operator("_LayerGradient", inputs=(4, None), outputs=(4, None), opaque=[0])
def layer_gradient(op: Operator) -> Run:
    """The gradients of _Layer's trained inputs, from its tape, those inputs but the first, and the `given` outputs'."""
    given, count = op.args.ints("given"), 1 + (op.args.string("cell") == "lstm")

    @prepared
    def run(tape: recurrent.Tape, *rest: Tensor) -> Steps:
        arriving = {position: plain(grad) for position, grad in zip(given, rest[-len(given) :], strict=True)}
        (steps, batch, width), dtype = tape.values.h_before.shape, tape.weights.dtype
        carried = [allocate((batch, width), dtype, op.device) for _ in range(count)]
        for state, grad in enumerate(carried):
            yield step(grad.copy_, arriving[2 * state + 1][0]) if 2 * state + 1 in arriving else grad.zero_
        dgates = op.outputs[0].empty((steps, batch, len(tape.weights)), dtype)
        # As in FCGradient, a bias's gradient is a vector.
        shapes = [[x.numel()] if at > count and (at - count) % 2 else x.shape for at, x in enumerate(rest)]
        others = [output.empty(shape, dtype) for output, shape in zip(op.outputs[1:], shapes, strict=False)]
        weights, biases = [_matrix(each) for each in others[count::2]], others[count + 1 :: 2]
        above = [arriving.get(2 * state) for state in range(count)]
        yield from recurrent.backward(tape, carried, above, recurrent.Gradients(dgates, weights, biases))
        for out, grad in zip(others, carried, strict=False):
            yield step(torch.sum, grad, 0, out=out) if out.dim() == 1 else step(out.copy_, grad)

    return run


@register_gradient("_Layer")
def layer_rule(g: Gradient) -> None:
    inputs = _Inputs(g.args, g.inputs)
    given = [position for position in range(len(g.outputs) - 1) if g.output_flows[position] is not None]
    read = [g.outputs[-1], *inputs.trained[1:], *map(g.output_grad, given)]
    g.emit("_LayerGradient", read, [g.input_grad(position) for position in range(len(inputs.trained))], given=given)


@register_operator("_OnesForStates", inputs=1, outputs=1)
def ones_for_states(op: Operator) -> Run:
    """Ones in the shape of the states that go with these gates. Dropout makes `factors` of them."""
    (ones,), count = op.outputs, op.args.int("gates")
    return prepared(lambda x: [step(ones.empty((*x.shape[:-1], x.shape[-1] // count), x.dtype).fill_, 1)])


stops_gradient("_OnesForStates")
