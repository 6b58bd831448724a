"""Which operators of a net read and write each blob: by name, through an Alias, or from a net or function within."""

import bisect
import collections
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from c2dropout.core.arguments import Arguments
from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.building.python_functions import PASS_WORKSPACE, PYTHON_OPERATORS
from c2dropout.core.passes.dropout_arguments import is_fixed_in_test_mode
from c2dropout.proto import caffe2_pb2
from c2dropout.proto.net_files import parse_net

Ties = dict[str, frozenset[str]]
"""For some blobs, the others that share the memory of each."""

_PASSING_THROUGH = ("StopGradient", "Alias", "EnqueueBlobs", "SafeEnqueueBlobs")
_RESHAPING = ("Reshape", "ExpandDims", "Squeeze")


def is_unchanged_in_place(op: caffe2_pb2.OperatorDef, output: str) -> bool:
    """Whether the operator has this output in place, and changes nothing of it."""
    return output in op.input and (op.type in _PASSING_THROUGH or is_fixed_in_test_mode(op))


def reshapes(op: caffe2_pb2.OperatorDef) -> bool:
    return op.type in _RESHAPING


def changed_outputs(op: caffe2_pb2.OperatorDef) -> list[str]:
    """The outputs whose elements the operator may change."""
    reshaped = op.input[:1] if op.type in _RESHAPING else ()
    return [name for name in op.output if name not in reshaped and not is_unchanged_in_place(op, name)]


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


def _holds_text_net(argument: caffe2_pb2.Argument) -> bool:
    """Older files hold a step net as text."""
    return argument.name in ("step_net", "backward_step_net") and argument.HasField("s") and not argument.HasField("n")


def _nets_in(argument: caffe2_pb2.Argument) -> list[caffe2_pb2.NetDef]:
    if _holds_text_net(argument):
        return [parse_net(argument.s, argument.name)]
    return [*argument.nets, *([argument.n] if argument.HasField("n") else [])]


def inner_nets(op: caffe2_pb2.OperatorDef) -> list[caffe2_pb2.NetDef]:
    """The nets in an operator's arguments, for reading: one that is stored as text is a parsed copy."""
    return [net for argument in op.arg for net in _nets_in(argument)]


def editable_inner_nets(op: caffe2_pb2.OperatorDef) -> list[caffe2_pb2.NetDef]:
    """As `inner_nets`, after storing each as a message, so that an edit of one is an edit of the operator."""
    for argument in filter(_holds_text_net, op.arg):
        argument.n.CopyFrom(*_nets_in(argument))
        argument.ClearField("s")
    return inner_nets(op)


def named_within(op: caffe2_pb2.OperatorDef) -> Iterator[str]:
    """The blobs that the operator's inner nets read or write, at any depth."""
    for net in inner_nets(op):
        for inner in net.op:
            yield from (*inner.input, *inner.output, *named_within(inner))


def _from_outside(op: caffe2_pb2.OperatorDef) -> Iterator[tuple[caffe2_pb2.NetDef, set[str]]]:
    """The operator's step net, if it runs one, with the blobs that this reads from the net around it."""
    for argument in op.arg if op.type == "RecurrentNetwork" else ():
        for net in _nets_in(argument) if argument.name == "step_net" else ():
            yield net, set(free_blobs(net)).difference(Arguments(op.arg).strings("link_internal", ()))


def changed_by_steps(op: caffe2_pb2.OperatorDef) -> set[str]:
    """The blobs that the operator's step net updates, though they are not its outputs, such as running means."""
    return {
        name for net, outer in _from_outside(op) for name in outer.intersection(set().union(*changed_blobs(net.op)))
    }


def changed_blobs(operators: Sequence[caffe2_pb2.OperatorDef]) -> list[set[str]]:
    """For each operator, the blobs whose elements it changes: as outputs, through an Alias, or from a step net."""
    pairs = zip(operators, ties_at(operators), strict=True)
    return [{*changed_outputs(op), *written_through(op, ties), *changed_by_steps(op)} for op, ties in pairs]


def python_inputs(op: caffe2_pb2.OperatorDef) -> set[str]:
    """The blobs, other than outputs, that the operator lets a Python function change. Only a run tells if it does."""
    if op.type in PYTHON_OPERATORS:
        return set(op.input).difference(op.output)
    return {name for net, outer in _from_outside(op) for inner in net.op for name in outer & python_inputs(inner)}


class Dataflow:
    """An operator reads its inputs before it writes its outputs. It counts as reading whatever its inner nets name."""

    def __init__(self, net: caffe2_pb2.NetDef, kept: Collection[str]) -> None:
        self._end = len(net.op)
        self._visible = {*kept, *net.external_output}
        if any(op.type in PYTHON_OPERATORS and Arguments(op.arg).bool(PASS_WORKSPACE, False) for op in net.op):
            self._visible.update(name for op in net.op for name in op.output)  # Its function may read any of them.
        self._reads: dict[str, list[int]] = collections.defaultdict(list)
        self._writes: dict[str, list[int]] = collections.defaultdict(list)
        self._changes: dict[str, list[int]] = collections.defaultdict(list)
        self._tied = {name for op in net.op if op.type == "Alias" for name in (*op.input, *op.output)}
        for position, (op, ties) in enumerate(zip(net.op, ties_at(net.op), strict=True)):
            for name in (*op.input, *op.control_input, *named_within(op)):
                self._reads[name].append(position)
            written = op.output[:1] if is_fixed_in_test_mode(op) else op.output
            for name in written:
                self._writes[name].append(position)
            changed = {*written, *changed_by_steps(op), *python_inputs(op)}
            for name in changed.union(*(ties.get(name, ()) for name in changed)):
                self._changes[name].append(position)

    def writer(self, name: str, position: int) -> int | None:
        """Who wrote the value that the operator at `position` reads."""
        writes = self._writes[name]
        count = bisect.bisect_left(writes, position)
        return writes[count - 1] if count else None

    def next_write(self, name: str, position: int) -> int | None:
        writes = self._writes[name]
        count = bisect.bisect_right(writes, position)
        return writes[count] if count < len(writes) else None

    def changers(self, name: str, first: int, end: int | None = None) -> list[int]:
        """Who may change the blob in this range: by name, through an Alias, or from a Python function or a step net."""
        changes = self._changes[name]
        return changes[bisect.bisect_left(changes, first) : None if end is None else bisect.bisect_left(changes, end)]

    def is_tied(self, name: str) -> bool:
        """Whether an Alias names the blob, so that it may be read and written under another name."""
        return name in self._tied

    def readers(self, name: str, position: int) -> list[int]:
        """Who reads the value written at `position`, once for each time that they name it."""
        reads, overwritten = self._reads[name], self.next_write(name, position)
        last = self._end if overwritten is None else overwritten
        return reads[bisect.bisect_right(reads, position) : bisect.bisect_right(reads, last)]

    def outlives_the_run(self, name: str, position: int) -> str | None:
        """Why the value written at `position` may be wanted after the run, if it may."""
        if self.next_write(name, position) is not None:
            return None
        if name in self._visible:
            return f'"{name}" is kept, or is an external output'
        reads = self._reads[name]
        if reads and reads[0] <= self._writes[name][0]:
            return f'the next run reads "{name}"'
        return None

    def lifetime(self, name: str) -> tuple[int | None, int | None]:
        """The first operator that writes the blob, and the last that reads it."""
        reads, writes = self._reads[name], self._writes[name]
        return writes[0] if writes else None, reads[-1] if reads else None

    def is_temporary(self, name: str) -> bool:
        """Whether each run makes the blob and uses it up. A value that no operator reads is taken for a result."""
        first, last = self.lifetime(name)
        if first is None or last is None or name in self._visible or name in self._tied:
            return False
        return first < self._reads[name][0] and self._changes[name][-1] < last

    def conflicts(self) -> Iterator[tuple[int, int]]:
        """Pairs of operators that must stay in this order, because one changes a blob that the other uses."""
        for name, changes in self._changes.items():
            yield from itertools.pairwise(changes)
            for reader in self._reads[name]:
                before, after = bisect.bisect_left(changes, reader), bisect.bisect_right(changes, reader)
                if before:
                    yield changes[before - 1], reader
                if after < len(changes):
                    yield reader, changes[after]

    def is_used(self, name: str) -> bool:
        return name in self._visible or bool(self._reads[name])

    def redirect(self, name: str, readers: Collection[int]) -> None:
        """Notes that these operators now read `name` too."""
        for position in readers:
            bisect.insort(self._reads[name], position)
