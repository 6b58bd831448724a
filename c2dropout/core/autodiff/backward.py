"""Gradient generation: one walk backwards over a list of operators, asking each for its rule."""

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from c2dropout.core import registry
from c2dropout.core.autodiff.gradient import Flow, Gradient, Read, apply_function, operator_beside, varying_reads
from c2dropout.core.autodiff.overwrites import Overwrites
from c2dropout.core.building.references import BlobLike, BlobReference, GradientSlice, as_list, blob_name
from c2dropout.core.devices import DeviceOption
from c2dropout.core.errors import blaming, operator_label, suggestion
from c2dropout.core.passes.dropout_modes import settle_modes
from c2dropout.core.runtime.collector import collector_paused_for
from c2dropout.proto import caffe2_pb2

Targets = BlobLike | Iterable[BlobLike] | Mapping[Any, BlobLike | GradientSlice | None]
GradientMap = dict[BlobReference, BlobReference | GradientSlice]


def backward_pass(
    operators: Sequence[caffe2_pb2.OperatorDef], targets: Targets, net_name: str | None = None, first_position: int = 0
) -> tuple[list[caffe2_pb2.OperatorDef], GradientMap]:
    """The operators that compute the gradients, and each blob's gradient.

    `targets` are the blobs to differentiate, or a mapping from each to its gradient, where None stands for ones.
    """
    given = targets if isinstance(targets, Mapping) else dict.fromkeys(as_list(targets))

    def walked(varying: Collection[Read] = (), allowed: Collection[Read] | None = None) -> _Walk:
        walk = _Walk(operators, varying, allowed)
        for target, gradient in given.items():
            walk.start(blob_name(target), gradient)
        for position in reversed(range(len(operators))):
            with blaming(operator_label(operators[position].type, first_position + position, net_name)):
                walk.step(position)
        return walk

    with collector_paused_for(operators):
        walk = walked()
        # A second walk completes the gradients that the first found. It gives none to another parameter.
        if walk.constants and walk.constants & (varying := varying_reads(operators, walk.reached)):
            walk = walked(varying, varying | walk.reached)
        walk.finish()
        return walk.emitted, {BlobReference(name): _as_references(flow) for name, flow in walk.results.items()}


def _as_references(flow: Flow) -> BlobReference | GradientSlice:
    return BlobReference(flow) if isinstance(flow, str) else GradientSlice(*map(BlobReference, flow))


def _names(flow: Flow | None) -> tuple[str, ...]:
    return () if flow is None else (flow,) if isinstance(flow, str) else flow


def _trial_name(earlier: list[str], blob: str) -> str:
    earlier.append(blob)
    return f"{blob}_grad on trial {earlier.count(blob)}"


def _can_overwrite(trial: Gradient, arriving: str) -> bool:
    """Whether the rule could write an input's gradient over this blob, which holds an output's."""
    if any(arriving in _names(flow) for flow in trial.input_flows):
        return False
    successor, operators = f"{arriving} on trial 1", iter(trial.operators)
    writer = next((op for op in operators if successor in op.output), None)
    if writer is None or any(arriving in op.input for op in operators):
        return False
    allowed = not registry.IsOperator(writer.type) or registry.entry(writer.type).schema.in_place
    target = list(writer.output).index(successor)
    pairs = [(source, target) for source, name in enumerate(writer.input) if name == arriving]
    return allowed is True or all(pair in (allowed or ()) for pair in pairs)


class _Walk:
    def __init__(
        self, operators: Sequence[caffe2_pb2.OperatorDef], varying: Collection[Read], allowed: Collection[Read] | None
    ) -> None:
        """Rules take no read in `varying` for a constant. If `allowed` is given, only those reads get a gradient."""
        self._operators, self._varying, self._allowed = operators, varying, allowed
        self.reached: set[Read] = set()
        self.constants: set[Read] = set()
        """The reads that a rule asked about with `wants`."""
        self.emitted: list[caffe2_pb2.OperatorDef] = []
        self.results: dict[str, Flow] = {}
        # Terms of the gradient of each blob, as that blob stands at the walk's position.
        self._terms: dict[str, list[Flow]] = {}
        # How many terms and results each gradient blob stands for. One that stands for any must not be overwritten.
        self._holders: collections.Counter[str] = collections.Counter()
        self._made: set[str] = set()
        self._splits: collections.Counter[str] = collections.Counter()

        self._overwrites = Overwrites(operators)
        self._first_reads: list[list[str]] = []
        self._last_user: dict[str, caffe2_pb2.OperatorDef] = {}
        self._last_writer: dict[str, caffe2_pb2.OperatorDef] = {}
        read: set[str] = set()
        for operator in operators:
            self._first_reads.append([name for name in dict.fromkeys(operator.input) if name not in read])
            read.update(operator.input)
            read.difference_update(operator.output)
            self._last_user.update(dict.fromkeys(operator.input, operator))
            self._last_writer.update(dict.fromkeys(operator.output, operator))

    def start(self, target: str, gradient: BlobLike | GradientSlice | None) -> None:
        neighbour = self._last_writer.get(target) or self._last_user.get(target)
        if neighbour is None:
            raise ValueError(f'no operator uses blob "{target}"{suggestion(target, self._last_writer)}')
        if gradient is None:
            gradient = f"{target}_autogen_grad"
            self._emit(operator_beside(neighbour, "ConstantFill", [target], [gradient], value=1.0))
        is_sparse = isinstance(gradient, GradientSlice)
        self._add_term(target, GradientSlice(*map(blob_name, gradient)) if is_sparse else blob_name(gradient))  # type: ignore[arg-type]

    def step(self, position: int) -> None:
        forward = self._operators[position]
        self._overwrites.arrive(position, self._terms)
        flows = [self._settle(name, forward) for name in forward.output]
        inputs = set(forward.input)
        for name in forward.output:
            self._release(*self._terms.pop(name, ()))
            if name in inputs:
                self._release(self.results.pop(name, None))
        # ZeroGradient has no outputs: it is there only to give its input a gradient.
        if any(flow is not None for flow in flows) or forward.type == "ZeroGradient":
            self._differentiate(position, flows)
        for name in self._first_reads[position]:
            self._settle(name, forward)

    def _differentiate(self, position: int, flows: list[Flow | None]) -> None:
        forward = self._operators[position]
        rule = registry.gradient_rule(forward.type)
        if rule is None or registry.IsOperator(forward.type):
            registry.entry(forward.type).schema.check(forward)
        if rule is None:
            raise ValueError("has no gradient; put a StopGradient after it, or add one with core.register_gradient")
        claimed: list[str] = []

        def claim(blob: str) -> str:
            claimed.append(self._claim(blob))
            self._holders[claimed[-1]] += 1
            return claimed[-1]

        def varies(blob: str) -> bool:
            self.constants.add((position, blob))
            return (position, blob) in self._varying

        if not set(forward.input).isdisjoint(forward.output):
            # The name of such an output's gradient is free for the input's, unless the rule is not done with it.
            trial = Gradient(forward, flows, functools.partial(_trial_name, []), varies)
            rule(trial)
            claimed += [name for flow in flows for name in _names(flow) if not _can_overwrite(trial, name)]
            self._holders.update(claimed)
        gradient = Gradient(forward, flows, claim, varies)
        rule(gradient)
        self._release(*claimed)

        available = {name for flow in flows for name in _names(flow)}
        for operator in gradient.operators:
            self._check_reads(operator.input, available, operator.type)
            self._emit(operator)
            available.update(operator.output)
        for name, flow in zip(forward.input, gradient.input_flows, strict=True):
            if flow is not None and (self._allowed is None or (position, name) in self._allowed):
                self.reached.add((position, name))
                self._check_reads(_names(flow), available)
                self._overwrites.note_term(name, is_first=name not in self._terms)
                self._add_term(name, flow)

    def _check_reads(self, names: Iterable[str], available: set[str], reader: str | None = None) -> None:
        for name in names:
            if name not in available:
                self._overwrites.check_read(name, reader)

    def finish(self) -> None:
        counts = collections.Counter(name for flow in self.results.values() for name in _names(flow))
        self._overwrites.protect(self.emitted, [name for name, count in counts.items() if count > 1])

    def _claim(self, blob: str) -> str:
        """A name for a term of the blob's gradient that nothing still needs."""
        self._release(self.results.pop(blob, None))
        name = f"{blob}_grad"
        while self._holders[name]:
            name = f"_{blob}_grad_autosplit_{self._splits[blob]}"
            self._splits[blob] += 1
        self._made.add(name)
        return name

    def _settle(self, blob: str, neighbour: caffe2_pb2.OperatorDef) -> Flow | None:
        """Adds up the terms of a blob's gradient, once every reader has given its own."""
        terms = self._terms.get(blob)
        if not terms:
            return None
        total = terms[0] if len(terms) == 1 else self._add_up(blob, terms, neighbour)
        self._release(*terms, self.results.get(blob))
        self._terms[blob], self.results[blob] = [total], total
        self._holders.update(_names(total) * 2)
        return total

    def _add_up(self, blob: str, terms: list[Flow], neighbour: caffe2_pb2.OperatorDef) -> Flow:
        # The sum belongs where the terms are, which is not where the blob's reader is if that is a copy.
        writer = self._last_writer.get(_names(terms[0])[-1], neighbour)
        if registry.IsOperator(writer.type) and registry.entry(writer.type).schema.writes_to_host:
            writer = caffe2_pb2.OperatorDef(device_option=DeviceOption(caffe2_pb2.CPU))

        def emit(kind: str, inputs: list[str], outputs: list[str], **arguments: Any) -> str:
            self._emit(operator_beside(writer, kind, inputs, outputs, **arguments))
            return outputs[0]

        sparse = [term for term in terms if isinstance(term, GradientSlice)]
        if len(sparse) == len(terms):
            stem = self._claim(blob)
            while self._holders[f"{stem}_values_concat"]:
                stem += "_"
            names = (f"{stem}_{part}_concat" for part in GradientSlice._fields)
            parts = zip(names, zip(*sparse, strict=True), strict=True)
            return GradientSlice(*(emit("Concat", list(each), [name, f"{name}_split"], axis=0) for name, each in parts))
        dense = [term for term in terms if isinstance(term, str)]
        for count, term in enumerate(sparse):
            dense.append(emit("SparseToDense", [*term, blob], [f"_{blob}_grad_dense_{count}"]))
        # Add into a term if the walk made it and nothing else needs it; a gradient that the user gave stays as it is.
        total = next((name for name in dense if name in self._made and self._holders[name] == 1), None)
        if total is None:
            return emit("Sum", dense, [self._claim(blob)])
        dense.remove(total)
        return emit("Sum", [total, *dense], [total])

    def _add_term(self, blob: str, flow: Flow) -> None:
        self._terms.setdefault(blob, []).append(flow)
        self._holders.update(_names(flow))

    def _release(self, *flows: Flow | None) -> None:
        for flow in flows:
            self._holders.subtract(_names(flow))

    def _emit(self, operator: caffe2_pb2.OperatorDef) -> None:
        self.emitted.append(operator)
        self._overwrites.note_writes(operator)
        self._last_writer.update(dict.fromkeys(operator.output, operator))


class GradientRegistry:
    """Caffe2's entry points to gradient generation."""

    @staticmethod
    def RegisterGradient(op_type: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """A decorator for the gradient function of a type that has no rule. The type need not be registered.

        The function gets the OperatorDef and its outputs' gradients, and returns operators and the inputs' gradients.
        """

        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            registry.fallback_gradients[op_type] = functools.partial(apply_function, function)
            return function

        return decorate

    @staticmethod
    def GetBackwardPass(
        operators: Sequence[caffe2_pb2.OperatorDef], ys: Targets
    ) -> tuple[list[caffe2_pb2.OperatorDef], GradientMap]:
        """The operators that `Net.AddGradientOperators(ys)` would add to these, and each blob's gradient.

        A dropout with no mode whose mask they read gains is_test=0.
        """
        made, gradients = backward_pass(operators, ys)
        settle_modes([*operators, *made])
        return made, gradients

    @staticmethod
    def GetGradientForOp(
        op: caffe2_pb2.OperatorDef, g_output: Sequence[BlobLike | GradientSlice | None]
    ) -> tuple[list[caffe2_pb2.OperatorDef], list[BlobReference | GradientSlice | None]]:
        """One operator's gradient operators, and the gradient of each of its inputs. See `GetBackwardPass`."""
        given = {name: gradient for name, gradient in zip(op.output, g_output, strict=False) if gradient is not None}
        operators, gradients = GradientRegistry.GetBackwardPass([op], given)
        return operators, [gradients.get(name) for name in op.input]


class IR:
    """A list of operators to differentiate."""

    def __init__(self, operators: Iterable[caffe2_pb2.OperatorDef]) -> None:
        self._operators = list(operators)

    def GetBackwardPass(self, ys: Targets) -> tuple[list[caffe2_pb2.OperatorDef], GradientMap]:
        """As `GradientRegistry.GetBackwardPass`."""
        return GradientRegistry.GetBackwardPass(self._operators, ys)
