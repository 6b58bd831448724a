"""Rewrites the step net of stacked LSTMs, GRUs or plain cells as a net that works on whole sequences.

It follows the step's operators in order. One that reads only sequences and parameters goes into the new net as it is.
Any other waits, until the operator that makes a new state shows it to be a part of a layer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from c2dropout.core import registry
from c2dropout.core.arguments import Arguments, MakeArgument
from c2dropout.core.autodiff.gradient import operator_beside
from c2dropout.core.passes.dropout_arguments import has_mask_axes
from c2dropout.kernels.backends.jobs import CellKind
from c2dropout.kernels.layers.cells import GATES
from c2dropout.operators.recurrent.hoisting import SAME_AT_EVERY_STEP, is_same_at_every_step
from c2dropout.operators.recurrent.layout import Layout
from c2dropout.proto import caffe2_pb2, copy_of

_GRADIENT_TYPES = {f"{kind}Gradient" for kind in (*SAME_AT_EVERY_STEP, "FC", "LSTMUnit", "GRUUnit", "Add", "Mul")}
_GRADIENT_TYPES |= {"DropoutGrad", "Scale", "Split", "Concat"}
_PLUMBING_TYPES = {"Sum", "Copy", "ConstantFill"}


class NotLayeredError(Exception):
    """The step net is not a stack of layers."""


@dataclass
class SequenceNet:
    net: caffe2_pb2.NetDef
    """It reads the operator's input at position i as `input_name(i)`."""
    outputs: dict[tuple[str, int], str]
    """The blob for each state, at alias offsets 1 (all steps) and -1 (the last)."""
    sequences: dict[str, str] = field(default_factory=dict)
    """For each blob of the step net that lies between layers, the blob with its values at all steps."""


def input_name(layout: Layout, position: int) -> str:
    """An initial state gets a name of its own, since its blob may also start another state, or be a parameter."""
    name = layout.inputs[position]
    return (
        name
        if layout.inputs.index(name) == position and position not in layout.states.values()
        else f"{name}#input{position}"
    )


@dataclass(frozen=True)
class _Sequence:
    """A value at every step, in this blob of the new net."""

    name: str


@dataclass(frozen=True)
class _Constant:
    name: str


@dataclass(frozen=True)
class _State:
    """A state's value before the step."""

    name: str


@dataclass(frozen=True)
class _Waiting:
    """An output of the operator at this position."""

    position: int
    output: int


_TIME = object()


class _Layer(NamedTuple):
    kind: CellKind
    states: list[_State]
    fed: object
    """The first state, as the products read it."""
    gates: object
    """The input's part."""
    parameters: list[_Constant]
    lengths: Sequence[object]
    arguments: Sequence[caffe2_pb2.Argument]


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise NotLayeredError(reason)


class _Rewriter:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.result = SequenceNet(caffe2_pb2.NetDef(name=f"{layout.step_net.name}, a layer at a time"), {})
        self.result.net.device_option.CopyFrom(layout.step_net.device_option)
        self._used = set(layout.inputs)
        self._waiting: dict[int, tuple[caffe2_pb2.OperatorDef, list[Any]]] = {}
        self._taken: set[int] = set()
        names = {input_name(layout, position) for position in range(len(layout.inputs))}
        values: dict[str, Any] = {name: _Constant(name) for name in layout.inputs if name in names}
        values[layout.timestep] = _TIME
        for link in layout.reads:
            _require((link.offset, link.window) == (0, 1), "a link looks at other steps")
            values[link.internal] = (_State if link.external in layout.states else _Sequence)(link.external)

        new_states = {link.internal for link in layout.updates.values()}
        for position, op in enumerate(layout.step_net.op):
            _require(op.input and op.output, f"it has a {op.type} that is not between layers")
            _require(op.type != "Dropout" or not has_mask_axes(Arguments(op.arg)), "a Dropout has axes")
            _require(set(op.output).isdisjoint(layout.inputs), f"a {op.type} updates a blob that the steps share")
            inputs: list[Any] = [values.get(name) for name in op.input]
            varies = [isinstance(each, _Sequence) for each in inputs]
            is_drawn = op.type == "Dropout" and varies == [True]
            if all(isinstance(each, _Sequence | _Constant) for each in inputs) and (
                is_drawn or (op.type != "Gather" and is_same_at_every_step(op, varies))
            ):
                values[op.output[0]] = _Sequence(self._copy(op, [each.name for each in inputs])[0])
                values.update(dict.fromkeys(op.output[1:]))
                continue
            self._waiting[position] = op, inputs
            values.update({name: _Waiting(position, index) for index, name in enumerate(op.output)})
            if op.type in ("LSTMUnit", "GRUUnit"):
                self._taken.add(position)
                values.update(zip(op.output, self._add(op, self._unit(op, inputs)), strict=True))
            elif op.output[0] in new_states:
                (values[op.output[0]],) = self._add(op, self._plain(values[op.output[0]]))
        for position in sorted(self._waiting.keys() - self._taken):
            raise NotLayeredError(f"it has a {self._waiting[position][0].type} that is no part of a layer")
        for state, link in layout.updates.items():
            is_layers = values.get(link.internal) == _Sequence(self.result.outputs.get((state, 1), ""))
            _require(is_layers and (link.offset, link.window) == (1, 1), f'"{link.internal}" is not a layer\'s state')
        self.result.sequences = {name: value.name for name, value in values.items() if isinstance(value, _Sequence)}

    def _fresh(self, name: str) -> str:
        while name in self._used:
            name += "'"
        self._used.add(name)
        return name

    def _copy(self, op: caffe2_pb2.OperatorDef, inputs: list[str]) -> list[str]:
        """Adds `op` with other inputs, and outputs that overwrite nothing. A mask's name, and so its seed, stays."""
        made = copy_of(op)
        made.input[:], made.output[:] = inputs, [self._fresh(name) for name in op.output]
        _require(made.output[1:] == op.output[1:], "two masks have one name")
        self.result.net.op.append(made)
        return list(made.output)

    def _type(self, value: object) -> str | None:
        return str(self._waiting[value.position][0].type) if isinstance(value, _Waiting) else None

    def _take(self, value: Any, kind: str, count: int, output: int = 0, **arguments: tuple[int, int]) -> list[Any]:
        """The inputs of the operator that made the value. Each argument has its needed value, and then its default."""
        found = self._type(value) or "something else"
        _require(found == kind and value.output == output, f"a layer would have a {kind} where it has {found}")
        op, inputs = self._waiting[value.position]
        is_usual = all(Arguments(op.arg).int(name, default) == needed for name, (needed, default) in arguments.items())
        _require(is_usual and len(inputs) == count, f"a {kind} has unusual inputs or arguments for a layer")
        self._taken.add(value.position)
        return inputs

    def _projection(self, value: object) -> tuple[object, list[_Constant]]:
        """What an FC read, and its parameters."""
        read, *parameters = self._take(value, "FC", 3, axis=(2, 1), axis_w=(1, 1), float16_compute=(0, 0))
        _require(all(isinstance(each, _Constant) for each in parameters), "an FC's weights change from step to step")
        return read, parameters

    def _terms(self, value: object) -> list[Any]:
        """The state's part of a gate, and then the input's."""
        terms = self._take(value, "Sum", 2)
        return sorted(terms, key=lambda each: isinstance(each, _Sequence) or self._type(each) == "Split")

    def _unit(self, op: caffe2_pb2.OperatorDef, inputs: list[Any]) -> _Layer:
        count, has_lengths = 1 + (op.type == "LSTMUnit"), Arguments(op.arg).bool("sequence_lengths", True)
        is_usual = len(inputs) == count + 2 + has_lengths and inputs[-1] is _TIME and len(op.output) == count
        _require(is_usual, f"an {op.type} has unusual inputs")
        states, (gates, *lengths, _) = inputs[:count], inputs[count:]
        if op.type == "GRUUnit":
            kind, fed, given, parameters = self._gru_gates(gates)
            return _Layer(kind, states, fed, given, parameters, lengths, op.arg)
        product, given = self._terms(gates)
        fed, parameters = self._projection(product)
        return _Layer("lstm", states, fed, given, parameters, lengths, op.arg)

    def _gru_gates(self, gates: object) -> tuple[CellKind, object, object, list[_Constant]]:
        sums = self._take(gates, "Concat", 3, axis=(2, 1), add_axis=(0, 0))
        products, thirds = zip(*map(self._terms, sums), strict=True)
        given = [self._take(each, "Split", 1, index, axis=(2, 1), add_axis=(0, 0)) for index, each in enumerate(thirds)]
        split = self._waiting[thirds[0].position][0]
        is_even = len(split.output) == 3 and len(set(Arguments(split.arg).ints("split", ()))) <= 1
        _require(is_even and len({each.position for each in thirds}) == 1, "a GRU's input is not split evenly")
        (fed, reset), (also_fed, update) = map(self._projection, products[:2])

        def before_reset(value: object) -> object:
            share, other = sorted(self._take(value, "Mul", 2), key=lambda each: self._type(each) != "Sigmoid")
            _require(self._take(share, "Sigmoid", 1) == sums[:1], "a GRU's reset gate is not the first")
            return other

        is_linear = self._type(products[2]) == "Mul"
        read, candidate = self._projection(before_reset(products[2]) if is_linear else products[2])
        _require(fed == also_fed == (read if is_linear else before_reset(read)), "a GRU's gates read different states")
        return "linear_gru" if is_linear else "gru", fed, given[0][0], [*reset, *update, *candidate]

    def _rows_where(self, value: object, comparison: str) -> tuple[object, object]:
        """The state whose rows BasicRNNCell has multiplied by 1 or 0, and the lengths that it went by."""
        state, factors = self._take(value, "Mul", 2, broadcast=(1, 0), axis=(1, -1))
        (cast,) = self._take(factors, "StopGradient", 1)
        lengths, time = self._take(self._take(cast, "Cast", 1)[0], comparison, 2, broadcast=(1, 0))
        _require(self._take(time, "CopyFromCPUInput", 1) == [_TIME], "lengths are not compared with the timestep")
        return state, lengths

    def _plain(self, value: object) -> _Layer:
        kept: tuple[object, ...] = ()
        lengths: list[object] = []
        if self._type(value) == "Add":
            value, ended = self._take(value, "Add", 2)
            kept = self._rows_where(ended, "LE")
        if kept or self._type(value) == "Mul":
            value, *lengths = self._rows_where(value, "GT")
        is_relu = self._type(value) == "Relu"
        product, given = self._terms(self._take(value, "Relu" if is_relu else "Tanh", 1)[0])
        fed, parameters = self._projection(product)
        state = self._undropped(fed)[0]
        _require(kept in ((), (state, *lengths)), "a finished sequence keeps something other than its state")
        arguments = [MakeArgument("drop_states", not kept), MakeArgument("sequence_lengths", bool(lengths))]
        return _Layer("relu" if is_relu else "tanh", [state], fed, given, parameters, lengths, arguments)

    def _undropped(self, value: Any) -> tuple[Any, list[caffe2_pb2.OperatorDef]]:
        """The value before any Dropouts, and those in order."""
        dropouts: list[caffe2_pb2.OperatorDef] = []
        while self._type(value) == "Dropout":
            dropouts.insert(0, self._waiting[value.position][0])
            (value,) = self._take(value, "Dropout", 1)
        return value, dropouts

    def _add(self, beside: caffe2_pb2.OperatorDef, layer: _Layer) -> list[_Sequence]:
        """Adds the layer to the new net, and returns its states."""
        layout, states, gates = self._layout, layer.states, layer.gates
        read, dropouts = self._undropped(layer.fed)
        are_states = all(isinstance(each, _State) for each in states) and len(set(states)) == len(states)
        _require(are_states and read == states[0], f"the gates of a {beside.type} do not come from its own state")
        lengths = [each.name for each in layer.lengths if isinstance(each, _Constant)]
        if not isinstance(gates, _Sequence) or len(lengths) < len(layer.lengths):
            raise NotLayeredError(f"the input of a {beside.type} is not a sequence, or its lengths change")
        _require(not {(each.name, 1) for each in states} & self.result.outputs.keys(), "two layers read one state")

        factors = [self._fresh(f"{dropouts[0].output[0]}_ones")] if dropouts else []
        if factors:
            ones = operator_beside(beside, "_OnesForStates", [gates.name], factors, gates=GATES[layer.kind])
            self.result.net.op.append(ones)
        for dropout in dropouts:
            factors = self._copy(dropout, factors)[:1]
        initial = [input_name(layout, layout.states[each.name]) for each in states]
        inputs = [gates.name, *initial, *(each.name for each in layer.parameters), *factors, *lengths]
        outputs = [self._fresh(f"{name}_{part}") for name in beside.output for part in ("all", "last")]
        tape = self._fresh(f"{beside.output[0]}_tape")
        made = operator_beside(beside, "_Layer", inputs, [*outputs, tape], cell=layer.kind, has_factors=bool(factors))
        made.arg.extend(layer.arguments)
        self.result.net.op.append(made)
        self.result.outputs.update(zip([(each.name, at) for each in states for at in (1, -1)], outputs, strict=True))
        return [_Sequence(name) for name in outputs[::2]]


def as_sequence_net(layout: Layout) -> SequenceNet:
    """Raises NotLayeredError, with the reason, unless the new net and its gradient compute what the step nets do."""
    _require(layout.states and all(alias.offset in (1, -1) for alias in layout.aliases), "its outputs are unusual")
    recomputed = {name for op in layout.step_net.op for name in op.output}
    for op in layout.backward_net.op if layout.backward_net is not None else ():
        is_generated = op.type in _GRADIENT_TYPES if op.is_gradient_op else recomputed.issuperset(op.output)
        _require(is_generated or op.type in _PLUMBING_TYPES, f"a {op.type} has been added to its backward net")
    for op in (*layout.step_net.op, *(layout.backward_net.op if layout.backward_net is not None else ())):
        _require(registry.runs_built_in(op), f"its {op.type} is not built in, or has another engine")
    result = _Rewriter(layout).result
    # A dropout state lists its masks in the order of the engine that saved it. For LSTMs alone, that is this one.
    masks = [[list(op.output[1:]) for op in net.op if op.type == "Dropout"] for net in (layout.step_net, result.net)]
    cells = {Arguments(op.arg).string("cell") for op in result.net.op if op.type == "_Layer"}
    _require(masks[0] == masks[1] or cells == {"lstm"}, "its Dropouts would draw in another order")
    return result
