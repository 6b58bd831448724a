"""Runs stacked recurrent layers one at a time, from the net over whole sequences that rewriting.py has made.

Only each layer's recurrent product and cell then stay in a loop over time. Everything between the layers, and every
weight's gradient, becomes one large operation.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from c2dropout.core import Operator
from c2dropout.core.autodiff.backward import backward_pass
from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.runtime.blobs import Blob, bind_read_only
from c2dropout.core.runtime.executor import bind_inner_net
from c2dropout.core.runtime.operator import Clock
from c2dropout.kernels.layers.recurrent import Tape
from c2dropout.operators.recurrent.layout import Layout
from c2dropout.operators.recurrent.rewriting import SequenceNet, input_name
from c2dropout.proto import caffe2_pb2

_FORWARD_ONLY_STEPS = 64  # With no backward pass, so many steps go through the layers at once. It bounds the scratch.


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
        # Or they would still be here while the next run made its own.
        bind_read_only(self._blobs, {name: None for name in self._needed if isinstance(tape.get(name), Tape)})
        results = {position: blob.value for position, blob in self._results.items()}
        for position, result in results.items():
            if result.numel() == inputs[position].numel():
                results[position] = result.reshape(inputs[position].shape)
            else:  # A sequence with more steps than the first.
                results[position] = torch.cat([result, torch.zeros_like(inputs[position][len(result) :])])
        return results
