"""Which blobs of a net Alias ties together, so that a write to one changes the others."""

from collections.abc import Collection, Iterable, Sequence

from c2dropout.core.passes.dropout_arguments import is_fixed_in_test_mode
from c2dropout.proto import caffe2_pb2

Ties = dict[str, frozenset[str]]
"""For some blobs, the others that share the memory of each."""

_PASSING_THROUGH = ("StopGradient", "Alias", "EnqueueBlobs", "SafeEnqueueBlobs")
_RESHAPING = ("Reshape", "ExpandDims", "Squeeze")


def leaves_as_it_is(op: caffe2_pb2.OperatorDef, output: str) -> bool:
    """Whether the operator has this output in place, and changes nothing of it."""
    return output in op.input and (op.type in _PASSING_THROUGH or is_fixed_in_test_mode(op))


def changed_outputs(op: caffe2_pb2.OperatorDef) -> list[str]:
    """The outputs whose elements the operator may change."""
    reshaped = op.input[:1] if op.type in _RESHAPING else ()
    return [name for name in op.output if name not in reshaped and not leaves_as_it_is(op, name)]


def ties_at(operators: Sequence[caffe2_pb2.OperatorDef], given: Iterable[Collection[str]] = ()) -> list[Ties]:
    """For each operator, the ties that its blobs may have when it starts. `given` groups are tied before the run.

    A tie outlasts its run, so an Alias counts for the operators before it too.
    """
    groups = {name: frozenset(group) for group in given for name in group}
    found: list[Ties] = [{} for _ in operators]
    if not groups and all(op.type != "Alias" for op in operators):
        return found
    for op, ties in [*zip(operators, found, strict=True)] * 2:
        for name in (*op.input, *op.output):
            if others := groups.get(name, frozenset()) - {name}:
                ties[name] = others.union(ties.get(name, ()))
        for source, alias in zip(op.input, op.output, strict=False) if op.type == "Alias" else ():
            left, joined = groups.get(alias, frozenset()) - {alias}, groups.get(source, frozenset([source])) | {alias}
            groups.update(dict.fromkeys(left, left))
            groups.update(dict.fromkeys(joined, joined))
    return found


def written_through(op: caffe2_pb2.OperatorDef, ties: Ties) -> dict[str, str]:
    """The blobs that the operator changes without naming them as outputs, each with the output that it is tied to."""
    if not ties or op.type == "Alias":
        return {}
    return {other: name for name in changed_outputs(op) for other in sorted(ties.get(name, ()))}
