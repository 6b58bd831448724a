"""Runs stacked recurrent layers one at a time, from the net over whole sequences that rewriting.py has made.

Only each layer's recurrent product and cell then stay in a loop over time. Everything between the layers, and every
weight's gradient, becomes one large operation.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout.core import Operator
from c2dropout.core.autodiff.backward import backward_pass
from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.runtime.blobs import Blob, bind_read_only
from c2dropout.core.runtime.executor import bind_inner_net
from c2dropout.core.runtime.operator import Clock
from c2dropout.core.runtime.prepared import Steps, step
from c2dropout.operators.recurrent.layout import STEPS_AT_ONCE, Layout
from c2dropout.operators.recurrent.rewriting import SequenceNet, input_name
from c2dropout.proto import caffe2_pb2


class _Scratch:
    """An inner net's own blobs. They are emptied when the tape's blob gets another value, as it does from Free."""

    def __init__(self, blobs: Iterable[Blob]) -> None:
        self._blobs = list(blobs)

    def forget(self) -> None:
        for blob in self._blobs:
            blob.hold(None)


class Forward:
    def __init__(self, op: Operator, layout: Layout, plan: SequenceNet) -> None:
        self._layout, self._states, self._outputs = layout, plan.outputs, op.outputs
        self._names = [input_name(layout, position) for position in range(len(layout.inputs))]
        self._blobs = {name: Blob(name) for name in self._names}
        self._clock = Clock(whole_sequence=True)
        self._net = bind_inner_net(op, plan.net, self._blobs, self._clock)
        self._tape, self._scratch = op.output_blobs[-1], _Scratch(self._blobs.values())
        self._sequences = {link.external for link in layout.reads if link.external not in layout.states}

    def __call__(self, *inputs: Any) -> Steps:
        layout = self._layout
        yield from layout.checking(inputs)
        steps, batch = inputs[0].shape[:2]
        results = []
        for output, alias in zip(self._outputs, layout.aliases, strict=False):
            initial = inputs[layout.states[alias.state]]
            results.append(output.empty((steps if alias.offset == 1 else 1, batch, initial.shape[-1]), initial.dtype))
        self._outputs[-1].set(tape := dict[str, Any]())
        self._tape.add_user(self._scratch)

        length = STEPS_AT_ONCE if layout.backward_net is None else max(steps, 1)
        for first in range(0, max(steps, 1), length):
            part = slice(first, min(first + length, steps))
            given = {
                name: x[part] if name in self._sequences else x for name, x in zip(self._names, inputs, strict=True)
            }
            targets = [
                out[part] if alias.offset == 1 else out for out, alias in zip(results, layout.aliases, strict=True)
            ]
            yield step(layout.describing_states, inputs, step(self._run, first, given, targets, tape))

    def _run(self, first: int, given: dict[str, Any], targets: list[Tensor], tape: dict[str, Any]) -> None:
        layout, blobs = self._layout, self._blobs
        lasts = {self._names[at]: blobs[self._states[state, -1]].value for state, at in layout.states.items() if first}
        bind_read_only(blobs, given | lasts)
        self._clock.step = first
        tape.clear()
        self._net.run()
        _torch.copy_all(targets, [blobs[self._states[alias]].value for alias in layout.aliases])
        if layout.backward_net is not None:
            tape.update({name: blob.value for name, blob in blobs.items()})


class Backward:
    """Its net writes straight into the operator's outputs."""

    def __init__(self, op: Operator, layout: Layout, plan: SequenceNet, with_gradients: Sequence[int]) -> None:
        self._arriving = {position: plan.outputs[layout.aliases[position]] for position in with_gradients}
        given = {name: f"{name}_from_outside" for name in self._arriving.values()}
        operators, gradients = backward_pass(plan.net.op, given, plan.net.name)
        net = caffe2_pb2.NetDef(
            name=f"the gradient of {plan.net.name}", op=operators, device_option=plan.net.device_option
        )
        self._needed = free_blobs(net)
        self._blobs = {name: Blob(name) for name in (*self._needed, *given.values())}
        found = {str(name): str(gradient) for name, gradient in gradients.items()}
        self._results = {
            position: self._blobs.setdefault(found[name], blob)
            for position, blob in zip(layout.differentiable_inputs(), op.output_blobs, strict=False)
            if (name := input_name(layout, position)) in found
        }
        self._net = bind_inner_net(op, net, self._blobs, Clock(whole_sequence=True))
        own = [blob for blob in self._blobs.values() if blob not in op.output_blobs]
        self._tape, self._scratch = op.input_blobs[op.input_count - 1], _Scratch(own)

    def __call__(self, inputs: Sequence[Any], tape: object, grads: Mapping[int, Tensor]) -> dict[int, Tensor]:
        if not isinstance(tape, dict) or not tape:
            raise TypeError("its last input must come from a RecurrentNetwork that ran on the same engine")
        self._tape.add_user(self._scratch)
        arriving: dict[str, Tensor] = {}
        for position, grad in grads.items():
            name = f"{self._arriving[position]}_from_outside"
            arriving[name] = arriving[name] + grad if name in arriving else grad
        bind_read_only(self._blobs, {**{name: tape.get(name) for name in self._needed}, **arriving})
        self._net.run()
        results = {position: blob.value for position, blob in self._results.items()}
        for position, result in results.items():
            if result.numel() != inputs[position].numel():  # A sequence with more steps than the first.
                results[position] = torch.cat([result, torch.zeros_like(inputs[position][len(result) :])])
            elif result.shape != inputs[position].shape:
                results[position] = result.reshape(inputs[position].shape).clone()
        return results
