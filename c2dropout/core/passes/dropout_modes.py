"""What a dropout's surroundings say of its mode: a gradient makes it train, and a net for inference forbids that."""

import contextlib
from collections.abc import Iterable, Sequence

from c2dropout.core.arguments import Arguments, MakeArgument
from c2dropout.core.passes.dataflow import editable_inner_nets
from c2dropout.core.passes.dropout_arguments import DROPOUTS, can_drop, has_no_mode, setting_blobs
from c2dropout.proto import caffe2_pb2

INFERENCE_HINT = "set is_test=1, or always=1 for Monte Carlo dropout"
_MASK_GRADIENTS = {f"{kind}Grad" for kind in DROPOUTS}


def _is_gradient(op: caffe2_pb2.OperatorDef) -> bool:
    """Whether a gradient rule made the operator, or it is a dropout's gradient that was added by hand."""
    return op.is_gradient_op or op.type in _MASK_GRADIENTS


def settle_modes(operators: Sequence[caffe2_pb2.OperatorDef], read_afterwards: Iterable[str] = ()) -> None:
    """Adds is_test=0 to each dropout that has no mode, if a later gradient reads its mask.

    A step net's masks are read by its backward net, which runs only if a gradient reads its operator's last output.
    """
    wanted = set(read_afterwards)
    for op in reversed(operators):
        if wanted and op.output and op.output[-1] in wanted:
            with contextlib.suppress(TypeError, ValueError):  # Binding reports a malformed operator, with its label.
                _settle(op)
        wanted.difference_update(op.output)
        if _is_gradient(op):
            wanted.update(op.input)


def _settle(op: caffe2_pb2.OperatorDef) -> None:
    if op.type in DROPOUTS and len(op.output) == 2 and has_no_mode(op):
        op.arg.append(MakeArgument("is_test", 0))
    nets = editable_inner_nets(op)
    read = [name for net in nets for inner in net.op if _is_gradient(inner) for name in inner.input]
    for net in nets:
        settle_modes(net.op, read)


def may_drop_unasked(op: caffe2_pb2.OperatorDef) -> bool:
    """Whether it is a dropout that can drop, and does not say `always`."""
    return op.type in DROPOUTS and can_drop(op) and not Arguments(op.arg).bool("always", False)


def depends_on_a_blob(op: caffe2_pb2.OperatorDef) -> bool:
    """Whether only a run can tell if such a dropout drops."""
    return bool(setting_blobs(op)) and not has_no_mode(op)


def forbid_dropping(operators: Iterable[caffe2_pb2.OperatorDef], caller: str) -> None:
    """Raises if a dropout, at any depth, would drop without saying `always`.

    One that takes its ratio or its mode from a blob gains `inference_only`, and so checks each run itself.
    """
    for op in operators:
        if may_drop_unasked(op):
            if not depends_on_a_blob(op):
                found = "no is_test" if has_no_mode(op) else "is_test=0"
                raise ValueError(
                    f"{caller}: the {op.type} that writes {list(op.output)} has {found}, so answers would be random; "
                    f"{INFERENCE_HINT}"
                )
            kept = [each for each in op.arg if each.name != "inference_only"]
            op.ClearField("arg")
            op.arg.extend([*kept, MakeArgument("inference_only", 1)])
        for net in editable_inner_nets(op):
            forbid_dropping(net.op, caller)
