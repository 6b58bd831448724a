"""Keeps a write in the forward pass from spoiling a gradient."""

import collections
from collections.abc import Collection, Container, Mapping, Sequence

from c2dropout.core.arguments import Arguments
from c2dropout.core.building.python_functions import PROTECTED, PYTHON_OPERATORS
from c2dropout.core.errors import OperatorError
from c2dropout.core.passes.dataflow import (
    changed_by_steps,
    editable_inner_nets,
    is_unchanged_in_place,
    python_inputs,
    ties_at,
    written_through,
)
from c2dropout.core.runtime.blobs import tied_groups
from c2dropout.core.runtime.operator import Operator
from c2dropout.proto import caffe2_pb2

# These ask only whether an output is positive. Dropout keeps that answer wherever it lets a gradient through.
_SIGN_READERS = ("ReluGradient", "LeakyReluGradient")
_ALIAS_HINT = "use Copy in place of Alias, or give that operator's output a name of its own"

_Input = tuple[int, str]
"""A Python operator's position, and a blob that its function could change."""


def _only_masks(op: caffe2_pb2.OperatorDef) -> bool:
    """Whether its output is its first input, with each element zeroed or scaled up."""
    if op.type != "FusedDropout":
        return bool(op.type == "Dropout")
    args = Arguments(op.arg)
    adds = args.bool("has_bias", False) or args.bool("has_residual", False)
    return not adds and args.string("activation", "") in ("", "relu")


def protect_inputs(op: caffe2_pb2.OperatorDef, names: Collection[str]) -> None:
    """Makes a Python operator, or each within this one, raise if its function changes one of these inputs."""
    if op.type not in PYTHON_OPERATORS:
        for inner in (inner for net in editable_inner_nets(op) for inner in net.op):
            protect_inputs(inner, names)
    elif positions := {position for position, name in enumerate(op.input) if name in names}:
        argument = next((each for each in op.arg if each.name == PROTECTED), None) or op.arg.add(name=PROTECTED)
        argument.ints[:] = sorted(positions.union(argument.ints))


class Overwrites:
    """Follows a walk backwards over the operators, and raises where a gradient would use a value that is gone.

    What a Python function changes is known only when it runs, so its operator is told which inputs must stay.
    """

    def __init__(self, operators: Sequence[caffe2_pb2.OperatorDef]) -> None:
        self._operators, self._ties, self._position = operators, ties_at(operators), len(operators)
        # A blob's version is how often it has been changed.
        self._versions: collections.Counter[str] = collections.Counter()
        self._seen: list[dict[str, int]] = []
        self._last_change: dict[str, tuple[str, str]] = {}
        for op, ties in zip(operators, self._ties, strict=True):
            seen = {name: self._versions[name] for name in op.input}
            self.note_writes(op)
            updated = changed_by_steps(op)
            self._change(op, {name: name for name in updated})
            seen.update({name: self._versions[name] for name in (*op.output, *updated)})
            self._change(op, written_through(op, ties))
            self._seen.append(seen)

        self._masked: dict[str, int] = {}
        """The final version of each blob whose whole gradient has come back through in-place dropouts."""
        self._signs_survive: set[str] = set()
        self._exposed: dict[str, list[_Input]] = collections.defaultdict(list)
        self._exposed_with_gradient: dict[str, list[_Input]] = collections.defaultdict(list)
        self._exposed_outputs: list[_Input] = []
        self._protected: set[_Input] = set()

    def note_writes(self, op: caffe2_pb2.OperatorDef) -> None:
        self._change(op, {name: name for name in op.output if not is_unchanged_in_place(op, name)})

    def _change(self, op: caffe2_pb2.OperatorDef, through: Mapping[str, str]) -> None:
        for name, output in through.items():
            self._versions[name] += 1
            self._last_change[name] = op.type, output

    def arrive(self, position: int, with_gradient: Container[str]) -> None:
        """Moves to an operator. The blobs in `with_gradient` have one for the values that it leaves."""
        op, ties, self._position = self._operators[position], self._ties[position], position
        for name, output in written_through(op, ties).items():
            if name in with_gradient:
                raise ValueError(
                    f'writing "{output}" changes "{name}" too, which an Alias ties to it, and the gradient of '
                    f'"{name}" cannot come back that way; {_ALIAS_HINT}'
                )
        for name in changed_by_steps(op):
            if name in with_gradient:
                raise ValueError(f'its step net overwrites "{name}", which has a gradient; write to another name there')
        self._signs_survive = {name for name in op.output if self._masked.pop(name, None) == self._versions[name]}
        self._exposed_outputs = [each for name in op.output for each in self._exposed_with_gradient.pop(name, ())]
        for name in python_inputs(op):
            for tied in (name, *ties.get(name, ())):
                self._exposed[tied].append((position, name))
                if tied in with_gradient:
                    self._exposed_with_gradient[tied].append((position, name))

    def check_read(self, name: str, reader: str | None = None) -> None:
        """A gradient operator of type `reader` needs the blob as the current operator saw it, or left it."""
        seen = self._seen[self._position]
        if name not in seen:
            raise ValueError(f'its gradient rule uses "{name}", which it neither reads nor writes')
        self._protected.update(each for each in self._exposed.get(name, ()) if each[0] > self._position)
        if seen[name] == self._versions[name] or (reader in _SIGN_READERS and name in self._signs_survive):
            return
        kind, output = self._last_change[name]
        route = "" if output == name else f' through "{output}", which an Alias ties to it'
        raise ValueError(
            f'the gradient needs blob "{name}" at version {seen[name]}, but a later {kind} overwrites it{route}, '
            f"leaving version {self._versions[name]}; "
            + (_ALIAS_HINT if route else "give that operator's output a name of its own")
        )

    def note_term(self, name: str, is_first: bool) -> None:
        """The current operator gives an input a term of its gradient."""
        op, version = self._operators[self._position], self._versions[name]
        self._protected.update(self._exposed_outputs)
        self._masked.pop(name, None)
        if is_first and name in op.output[:1] and (_only_masks(op) or is_unchanged_in_place(op, name)):
            is_final = self._seen[self._position][name] == version
            if name in self._signs_survive or (is_final and not is_unchanged_in_place(op, name)):
                self._masked[name] = version

    def protect(self, emitted: Sequence[caffe2_pb2.OperatorDef], shared_results: Collection[str]) -> None:
        """Tells the Python operators, forward and `emitted`, which inputs a gradient depends on."""
        for position, name in sorted(self._protected):
            protect_inputs(self._operators[position], [name])
        if all(op.type != "PythonGradient" for op in emitted):
            return
        needed = set(shared_results)
        all_ties = ties_at([*self._operators, *emitted])
        for op, ties in zip(reversed(emitted), reversed(all_ties), strict=False):
            needed.difference_update(op.output)
            if op.type == "PythonGradient":
                protect_inputs(op, [name for name in op.input if not needed.isdisjoint([name, *ties.get(name, ())])])
            needed.update(op.input)


def check_outer_ties(operators: Sequence[Operator]) -> None:
    """Checks a bound net against ties that other nets have made, which its gradients knew nothing of.

    Raises if its forward pass writes through one into a blob that is still in use, and keeps Python functions from
    doing so.
    """
    groups = tied_groups(blob for op in operators for blob in (*op.input_blobs, *op.output_blobs))
    definitions = [op.definition for op in operators]
    gradients = [position for position, op in enumerate(definitions) if op.is_gradient_op] if groups else []
    if not gradients:
        return
    last_read = {name: position for position, op in enumerate(definitions[: gradients[-1] + 1]) for name in op.input}
    every = ties_at(definitions, [[blob.name for blob in group] for group in groups])
    named: set[str] = set()
    for position, (op, known) in enumerate(zip(operators[: gradients[0]], ties_at(definitions), strict=False)):
        ties = {name: others.difference(known.get(name, ())) for name, others in every[position].items()}
        named.update(op.definition.input)
        for name, output in written_through(op.definition, ties).items():
            if last_read.get(name, -1) > position and (op.input_count or name in named):
                raise OperatorError(
                    f'{op.label}: writing "{output}" changes "{name}" too, which an Alias in another net ties to it, '
                    f'and a gradient depends on "{name}"; {_ALIAS_HINT}'
                )
        op.protected_inputs = [
            name
            for name in python_inputs(op.definition)
            if any(other in named and last_read.get(other, -1) > position for other in ties.get(name, ()))
        ]
        named.update(op.definition.output)
