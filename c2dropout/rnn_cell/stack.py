"""Cells stacked in layers."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from c2dropout import brew, core
from c2dropout.core import BlobReference
from c2dropout.core.building.references import BlobLike
from c2dropout.model_helper import ModelHelper
from c2dropout.rnn_cell.base import ExtraInputs, RNNCell, States, check_cell, resolved


class MultiRNNCellInitializer:
    """Makes each layer's initial states with that layer's initializer."""

    def __init__(self, cells: Iterable[RNNCell]) -> None:
        self.cells = list(cells)

    def create_states(self, model: ModelHelper) -> States:
        """All the layers' states, lowest first."""
        states: list[BlobReference] = []
        for layer, cell in enumerate(self.cells):
            with core.NameScope(f"layer_{layer}"):
                states += cell._create_states(model)
        return states


class MultiRNNCell(RNNCell):
    """Feeds each cell's output to the next. The states are those of all the cells, in order.

    Each layer in `residual_output_layers` has its input added to its output, except layer 0. So the stack's output
    is a sum over `output_connected_layers`, whose outputs are the states at `output_indices`.
    """

    def __init__(
        self, cells: Iterable[RNNCell], residual_output_layers: Iterable[int] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.cells = [check_cell(self, "each layer", cell) for cell in cells]
        if not self.cells:
            raise ValueError("MultiRNNCell needs at least one cell")
        self.residual_output_layers = list(residual_output_layers or ())
        for layer in self.residual_output_layers:
            self._check_residual(layer)
        self.initializer = self.initializer or MultiRNNCellInitializer(self.cells)
        self._starts = [0, *itertools.accumulate(len(cell.get_state_names()) for cell in self.cells)]
        self.output_connected_layers = list(self._output_layers())
        self.output_indices = [self._starts[n] + self.cells[n].get_output_state_index() for n in self._output_layers()]

    def _check_residual(self, layer: int) -> None:
        if layer not in range(len(self.cells)):
            raise ValueError(
                f"MultiRNNCell: residual_output_layers must be from 0 to {len(self.cells) - 1}, got {layer!r}"
            )
        try:
            below, own = self.cells[max(layer - 1, 0)].get_output_dim(), self.cells[layer].get_output_dim()
        except NotImplementedError:
            return
        if below != own:
            raise ValueError(f"MultiRNNCell: residual layer {layer} has width {own}, but its input has width {below}")

    def layer_scoper(self, layer_id: int) -> Callable[[str], str]:
        """A function that puts a name under this layer's."""
        return lambda name: f"{self.name}/layer_{layer_id}/{name}"  # Saved nets spell a missing name "None".

    def get_state_names(self) -> Sequence[str]:
        names = (cell.get_state_names() for cell in self.cells)
        return [self.layer_scoper(layer)(name) for layer, own in enumerate(names) for name in own]

    def get_output_state_index(self) -> int:
        return self._starts[-2] + self.cells[-1].get_output_state_index()

    def get_output_dim(self) -> int:
        return self.cells[-1].get_output_dim()

    def prepare_input(self, model: ModelHelper, input_blob: BlobLike) -> BlobLike:
        sequence = resolved(input_blob)
        with self._name_scope():
            return resolved(self.cells[0].prepare_input(model, sequence))

    def _apply(
        self,
        model: ModelHelper,
        input_t: BlobLike,
        seq_lengths: BlobLike | None,
        states: Sequence[BlobLike],
        timestep: BlobLike,
        extra_inputs: ExtraInputs | None = None,
    ) -> States:
        below, lengths, previous, step_index, extras = self._rectify_apply_inputs(
            input_t, seq_lengths, states, timestep, extra_inputs
        )
        new: list[BlobReference] = []
        for layer, cell in enumerate(self.cells):
            with self._name_scope(), core.NameScope(f"layer_{layer}"):
                prepared = cell.prepare_input(model, below) if layer else below
                made = cell._apply(model, prepared, lengths, self._of_layer(previous, layer), step_index, extras)
                own = cell._checked_states(made, "states from a step")
                new += own
                extras = None
                if layer + 1 < len(self.cells):
                    output = cell._prepare_output(model, own)
                    if self._is_residual(layer):
                        output = brew.sum(model, [output, below], self.scope(f"residual_output_{layer}"))
                    below = output
        return new

    def _prepare_output(self, model: ModelHelper, states: States) -> BlobReference:
        terms = [self.cells[n]._prepare_output(model, self._of_layer(states, n)) for n in self._output_layers()]
        return self._add_up(model, terms, "residual_output")

    def _prepare_output_sequence(self, model: ModelHelper, state_outputs: States) -> BlobReference:
        terms = [
            self.cells[n]._prepare_output_sequence(model, self._of_layer(state_outputs, n, blobs_per_state=2))
            for n in self._output_layers()
        ]
        return self._add_up(model, terms, "residual_output_sequence")

    def _leaf_cells(self) -> list[RNNCell]:
        return [leaf for cell in self.cells for leaf in cell._leaf_cells()]

    def _is_residual(self, layer: int) -> bool:
        return layer > 0 and layer in self.residual_output_layers

    def _output_layers(self) -> range:
        """The top layer, and those that an unbroken chain of residual connections adds to it."""
        lowest = len(self.cells) - 1
        while self._is_residual(lowest):
            lowest -= 1
        return range(lowest, len(self.cells))

    def _of_layer(self, blobs: States, layer: int, blobs_per_state: int = 1) -> States:
        return blobs[blobs_per_state * self._starts[layer] : blobs_per_state * self._starts[layer + 1]]

    def _add_up(self, model: ModelHelper, terms: States, name: str) -> BlobReference:
        return terms[0] if len(terms) == 1 else resolved(brew.sum(model, terms, self.scope(name)))
