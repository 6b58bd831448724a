"""What a dropout operator's arguments say, for the operators themselves and for the passes that rewrite them."""

from c2dropout.core.arguments import Arguments
from c2dropout.proto import caffe2_pb2


def passes_through(args: Arguments) -> bool:
    """Whether the arguments turn the operator off. An is_test blob, if there is one, decides instead."""
    return args.bool("is_test", False) and not args.bool("always", False)


def is_fixed_in_test_mode(op: caffe2_pb2.OperatorDef) -> bool:
    """Whether it is a Dropout or an AlphaDropout that only copies, and never writes the mask that it may name."""
    return op.type in ("Dropout", "AlphaDropout") and len(op.input) < 3 and passes_through(Arguments(op.arg))


def shares_its_mask(args: Arguments) -> bool:
    return bool(args.ints("axes", ())) or "mask_axes" in args
