"""Runs any step net, one time step after another.

What does not depend on the states runs before the loop, and the products that give weights their gradients run after.
"""

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout.core import Operator, Output
from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.devices import HOST
from c2dropout.core.passes.dataflow import changed_blobs, python_inputs
from c2dropout.core.runtime.blobs import Blob, allocate, bind_read_only
from c2dropout.core.runtime.executor import bind_inner_net
from c2dropout.core.runtime.operator import Clock
from c2dropout.operators.recurrent.batching import Product, Terms
from c2dropout.operators.recurrent.hoisting import hoisted, shows_its_dataflow
from c2dropout.operators.recurrent.layout import STEPS_AT_ONCE, Layout, Link
from c2dropout.operators.recurrent.series import Passage, Rows, Series, stacks_of
from c2dropout.proto import caffe2_pb2


@dataclass
class StepTape:
    steps: int
    sequences: dict[str, Tensor]
    """The states' histories, and the inputs that links read. With no backward net, it has none."""
    kept: dict[str, Series]
    """The blobs that the backward net reads and no link provides."""
    constants: dict[str, Any]
    """Those of them that are the same at every step."""
    shapes: dict[str, torch.Size]
    """By state, the shape of a step's new value, where that is not the state's own. The size is the same."""


class _StepNet:
    """A step net with blobs of its own. What it changes of the blobs that all steps share goes back at the end."""

    def __init__(self, op: Operator, layout: Layout, net: caffe2_pb2.NetDef, provided: Collection[str]) -> None:
        self._inputs, self._timestep = layout.inputs, layout.timestep
        self.blobs = {name: Blob(name) for name in (*layout.inputs, layout.timestep, *provided)}
        # As in Caffe2, it may read blobs of the workspace that the operator does not list.
        self._unlisted = [op.also_read(name) for name in free_blobs(net) if name not in self.blobs]
        self.blobs.update({blob.name: Blob(blob.name) for blob in self._unlisted})
        self._clock = Clock(whole_sequence=False)
        self._net = bind_inner_net(op, net, self.blobs, self._clock)
        self.operators = self._net.operators
        changed = set().union(*changed_blobs(net.op), *map(python_inputs, net.op))
        shared = changed.intersection(free_blobs(net)).difference(provided)
        self._updated = [blob for blob in dict.fromkeys(op.input_blobs) if blob.name in shared]
        op.output_blobs += self._updated
        read = {blob.name for each in self.operators for blob in each.input_blobs}
        self._unread = dict.fromkeys(name for name in layout.inputs if name not in read)
        self._time = {layout.timestep: allocate([1], torch.int32, HOST)}
        self._time_array = self._time[layout.timestep].numpy()
        self._may_be_marked = not shows_its_dataflow(net)

    def start(self, inputs: Sequence[Any]) -> None:
        self.bind(dict(zip(self._inputs, inputs, strict=True)))
        self.bind({blob.name: blob.value for blob in self._unlisted})

    def finish(self) -> None:
        for blob in self._updated:
            if (value := self.blobs[blob.name].value) is not blob.value:
                output = Output(blob, HOST)
                output.copy(value, value.device) if isinstance(value, Tensor) else output.set(value)
        self.bind(self._unread)  # So that a Free outside frees them.

    def bind(self, values: Mapping[str, Any]) -> None:
        bind_read_only(self.blobs, values)

    def passage(self, series: Mapping[str, Series], *, loads: bool) -> Passage:
        pairs = [(self.blobs[name], each) for name, each in series.items()]
        return Passage(pairs, loads=loads, may_be_marked=self._may_be_marked)

    def saving(self, series: Mapping[str, Series]) -> Callable[[], object]:
        passage = self.passage(series, loads=False)
        return lambda: passage(self._clock.step)

    def showing(self, name: str, rows: Rows, windows: Mapping[str, Series]) -> Callable[[], object]:
        passage = self.passage(windows, loads=True)

        def show() -> None:
            row = rows[self._clock.step]
            row.copy_(self.result(name, row, "the state"))
            passage(self._clock.step)

        return show

    def run(self, step: int, given: Passage, work: Iterable[Callable[[], object]]) -> None:
        self._clock.step = self._time_array[0] = step
        self.bind(self._time)
        given(step)
        for each in work:
            each()

    def result(self, name: str, like: Tensor, role: str) -> Tensor:
        value: object = self.blobs[name].value
        if isinstance(value, Tensor) and value.shape == like.shape:
            return value
        if not isinstance(value, Tensor) or value.numel() != like.numel():
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else "no tensor"
            raise ValueError(f'{role} has shape {list(like.shape)}, but the step net gives "{name}" {found}')
        return value.reshape(like.shape)


def _new_histories(layout: Layout, inputs: Sequence[Any]) -> dict[str, Tensor]:
    """Room for each state at every step, starting with its initial value."""
    histories, (steps, batch) = {}, inputs[0].shape[:2]
    for state, position in layout.states.items():
        initial, start = inputs[position], layout.updates[state].offset
        histories[state] = initial.new_empty((start + steps, batch, initial.shape[-1]))
        histories[state][:start] = initial
    for link in layout.overlapping:  # A step may read its window before it has written the end of it.
        histories[link.external][layout.updates[link.external].offset :] = 0
    return histories


def _linked(link: Link, sequences: Mapping[str, Tensor], steps: int, shape: torch.Size | None = None) -> Series:
    """What the link shows at each step, as views of its sequence."""
    whole = sequences[link.external][link.offset :]
    strides = whole.stride(0), *whole.stride()
    stack = whole.as_strided((steps, link.window, *whole.shape[1:]), strides)
    return Series.of(stack if shape is None else stack.view(steps, *shape))


def _kept_blobs(layout: Layout) -> list[str]:
    if layout.backward_net is None:
        return []
    operators = layout.step_net.op
    written = {name for op in operators for name in (*op.output, *python_inputs(op))}.union(*changed_blobs(operators))
    in_histories = {link.internal for link in layout.updates.values()}
    return [name for name in free_blobs(layout.backward_net) if name in written - in_histories]


class Forward:
    def __init__(self, op: Operator, layout: Layout) -> None:
        self._layout, self._outputs, kept = layout, list(op.output_blobs), _kept_blobs(layout)
        self._net = net = _StepNet(op, layout, layout.step_net, [link.internal for link in layout.links])
        self._shown = {layout.updates[link.external].internal for link in layout.overlapping}
        moved = hoisted(layout, self._shown)
        self._before = [net.operators[position] for position in moved.positions]
        self._loop = loop = [each for each in net.operators if each not in self._before]
        needed = {*kept, *(link.internal for link in layout.updates.values())}
        needed.update(blob.name for each in loop for blob in each.input_blobs)
        self._reads = [link for link in layout.reads if link.internal in needed]
        self._sequences = sorted(moved.sequences & needed)
        self._kept = [name for name in kept if name not in moved.constants]
        self._constants = [name for name in kept if name in moved.constants]

    def _run_before_loop(self, sequences: Mapping[str, Tensor], part: range) -> dict[str, Series]:
        net, layout = self._net, self._layout
        if not self._before:
            return {}
        links = [link for link in layout.reads if link.external not in layout.states]
        net.bind({link.internal: sequences[link.external][link.offset + part.start :][: len(part)] for link in links})
        for each in self._before:
            each.run()
        found = {name: Series.of(net.blobs[name].value.unsqueeze(1), part.start) for name in self._sequences}
        net.bind(dict.fromkeys([*found, *(link.internal for link in links)]))
        return found

    def _work(self, given: Mapping[str, Series], targets: Mapping[Link, Rows]) -> Iterator[Callable[[], object]]:
        """The operators of a step. A state that one writes shows at once in the windows that end with it."""
        for each in self._loop:
            yield each.run
            for link, rows in targets.items() if self._shown.intersection(each.definition.output) else ():
                if link.internal in each.definition.output:
                    names = [read.internal for read in self._layout.overlapping if read.external == link.external]
                    yield self._net.showing(link.internal, rows, {name: given[name] for name in names if name in given})

    def __call__(self, *values: Any) -> None:
        inputs = values[: len(self._layout.inputs)]
        self._outputs[-1].hold(None)  # Frees the last run's tape before this one's is made.
        for check in tuple(self._layout.checking(inputs)):
            check()
        self._layout.describing_states(inputs, functools.partial(self._run, inputs))

    def _run(self, inputs: Sequence[Any]) -> None:
        layout, net, steps = self._layout, self._net, len(inputs[0])
        sequences = dict(zip(layout.inputs, inputs, strict=True)) | _new_histories(layout, inputs)
        linked = {link.external: sequences[link.external] for link in layout.links if layout.backward_net is not None}
        tape = StepTape(steps, linked, {name: Series(steps) for name in self._kept}, {}, {})
        net.start(inputs)
        given = {link.internal: _linked(link, sequences, steps) for link in self._reads}
        targets = {link: _linked(link, sequences, steps).rows for link in layout.updates.values()}
        work = [*self._work(given, targets), net.saving(tape.kept)]
        for part in (range(steps)[first : first + STEPS_AT_ONCE] for first in range(0, steps, STEPS_AT_ONCE)):
            loading = net.passage(given | self._run_before_loop(sequences, part), loads=True)
            for step in part:
                net.run(step, loading, work)
                states = [net.result(link.internal, rows[step], "the state") for link, rows in targets.items()]
                _torch.copy_all([rows[step] for rows in targets.values()], states)
        for link, rows in targets.items() if steps else ():
            if (shape := net.blobs[link.internal].value.shape) != rows[0].shape:
                tape.shapes[link.external] = shape
        tape.constants = {name: net.blobs[name].value for name in self._constants}
        net.bind(tape.constants)  # So that the next run does not write over them.
        net.finish()
        results = [sequences[alias.state][alias.offset :] for alias in layout.aliases]
        for blob, result in zip(self._outputs, (*results, tape), strict=True):
            blob.hold(result)


class Backward:
    def __init__(self, op: Operator, layout: Layout) -> None:
        self._layout = layout
        owners = {f"{name}_grad": name for name in (*layout.inputs, *layout.states)}
        for link in layout.backward_links:
            if link.external not in owners:
                raise ValueError(f'the backward link to "{link.external}" is not the gradient of a state or an input')
        links = [link._replace(external=owners[link.external]) for link in layout.backward_links]
        arrives = [
            link.external in layout.states and link.offset == layout.updates[link.external].offset for link in links
        ]
        self._arriving = [link for link, is_arriving in zip(links, arrives, strict=True) if is_arriving]
        self._terms = terms = Terms(layout)
        provided = [*(link.internal for link in (*layout.links, *self._arriving)), *_kept_blobs(layout)]
        unwritten = [name for product in terms.products.values() for name in product.op.output]
        self._net = net = _StepNet(op, layout, terms.net, [*provided, *unwritten])
        # A gradient that the backward net never mentions is zero.
        self._leaving = [link for link in links if link not in self._arriving and link.internal in net.blobs]
        running = [each for position, each in enumerate(net.operators) if position not in terms.skipped]
        self._needed = {blob.name for each in running for blob in each.input_blobs}
        self._needed.update((name for _, name, _ in terms.added), (link.internal for link in self._leaving))

    def _series(
        self, tape: StepTape, sequences: Mapping[str, Tensor], totals: Mapping[str, Tensor]
    ) -> dict[str, Series]:
        """Everything that the backward net is given anew at each step."""
        layout, read = self._layout, {link.internal for link in self._layout.reads}

        def linked(links: Iterable[Link], sources: Mapping[str, Tensor]) -> dict[str, Series]:
            shapes = {link: None if link.internal in read else tape.shapes.get(link.external) for link in links}
            return {link.internal: _linked(link, sources, tape.steps, shape) for link, shape in shapes.items()}

        return linked(layout.links, sequences) | tape.kept | linked(self._arriving, totals)

    def _schedule(
        self, given: Mapping[str, Series], steps: int, results: Mapping[int, Tensor]
    ) -> tuple[list[Callable[[], object]], list[tuple[Product, list[Series]]]]:
        """The work of one step, and each product that waits, with the series of its factors."""
        net, terms = self._net, self._terms
        extras: dict[int, list[Callable[[], object]]] = collections.defaultdict(list)
        for position, name, parameter in terms.added:
            extras[position].append(functools.partial(self._add, results[parameter], name))
        work, waiting, written = list[Callable[[], object]](), [], set[str]()
        for position, each in enumerate(net.operators):
            work += extras[position]
            if product := terms.products.get(position):
                known = {name: given[name] for name in product.factors if name in given and name not in written}
                saved = {name: Series(steps) for name in product.factors if name not in known}
                work.append(net.saving(saved))
                waiting.append((product, [(known | saved)[name] for name in product.factors]))
            if position not in terms.skipped:
                work.append(each.run)
                written.update(each.definition.output)
        return work + extras[len(net.operators)], waiting

    def _add(self, total: Tensor, name: str) -> None:
        total.add_(self._net.result(name, total, "a parameter"))

    def __call__(self, inputs: Sequence[Any], tape: object, grads: Mapping[int, Tensor]) -> dict[int, Tensor]:
        if not isinstance(tape, StepTape) or not tape.sequences:
            raise TypeError("its last input must come from a RecurrentNetwork that ran on the same engine")
        layout, net, steps = self._layout, self._net, tape.steps
        shared = dict(zip(layout.inputs, inputs, strict=True))
        sequences = shared | {state: tape.sequences[state] for state in layout.states}
        linked = {*layout.states, *(link.external for link in self._leaving)}
        totals = {name: torch.zeros_like(sequences[name], memory_format=torch.contiguous_format) for name in linked}
        for position, grad in grads.items():
            totals[layout.aliases[position].state][layout.aliases[position].offset :] += grad
        results = {position: torch.zeros_like(inputs[position]) for _, _, position in self._terms.added}

        net.start(inputs)
        net.bind(tape.constants)
        given = self._series(tape, sequences, totals)
        work, waiting = self._schedule(given, steps, results)
        loading = net.passage({name: each for name, each in given.items() if name in self._needed}, loads=True)
        reached = [link for link in self._leaving if totals[link.external].is_floating_point()]  # Not indices.
        leaving = [(link.internal, _linked(link, totals, steps).rows) for link in reached]
        for step in reversed(range(steps)):
            net.run(step, loading, work)
            for name, rows in leaving:
                rows[step].add_(net.result(name, rows[step], "a gradient"))
        net.finish()

        for product, factors in waiting:
            for stacks in stacks_of(factors):
                with torch.autocast(stacks[0].device.type, enabled=False):
                    sums = product.sums(shared, *stacks)
                for output, position in product.targets.items():
                    term = sums[output].reshape(inputs[position].shape)
                    results[position] = results[position].add_(term) if position in results else term
        for state, position in layout.states.items():
            results[position] = totals.pop(state)[: layout.updates[state].offset].sum_to_size(inputs[position].shape)
        return results | {layout.inputs.index(name): total for name, total in totals.items()}
