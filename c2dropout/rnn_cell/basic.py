"""The plain recurrent layer."""

from typing import Any

from c2dropout.core import BlobReference
from c2dropout.model_helper import ModelHelper
from c2dropout.rnn_cell.base import ExtraInputs, StateInitializer, States
from c2dropout.rnn_cell.gated import GatedCell

_ACTIVATIONS = {"relu": "Relu", "tanh": "Tanh"}


class BasicRNNCell(GatedCell):
    """hidden = activation(W input + U previous + biases). It has no use for `forget_bias` or `memory_optimization`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float,
        memory_optimization: bool,
        drop_states: bool = False,
        initializer: StateInitializer | None = None,
        activation: str | None = None,
        **kwargs: Any,
    ) -> None:
        if activation not in _ACTIVATIONS:
            raise ValueError(f'BasicRNNCell: activation must be "relu" or "tanh", got {activation!r}')
        kwargs["initializer"] = initializer
        super().__init__(input_size, hidden_size, forget_bias, memory_optimization, drop_states, **kwargs)
        self.activation = str(activation)

    def apply_override(
        self,
        model: ModelHelper,
        input_t: BlobReference,
        seq_lengths: BlobReference | None,
        states: States,
        timestep: BlobReference,
        extra_inputs: ExtraInputs | None = None,
    ) -> States:
        net, (previous,) = model.net, states
        gates = self._add_gates(model, self.recurrent_input(model, previous), self.hidden_size, input_t)
        activate = getattr(net, _ACTIVATIONS[self.activation])
        if seq_lengths is None:
            return (activate(gates, "hidden_t"),)

        # The activation's gradient needs its output, so nothing may overwrite that.
        hidden = activate(gates, "hidden_t" if self.drop_states else "hidden_unmasked")
        clock = net.CopyFromCPUInput(timestep, "timestep_gpu")

        def rows_where(comparison: str, name: str, state: BlobReference) -> Any:
            chosen = getattr(net, comparison)([seq_lengths, clock], f"{name}_b", broadcast=1)
            factors = net.Cast(chosen, name, to="float")
            return net.Mul([state, net.StopGradient(factors, factors)], f"hidden_{name}", broadcast=1, axis=1)

        running = rows_where("GT", "valid", hidden)
        if self.drop_states:
            return (running,)
        return (net.Add([running, rows_where("LE", "invalid", previous)], "hidden_t"),)
