"""Reads the values of a step net's blobs from what a RecurrentNetwork has kept for its gradient."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from c2dropout.operators.recurrent.layout import Layout
from c2dropout.operators.recurrent.rewriting import as_sequence_net
from c2dropout.operators.recurrent.stepwise import StepTape


def step_values(layout: Layout, tape: object) -> Iterator[tuple[str, Sequence[Any]]]:
    """Each blob that the tape has, with its value at every step. The values are not copies."""
    if layout.backward_net is None:
        raise ValueError("a RecurrentNetwork that was built with forward_only keeps nothing of its steps")
    if isinstance(tape, StepTape):
        times, sequences = range(tape.steps), tape.sequences
        yield from ((name, [value] * tape.steps) for name, value in tape.constants.items())
        yield from ((name, [series.at(t) for t in times]) for name, series in tape.kept.items())
    elif isinstance(tape, Mapping) and tape:
        plan = as_sequence_net(layout)
        times, sequences = range(len(tape[layout.inputs[0]])), dict(tape)
        layers = [op for op in plan.net.op if op.type == "_Layer"]
        histories = {op.output[2 * n]: each for op in layers for n, each in enumerate(tape[op.output[-1]].histories)}
        sequences |= {state: histories[plan.outputs[state, 1]] for state in layout.states}
        yield from ((name, [tape[whole][t : t + 1] for t in times]) for name, whole in plan.sequences.items())
    else:
        raise ValueError("its steps are not in the workspace: run the net first")
    yield from ((link.internal, [link.view(sequences[link.external], t) for t in times]) for link in layout.links)
