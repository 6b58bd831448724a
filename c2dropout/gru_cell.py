"""The gated recurrent unit."""

from collections.abc import Sequence
from typing import Any

from c2dropout import brew
from c2dropout.core import BlobReference
from c2dropout.model_helper import ModelHelper
from c2dropout.rnn_cell.base import ExtraInputs, States
from c2dropout.rnn_cell.functions import builder_for
from c2dropout.rnn_cell.gated import GatedCell

__all__ = ["GRU", "GRUCell"]


class GRUCell(GatedCell):
    """A GRU, with its gates in the order reset, update, output.

    The reset gate scales the previous state, or with `linear_before_reset` that state's projection, as in torch.
    `drop_states` and `kwargs` are as for LSTMCell. `forget_bias` and `memory_optimization` have no effect.
    """

    _gate_count = 3

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float,
        memory_optimization: bool,
        drop_states: bool = False,
        linear_before_reset: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, forget_bias, memory_optimization, drop_states, **kwargs)
        self.linear_before_reset = linear_before_reset

    def apply_override(
        self,
        model: ModelHelper,
        input_t: BlobReference,
        seq_lengths: BlobReference | None,
        states: Sequence[BlobReference],
        timestep: BlobReference,
        extra_inputs: ExtraInputs | None = None,
    ) -> States:
        net, (previous,) = model.net, states

        def project(blob: BlobReference, gate: str) -> Any:
            return brew.fc(model, blob, f"{gate}_gate_t", self.hidden_size, self.hidden_size, axis=2)

        parts = [f"input_t_{gate}" for gate in ("reset", "update", "output")]
        reset_input, update_input, output_input = net.Split(input_t, parts, axis=2)
        recurrent = self.recurrent_input(model, previous)
        reset, update = project(recurrent, "reset"), project(recurrent, "update")
        net.Sum([reset, reset_input], reset)
        share = net.Sigmoid(reset, "reset_gate_t_sigmoid")
        if self.linear_before_reset:
            output = net.Mul([share, project(recurrent, "output")], "output_gate_t_mul")
        else:
            output = project(net.Mul([share, recurrent], "modified_hidden_t_prev"), "output")
        net.Sum([update, update_input], update)
        output = net.Sum([output, output_input], "output_gate_t_summed")
        gates = brew.concat(model, [reset, update, output], "gates_t", axis=2)
        return self._add_unit(model, "GRUUnit", [previous, gates], seq_lengths, timestep, ["hidden_t"])


GRU = builder_for(GRUCell)
