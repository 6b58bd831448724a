"""Runs any step net, one time step after another."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from c2dropout.core import Operator, Output
from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.devices import HOST
from c2dropout.core.passes.dataflow import changed_blobs, python_inputs
from c2dropout.core.runtime.blobs import Blob, bind_read_only, untie
from c2dropout.core.runtime.executor import bind_inner_net
from c2dropout.core.runtime.operator import Clock
from c2dropout.operators.recurrent.layout import Layout, Link
from c2dropout.proto import caffe2_pb2


@dataclass
class StepTape:
    histories: dict[str, Tensor]
    steps: list[dict[str, Any]]
    """For each step, the blobs that the backward net reads and no link provides."""
    shapes: dict[str, torch.Size]
    """By state, the shape of a step's new value, where that is not the state's own: it may lack the axis of time."""


@functools.lru_cache(maxsize=4096)
def _timestep(step: int) -> Tensor:
    return torch.tensor([step], dtype=torch.int32, device=HOST)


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
        changed = set().union(*changed_blobs(net.op), *map(python_inputs, net.op))
        shared = changed.intersection(free_blobs(net)).difference(provided)
        self._updated = [blob for blob in dict.fromkeys(op.input_blobs) if blob.name in shared]
        op.output_blobs += self._updated

    def start(self, inputs: Sequence[Any]) -> None:
        self.bind(dict(zip(self._inputs, inputs, strict=True)))
        self.bind({blob.name: blob.value for blob in self._unlisted})

    def finish(self) -> None:
        for blob in self._updated:
            if (value := self.blobs[blob.name].value) is not blob.value:
                output = Output(blob, HOST)
                output.copy(value, value.device) if isinstance(value, Tensor) else output.set(value)

    def bind(self, values: Mapping[str, Any]) -> None:
        bind_read_only(self.blobs, values)

    def run(self, step: int) -> None:
        self._clock.step = step
        self.bind({self._timestep: _timestep(step)})
        self._net.run()

    def result(self, name: str, like: Tensor, role: str) -> Tensor:
        value: object = self.blobs[name].value
        if value is like:
            return like
        if not isinstance(value, Tensor) or value.numel() != like.numel() or value.shape[-1:] != like.shape[-1:]:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else "no tensor"
            raise ValueError(f'{role} has shape {list(like.shape)}, but the step net gives "{name}" {found}')
        return value.reshape(like.shape)


def _views(links: Iterable[Link], sequences: Mapping[str, Tensor], step: int) -> dict[str, Tensor]:
    return {link.internal: link.view(sequences[link.external], step) for link in links}


def _kept_blobs(layout: Layout) -> list[str]:
    if layout.backward_net is None:
        return []
    operators = layout.step_net.op
    written = {name for op in operators for name in (*op.output, *python_inputs(op))}.union(*changed_blobs(operators))
    in_histories = {link.internal for link in layout.updates.values()}
    return [name for name in free_blobs(layout.backward_net) if name in written - in_histories]


class Forward:
    def __init__(self, op: Operator, layout: Layout) -> None:
        self._layout, self._kept = layout, _kept_blobs(layout)
        self._net = _StepNet(op, layout, layout.step_net, [link.internal for link in layout.links])
        taken = {*layout.inputs, *free_blobs(layout.step_net), *(link.internal for link in layout.reads)}
        self._written_in_place = {link.internal: link for link in layout.updates.values() if link.internal not in taken}

    def __call__(self, inputs: Sequence[Any], steps: int) -> tuple[list[Tensor], StepTape]:
        layout, net = self._layout, self._net
        tape = StepTape(layout.new_histories(inputs, steps), [], {})
        sequences = {**dict(zip(layout.inputs, inputs, strict=True)), **tape.histories}
        net.start(inputs)
        for step in range(steps):
            net.bind(_views(layout.reads, sequences, step))
            targets = {link: link.view(sequences[link.external], step) for link in layout.updates.values()}
            for name, link in self._written_in_place.items():
                blob = net.blobs[name]
                if blob.tie:
                    untie(blob)
                blob.value, blob.owned = targets[link], True
            net.run(step)
            for link, target in targets.items():
                if (value := net.result(link.internal, target, "the state")) is not target:
                    target.copy_(value)
                    tape.shapes[link.external] = net.blobs[link.internal].value.shape
            if layout.backward_net is not None:
                tape.steps.append({name: net.blobs[name].value for name in self._kept})
                net.bind(tape.steps[-1])  # So that the next step does not write over them.
        net.finish()
        return [tape.histories[alias.state][alias.offset :] for alias in layout.aliases], tape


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
        provided = [*(link.internal for link in (*layout.links, *self._arriving)), *_kept_blobs(layout)]
        self._net = _StepNet(op, layout, layout.backward_net, provided)
        # A gradient that the backward net never mentions is zero.
        self._leaving = [link for link in links if link not in self._arriving and link.internal in self._net.blobs]
        self._params = {position: name for position, name in layout.params.items() if name in self._net.blobs}

    def __call__(self, inputs: Sequence[Any], tape: object, grads: Mapping[int, Tensor]) -> dict[int, Tensor]:
        if not isinstance(tape, StepTape):
            raise TypeError("its last input must come from a RecurrentNetwork that ran on the same engine")
        layout, net = self._layout, self._net
        sequences = {**dict(zip(layout.inputs, inputs, strict=True)), **tape.histories}
        linked = {*layout.states, *(link.external for link in self._leaving)}
        totals = {name: torch.zeros_like(sequences[name]) for name in linked}
        for position, grad in grads.items():
            totals[layout.aliases[position].state][layout.aliases[position].offset :] += grad
        results = {position: torch.zeros_like(inputs[position]) for position in self._params}

        read = {link.internal for link in layout.reads}
        net.start(inputs)
        for step, kept in reversed(list(enumerate(tape.steps))):
            net.bind({**_views(layout.links, sequences, step), **kept, **_views(self._arriving, totals, step)})
            for link in (*layout.updates.values(), *self._arriving):
                if link.external in tape.shapes and link.internal not in read:
                    net.bind({link.internal: net.blobs[link.internal].value.view(tape.shapes[link.external])})
            net.run(step)
            for link in self._leaving:
                target = link.view(totals[link.external], step)
                target.add_(net.result(link.internal, target, "a gradient"))
            for position, name in self._params.items():
                results[position].add_(net.result(name, results[position], "a parameter"))
        net.finish()

        for state, position in layout.states.items():
            results[position] = totals.pop(state)[: layout.updates[state].offset].sum_to_size(inputs[position].shape)
        return results | {layout.inputs.index(name): total for name, total in totals.items()}
