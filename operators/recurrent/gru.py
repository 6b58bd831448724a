"""GRUUnit: the elementwise part of one time step of a GRU."""

import torch
from torch import Tensor

from c2dropout._torch import aten
from c2dropout.core import Gradient, Operator, register_gradient, register_operator
from c2dropout.core.registry import Run
from c2dropout.operators.common import as_scalar, check_alike, check_integers, check_shape, check_unit_inputs

# GRUCell passes forget_bias, but a GRU has no gate that it would apply to.
_ARGUMENTS = ("drop_states", "sequence_lengths", "forget_bias")


def _activations(previous: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """The update gate and the candidate state. The first third of the gates is the reset gate, already applied."""
    if previous.dim() != 3 or previous.shape[0] != 1:
        raise ValueError(f"the previous state must have shape [1, batch, width], got {list(previous.shape)}")
    _, batch, width = previous.shape
    check_shape(gates, (1, batch, 3 * width), "the gates")
    if gates.dtype is not previous.dtype:
        raise TypeError(f"the state and the gates must have one type, got {previous.dtype} and {gates.dtype}")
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
    """state = GRUUnit(previous, gates[, lengths], timestep)

    A sequence that has ended keeps its previous state, or with `drop_states` gets zeros.
    """
    (state,) = op.outputs
    check_unit_inputs(op, 3)
    drop_states = op.args.bool("drop_states", False)

    def run(previous: Tensor, gates: Tensor, *timing: Tensor) -> None:
        update, candidate = _activations(previous, gates)
        out = torch.lerp(candidate, previous, update, out=state.like(previous))
        if len(timing) == 2:
            torch.where(_running(previous, *timing), out, out.new_zeros(()) if drop_states else previous, out=out)

    return run


@register_operator("GRUUnitGradient", inputs=(5, 6), outputs=2, arguments=_ARGUMENTS, any_device=[2, 3])
def gru_unit_gradient(op: Operator) -> Run:
    """dprevious, dgates = GRUUnitGradient(previous, gates[, lengths], timestep, state, dstate)"""
    previous_output, gates_output = op.outputs
    check_unit_inputs(op, 5)
    drop_states = op.args.bool("drop_states", False)

    def run(previous: Tensor, gates: Tensor, *rest: Tensor) -> None:
        *timing, _, slope = rest
        update, candidate = _activations(previous, gates)
        check_alike((previous, slope), "the state and its gradient")
        dprevious = torch.mul(slope, update, out=previous_output.like(previous))
        dgates = gates_output.like(gates)
        dreset, dupdate, dcandidate = dgates.tensor_split(3, 2)
        dreset.zero_()
        aten.sigmoid_backward.grad_input(slope * (previous - candidate), update, grad_input=dupdate)
        aten.tanh_backward.grad_input(slope - dprevious, candidate, grad_input=dcandidate)
        if len(timing) == 2:
            running, zero = _running(previous, *timing), slope.new_zeros(())
            torch.where(running, dprevious, zero if drop_states else slope, out=dprevious)
            torch.where(running, dgates, zero, out=dgates)

    return run


@register_gradient("GRUUnit")
def gru_unit_rule(g: Gradient) -> None:
    g.emit("GRUUnitGradient", [*g.inputs, g.outputs[0], g.output_grad()], [g.input_grad(0), g.input_grad(1)])
