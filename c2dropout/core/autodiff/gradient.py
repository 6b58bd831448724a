"""What a gradient rule works with: one operator's names, and a list of the operators that compute its gradient."""

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Any

from c2dropout.core import registry
from c2dropout.core.arguments import Arguments, MakeArgument
from c2dropout.core.building.references import GradientSlice, blob_name
from c2dropout.proto import as_message, caffe2_pb2, copy_of

Flow = str | GradientSlice
"""The blob that holds a dense gradient, or the two that hold a sparse one."""


def operator_beside(
    forward: caffe2_pb2.OperatorDef, kind: str, inputs: Sequence[str], outputs: Sequence[str], **arguments: Any
) -> caffe2_pb2.OperatorDef:
    """A definition on the same device as `forward`. No scope applies."""
    messages = [MakeArgument(key, value) for key, value in arguments.items() if value is not None]
    made = caffe2_pb2.OperatorDef(type=kind, name="", input=inputs, output=outputs, arg=messages)
    if forward.HasField("device_option"):
        made.device_option.CopyFrom(forward.device_option)
    return made


class Gradient:
    """`inputs`, `outputs` and `args` are the forward operator's. A rule names gradients, and `emit`s operators."""

    def __init__(
        self,
        forward: caffe2_pb2.OperatorDef,
        output_flows: Sequence[Flow | None],
        claim: Callable[[str], str],
        varies: Callable[[str], bool],
    ) -> None:
        self.forward = forward
        self.inputs: list[str] = list(forward.input)
        self.outputs: list[str] = list(forward.output)
        self.args = Arguments(forward.arg)
        self.output_flows = list(output_flows)
        self.input_flows: list[Flow | None] = [None] * len(self.inputs)
        self.operators: list[caffe2_pb2.OperatorDef] = []
        self._claim = claim
        self._varies = varies

    def wants(self, *positions: int) -> bool:
        """Whether one of these inputs, which are usually constants, has a gradient or comes from a blob with one."""
        return any(self._varies(self.inputs[position]) for position in positions)

    def input_value(self, position: int) -> str:
        """An input whose values the gradient needs, and not only its shape."""
        name = self.inputs[position]
        if name in self.outputs:
            raise ValueError(
                f'the gradient needs input "{name}", which the operator overwrites; use another output name'
            )
        return name

    def output_grad(self, position: int = 0) -> str:
        """The dense gradient of an output. It is made here if it is sparse, or zero because nothing uses the output."""
        flow, output = self.output_flows[position], self.outputs[position]
        if isinstance(flow, str):
            return flow
        dense = self.output_flows[position] = self._claim(f"_{output}_dense")
        if flow is None:
            self.emit("ConstantFill", [output], [dense], inherit=False, value=0.0)
        else:
            self.emit("SparseToDense", [*flow, output], [dense], inherit=False)
        return dense

    def input_grad(self, position: int = 0) -> str:
        """The name that an emitted operator must write an input's gradient to."""
        flow = self.input_flows[position]
        if not isinstance(flow, str):
            flow = self.input_flows[position] = self._claim(self.inputs[position])
        return flow

    def pass_on(self, position: int, flow: Flow | None) -> None:
        """Makes an existing blob, or a GradientSlice of two, the gradient of an input."""
        self.input_flows[position] = flow

    def emit(
        self, kind: str, inputs: Sequence[str], outputs: Sequence[str], *, inherit: bool = True, **arguments: Any
    ) -> None:
        """Adds an operator on the forward one's device. With `inherit`, it gets its engine and other arguments too."""
        made = operator_beside(self.forward, kind, inputs, outputs, **arguments)
        made.is_gradient_op = True
        if inherit:
            made.arg.extend(message for message in self.forward.arg if message.name not in arguments)
            if self.forward.HasField("engine"):
                made.engine = self.forward.engine
        self.operators.append(made)


def apply_function(function: Callable[..., Any], g: Gradient) -> None:
    """The rule for a function in Caffe2's style, which names its own gradients. The walk's names replace those."""
    made, results = function(g.forward, list(g.output_flows))
    listed = made if isinstance(made, list | tuple) else [] if made is None else [made]
    operators = [copy_of(as_message(op, caffe2_pb2.OperatorDef)) for op in listed]
    if len(results) != len(g.inputs):
        raise ValueError(f"its gradient function must name {len(g.inputs)} gradients, got {len(results)}")
    writes = collections.Counter(name for op in operators for name in op.output)
    pending: dict[str, list[str]] = collections.defaultdict(list)
    """For each of the function's names, the walk's. An operator that reads a blob twice writes its gradient twice."""

    def renamed(given: Any, stem: str) -> str:
        name = blob_name(given)
        if len(pending[name]) < writes[name]:
            pending[name].append(g._claim(stem))
        return pending[name][-1] if pending[name] else name

    for position, (name, result) in enumerate(zip(g.inputs, results, strict=True)):
        if isinstance(result, tuple):
            g.pass_on(position, GradientSlice(*map(renamed, result, (f"{name}_indices", f"{name}_values"))))
        elif result is not None:
            g.pass_on(position, renamed(result, name))
    latest: dict[str, str] = {}
    for op in operators:
        op.input[:] = [latest.get(name, name) for name in op.input]
        for position, name in enumerate(op.output):
            if pending[name]:
                latest[name] = pending[name].pop(0)
            op.output[position] = latest.get(name, name)
    g.operators += operators


Read = tuple[int, str]
"""An operator's position, and the name of one of its inputs."""


def varying_reads(operators: Sequence[caffe2_pb2.OperatorDef], reached: Collection[Read]) -> set[Read]:
    """The reads of each value that a read in `reached` gives a gradient to, and of all that is computed from those.

    An input that is usually a constant, such as a loss's labels, needs a gradient if it is among these: Caffe2 gives it
    none, and so loses a term. StopGradient's output does not count, since its user has no use for that gradient.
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
    return registry.gradient_rule(kind) not in (None, registry.pass_nothing_back)
