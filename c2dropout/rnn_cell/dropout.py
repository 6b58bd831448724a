"""Dropout on a cell's output, and on the state that its gates read."""

import numbers
from collections.abc import Sequence
from typing import Any

from c2dropout import brew
from c2dropout.core import BlobReference
from c2dropout.core.building.net import as_net_definition
from c2dropout.core.building.references import BlobLike
from c2dropout.model_helper import ModelHelper
from c2dropout.rnn_cell.base import ExtraInputs, RNNCell, StateFilter, States, WrapperCell, resolved
from c2dropout.rnn_cell.unrolled import UnrolledStep


class DropoutCell(WrapperCell):
    """Applies dropout to another cell's output. The states that pass from step to step are never dropped.

    Args:
        dropout_ratio: The chance that an element of `internal_cell`'s output is dropped. None or 0 adds no operator.
        state_dropout_ratio: The same for the previous hidden state, where the gates read it.
        is_test: False to train, True to predict.
        use_cudnn: Names the CUDNN engine in place of DEFAULT, whatever any arg_scope says.
        variational: Gives all the steps of a sequence one mask.
        **kwargs: RNNCell's arguments. With `forward_only`, no dropout is added.
    Raises:
        AssertionError: `is_test` is not given.
        TypeError, ValueError: A keyword is unknown, `is_test` is not a bool, or a ratio is not from 0 to 1.
    """

    def __init__(
        self,
        internal_cell: RNNCell,
        dropout_ratio: float | None = None,
        use_cudnn: bool = False,
        *,
        is_test: bool | None = None,
        variational: bool = False,
        state_dropout_ratio: float | None = None,
        **kwargs: Any,
    ) -> None:
        if unknown := [key for key in kwargs if key not in ("name", "forward_only", "initializer")]:
            raise TypeError(
                f"DropoutCell has no argument {unknown[0]}; the chances of dropping are dropout_ratio and "
                "state_dropout_ratio"
            )
        if is_test is None:
            raise AssertionError("DropoutCell needs is_test: False to train, True to predict")
        if is_test not in (False, True):
            raise TypeError(f"DropoutCell: is_test must be true or false, got {is_test!r}; build a net for each mode")
        super().__init__(internal_cell, **kwargs)
        self.dropout_ratio = _checked_ratio("dropout_ratio", dropout_ratio)
        self.state_dropout_ratio = _checked_ratio("state_dropout_ratio", state_dropout_ratio)
        self.use_cudnn = use_cudnn
        self.is_test = is_test
        self.variational = variational
        self.mask = 0  # Numbers the outputs, so that each use of the cell has its own.

    @property
    def internal_cell(self) -> RNNCell:
        return self._inner

    def _apply(
        self,
        model: ModelHelper,
        input_t: BlobLike,
        seq_lengths: BlobLike | None,
        states: Sequence[BlobLike],
        timestep: BlobLike,
        extra_inputs: ExtraInputs | None = None,
    ) -> States:
        ratio = 0.0 if self.forward_only else self.state_dropout_ratio or 0.0
        outer_filters = {leaf: leaf._state_filters for leaf in self._leaf_cells()} if ratio else {}
        waiting = set(outer_filters)

        def filter_for(leaf: RNNCell) -> StateFilter:
            def drop_state(step: ModelHelper, hidden: BlobReference) -> BlobReference:
                waiting.discard(leaf)
                return self._drop(step, hidden, step.net.NextScopedBlob("hidden_t_prev_with_dropout"), ratio)

            return drop_state

        try:
            for leaf, filters in outer_filters.items():
                leaf._state_filters = (*filters, filter_for(leaf))
            new = super()._apply(model, input_t, seq_lengths, states, timestep, extra_inputs)
        finally:
            for leaf, filters in outer_filters.items():
                leaf._state_filters = filters
        if waiting:
            raise ValueError(
                f"DropoutCell: state_dropout_ratio would do nothing for {type(waiting.pop()).__name__}, "
                "whose step never calls self.recurrent_input(model, hidden)"
            )
        return new

    def _prepare_output(self, model: ModelHelper, states: States) -> BlobReference:
        return self._apply_dropout(model, super()._prepare_output(model, states))

    def _prepare_output_sequence(self, model: ModelHelper, state_outputs: States) -> BlobReference:
        return self._apply_dropout(model, super()._prepare_output_sequence(model, state_outputs))

    def _apply_dropout(self, model: ModelHelper, output: BlobReference) -> BlobReference:
        if self.forward_only or not self.dropout_ratio:
            return output
        name = f"{output}_with_dropout_mask{self.mask}"
        self.mask += 1
        with self._name_scope():
            return self._drop(model, output, name, self.dropout_ratio)

    def _drop(self, model: ModelHelper, blob: BlobReference, name: BlobLike, ratio: float) -> BlobReference:
        settings = {"ratio": float(ratio), "is_test": bool(self.is_test)}
        step = model if self.variational and not self.is_test and isinstance(model, UnrolledStep) else None
        if step is not None and step.unused_masks:
            engine = "CUDNN" if self.use_cudnn else "DEFAULT"
            return resolved(model.net.DropoutGrad([blob, step.unused_masks.pop(0)], name, engine=engine, **settings))
        variational = 1 if self.variational else None
        dropped = brew.dropout(model, blob, name, use_cudnn=self.use_cudnn, variational=variational, **settings)
        if step is not None:
            step.masks.append(BlobReference(as_net_definition(model.net).op[-1].output[1]))
        return resolved(dropped)


def _checked_ratio(name: str, ratio: Any) -> float | None:
    if ratio is None:
        return None
    if not isinstance(ratio, numbers.Real):
        raise TypeError(f"DropoutCell: {name} must be a number or None, got {ratio!r}")
    if not 0 <= float(ratio) <= 1:
        raise ValueError(f"DropoutCell: {name} must be between 0 and 1, got {ratio}")
    return float(ratio)
