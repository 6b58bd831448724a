"""The base of the cells whose gates are the sum of a projected input and a projected state."""

from collections.abc import Sequence
from typing import Any

from c2dropout import brew
from c2dropout.core import BlobReference
from c2dropout.core.building.references import BlobLike, as_list
from c2dropout.model_helper import ModelHelper
from c2dropout.rnn_cell.base import RNNCell, States, check_size, pinned


class GatedCell(RNNCell):
    """Past its length, a sequence keeps its last states, or with `drop_states` has zeros."""

    _gate_count = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float,
        memory_optimization: bool,
        drop_states: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.input_size = check_size(self, "input_size", input_size)
        self.hidden_size = check_size(self, "hidden_size", hidden_size)
        self.gates_size = self._gate_count * self.hidden_size
        self.forget_bias = float(forget_bias)
        self.memory_optimization = memory_optimization
        self.drop_states = drop_states

    def get_state_names_override(self) -> Sequence[str]:
        return ["hidden_t"]

    def get_output_dim(self) -> int:
        return self.hidden_size

    def prepare_input(self, model: ModelHelper, input_blob: BlobLike) -> BlobLike:
        projected = brew.fc(model, input_blob, self.scope("i2h"), self.input_size, self.gates_size, axis=2)
        return pinned(projected)

    def _add_gates(self, model: ModelHelper, recurrent: BlobReference, width: int, input_t: BlobReference) -> Any:
        gates = brew.fc(model, recurrent, "gates_t", width, self.gates_size, axis=2)
        return brew.sum(model, [gates, input_t], gates)

    def _add_unit(
        self,
        model: ModelHelper,
        kind: str,
        inputs: Sequence[BlobReference],
        seq_lengths: BlobReference | None,
        timestep: BlobReference,
        outputs: Sequence[str],
    ) -> States:
        """Adds an LSTMUnit or GRUUnit, which turns the gates into new states."""
        made = getattr(model.net, kind)(
            [*inputs, *as_list(seq_lengths), timestep],
            outputs,
            forget_bias=self.forget_bias,
            drop_states=bool(self.drop_states),
            sequence_lengths=seq_lengths is not None,
        )
        model.net.AddExternalOutput(*as_list(made))
        return tuple(map(pinned, as_list(made)))
