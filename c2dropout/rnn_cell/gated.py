"""The plain cell, the kinds of LSTM, and the base that they share with the GRU."""

from collections.abc import Sequence
from typing import Any

from c2dropout import brew
from c2dropout.core import BlobReference
from c2dropout.core.building.references import BlobLike, as_list
from c2dropout.helpers.parameters import filled_parameter
from c2dropout.initializers import ExternalInitializer, Initializer
from c2dropout.model_helper import ModelHelper
from c2dropout.rnn_cell.base import ExtraInputs, RNNCell, StateInitializer, States, check_size, resolved

_ACTIVATIONS = {"relu": "Relu", "tanh": "Tanh"}


class GatedCell(RNNCell):
    """The base of the cells whose gates are the sum of a projected input and a projected state."""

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
        return resolved(projected)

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
        return tuple(map(resolved, as_list(made)))


class BasicRNNCell(GatedCell):
    """Computes hidden = activation(W input + U previous + biases), where `activation` is "relu" or "tanh".

    The other arguments are those of LSTMCell, but `forget_bias` and `memory_optimization` have no effect.
    """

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
        step_index = net.CopyFromCPUInput(timestep, "timestep_gpu")

        def rows_where(comparison: str, name: str, state: BlobReference) -> Any:
            chosen = getattr(net, comparison)([seq_lengths, step_index], f"{name}_b", broadcast=1)
            factors = net.Cast(chosen, name, to="float")
            return net.Mul([state, net.StopGradient(factors, factors)], f"hidden_{name}", broadcast=1, axis=1)

        running = rows_where("GT", "valid", hidden)
        if self.drop_states:
            return (running,)
        return (net.Add([running, rows_where("LE", "invalid", previous)], "hidden_t"),)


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

    Args:
        forget_bias: A constant that is added to the forget gate.
        memory_optimization: Computes the gates again in the backward pass, instead of saving them.
        drop_states: Past its length, a sequence has zeros for states. Otherwise it keeps its last ones.
        initializer, **kwargs: RNNCell's arguments. The initializer is an LSTMInitializer by default.
    """

    _gate_count = 4
    _recurrent_layer = "gates_t"
    _new_states = ("hidden_state", "cell_state")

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
        return self._parameter_names(self._recurrent_layer)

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
        return self._add_unit(model, "LSTMUnit", [hidden, cell, gates], seq_lengths, timestep, self._new_states)


class MILSTMCell(LSTMCell):
    """An LSTM with multiplicative integration. The arguments are LSTMCell's.

    For the projected input x and the projected state h, the gates are alpha * x * h + beta1 * h + beta2 * x + b.
    Those four vectors are parameters, of which b starts as zeros and the others as ones.
    """

    _recurrent_layer = "prev_t"
    _new_states = ("hidden_t_intermediate", "cell_t")

    def _add_gates(self, model: ModelHelper, recurrent: BlobReference, width: int, input_t: BlobReference) -> Any:
        projected = brew.fc(model, recurrent, self._recurrent_layer, width, self.gates_size, axis=2)

        def from_input(name: str, **starts: float) -> Any:
            pair = [filled_parameter(model, key, self.gates_size, (None, None), starts[key]) for key in starts]
            return model.net.ElementwiseLinear([input_t, *pair], name, axis=2)

        product = model.net.Mul([from_input("state_factor_t", alpha=1, beta1=1), projected], "state_term_t")
        return brew.sum(model, [product, from_input("input_term_t", beta2=1, b=0)], "gates_t")


class LayerNormLSTMCell(LSTMCell):
    """An LSTMCell that normalizes its four gates together, and then scales and shifts them."""

    _new_states = ("hidden_t", "cell_t")

    def _add_gates(self, model: ModelHelper, recurrent: BlobReference, width: int, input_t: BlobReference) -> Any:
        gates = super()._add_gates(model, recurrent, width, input_t)
        return brew.layer_norm(model, gates, "gates_t_norm", self.gates_size, axis=-1)[0]


class LayerNormMILSTMCell(LayerNormLSTMCell, MILSTMCell):
    """An MILSTMCell whose gates are normalized as LayerNormLSTMCell's are."""

    _new_states = MILSTMCell._new_states
