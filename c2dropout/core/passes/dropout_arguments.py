"""What one dropout operator's definition says, for the operators themselves and for the passes that rewrite them."""

from c2dropout.core.arguments import Arguments
from c2dropout.proto import caffe2_pb2

DROPOUTS = ("Dropout", "AlphaDropout", "FusedDropout")


def passes_through(args: Arguments) -> bool:
    """Whether the arguments turn the operator off. An is_test blob, if there is one, decides instead."""
    return args.bool("is_test", False) and not args.bool("always", False)


def setting_blobs(op: caffe2_pb2.OperatorDef) -> list[str]:
    """The inputs that hold a dropout's ratio and its is_test, in that order. It may have just the first."""
    if op.type != "FusedDropout":
        return list(op.input[1:])
    args = Arguments(op.arg)
    return list(op.input[1 + args.bool("has_bias", False) + args.bool("has_residual", False) :])


def has_no_mode(op: caffe2_pb2.OperatorDef) -> bool:
    """Whether a dropout has none of is_test, a blob for it, and `always`."""
    args = Arguments(op.arg)
    return "is_test" not in args and not args.bool("always", False) and len(setting_blobs(op)) < 2


def is_off(op: caffe2_pb2.OperatorDef) -> bool:
    """Whether a dropout is in test mode at every run: by its arguments, or by having neither a mode nor a mask."""
    if has_no_mode(op):
        return len(op.output) < 2
    return len(setting_blobs(op)) < 2 and passes_through(Arguments(op.arg))


def can_drop(op: caffe2_pb2.OperatorDef) -> bool:
    """Whether a dropout is neither off nor fixed at a ratio of 0."""
    return not is_off(op) and (bool(setting_blobs(op)) or Arguments(op.arg).float("ratio", 0.5) != 0)


def is_fixed_in_test_mode(op: caffe2_pb2.OperatorDef) -> bool:
    """Whether it is a Dropout or an AlphaDropout that only copies, and never writes the mask that it may name."""
    return op.type in ("Dropout", "AlphaDropout") and is_off(op)


def has_mask_axes(args: Arguments) -> bool:
    return bool(args.ints("axes", ())) or "mask_axes" in args


def shares_its_mask(args: Arguments) -> bool:
    """Whether one draw serves several elements: along some axes, or over time."""
    return has_mask_axes(args) or args.bool("variational", False)
