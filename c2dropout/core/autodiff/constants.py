"""Finds where an input that is usually a constant, such as a loss's labels or weights, is not one.

Caffe2 gives such inputs no gradient. That is harmless for data, but if the input is computed from a blob that has a
gradient, that gradient lacks a term.
"""

from collections.abc import Collection, Sequence

from c2dropout.core import registry
from c2dropout.proto import caffe2_pb2

Read = tuple[int, str]
"""An operator's position, and the name of one of its inputs."""


def varying_reads(operators: Sequence[caffe2_pb2.OperatorDef], reached: Collection[Read]) -> set[Read]:
    """The reads of each value that a read in `reached` gives a gradient to, and of all that is computed from those.

    StopGradient's output does not count, since its user has no use for that gradient.
    """
    writers: dict[str, int] = {}
    sources: dict[Read, tuple[int | None, str]] = {}
    for position, operator in enumerate(operators):
        sources.update({(position, name): (writers.get(name), name) for name in operator.input})
        writers.update(dict.fromkeys(operator.output, position))

    varying = {sources[read] for read in reached}
    for position, operator in enumerate(operators):
        outputs = [(position, name) for name in operator.output]
        if operator.type == "StopGradient":
            varying.difference_update(outputs)
        elif any(sources[position, name] in varying for name in operator.input) and _passes_gradients(operator.type):
            varying.update(outputs)
    return {read for read, source in sources.items() if source in varying}


def _passes_gradients(kind: str) -> bool:
    return registry.IsOperator(kind) and registry.entry(kind).gradient not in (None, registry.pass_nothing_back)
