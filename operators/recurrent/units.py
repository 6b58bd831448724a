"""LSTMUnit and GRUUnit, which are one time step after its matrix products."""

from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from c2dropout.core import Operator, Run, register_operator
from c2dropout.core.runtime.blobs import allocate
from c2dropout.core.runtime.prepared import Step, Steps, prepared, step
from c2dropout.kernels.backends.jobs import CellKind
from c2dropout.kernels.layers.cells import GATES, Settings, Values, cell
from c2dropout.operators.common import as_scalar, check_alike, check_floating, check_integers, check_shape, gradient_of

_ARGUMENTS = {
    "forget_bias": "Added to an LSTM's forget gate (0). A GRU has no such gate",
    "drop_states": "A sequence that has ended gets zeros, and does not keep its last state",
    "sequence_lengths": "There is an input with each sequence's length (1)",
}


def settings_of(op: Operator, kind: CellKind) -> Settings:
    return Settings(kind, op.args.float("forget_bias", 0.0), op.args.bool("drop_states", False))


def plain(tensor: Tensor) -> Tensor:
    """The tensor as a cell's kernel takes it. For a blob that an operator wrote, that is the tensor itself."""
    return tensor.resolve_neg().contiguous()


def check_gates(kind: CellKind, gates: Tensor, states: Sequence[Tensor]) -> None:
    for state in states:
        if gates.dim() != 3 or state.dim() == 0 or gates.shape[2] != GATES[kind] * state.shape[-1]:
            raise ValueError(
                f"the gates must have shape [steps, batch, {GATES[kind]} * width], got {list(gates.shape)} "
                f"for a state of shape {list(state.shape)}"
            )
        if state.dtype is not gates.dtype:
            raise TypeError(f"the gates are {gates.dtype}, but a state is {state.dtype}")
    if kind != "relu":
        check_floating(gates, "the gates")


def flat_lengths(lengths: Tensor, batch: int) -> Tensor:
    check_integers(lengths, "the sequence lengths")
    if lengths.numel() != batch:
        raise ValueError(f"there must be one length for each of {batch} sequences, got shape {list(lengths.shape)}")
    return lengths.reshape(batch)


class _Unit:
    """Its inputs start with the states, the gates, the lengths if it has those, and the timestep."""

    def __init__(self, op: Operator, kind: CellKind, is_gradient: bool) -> None:
        self._op, self._settings = op, settings_of(op, kind)._replace(carries=False)
        self._states, has_lengths = 1 + (kind == "lstm"), op.args.bool("sequence_lengths", True)
        self._count = self._states + 2 + has_lengths
        if op.input_count != (count := self._count + 2 * self._states * is_gradient):
            raise ValueError(f"takes {count} inputs with sequence_lengths={int(has_lengths)}, got {op.input_count}")

    def _read(self, inputs: Sequence[Tensor]) -> Generator[Step, None, Values]:
        states, (gates, *lengths, timestep) = inputs[: self._states], inputs[self._states : self._count]
        check_gates(self._settings.kind, gates, states)
        check_shape(gates, (1, *gates.shape[1:]), "the gates")
        for state in states:
            check_shape(state, (1, gates.shape[1], state.shape[-1]), "a state")
        check_integers(timestep, "the timestep")
        remaining = None
        if lengths:
            given, timestep = flat_lengths(lengths[0], gates.shape[1]), as_scalar(timestep, "the timestep")
            remaining = left = allocate(given.shape, torch.int64, gates.device)
            if given.device != left.device:
                yield lambda: left.copy_(given).sub_(timestep)
            else:
                yield step(torch.sub, given, timestep, out=left)
        c_before = plain(states[1]) if len(states) > 1 else None
        return Values(plain(states[0]), c_before=c_before, input=plain(gates), lengths=remaining)

    def forward(self, *inputs: Tensor) -> Steps:
        values = yield from self._read(inputs)
        results = {name: output.like(inputs[0]) for name, output in zip("hc", self._op.outputs, strict=False)}
        yield step(cell(self._settings, values._replace(**results)), 0)

    def backward(self, *inputs: Tensor) -> Steps:
        """The forward operator did not keep its activated gates, so they are worked out again."""
        values = yield from self._read(inputs)
        state, gates, arriving = inputs[0], inputs[self._states], inputs[-self._states :]
        check_alike((state, *arriving), "a state and its gradients")
        likes = {"gates": gates, **dict.fromkeys("hc"[: self._states], state)}
        values = values._replace(**{name: allocate(x.shape, x.dtype, x.device) for name, x in likes.items()})
        yield step(cell(self._settings, values), 0)
        gradients = {"dgates": self._op.outputs[-1].like(gates)}
        for name, grad, output in zip("hc", arriving, self._op.outputs, strict=False):
            gradients |= {f"d{name}_above": plain(grad), f"d{name}": output.like(state)[0]}
        yield step(cell(self._settings, values._replace(**gradients)), 0)


@register_operator("LSTMUnit", inputs=(4, 5), outputs=2, arguments=_ARGUMENTS, any_device=(3, 4))
def lstm_unit(op: Operator) -> Run:
    """h, c = LSTMUnit(h_before, c_before, gates[, lengths], timestep), with the gates in the order i, f, o, g."""
    return prepared(_Unit(op, "lstm", is_gradient=False).forward)


@gradient_of("LSTMUnit", "X, Y, dY -> dX0, dX1, dX2", inputs=(8, 9), outputs=3, any_device=(3, 4))
def lstm_unit_gradient(op: Operator) -> Run:
    """dh_before, dc_before, dgates = LSTMUnitGradient(LSTMUnit's inputs, h, c, dh, dc)"""
    return prepared(_Unit(op, "lstm", is_gradient=True).backward)


@register_operator("GRUUnit", inputs=(3, 4), outputs=1, arguments=_ARGUMENTS, any_device=[2, 3])
def gru_unit(op: Operator) -> Run:
    """state = GRUUnit(previous, gates[, lengths], timestep)"""
    return prepared(_Unit(op, "gru", is_gradient=False).forward)


@gradient_of("GRUUnit", "X, Y, dY -> dX0, dX1", inputs=(5, 6), outputs=2, any_device=[2, 3])
def gru_unit_gradient(op: Operator) -> Run:
    """dprevious, dgates = GRUUnitGradient(previous, gates[, lengths], timestep, state, dstate)"""
    return prepared(_Unit(op, "gru", is_gradient=True).backward)
