"""Rewrites a net's Dropouts, with the operators around them, as FusedDropouts."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from c2dropout.core import registry
from c2dropout.core.arguments import Arguments, MakeArgument
from c2dropout.core.building.net import Net
from c2dropout.core.building.python_functions import PYTHON_OPERATORS
from c2dropout.core.building.references import Blobs, as_list, blob_name
from c2dropout.core.errors import blaming, operator_label, suggestion
from c2dropout.core.passes.dataflow import Dataflow, inner_nets
from c2dropout.core.passes.dropout_arguments import is_fixed_in_test_mode, shares_its_mask
from c2dropout.core.passes.survey import expected_engine
from c2dropout.core.runtime.executor import device_option_of
from c2dropout.proto import caffe2_pb2, copy_of

_ACTIVATIONS = {"Relu": "relu", "Gelu": "gelu", "Swish": "silu"}
_NOT_CARRIED = ("activation", "has_bias", "has_residual", "broadcast", "broadcast_residual", "axes", "variational")


class Outcome(NamedTuple):
    """What became of one Dropout."""

    output: str
    action: Literal["fused", "removed", "left"]
    operators: tuple[str, ...]
    """The types of those that are gone from the net."""
    reasons: tuple[str, ...]
    """Why it, or a neighbour that might have joined it, was left alone."""


class _Refusal(Exception):
    pass


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise _Refusal(reason)


def fuse_dropout(net: Net | caffe2_pb2.NetDef, keep: Blobs = ()) -> list[Outcome]:
    """Replaces each chain of a bias Add, an activation, a Dropout and an Add or Sum with one FusedDropout.

    Masks and results stay the same. A Dropout in test mode is removed.

    Args:
        net: A net that has no gradients yet. It is edited in place.
        keep: Blobs that you will fetch or differentiate. External outputs, and blobs read elsewhere, stay anyway.

    Returns:
        For each Dropout, whether it was fused, removed or left, and why.
    """
    if not isinstance(net, Net | caffe2_pb2.NetDef):
        raise TypeError(f"fuse_dropout edits a Net or a NetDef, got {type(net).__name__}")
    original = net.Proto() if isinstance(net, Net) else net
    kept = {blob_name(blob) for blob in as_list(keep)}
    known = {name for op in original.op for name in (*op.input, *op.output)}.union(original.external_input)
    for name in sorted(kept - known):
        raise ValueError(f'fuse_dropout: net "{original.name}" has no blob "{name}" to keep{suggestion(name, known)}')

    for position, op in enumerate(original.op):
        with blaming(operator_label(op.type, position, original.name)):
            if op.type == "Dropout":
                registry.entry(op.type).schema.check(op)
            is_fixed_in_test_mode(op)  # It raises if the arguments are malformed.

    edited = copy_of(original)  # So that an error leaves the net as it was.
    outcomes: dict[int, Outcome] = {}
    positions = list(range(len(edited.op)))
    for rewriter in (_Remover, _Fuser):
        rewriting = rewriter(edited, kept)
        for position, op in enumerate(rewriting.operators):
            if op.type == "Dropout" and positions[position] not in outcomes:
                with blaming(operator_label(op.type, positions[position], edited.name)):
                    if outcome := rewriting.consider(position):
                        outcomes[positions[position]] = outcome
        remaining = [position for position in range(len(positions)) if position not in rewriting.gone]
        positions = [positions[each] for each in remaining]
        del edited.op[:]
        edited.op.extend(rewriting.operators[each] for each in remaining)
    del original.op[:]
    original.op.extend(edited.op)
    return [outcomes[position] for position in sorted(outcomes)]


class _Rewriter:
    def __init__(self, net: caffe2_pb2.NetDef, kept: Iterable[str]) -> None:
        self.net, self.flow = net, Dataflow(net, set(kept))
        self.operators = [copy_of(op) for op in net.op]
        self.gone: set[int] = set()
        self.has_gradients = any(op.is_gradient_op for op in net.op)

    def consider(self, position: int) -> Outcome | None:
        """Rewrites the Dropout there, unless it is another rewriter's."""
        raise NotImplementedError

    def require_untied(self, name: str) -> None:
        _require(not self.flow.is_tied(name), f'an Alias ties "{name}" to another blob')

    def require_unwanted(self, name: str, position: int) -> None:
        self.require_untied(name)
        reason = self.flow.outlives_the_run(name, position)
        _require(reason is None, reason or "")


class _Remover(_Rewriter):
    def consider(self, position: int) -> Outcome | None:
        op = self.operators[position]
        if not is_fixed_in_test_mode(op):
            return None
        try:
            self._bypass(position, op.input[0], op.output[0])
        except _Refusal as refusal:
            return Outcome(op.output[0], "left", (), (str(refusal),))
        self.gone.add(position)
        return Outcome(op.output[0], "removed", ("Dropout",), ())

    def _bypass(self, position: int, x: str, y: str) -> None:
        _require(not self.has_gradients, "the net has its gradients already")
        for mask in self.operators[position].output[1:]:
            _require(not self.flow.is_used(mask), f'"{mask}" is read or kept, or is an external output')
        if x == y:
            return
        self.require_unwanted(y, position)
        readers = self.flow.readers(y, position)
        _require(readers, f'nothing reads "{y}", so it is a result')
        _require(not self.flow.changers(x, position), f'"{x}" is overwritten later')
        for reader in map(self.operators.__getitem__, readers):
            in_place = y in reader.output and reader.type != "Dropout" and reader.type not in _ACTIVATIONS
            _require(reader.type not in PYTHON_OPERATORS, f'a Python function may change "{y}"')
            _require(not in_place, f'a {reader.type} works on "{y}" in place')
            _require(not inner_nets(reader) and y not in reader.control_input, f'a {reader.type} knows "{y}" by name')
        for reader in map(self.operators.__getitem__, readers):
            reader.input[:] = [x if name == y else name for name in reader.input]
        self.flow.redirect(x, readers)


class _Chain:
    """Operators that can be one, and what that one reads."""

    def __init__(self, position: int, dropout: caffe2_pb2.OperatorDef) -> None:
        self.positions = [position]
        self.x = dropout.input[0]
        self.bias: str | None = None
        self.residual: str | None = None
        self.arguments: dict[str, object] = {}


class _Fuser(_Rewriter):
    def __init__(self, net: caffe2_pb2.NetDef, kept: Iterable[str]) -> None:
        super().__init__(net, kept)
        self._taken: set[int] = set()

    def consider(self, position: int) -> Outcome:
        op, reasons = self.operators[position], []
        output, chain = op.output[0], _Chain(position, op)
        try:
            self._check_dropout(position)
        except _Refusal as refusal:
            return Outcome(output, "left", (), (str(refusal),))
        # The residual comes first, since it settles where the fused operator stands, and so how long inputs must last.
        for extend in (self._add_residual, self._add_activation, self._add_bias):
            try:
                extend(chain, position)
            except _Refusal as refusal:
                reasons.append(str(refusal))
        if len(chain.positions) == 1:
            return Outcome(output, "left", (), tuple(reasons) or ("no neighbour is one that can be fused",))
        types = tuple(self.operators[each].type for each in chain.positions)
        self._replace(chain, op)
        return Outcome(output, "fused", types, tuple(reasons))

    def _check_dropout(self, position: int) -> None:
        op = self.operators[position]
        args = Arguments(op.arg)
        _require(not self.has_gradients, "the net has its gradients already")
        _require(len(op.output) == 2, "it has no mask output")
        self.require_untied(op.output[1])
        _require(not shares_its_mask(args), "its mask is shared")
        self._check_engine(op)

    def _check_engine(self, op: caffe2_pb2.OperatorDef) -> None:
        engine = expected_engine(op, self.net)
        _require(engine == registry.DEFAULT, f"the {op.type} will run on the {engine} engine")

    def _join(self, candidate: int, name: str, written: int, dropout: int) -> None:
        """Requires that the operator at `candidate` can join, and that blob `name`, as `written` there, can go."""
        op = self.net.op[candidate]
        registry.entry(op.type).schema.check(op)
        _require(candidate not in self._taken, f"the {op.type} is fused with another Dropout")
        _require(len(self.flow.readers(name, written)) == 1, f'"{name}" is read elsewhere too')
        self.require_unwanted(name, written)
        ours, theirs = (device_option_of(each, self.net) for each in (self.operators[dropout], op))
        same_device = (ours.device_type, ours.device_id) == (theirs.device_type, theirs.device_id)
        _require(same_device, f"the {op.type} is on another device")
        _require(not op.control_input, f"the {op.type} has control inputs")
        mask = self.operators[dropout].output[1]
        _require(mask not in op.input, f'the mask overwrites "{mask}", which the {op.type} reads')
        self._check_engine(op)

    def _require_lasting(self, names: Iterable[str], positions: list[int]) -> None:
        """Requires that only the chain writes these blobs, from its start until its end."""
        for name in names:
            others = set(self.flow.changers(name, positions[0], positions[-1])) - set(positions)
            _require(not others, f'"{name}" is overwritten before the fused operator could read it')

    def _add_residual(self, chain: _Chain, position: int) -> None:
        dropout = self.operators[position]
        y, mask = dropout.output
        sums = [each for each in self.flow.readers(y, position) if self.net.op[each].type in ("Add", "Sum")]
        if not sums:
            return
        last, op = sums[0], self.operators[sums[0]]
        self._join(last, y, position, position)
        _require(len(op.input) == 2 and y in op.input, f"the {op.type} has {len(op.input)} terms")
        args = Arguments(op.arg)
        _require(not any(name in args for name in ("axis", "axis_str")), "the Add lines its inputs up by an axis")
        _require(not args.bool("broadcast", False), "the Add after it has broadcast=1")
        self._require_lasting([*dropout.input, mask], [position, last])
        _require(all(reader > last for reader in self.flow.readers(mask, position)), f'"{mask}" is read before the sum')
        _require(mask not in op.output, f'the sum overwrites "{mask}"')
        chain.positions.append(last)
        chain.residual = op.input[op.input[0] == y]
        chain.arguments.update(has_residual=True, broadcast_residual=op.type == "Add")

    def _producer(self, chain: _Chain, types: Iterable[str]) -> int | None:
        position = self.flow.writer(chain.x, chain.positions[0])
        return position if position is not None and self.net.op[position].type in types else None

    def _add_activation(self, chain: _Chain, position: int) -> None:
        if (first := self._producer(chain, _ACTIVATIONS)) is None:
            return
        op, mask = self.operators[first], self.operators[position].output[1]
        self._join(first, chain.x, first, position)
        if op.type == "Relu":  # Its zeros would join the mask.
            self.require_unwanted(mask, position)
            _require(not self.flow.readers(mask, position), f'"{mask}" is read, and a fused Relu would change it')
        self._require_lasting(op.input, [first, *chain.positions])
        chain.positions.insert(0, first)
        chain.x = op.input[0]
        is_fast = op.type == "Gelu" and Arguments(op.arg).bool("fast_gelu", False)
        chain.arguments["activation"] = "gelu_tanh" if is_fast else _ACTIVATIONS[op.type]

    def _add_bias(self, chain: _Chain, position: int) -> None:
        if (first := self._producer(chain, ["Add"])) is None:
            return
        self._join(first, chain.x, first, position)
        op = self.operators[first]
        args = Arguments(op.arg)
        _require(not any(name in args for name in ("axis", "axis_str")), "the Add lines its inputs up by an axis")
        self._require_lasting(op.input, [first, *chain.positions])
        chain.positions.insert(0, first)
        chain.x, chain.bias = op.input
        chain.arguments.update(has_bias=True, broadcast=args.bool("broadcast", False))

    def _replace(self, chain: _Chain, dropout: caffe2_pb2.OperatorDef) -> None:
        made, last = copy_of(dropout), chain.positions[-1]
        made.type, made.output[0] = "FusedDropout", self.operators[last].output[0]
        made.input[:1] = [name for name in (chain.x, chain.bias, chain.residual) if name is not None]
        made.ClearField("engine")
        made.ClearField("arg")
        # Unknown arguments go along, so that the new operator refuses those that the Dropout would have.
        made.arg.extend(each for each in dropout.arg if each.name not in _NOT_CARRIED)
        made.arg.extend(MakeArgument(name, value) for name, value in chain.arguments.items() if value)
        self.operators[last] = made
        self._taken.update(chain.positions)
        self.gone.update(chain.positions[:-1])
