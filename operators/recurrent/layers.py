"""A whole recurrent layer as one operator. It is internal, and appears only in the nets that rewriting.py writes."""

from collections.abc import Sequence
from typing import Generic, TypeVar, cast

import torch
from torch import Tensor

from c2dropout.core import (
    Arguments,
    Gradient,
    Operator,
    Output,
    Run,
    register_gradient,
    register_operator,
    stops_gradient,
)
from c2dropout.core.runtime.blobs import Blob
from c2dropout.core.runtime.prepared import prepared, step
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


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)) if len(parts) > 1 else plain(parts[0])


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

    def run(*inputs: Tensor) -> None:
        given, lengths = _Inputs(op.args, inputs), None
        given.weights = [_matrix(each) for each in given.weights]
        _check(given)
        batch, first = given.gates.shape[1], op.clock.step if op.clock else 0
        if given.lengths is not None:
            # A plain cell compares its lengths with GT, where one may stand for all.
            every = given.lengths.reshape(1).expand(batch) if given.lengths.numel() == 1 else given.lengths
            lengths = flat_lengths(every, batch).to(given.gates.device, torch.int64) - first
        op.outputs[-1].set(None)  # Frees the last run's tape before this one's is made.
        weights, bias = _joined(given.weights), _joined([each.reshape(-1) for each in given.biases])
        operands = plain(given.gates), given.initial, weights, bias, given.factors, lengths
        histories, tape = recurrent.forward(settings, *operands)
        for blob, value in zip(op.output_blobs, (part for h in histories for part in (h[1:], h[-1:])), strict=False):
            blob.hold(value)
        op.outputs[-1].set(tape)

    return run


@register_operator("_LayerGradient", inputs=(3, None), outputs=(4, None), opaque=[0])
def layer_gradient(op: Operator) -> Run:
    """The gradients of _Layer's trained inputs, from its tape, its initial states, and those of the `given` outputs."""
    given = op.args.ints("given")
    count = op.input_count - 1 - len(given)
    dweights, dbias = (Output(Blob("all gates"), op.device) for _ in range(2))

    def run(tape: recurrent.Tape, *rest: Tensor) -> None:
        arriving = {position: plain(grad) for position, grad in zip(given, rest[count:], strict=True)}
        (steps, batch, width), weights = tape.values.h_before.shape, tape.weights
        lasts = [arriving.get(2 * state + 1) for state in range(count)]
        carried = [weights.new_zeros(batch, width) if last is None else last[0].clone() for last in lasts]
        dgates = op.outputs[0].empty((steps, batch, len(weights)), weights.dtype)
        results = recurrent.Gradients(dgates, dweights.like(weights), dbias.empty(weights.shape[:1], weights.dtype))
        recurrent.backward(tape, carried, [arriving.get(2 * state) for state in range(count)], results)
        for output, grad, initial in zip(op.outputs[1:], carried, rest, strict=False):
            output.copy(grad.unsqueeze(0).sum_to_size(initial.shape))
        parameters = op.output_blobs[1 + count :]
        for blobs, whole in ((parameters[::2], results.weights), (parameters[1::2], results.bias)):
            for blob, part in zip(blobs, whole.tensor_split(len(blobs)), strict=True):
                blob.hold(part)

    return run


@register_gradient("_Layer")
def layer_rule(g: Gradient) -> None:
    inputs = _Inputs(g.args, g.inputs)
    given = [position for position in range(len(g.outputs) - 1) if g.output_flows[position] is not None]
    read = [g.outputs[-1], *inputs.initial, *map(g.output_grad, given)]
    g.emit("_LayerGradient", read, [g.input_grad(position) for position in range(len(inputs.trained))], given=given)


@register_operator("_OnesForStates", inputs=1, outputs=1)
def ones_for_states(op: Operator) -> Run:
    """Ones in the shape of the states that go with these gates. Dropout makes `factors` of them."""
    (ones,), count = op.outputs, op.args.int("gates")
    return prepared(lambda x: [step(ones.empty((*x.shape[:-1], x.shape[-1] // count), x.dtype).fill_, 1)])


stops_gradient("_OnesForStates")
