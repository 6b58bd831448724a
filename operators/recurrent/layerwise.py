"""Runs stacked LSTMs a layer at a time, by rewriting their step net as a net that works on whole sequences.

Only each layer's recurrent product and cell then stay in a loop over time. Everything between the layers, and every
weight's gradient, becomes one large operation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from c2dropout.core import Operator
from c2dropout.core.arguments import Arguments, MakeArgument
from c2dropout.core.autodiff.backward import backward_pass
from c2dropout.core.autodiff.gradient import operator_beside
from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.passes.dropout_arguments import has_mask_axes
from c2dropout.core.runtime.blobs import Blob, bind_read_only
from c2dropout.core.runtime.executor import bind_inner_net
from c2dropout.core.runtime.operator import Clock
from c2dropout.operators.recurrent.layout import Layout
from c2dropout.proto import caffe2_pb2, copy_of

# How many leading inputs vary with time, for the operators that treat every step alike. None is all.
# Add is not among them: it broadcasts from the last axis, so it could line time up with the batch.
_SAME_AT_EVERY_STEP = {"FC": 1, "Dropout": 1, "Sum": None, "Copy": 1, "Scale": 1, "Relu": 1, "Tanh": 1, "Sigmoid": 1}
_GRADIENT_TYPES = {*(f"{kind}Gradient" for kind in (*_SAME_AT_EVERY_STEP, "LSTMUnit")), "DropoutGrad", "Scale"}
_PLUMBING_TYPES = {"Sum", "Copy", "ConstantFill"}
_FORWARD_ONLY_STEPS = 64  # With no backward pass, so many steps go through the layers at once. It bounds the scratch.


class NotLayeredError(Exception):
    """The step net is not a stack of LSTM layers."""


@dataclass
class SequenceNet:
    net: caffe2_pb2.NetDef
    """It reads the operator's input at position i as `input_name(i)`."""
    outputs: dict[tuple[str, int], str]
    """The blob for each state, at alias offsets 1 (all steps) and -1 (the last)."""


def input_name(layout: Layout, position: int) -> str:
    """An initial state gets a name of its own, since its blob may also start another state, or be a parameter."""
    name = layout.inputs[position]
    return (
        name
        if layout.inputs.index(name) == position and position not in layout.states.values()
        else f"{name}#input{position}"
    )


@dataclass
class _Sequence:
    """A value at every step, in this blob of the new net."""

    name: str


@dataclass
class _Constant:
    name: str


@dataclass
class _Recurrence:
    """A value on its way from a state's last value into an LSTMUnit, with the operators that it has been through."""

    state: str
    dropout: caffe2_pb2.OperatorDef = None
    weights: list[str] = field(default_factory=list)
    input_gates: str | None = None


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise NotLayeredError(reason)


class _LayerRewriter:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.result = SequenceNet(caffe2_pb2.NetDef(name=f"{layout.step_net.name}, a layer at a time"), {})
        self.result.net.device_option.CopyFrom(layout.step_net.device_option)
        self._used = set(layout.inputs)
        names = {input_name(layout, position) for position in range(len(layout.inputs))}
        self._values: dict[str, Any] = {name: _Constant(name) for name in layout.inputs if name in names}
        self._values[layout.timestep] = None
        for link in layout.reads:
            _require((link.offset, link.window) == (0, 1), "a link looks at other steps")
            self._values[link.internal] = (_Recurrence if link.external in layout.states else _Sequence)(link.external)

        for op in layout.step_net.op:
            _require(op.input and op.output, f"it has a {op.type} that is not between layers")
            _require(op.type != "Dropout" or not has_mask_axes(Arguments(op.arg)), "a Dropout has axes")
            values = [self._values.get(name) for name in op.input]
            if op.type == "LSTMUnit":
                self._layer(op, values)
            elif any(isinstance(value, _Recurrence) for value in values):
                self._values[op.output[0]] = self._towards_unit(op, values)
            else:
                self._between_layers(op, values)
        for state, link in layout.updates.items():
            ending = self._values.get(link.internal)
            is_layers = isinstance(ending, _Sequence) and ending.name == self.result.outputs.get((state, 1))
            _require(is_layers and (link.offset, link.window) == (1, 1), f'"{link.internal}" is not an LSTM\'s state')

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

    def _between_layers(self, op: caffe2_pb2.OperatorDef, values: list[Any]) -> None:
        args = Arguments(op.arg)
        _require(op.type in _SAME_AT_EVERY_STEP, f"it has a {op.type}")
        _require(op.type != "FC" or args.int("axis", 1) == 2, "an FC has another axis than 2")
        varying = _SAME_AT_EVERY_STEP[op.type] or len(values)
        kinds = [_Sequence] * varying + [_Constant] * (len(values) - varying)
        _require(list(map(type, values)) == kinds, f"a {op.type} reads something that does not fit a layer")
        self._values[op.output[0]] = _Sequence(self._copy(op, [value.name for value in values])[0])

    def _towards_unit(self, op: caffe2_pb2.OperatorDef, values: list[Any]) -> _Recurrence:
        """An optional Dropout, an FC, and then the addition of the input's part of the gates."""
        args = Arguments(op.arg)
        if op.type == "Sum":
            values = sorted(values, key=lambda value: not isinstance(value, _Recurrence))
        so_far, *others = values
        kinds = list(map(type, others))
        if isinstance(so_far, _Recurrence) and so_far.input_gates is None:
            if op.type == "Dropout" and not others and so_far == _Recurrence(so_far.state):
                return _Recurrence(so_far.state, op)
            is_plain = (args.int("axis", 1), args.int("axis_w", 1)) == (2, 1) if op.type == "FC" else False
            if is_plain and kinds == [_Constant, _Constant] and not so_far.weights:
                return _Recurrence(so_far.state, so_far.dropout, [value.name for value in others])
            if op.type == "Sum" and kinds == [_Sequence] and so_far.weights:
                return _Recurrence(so_far.state, so_far.dropout, so_far.weights, others[0].name)
        raise NotLayeredError(f"a state goes through a {op.type} that is no part of an LSTM")

    def _layer(self, op: caffe2_pb2.OperatorDef, values: list[Any]) -> None:
        layout, has_lengths = self._layout, Arguments(op.arg).bool("sequence_lengths", True)
        kinds = [_Recurrence] * 3 + [_Constant] * has_lengths + [type(None)]
        is_plain = list(map(type, values)) == kinds and op.input[-1] == layout.timestep and len(op.output) == 2
        _require(is_plain, "an LSTMUnit has unusual inputs")
        h, c, gates, *lengths, _ = values
        is_fed_back = h == _Recurrence(gates.state) and c == _Recurrence(c.state) and c != h and gates.input_gates
        _require(is_fed_back, "an LSTMUnit's gates do not come from its own state")
        _require(not {(h.state, 1), (c.state, 1)} & self.result.outputs.keys(), "two LSTMUnits read one state")

        factors = []
        if gates.dropout is not None:
            ones = self._fresh(f"{gates.dropout.output[0]}_ones")
            self.result.net.op.append(operator_beside(op, "_OnesForStates", [gates.input_gates], [ones]))
            factors = self._copy(gates.dropout, [ones])[:1]
        initial = [input_name(layout, layout.states[each.state]) for each in (h, c)]
        inputs = [gates.input_gates, *initial, *gates.weights, *factors, *(value.name for value in lengths)]
        outputs = [self._fresh(f"{name}_{part}") for name in op.output for part in ("all", "last")]
        layer = operator_beside(op, "_LSTMLayer", inputs, [*outputs, self._fresh(f"{op.output[0]}_tape")])
        layer.arg.extend([*op.arg, MakeArgument("has_factors", bool(factors))])
        self.result.net.op.append(layer)
        self.result.outputs.update(zip([(each.state, at) for each in (h, c) for at in (1, -1)], outputs, strict=True))
        self._values.update(zip(op.output, map(_Sequence, outputs[::2]), strict=True))


def as_sequence_net(layout: Layout) -> SequenceNet:
    """Raises NotLayeredError, with the reason, unless the new net and its gradient compute what the step nets do."""
    _require(layout.states and all(alias.offset in (1, -1) for alias in layout.aliases), "its outputs are unusual")
    recomputed = {name for op in layout.step_net.op for name in op.output}
    for op in layout.backward_net.op if layout.backward_net is not None else ():
        is_generated = op.type in _GRADIENT_TYPES if op.is_gradient_op else recomputed.issuperset(op.output)
        _require(is_generated or op.type in _PLUMBING_TYPES, f"a {op.type} has been added to its backward net")
    return _LayerRewriter(layout).result


class Forward:
    def __init__(self, op: Operator, layout: Layout, plan: SequenceNet) -> None:
        self._layout, self._outputs = layout, plan.outputs
        self._names = [input_name(layout, position) for position in range(len(layout.inputs))]
        self._blobs = {name: Blob(name) for name in self._names}
        self._clock = Clock(whole_sequence=True)
        self._net = bind_inner_net(op, plan.net, self._blobs, self._clock)
        self._sequences = {link.external for link in layout.reads if link.external not in layout.states}

    def _run(self, inputs: Sequence[Any], first: int, end: int) -> None:
        named = zip(self._names, inputs, strict=True)
        bind_read_only(
            self._blobs, {name: value[first:end] if name in self._sequences else value for name, value in named}
        )
        self._clock.step = first
        self._net.run()

    def _state(self, state: str, offset: int) -> Any:
        return self._blobs[self._outputs[state, offset]].value

    def __call__(self, inputs: Sequence[Any], steps: int) -> tuple[list[Tensor], dict[str, Any]]:
        layout = self._layout
        if layout.backward_net is not None:
            self._run(inputs, 0, steps)
            tape = {name: blob.value for name, blob in self._blobs.items()}
            return [self._state(*alias) for alias in layout.aliases], tape

        histories, inputs = layout.new_histories(inputs, steps), list(inputs)
        for first in range(0, steps, _FORWARD_ONLY_STEPS):
            end = min(first + _FORWARD_ONLY_STEPS, steps)
            self._run(inputs, first, end)
            for state, position in layout.states.items():
                histories[state][first + 1 : end + 1] = self._state(state, 1)
                inputs[position] = self._state(state, -1)
        return [histories[state][offset:] for state, offset in layout.aliases], {}


class Backward:
    def __init__(self, op: Operator, layout: Layout, plan: SequenceNet, with_gradients: Sequence[int]) -> None:
        self._arriving = {position: plan.outputs[layout.aliases[position]] for position in with_gradients}
        given = {name: f"{name}_from_outside" for name in self._arriving.values()}
        operators, gradients = backward_pass(plan.net.op, given, plan.net.name)
        net = caffe2_pb2.NetDef(
            name=f"the gradient of {plan.net.name}", op=operators, device_option=plan.net.device_option
        )
        self._needed = free_blobs(net)
        self._blobs = {name: Blob(name) for name in (*self._needed, *given.values())}
        self._net = bind_inner_net(op, net, self._blobs, Clock(whole_sequence=True))
        names = {position: input_name(layout, position) for position in layout.differentiable_inputs()}
        found = {str(name): str(gradient) for name, gradient in gradients.items()}
        self._results = {position: self._blobs[found[name]] for position, name in names.items() if name in found}

    def __call__(self, inputs: Sequence[Any], tape: object, grads: Mapping[int, Tensor]) -> dict[int, Tensor]:
        if not isinstance(tape, dict):
            raise TypeError("its last input must come from a RecurrentNetwork that ran on the same engine")
        arriving: dict[str, Tensor] = {}
        for position, grad in grads.items():
            name = f"{self._arriving[position]}_from_outside"
            arriving[name] = arriving[name] + grad if name in arriving else grad
        bind_read_only(self._blobs, {**{name: tape.get(name) for name in self._needed}, **arriving})
        self._net.run()
        results = {position: blob.value for position, blob in self._results.items()}
        for position, result in results.items():
            if result.numel() == inputs[position].numel():
                results[position] = result.reshape(inputs[position].shape)
            else:  # A sequence with more steps than the first.
                results[position] = torch.cat([result, torch.zeros_like(inputs[position][len(result) :])])
        return results
