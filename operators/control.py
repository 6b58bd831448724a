"""If and While. Their nets run on the blobs of the net around them, and they have no gradients."""

from collections.abc import Callable

from torch import Tensor

from c2dropout.core import Operator, Run
from c2dropout.core.runtime.executor import bind_inner_net
from c2dropout.operators.common import as_scalar, register_io

_IF = {"then_net": "Runs if the first input is true", "else_net": "Runs if it is not"}
_WHILE = {"loop_net": "Runs for as long as the first input is true", "cond_net": "Runs before each look at that input"}


def _inner(op: Operator, name: str, is_optional: bool = False) -> Callable[[], None]:
    if is_optional and name not in op.args:
        return lambda: None
    net = op.args.net(name)
    if unlisted := {blob for inner in net.op for blob in inner.output}.difference(op.definition.output):
        raise ValueError(f'{name} writes "{min(unlisted)}", so list it as an output')
    return bind_inner_net(op, net, op._blobs, op.clock).run  # type: ignore[arg-type]


def _holds(op: Operator) -> bool:
    if not isinstance(condition := op.input_blobs[0].value, Tensor):
        raise TypeError(f"the condition must be a tensor, got {type(condition).__name__}")
    return bool(as_scalar(condition, "the condition"))


@register_io("If", inputs=(1, None), outputs=(0, None), arguments=_IF, in_place=True)
def branch(op: Operator) -> Run:
    then, otherwise = _inner(op, "then_net"), _inner(op, "else_net", is_optional=True)
    return lambda *inputs: then() if _holds(op) else otherwise()


@register_io("While", inputs=(1, None), outputs=(0, None), arguments=_WHILE, in_place=True)
def loop(op: Operator) -> Run:
    decide, body = _inner(op, "cond_net", is_optional=True), _inner(op, "loop_net")

    def run(*inputs: object) -> None:
        decide()
        while _holds(op):
            body()
            decide()

    return run
