"""Turns a model into the source of a `forward`, by running its operators under the recorder.

The loop of a recurrent net is written out here, and `modes` has the operators that follow a module's mode.
"""

import functools
import keyword
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout.conversion.model import Labelled, Model, needed_operators, reads
from c2dropout.conversion.modes import MODAL, Results
from c2dropout.conversion.module import GLOBALS, ConvertedNet, assemble
from c2dropout.conversion.recorder import Recorder
from c2dropout.conversion.script import Line, Variable, identifier, members_of, needed_by, source_of
from c2dropout.core import Operator, registry
from c2dropout.core.building.python_functions import PYTHON_OPERATORS
from c2dropout.core.passes.dataflow import changed_by_steps
from c2dropout.core.runtime.blobs import Blob
from c2dropout.core.runtime.executor import inner_net
from c2dropout.core.runtime.randomness import Randomness
from c2dropout.core.runtime.shapes import META
from c2dropout.operators.recurrent.layout import Layout
from c2dropout.proto import caffe2_pb2

Axis = tuple[str, int]
"""An input's name, and one of its axes."""
Values = dict[str, Tensor | str | None]
"""A fake tensor for each blob, or why it can have none. None follows from a problem that is listed already."""
_TAKEN = {*keyword.kwlist, *GLOBALS, "self", "getattr", "min", "max", "abs", "round", "ValueError"}
"""The words that the source of a `forward` uses."""


class Translation:
    def __init__(self, model: Model, sizes: Mapping[Axis, int], *, symbolic: bool, quick: bool = False) -> None:
        """`sizes` replace the examples'. If it is `quick`, it stops at the first problem."""
        self._model, self._quick, self._recorder = model, quick, Recorder()
        recorder = self._recorder
        self.problems = list(model.problems)
        self.fixed: dict[Axis, str] = {}
        """The symbolic axes that an operator needs as plain numbers, each with that operator's label."""
        self._sizes = {axis: recorder.size(size) if symbolic else size for axis, size in sizes.items()}
        self._symbols = {axis: _torch.as_python(size) for axis, size in self._sizes.items() if symbolic}
        self._arguments: dict[str, str] = {}
        values: Values = {}
        for name, example in model.inputs.items():
            word = identifier(name)
            while word in _TAKEN or word in self._arguments.values():
                word += "_"
            # The recorder's names end in a number.
            self._arguments[name] = word = word + "_" * bool(re.fullmatch(r".*_\d+|s\d+", word))
            shape = [self._sizes.get((name, axis), size) for axis, size in enumerate(example.shape)]
            values[name] = recorder.fake(shape, example.dtype, Variable(word))
        for name, weight in model.weights.items():
            values[name] = recorder.fake(weight.shape, weight.dtype, recorder.member(name, weight))
        with torch.no_grad():
            self._add_all(model.operators, values)
        self.outputs = [values.get(name) for name in model.outputs]
        self.problems += [each for each in self.outputs if isinstance(each, str)]
        self._conditions = list(dict.fromkeys(_torch.assumptions(recorder.mode)))

    def misfits(self, sizes: Mapping[Axis, int]) -> dict[Axis, str]:
        """As `fixed`, the axes that break one of the module's conditions if they have these sizes."""
        scope = GLOBALS | {symbol: sizes[axis] for axis, symbol in self._symbols.items()}
        words = re.findall(r"\w+", " ".join(each for each in self._conditions if not eval(each, scope)))
        return {axis: "an operator" for axis, symbol in self._symbols.items() if symbol in words}

    def module(self) -> ConvertedNet:
        recorder, checks = self._recorder, []
        for name, word in self._arguments.items():
            example = self._model.inputs[name]
            free = [None if (name, axis) in self._symbols else size for axis, size in enumerate(example.shape)]
            checks.append(f"check_input({name!r}, {word}, {free}, {example.dtype})")
        sizes = {symbol: f"{self._arguments[name]}.shape[{axis}]" for (name, axis), symbol in self._symbols.items()}
        checks += [f"{symbol} = {size}" for symbol, size in sizes.items()]
        for condition in self._conditions:
            message = "the inputs must have " + re.sub(r"\bs\d+\b", lambda match: sizes[match[0]], condition)
            checks += [f"if not ({condition}):", f"    raise ValueError({message!r})"]
        results = [recorder.variable(each) for each in self.outputs if isinstance(each, Tensor)]
        needed = needed_by(results)
        body = [*checks, *source_of(recorder.lines, needed, results), f"return {', '.join(r.name for r in results)}"]
        source = "\n    ".join([f"def forward({', '.join(['self', *self._arguments.values()])}):", *body]) + "\n"
        return assemble(source, members_of(recorder.lines, needed))

    def _add_all(self, operators: Iterable[Labelled], values: Values, outer: str = "") -> None:
        for label, definition in operators:
            if self._quick and (self.problems or self.fixed):
                return
            results: Results = ()
            try:
                results = self._add(definition, label, values)
            except Exception as error:
                self.problems.append(f"{outer}{label}: {error}")
                shapes = " ".join(str(getattr(values.get(name), "shape", "")) for name in reads(definition))
                words = set(re.findall(r"\w+", shapes))
                suspects = [axis for axis in self._symbols if str(self._sizes[axis]) in words]
                self.fixed |= dict.fromkeys(suspects or self._symbols, label)
            for axis in self._symbols:
                if str(self._sizes[axis]).isdigit():
                    self.fixed.setdefault(axis, label)
            values.update(dict.fromkeys(definition.output) | dict(zip(definition.output, results, strict=False)))

    def _add(self, definition: caffe2_pb2.OperatorDef, label: str, values: Values) -> Results:
        blobs = {name: Blob(name) for name in definition.input}
        op = Operator(definition, definition.device_option, label, blobs, Randomness(), META)
        if definition.type in PYTHON_OPERATORS:
            raise ValueError("it runs a Python function on arrays")
        if definition.type in ("If", "While", "NanCheck"):
            raise ValueError("what it does depends on the values in a tensor")
        if op.schema.has_side_effects(op.args):
            raise ValueError("it reaches outside the net; make its outputs the inputs")
        if definition.type == "RecurrentNetwork":
            return self._recurrent(op, values)
        if definition.type not in MODAL:
            op.choose_engine()
        inputs = _tensors(values, reads(definition))
        if inputs is None:
            return ()
        if definition.type == "Alias":  # A write through it has been listed as a problem.
            return [inputs[0]]
        recorder = self._recorder
        recorder.subject = definition.output[0] if definition.output else definition.type
        if definition.type in MODAL:
            return MODAL[definition.type](recorder, op, *inputs)
        is_constant = registry.entry(definition.type).gradient is registry.pass_nothing_back

        def run(*tensors: Tensor) -> list[Any]:
            for blob, tensor in zip(op.input_blobs, tensors, strict=True):
                blob.hold(tensor)
            op.choose_engine()(*tensors)  # Bound again, so that the recorder sees the tables that it makes.
            found = [blob.value for blob in op.output_blobs]
            return [each.detach() if is_constant and isinstance(each, Tensor) else each for each in found]

        results = recorder.call(run, *inputs)
        return [
            f'"{name}" is not a tensor of numbers that {label} can compute in a module'
            if each is None or recorder.variable(each).is_blank
            else each
            for name, each in zip(definition.output, results, strict=True)
        ]

    def _recurrent(self, op: Operator, values: Values) -> Results:
        recorder, layout = self._recorder, Layout(op.definition, op.definition.input)
        step_net, updates = inner_net(layout.step_net, op.option), list(layout.updates.values())
        if layout.overlapping or max(*(link.window for link in layout.links), *(link.offset for link in updates)) > 1:
            raise ValueError("a step sees more than one row of a state or a sequence")
        for name in sorted(changed_by_steps(op.definition)):
            raise ValueError(f'its step net changes "{name}", which is not one of its states')
        operators, _ = needed_operators(step_net, (), [link.internal for link in updates], self.problems)
        inner: Values = values | dict.fromkeys([layout.timestep, *(link.internal for link in layout.links)])
        inputs = _tensors(values, layout.inputs)
        if inputs is None:
            self._add_all(operators, inner, f"{op.label}: ")
            return ()
        links = [link for link in layout.reads if link.external not in layout.states]

        def before(*tensors: Tensor) -> list[Tensor]:
            tuple(layout.checking(tensors))
            (steps, batch), named = tensors[0].shape[:2], dict(zip(layout.inputs, tensors, strict=True))
            states = [tensors[position].expand(1, batch, -1) for position in layout.states.values()]
            times = torch.arange(steps, dtype=torch.int32, device=META)
            sequences = [times, *(named[link.external].narrow(0, link.offset, steps) for link in links)]
            return [*states, *(each.unsqueeze(1) for each in sequences)]

        recorder.subject, count = "steps", len(updates)
        given = recorder.call(before, *inputs)
        arguments = [
            Variable(recorder.names.new(name)) for name in (*layout.states, "time", *(x.internal for x in links))
        ]
        fakes = [
            recorder.fake(each.shape[position >= count :], each.dtype, argument)
            for position, (each, argument) in enumerate(zip(given, arguments, strict=True))
        ]
        states = dict(zip(layout.states, fakes, strict=False))
        inner |= {link.internal: states[link.external] for link in layout.reads if link.external in states}
        inner |= zip([layout.timestep, *(link.internal for link in links)], fakes[count:], strict=True)
        body: list[Line] = []
        with recorder.writing_to(body):
            self._add_all(operators, inner, f"{op.label}: ")
            if (ends := _tensors(inner, [link.internal for link in updates])) is None:
                return ()
            like = fakes[:count]
            ends = recorder.call(lambda *xs: [x.reshape(y.shape) for x, y in zip(xs, like, strict=True)], *ends)

        stacks = recorder.loop(body, fakes, ends, given[:count], given[count:])

        results: list[Tensor] = []
        for recorder.subject, (state, offset) in zip(op.definition.output, layout.aliases, strict=False):
            start = given[position := list(layout.states).index(state)]
            variable = recorder.write("operator.getitem", stacks, position)
            stack = recorder.fake((inputs[0].shape[0], *start.shape), start.dtype, variable)
            results += recorder.call(functools.partial(_history, offset), start, stack)
        return [*results, f'"{op.definition.output[-1]}" is only for the gradient of {op.label}']


def _history(offset: int, start: Tensor, stack: Tensor) -> list[Tensor]:
    return [stack.squeeze(1) if offset == 1 else torch.cat([start, stack.squeeze(1)])[offset:]]


def _tensors(values: Values, names: Iterable[str]) -> Any:
    """The blobs' tensors, or None if a problem before has left one unknown."""
    found = [values.get(name) for name in names]
    for reason in (each for each in found if isinstance(each, str)):
        raise ValueError(reason)
    return None if any(each is None for each in found) else found
