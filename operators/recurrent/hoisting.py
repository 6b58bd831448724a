"""Finds the operators of a step net that do not depend on its states, and so can run before the loop over time."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from c2dropout.core import Arguments, registry
from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.passes.dataflow import inner_nets
from c2dropout.core.runtime.randomness import RANDOM_FILLS
from c2dropout.operators.recurrent.layout import Layout
from c2dropout.proto import caffe2_pb2

# Add and Mul are not among these: they broadcast from the last axis, so they could line time up with the batch.
SAME_AT_EVERY_STEP = ("Sum", "Copy", "Scale", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "Elu", "Clip", "Gelu", "Swish")


def is_same_at_every_step(op: caffe2_pb2.OperatorDef, varies: Sequence[bool]) -> bool:
    """Whether a run on whole sequences, for the inputs that vary, gives every step's result along the first axis."""
    if op.type == "FC":
        return list(varies) == [True, False, False] and Arguments(op.arg).int("axis", 1) > 0
    if op.type == "Gather":
        return list(varies) == [False, True] and Arguments(op.arg).int("axis", 0) == 0
    return op.type in SAME_AT_EVERY_STEP and all(varies)


def shows_its_dataflow(net: caffe2_pb2.NetDef) -> bool:
    """Whether each operator reads only its inputs and writes only its outputs, so that names tell what may move."""
    return not any(op.type == "Alias" or op.type.startswith("Python") or inner_nets(op) for op in net.op)


def _is_repeatable(op: caffe2_pb2.OperatorDef) -> bool:
    """Whether equal inputs give equal outputs, and nothing else happens. Of a user's operator, that is not known."""
    if not registry.runs_built_in(op) or op.type in RANDOM_FILLS or "Dropout" in op.type or op.type == "Iter":
        return False
    return not registry.entry(op.type).schema.has_side_effects(Arguments(op.arg))


class Hoisted(NamedTuple):
    positions: list[int]
    """Of the operators that run before the loop."""
    constants: set[str]
    """Their results that are the same at every step. The loop does not write these."""
    sequences: set[str]
    """Their other results, which have all steps along the first axis."""


def hoisted(layout: Layout, pinned: Collection[str] = ()) -> Hoisted:
    """An operator moves up if no earlier one that stays has touched its outputs, and none of those is `pinned`."""
    net, found = layout.step_net, Hoisted([], set(), set())
    if not shows_its_dataflow(net):
        return found
    free, written = set(free_blobs(net)), {name for op in net.op for name in op.output}
    varying = dict.fromkeys(free - written - {layout.timestep, *(link.internal for link in layout.links)}, False)
    varying |= {link.internal: True for link in layout.reads if link.external not in layout.states and link.window == 1}
    touched, overwritten = {*free, *pinned, *layout.inputs}, set[str]()
    for position, op in enumerate(net.op):
        varies = [varying[name] for name in op.input if name in varying]
        may_move = len(varies) == len(op.input) and touched.isdisjoint(op.output) and _is_repeatable(op)
        if may_move and (not any(varies) or is_same_at_every_step(op, varies)):
            found.positions.append(position)
            varying |= dict.fromkeys(op.output, any(varies))
            found.constants.difference_update(op.output)
            found.sequences.difference_update(op.output)
            (found.sequences if any(varies) else found.constants).update(op.output)
            continue
        touched.update(op.input, op.output)
        overwritten.update(op.output)
        for name in op.output:
            varying.pop(name, None)
    spoiled = found.constants & overwritten
    return hoisted(layout, {*pinned, *spoiled}) if spoiled else found
