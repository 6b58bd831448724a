"""RNNCell: what every cell has, and how one step becomes a whole sequence."""

import contextlib
import inspect
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from c2dropout import core, recurrent
from c2dropout.core import BlobReference
from c2dropout.core.building.references import BlobLike, Blobs, as_list, full_name
from c2dropout.model_helper import ModelHelper

States = Sequence[BlobReference]
ExtraInputs = Iterable[tuple[BlobLike, int]]
"""More blobs for the gates to read, each with its width."""
StateFilter = Callable[[ModelHelper, BlobReference], BlobReference]


class StateInitializer(Protocol):
    def create_states(self, model: ModelHelper) -> States: ...


def resolved(blob: BlobLike) -> BlobReference:
    """Puts a string under the current name scope. The reference then names the same blob in any scope."""
    return blob if isinstance(blob, BlobReference) else BlobReference(full_name(blob))


def resolved_or_none(blob: BlobLike | None) -> BlobReference | None:
    return None if blob is None else resolved(blob)


def check_size(owner: object, name: str, value: Any) -> int:
    """`owner` is a cell, or the name of a function."""
    owner = owner if isinstance(owner, str) else type(owner).__name__
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{owner}: {name} must be an integer, got {value!r}")
    if int(value) < 1:
        raise ValueError(f"{owner}: {name} must be at least 1, got {value}")
    return int(value)


def check_cell(owner: object, name: str, cell: Any) -> "RNNCell":
    if not isinstance(cell, RNNCell):
        raise TypeError(f"{type(owner).__name__}: {name} must be an RNNCell, got {type(cell).__name__}")
    return cell


class RNNCell:
    """Describes one step of a recurrent layer. Sequences are [steps, batch, width], and states [1, batch, width].

    A subclass defines `apply_override` and `get_state_names_override`, whose names are put under the cell's `name`. Or
    it defines `_apply` and `get_state_names`, and calls `scope` itself. With `forward_only`, no backward step is built.
    `initializer.create_states(model)` makes the initial states when the caller gives none.
    """

    _state_filters: tuple[StateFilter, ...] = ()

    def __init__(
        self, name: str | None = None, forward_only: bool = False, initializer: StateInitializer | None = None
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"{type(self).__name__}: name must be a string or None, got {type(name).__name__}")
        self.name = name
        self.forward_only = forward_only
        self.initializer = initializer
        self.recompute_blobs: list[BlobLike] = []

    def scope(self, name: str) -> str:
        """The name with the cell's own before it."""
        return f"{self.name}/{name}" if self.name else name

    # Using a cell

    def apply(
        self, model: ModelHelper, input_t: BlobLike, seq_lengths: BlobLike | None, states: Blobs, timestep: BlobLike
    ) -> tuple[BlobReference, States]:
        """Adds one step to the model.

        Args:
            input_t, states: The step's input and a blob for each previous state, all of shape [1, batch, width].
            seq_lengths, timestep: An int32 for each sequence or None, and the step's number as an int32 on the CPU.
        Returns:
            The step's output, and the new states.
        """
        previous = self._checked_states(states, "states")
        prepared = resolved(self.prepare_input(model, input_t))
        new = self._step(model, prepared, resolved_or_none(seq_lengths), previous, resolved(timestep))
        return self._prepare_output(model, new), new

    def apply_over_sequence(
        self,
        model: ModelHelper,
        inputs: BlobLike,
        seq_lengths: BlobLike | None = None,
        initial_states: Blobs | None = None,
        outputs_with_grads: Iterable[int] | None = None,
    ) -> tuple[BlobReference, States]:
        """Adds a RecurrentNetwork that applies the cell to each step of `inputs`.

        Args:
            seq_lengths: An int32 for each sequence, or None if all are full.
            initial_states: A blob for each state. With None, the cell's initializer makes them.
            outputs_with_grads: Positions in the second result, as for `recurrent_net`. By default, the output's.
        Returns:
            The output sequence, and a tuple with each state's sequence followed by its last value.
        Raises:
            ValueError: The number of initial states is wrong, or there are none and the cell has no initializer.
        """
        if initial_states is None:
            initial_states = self._create_states(model)
        initial = self._checked_states(initial_states, "initial states")
        sequence = self.prepare_input(model, inputs)

        step = ModelHelper(self.name, init_params=model.init_params, param_model=model, arg_scope=model.arg_scope)
        declared = ["input_t", "timestep", *(f"{name}_prev" for name in self.get_state_names())]
        input_t, timestep, *previous = step.net.AddScopedExternalInputs(*declared)
        new = self._step(step, input_t, resolved_or_none(seq_lengths), previous, timestep)
        step.net.AddExternalOutput(*new)

        if outputs_with_grads is None:
            outputs_with_grads = [2 * self.get_output_state_index()]
        results = recurrent.recurrent_net(
            model.net,
            step.net,
            [(input_t, sequence)],
            zip(previous, initial, strict=True),
            dict(zip(previous, new, strict=True)),
            timestep,
            self.name or None,
            outputs_with_grads,
            self.recompute_blobs,
            self.forward_only,
        )
        return self._prepare_output_sequence(model, results), results

    def get_state_names(self) -> Sequence[str]:
        """The names of the states, in the order in which every method takes and returns them."""
        return [self.scope(name) for name in self.get_state_names_override()]

    def get_output_state_index(self) -> int:
        """Which of the states is the output."""
        return 0

    def get_output_dim(self) -> int:
        """The width of the output."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_output_dim")

    # Defining a cell

    def prepare_input(self, model: ModelHelper, input_blob: BlobLike) -> BlobLike:
        """The work on the input that needs no state, and so can be done for all steps at once."""
        return input_blob

    def get_state_names_override(self) -> Sequence[str]:
        """The names of the states, without the cell's own."""
        raise NotImplementedError(f"{type(self).__name__} must define get_state_names_override or get_state_names")

    def apply_override(
        self,
        model: ModelHelper,
        input_t: BlobReference,
        seq_lengths: BlobReference | None,
        states: States,
        timestep: BlobReference,
        extra_inputs: ExtraInputs | None = None,
    ) -> States:
        """Adds one step, from a prepared input, and returns the new states. A subclass may leave out `extra_inputs`."""
        raise NotImplementedError(f"{type(self).__name__} must define apply_override or _apply")

    def recurrent_input(self, model: ModelHelper, hidden: BlobReference) -> BlobReference:
        """The previous hidden state as the gates should read it: after any DropoutCell's `state_dropout_ratio`."""
        for state_filter in self._state_filters:
            hidden = state_filter(model, hidden)
        return hidden

    def _apply(
        self,
        model: ModelHelper,
        input_t: BlobLike,
        seq_lengths: BlobLike | None,
        states: Sequence[BlobLike],
        timestep: BlobLike,
        extra_inputs: ExtraInputs | None = None,
    ) -> States:
        """As `apply_override`, outside the cell's name scope."""
        arguments: list[Any]
        *arguments, extras = self._rectify_apply_inputs(input_t, seq_lengths, states, timestep, extra_inputs)
        if _accepts_count(self.apply_override, 6):
            arguments.append(extras)
        elif extras:
            raise TypeError(f"{type(self).__name__}.apply_override must take extra_inputs to be used with attention")
        with self._name_scope():
            return self.apply_override(model, *arguments)

    def _rectify_apply_inputs(
        self,
        input_t: BlobLike,
        seq_lengths: BlobLike | None,
        states: Sequence[BlobLike],
        timestep: BlobLike,
        extra_inputs: ExtraInputs | None,
    ) -> tuple[BlobReference, BlobReference | None, States, BlobReference, ExtraInputs | None]:
        """The same arguments with each string made a reference, before a cell enters its own name scope."""
        extras = None if extra_inputs is None else [(resolved(blob), width) for blob, width in extra_inputs]
        return resolved(input_t), resolved_or_none(seq_lengths), [*map(resolved, states)], resolved(timestep), extras

    def _prepare_output(self, model: ModelHelper, states: States) -> BlobReference:
        """One step's output, from its new states."""
        return states[self.get_output_state_index()]

    def _prepare_output_sequence(self, model: ModelHelper, state_outputs: States) -> BlobReference:
        """The output sequence, from each state's sequence and last value."""
        return state_outputs[2 * self.get_output_state_index()]

    # Between cells

    def _name_scope(self) -> contextlib.AbstractContextManager[None]:
        return core.NameScope(self.name or "")

    def _leaf_cells(self) -> list["RNNCell"]:
        """The cells, at any depth, that own the states."""
        return [self]

    def _create_states(self, model: ModelHelper) -> States:
        if self.initializer is None:
            raise ValueError(f"{type(self).__name__} has no initializer, so it needs initial_states")
        with self._name_scope():
            return [*map(resolved, self.initializer.create_states(model))]

    def _checked_states(self, states: Blobs, what: str) -> list[BlobReference]:
        given, names = as_list(states), list(self.get_state_names())
        if len(given) != len(names):
            raise ValueError(f"{type(self).__name__}: expected {len(names)} {what}, for {names}, got {len(given)}")
        return [*map(resolved, given)]

    def _step(
        self,
        model: ModelHelper,
        input_t: BlobReference,
        seq_lengths: BlobReference | None,
        states: States,
        timestep: BlobReference,
    ) -> States:
        return self._checked_states(self._apply(model, input_t, seq_lengths, states, timestep), "states from a step")


def _accepts_count(function: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


class WrapperCell(RNNCell):
    """Forwards everything to an inner cell. Its name is in no parameter's name, so wrapping keeps checkpoints valid."""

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

    def _leaf_cells(self) -> list[RNNCell]:
        return self._inner._leaf_cells()

    def _create_states(self, model: ModelHelper) -> States:
        return self._inner._create_states(model) if self.initializer is None else super()._create_states(model)
