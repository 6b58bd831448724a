"""Free, which gives a blob's memory back in the middle of a run."""

from c2dropout.core import Operator, Run, register_operator
from c2dropout.operators.common import EVERY_INPUT


@register_operator(
    "Free", inputs=(1, None), outputs=(1, None), in_place=True, opaque=EVERY_INPUT, shapes=lambda args, *xs: xs
)
def free(op: Operator) -> Run:
    """X... = Free(X...). The blobs have no value until they are next written or fed."""
    inputs, outputs = list(op.definition.input), list(op.definition.output)
    if inputs != outputs:
        raise ValueError(f"works in place, so its outputs must be its inputs {inputs}, got {outputs}")

    def run(*values: object) -> None:
        for output in op.outputs:
            output.set(None)

    return run
