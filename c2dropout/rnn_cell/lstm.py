"""The long short-term memory."""

from collections.abc import Sequence
from typing import Any

from c2dropout import brew
from c2dropout.core import BlobReference
from c2dropout.initializers import ExternalInitializer, Initializer
from c2dropout.model_helper import ModelHelper
from c2dropout.rnn_cell.base import ExtraInputs, StateInitializer, States, check_size
from c2dropout.rnn_cell.gated import GatedCell


class LSTMInitializer:
    """Makes the initial states parameters. They start as zeros, and each serves the whole batch."""

    def __init__(self, hidden_size: int) -> None:
        self.hidden_size = check_size(self, "hidden_size", hidden_size)

    def create_states(self, model: ModelHelper) -> States:
        """Adds the parameters, and returns the hidden state and the cell."""
        zeros = Initializer("ConstantFill", value=0.0) if model.init_params else ExternalInitializer()
        return [model.create_param(f"initial_{state}_state", [self.hidden_size], zeros) for state in ("hidden", "cell")]


class LSTMCell(GatedCell):
    """An LSTM, with its gates in the order input, forget, output, candidate. Its states are hidden and cell.

    With `memory_optimization`, the gates are computed again for the backward pass instead of being saved.
    """

    _gate_count = 4

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float,
        memory_optimization: bool,
        drop_states: bool = False,
        initializer: StateInitializer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, forget_bias, memory_optimization, drop_states, **kwargs)
        self.initializer = initializer or LSTMInitializer(hidden_size)

    def get_state_names_override(self) -> Sequence[str]:
        return ["hidden_t", "cell_t"]

    def get_input_params(self) -> dict[str, str]:
        """The names of the input's "weights" and "biases"."""
        return self._parameter_names("i2h")

    def get_recurrent_params(self) -> dict[str, str]:
        """The names of the hidden state's "weights" and "biases"."""
        return self._parameter_names("gates_t")

    def _parameter_names(self, layer: str) -> dict[str, str]:
        return {"weights": self.scope(f"{layer}_w"), "biases": self.scope(f"{layer}_b")}

    def apply_override(
        self,
        model: ModelHelper,
        input_t: BlobReference,
        seq_lengths: BlobReference | None,
        states: States,
        timestep: BlobReference,
        extra_inputs: ExtraInputs | None = None,
    ) -> States:
        hidden, cell = states
        recurrent, width = self.recurrent_input(model, hidden), self.hidden_size
        if extras := list(extra_inputs or ()):
            parts = [recurrent, *(blob for blob, _ in extras)]
            recurrent = brew.concat(model, parts, "gates_concatenated_input_t", axis=2)
            width += sum(size for _, size in extras)
        gates = self._add_gates(model, recurrent, width, input_t)
        if self.memory_optimization:
            self.recompute_blobs = [gates]
        outputs = ["hidden_state", "cell_state"]
        return self._add_unit(model, "LSTMUnit", [hidden, cell, gates], seq_lengths, timestep, outputs)
