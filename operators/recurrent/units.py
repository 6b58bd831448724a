"""LSTMUnit and GRUUnit, which are one step after its matrix products, and a whole LSTM layer for RecurrentNetwork."""

import torch
from torch import Tensor

from c2dropout._torch import aten
from c2dropout.core import Gradient, Operator, Output, Run, register_gradient, register_operator, stops_gradient
from c2dropout.core.runtime.blobs import Blob
from c2dropout.kernels.layers import lstm
from c2dropout.operators.common import as_scalar, check_alike, check_integers, check_same_type, check_shape, gradient_of

_ARGUMENTS = {
    "forget_bias": "Added to an LSTM's forget gate (0). A GRU has no such gate",
    "drop_states": "A sequence that has ended gets zeros, and does not keep its last state",
    "sequence_lengths": "There is an input with each sequence's length (1)",
}


def _check_input_count(op: Operator, without_lengths: int) -> None:
    """A recurrent unit, or its gradient, has one more input if it has sequence lengths."""
    has_lengths = op.args.bool("sequence_lengths", True)
    if op.input_count != (count := without_lengths + has_lengths):
        raise ValueError(f"takes {count} inputs with sequence_lengths={int(has_lengths)}, got {op.input_count}")


def _new_tape(op: Operator, gates: Tensor, h: Tensor, c: Tensor, lengths: Tensor | None, step: int) -> lstm.Tape:
    """Takes over `gates`, and adds the forget bias to it. The initial states may be broadcast."""
    count, batch, width = len(gates), gates.shape[1], gates.shape[2] // 4
    if bias := op.args.float("forget_bias", 0.0):
        gates[..., width : 2 * width] += bias
    states = [gates.new_empty((count + 1, batch, width)) for _ in range(2)]
    for sequence, initial in zip(states, (h, c), strict=True):
        if initial.dtype is not gates.dtype:
            raise TypeError(f"the gates are {gates.dtype}, but a state is {initial.dtype}")
        sequence[:1] = initial
    if lengths is not None:
        check_integers(lengths, "the sequence lengths")
        if lengths.numel() != batch:
            raise ValueError(f"there must be one length for each of {batch} sequences, got shape {list(lengths.shape)}")
        lengths = lengths.reshape(batch).to(gates.device, torch.int64).contiguous()
    return lstm.Tape(gates, states[0], states[1], lengths, step, op.args.bool("drop_states", False))


def _check_gates(gates: Tensor, *states: Tensor) -> None:
    for state in states:
        if gates.dim() != 3 or state.dim() == 0 or gates.shape[2] != 4 * state.shape[-1]:
            raise ValueError(
                f"the gates must have shape [steps, batch, 4 * width], got {list(gates.shape)} "
                f"for a state of shape {list(state.shape)}"
            )


def _one_step(op: Operator, h: Tensor, c: Tensor, gates: Tensor, *rest: Tensor) -> lstm.Tape:
    *lengths, timestep = rest
    _check_gates(gates, h, c)
    for state in (h, c):
        check_shape(state, (1, gates.shape[1], gates.shape[2] // 4), "a state")
    check_shape(gates, (1, *gates.shape[1:]), "the gates")
    check_integers(timestep, "the timestep")
    step = int(as_scalar(timestep, "the timestep")) if lengths and not timestep.is_meta else 0
    tape = _new_tape(op, gates.clone(memory_format=torch.contiguous_format), h, c, next(iter(lengths), None), step)
    lstm.forward(tape, None)
    return tape


@register_operator("LSTMUnit", inputs=(4, 5), outputs=2, arguments=_ARGUMENTS, any_device=(3, 4))
def lstm_unit(op: Operator) -> Run:
    """h, c = LSTMUnit(h_before, c_before, gates[, lengths], timestep), with the gates in the order i, f, o, g."""
    _check_input_count(op, 4)

    def run(*inputs: Tensor) -> None:
        tape = _one_step(op, *inputs)
        op.outputs[0].copy(tape.h[1:])
        op.outputs[1].copy(tape.c[1:])

    return run


@gradient_of("LSTMUnit", "X, Y, dY -> dX0, dX1, dX2", inputs=(8, 9), outputs=3, any_device=(3, 4))
def lstm_unit_gradient(op: Operator) -> Run:
    """dh_before, dc_before, dgates = LSTMUnitGradient(LSTMUnit's inputs, h, c, dh, dc)"""
    _check_input_count(op, 8)

    def run(*inputs: Tensor) -> None:
        tape, (dh, dc) = _one_step(op, *inputs[:-4]), inputs[-2:]
        check_alike((inputs[0], dh, dc), "a state and its gradients")
        carried = op.outputs[0].copy(dh)[0], op.outputs[1].copy(dc)[0]
        lstm.backward(tape, lstm.LstmGradients(op.outputs[2].like(tape.gates), *carried, None, None), None)

    return run


# Names that start with an underscore are internal. These appear only in the nets that recurrent/layerwise.py writes.


@register_operator("_LSTMLayer", inputs=(5, 7), outputs=5, any_device=(5, 6))
def lstm_layer(op: Operator) -> Run:
    """h_all, h_last, c_all, c_last, tape = _LSTMLayer(input_gates, h0, c0, W, b[, factors][, lengths])"""
    has_factors, has_lengths = op.args.bool("has_factors"), op.args.bool("sequence_lengths", True)

    gates_scratch = Output(Blob("scratch"), op.device)

    def run(given: Tensor, h: Tensor, c: Tensor, weight: Tensor, bias: Tensor, *rest: Tensor) -> None:
        _check_gates(given, h, c)
        check_shape(weight, (given.shape[2], h.shape[-1]), "the recurrent weights")
        if weight.dtype is not given.dtype:
            raise TypeError(f"the gates are {given.dtype}, but the recurrent weights are {weight.dtype}")
        bias = bias.reshape(-1)
        check_shape(bias, given.shape[2:], "the recurrent bias")
        gates = gates_scratch.like(given)
        step = op.clock.step if op.clock else 0
        lengths = rest[-1] if has_lengths else None
        if lengths is not None and lengths.is_cpu and (lengths >= step + len(given)).all():
            lengths = None
        tape = _new_tape(op, torch.add(given, bias, out=gates), h, c, lengths, step)
        lstm.forward(tape, weight, rest[0] if has_factors else None)
        for output, value in zip(op.outputs, (tape.h[1:], tape.h[-1:], tape.c[1:], tape.c[-1:]), strict=False):
            output.share(value)
        op.outputs[4].set(tape)

    return run


@register_operator("_LSTMLayerGradient", inputs=(5, None), outputs=5, opaque=[0])
def lstm_layer_gradient(op: Operator) -> Run:
    """Five gradients for _LSTMLayer, from (tape, h0, c0, W[, factors]) and those of the `given` outputs."""
    has_factors, given = op.args.bool("has_factors"), op.args.ints("given")
    dgates, dh0, dc0, dweight, dbias = op.outputs

    def run(tape: lstm.Tape, h0: Tensor, c0: Tensor, weight: Tensor, *rest: Tensor) -> None:
        factors = rest[0] if has_factors else None
        above = {position: grad.contiguous() for position, grad in zip(given, rest[has_factors:], strict=True)}
        dh, dc = (above[last][0].clone() if last in above else torch.zeros_like(tape.h[0]) for last in (1, 3))
        grads = lstm.LstmGradients(dgates.like(tape.gates), dh, dc, above.get(0), above.get(2))
        lstm.backward(tape, grads, weight, factors)
        rows, inputs = grads.gates.flatten(0, 1), tape.h[:-1] if factors is None else tape.h[:-1] * factors
        torch.mm(rows.t(), inputs.flatten(0, 1), out=dweight.like(weight))
        torch.sum(rows, 0, out=dbias.empty(weight.shape[:1], weight.dtype))
        dh0.copy(dh.unsqueeze(0).sum_to_size(h0.shape))
        dc0.copy(dc.unsqueeze(0).sum_to_size(c0.shape))

    return run


@register_gradient("_LSTMLayer")
def lstm_layer_rule(g: Gradient) -> None:
    given = [position for position in range(4) if g.output_flows[position] is not None]
    factors = g.inputs[5:6] if g.args.bool("has_factors") else []
    inputs = [g.outputs[4], *g.inputs[1:4], *factors, *map(g.output_grad, given)]
    g.emit("_LSTMLayerGradient", inputs, [g.input_grad(position) for position in range(5)], given=given)


@register_operator("_OnesForStates", inputs=1, outputs=1)
def ones_for_states(op: Operator) -> Run:
    """Ones in the shape of the states that go with these gates. Dropout makes `factors` of them."""
    return lambda gates: op.outputs[0].empty((*gates.shape[:-1], gates.shape[-1] // 4), gates.dtype).fill_(1)


stops_gradient("_OnesForStates")


def _gru_activations(previous: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """The update gate and the candidate state. The first third of the gates is the reset gate, already applied."""
    if previous.dim() != 3 or previous.shape[0] != 1:
        raise ValueError(f"the previous state must have shape [1, batch, width], got {list(previous.shape)}")
    _, batch, width = previous.shape
    check_shape(gates, (1, batch, 3 * width), "the gates")
    check_same_type(previous, gates, "the state and the gates")
    _, update, candidate = gates.tensor_split(3, 2)
    return update.sigmoid(), candidate.tanh()


def _running(previous: Tensor, lengths: Tensor, timestep: Tensor) -> Tensor:
    """A column that is true for the sequences that have not ended."""
    check_integers(lengths, "the sequence lengths")
    check_shape(lengths, previous.shape[1:2], "the sequence lengths")
    if lengths.device != previous.device:
        raise ValueError(f"the sequence lengths are on {lengths.device}, but the operator runs on {previous.device}")
    check_integers(timestep, "the timestep")
    step = as_scalar(timestep, "the timestep")
    return (lengths > (int(step) if step.is_cpu else step)).unsqueeze(1)


@register_operator("GRUUnit", inputs=(3, 4), outputs=1, arguments=_ARGUMENTS, any_device=[2, 3])
def gru_unit(op: Operator) -> Run:
    """state = GRUUnit(previous, gates[, lengths], timestep)"""
    (state,) = op.outputs
    _check_input_count(op, 3)
    drop_states = op.args.bool("drop_states", False)

    def run(previous: Tensor, gates: Tensor, *timing: Tensor) -> None:
        update, candidate = _gru_activations(previous, gates)
        out = torch.lerp(candidate, previous, update, out=state.like(previous))
        if len(timing) == 2:
            torch.where(_running(previous, *timing), out, out.new_zeros(()) if drop_states else previous, out=out)

    return run


@gradient_of("GRUUnit", "X, Y, dY -> dX0, dX1", inputs=(5, 6), outputs=2, any_device=[2, 3])
def gru_unit_gradient(op: Operator) -> Run:
    """dprevious, dgates = GRUUnitGradient(previous, gates[, lengths], timestep, state, dstate)"""
    previous_output, gates_output = op.outputs
    _check_input_count(op, 5)
    drop_states = op.args.bool("drop_states", False)

    def run(previous: Tensor, gates: Tensor, *rest: Tensor) -> None:
        *timing, _, grad = rest
        update, candidate = _gru_activations(previous, gates)
        check_alike((previous, grad), "the state and its gradient")
        dprevious = torch.mul(grad, update, out=previous_output.like(previous))
        dgates = gates_output.like(gates)
        dreset, dupdate, dcandidate = dgates.tensor_split(3, 2)
        dreset.zero_()
        aten.sigmoid_backward.grad_input(grad * (previous - candidate), update, grad_input=dupdate)
        aten.tanh_backward.grad_input(grad - dprevious, candidate, grad_input=dcandidate)
        if len(timing) == 2:
            running, zero = _running(previous, *timing), grad.new_zeros(())
            torch.where(running, dprevious, zero if drop_states else grad, out=dprevious)
            torch.where(running, dgates, zero, out=dgates)

    return run
