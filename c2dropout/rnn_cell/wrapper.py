"""The base of the cells that change one thing about another cell."""

from collections.abc import Sequence
from typing import Any

from c2dropout.core import BlobReference
from c2dropout.core.building.references import BlobLike
from c2dropout.model_helper import ModelHelper
from c2dropout.rnn_cell.base import ExtraInputs, RNNCell, States, check_cell


class WrapperCell(RNNCell):
    """Acts as the cell within it. Its own name is in no parameter's name, so wrapping keeps checkpoints valid."""

    def __init__(self, cell: RNNCell, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._inner = check_cell(self, "the wrapped cell", cell)

    def get_state_names(self) -> Sequence[str]:
        return self._inner.get_state_names()

    def get_output_state_index(self) -> int:
        return self._inner.get_output_state_index()

    def get_output_dim(self) -> int:
        return self._inner.get_output_dim()

    def prepare_input(self, model: ModelHelper, input_blob: BlobLike) -> BlobLike:
        return self._inner.prepare_input(model, input_blob)

    def _apply(
        self,
        model: ModelHelper,
        input_t: BlobLike,
        seq_lengths: BlobLike | None,
        states: Sequence[BlobLike],
        timestep: BlobLike,
        extra_inputs: ExtraInputs | None = None,
    ) -> States:
        return self._inner._apply(model, input_t, seq_lengths, states, timestep, extra_inputs)

    def _prepare_output(self, model: ModelHelper, states: States) -> BlobReference:
        return self._inner._prepare_output(model, states)

    def _prepare_output_sequence(self, model: ModelHelper, state_outputs: States) -> BlobReference:
        return self._inner._prepare_output_sequence(model, state_outputs)

    def _leaves(self) -> list[RNNCell]:
        return self._inner._leaves()

    def _create_states(self, model: ModelHelper) -> States:
        return self._inner._create_states(model) if self.initializer is None else super()._create_states(model)
