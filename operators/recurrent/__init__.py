"""RecurrentNetwork and its gradient: a step net, run for each step of a sequence.

Engine LAYERWISE runs stacked LSTMs, GRUs and plain cells a layer at a time, and STEPWISE runs any step net. DEFAULT is
the first that fits.
"""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from c2dropout._warnings import PerformanceWarning
from c2dropout.core import (
    Arguments,
    Gradient,
    Operator,
    Run,
    register_engine,
    register_gradient,
    register_operator,
)
from c2dropout.core.passes.dataflow import changed_by_steps
from c2dropout.core.runtime.prepared import prepared
from c2dropout.operators.common import EVERY_INPUT, check_shape
from c2dropout.operators.recurrent import layerwise, stepwise
from c2dropout.operators.recurrent.layout import ARGUMENTS, Layout
from c2dropout.operators.recurrent.rewriting import NotLayeredError, SequenceNet, as_sequence_net

LAYERWISE, STEPWISE = "LAYERWISE", "STEPWISE"


def _plan(op: Operator, layout: Layout) -> SequenceNet | None:
    """Settles the engine, which is the same for an operator and its gradient."""
    asked, op.engine = op.engine, STEPWISE
    if asked == STEPWISE:
        return None
    try:
        if op.clock is not None:  # Its scratch is reused from run to run, and an outer loop needs every run's.
            raise NotLayeredError("it is inside another RecurrentNetwork")
        plan = as_sequence_net(layout)
    except NotLayeredError as reason:
        if asked == LAYERWISE and not op.definition.is_gradient_op:
            warnings.warn(f"{op.label} runs a step at a time, because {reason}", PerformanceWarning, stacklevel=2)
        return None
    op.engine = LAYERWISE
    return plan


def _forward(op: Operator) -> Run:
    layout = Layout(op.definition, op.definition.input)
    if len(op.outputs) != len(layout.aliases) + 1:
        raise ValueError(
            f"needs an output for each of {len(layout.aliases)} aliases, and one more; got {len(op.outputs)}"
        )
    plan = _plan(op, layout)
    return stepwise.Forward(op, layout) if plan is None else prepared(layerwise.Forward(op, layout, plan))


def _shapes(args: Arguments, *inputs: Tensor) -> list[Tensor]:
    initial = dict(zip(args.strings("recurrent_states"), args.ints("initial_recurrent_state_ids"), strict=True))
    outputs = []
    for name, offset in zip(args.strings("alias_src"), args.ints("alias_offset"), strict=True):
        state = inputs[initial[name]]
        length = len(inputs[0]) + (len(state) if state.dim() == 3 else 1)
        outputs.append(state.new_empty((length, inputs[0].shape[1], state.shape[-1]))[offset:])
    return outputs


def _backward(op: Operator) -> Run:
    """Its inputs are the gradients of `outputs_with_grads`, then the forward operator's inputs, then its outputs."""
    with_gradients = op.args.ints("outputs_with_grads")
    first, end = len(with_gradients), op.input_count - len(op.args.strings("alias_src", ())) - 1
    layout = Layout(op.definition, op.definition.input[first:end])
    _check_differentiable(layout, with_gradients)
    positions = layout.differentiable_inputs()
    if not 1 + len(layout.params) + len(layout.states) <= len(op.outputs) <= len(positions):
        raise ValueError(f"has gradients for {len(positions)} inputs, but {len(op.outputs)} outputs")
    plan = _plan(op, layout)
    backward = stepwise.Backward(op, layout) if plan is None else layerwise.Backward(op, layout, plan, with_gradients)

    def run(*values: Any) -> None:
        inputs, grads = values[first:end], dict(zip(with_gradients, values, strict=False))
        for position, grad in grads.items():
            check_shape(grad, values[end + position].shape, f"like output {position}, its gradient")
        results = backward(inputs, values[op.input_count - 1], grads)
        for output, position in zip(op.outputs, positions, strict=False):
            output.copy(results[position]) if position in results else output.like(inputs[position]).zero_()

    return run


def _check_differentiable(layout: Layout, with_gradients: list[int]) -> None:
    if layout.backward_net is None:
        raise ValueError("has no gradient, because it was built with forward_only")
    for link in layout.overlapping:
        raise ValueError(f'has no gradient, because the window of "{link.internal}" has a value from the same step')
    if not set(with_gradients) <= set(range(len(layout.aliases))):
        raise ValueError(f"outputs_with_grads must be between 0 and {len(layout.aliases) - 1}, got {with_gradients}")


def _gradient_shapes(args: Arguments, *values: Tensor) -> list[Tensor]:
    inputs = values[len(args.ints("outputs_with_grads")) :]
    return [inputs[position] for position in (0, *args.ints("param", ()), *args.ints("initial_recurrent_state_ids"))]


def _register(name: str, factory: Callable[[Operator], Run], shapes: Callable[..., list[Tensor]]) -> None:
    some = (1, None)
    register_operator(name, inputs=some, outputs=some, arguments=ARGUMENTS, opaque=EVERY_INPUT, shapes=shapes)(factory)
    for engine in (LAYERWISE, STEPWISE):
        register_engine(name, engine)(factory)


_register("RecurrentNetwork", _forward, lambda args, *inputs: [*_shapes(args, *inputs), Tensor().to("meta")])
_register("RecurrentNetworkGradient", _backward, _gradient_shapes)


@register_gradient("RecurrentNetwork")
def recurrent_rule(g: Gradient) -> None:
    """Every output that has a gradient passes it back. Caffe2 drops those that `outputs_with_grads` leaves out."""
    layout = Layout(g.forward, g.inputs)
    with_gradients = [position for position in range(len(layout.aliases)) if g.output_flows[position] is not None]
    _check_differentiable(layout, [*with_gradients, *g.args.ints("outputs_with_grads", ())])
    for name in sorted(changed_by_steps(g.forward).intersection(g.inputs[position] for position in layout.params)):
        raise ValueError(f'its step net overwrites "{name}", which has a gradient; write to another name there')
    inputs = [*map(g.output_grad, with_gradients), *g.inputs, *g.outputs]
    outputs = [g.input_grad(position) for position in layout.differentiable_inputs()]
    g.emit("RecurrentNetworkGradient", inputs, outputs, outputs_with_grads=with_gradients)
