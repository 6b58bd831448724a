"""What a dropout operator's arguments say, for the operators themselves and for the passes that rewrite them."""

from c2dropout.core.arguments import Arguments


def passes_through(args: Arguments) -> bool:
    """Whether the arguments turn the operator off. An is_test blob, if there is one, decides instead."""
    return args.bool("is_test", False) and not args.bool("always", False)


def shares_its_mask(args: Arguments) -> bool:
    return bool(args.ints("axes", ())) or "mask_axes" in args
