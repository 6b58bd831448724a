"""What a definition of an operator must look like."""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from c2dropout.core.arguments import Arguments
from c2dropout.core.errors import near_misses
from c2dropout.proto import caffe2_pb2

Count = int | tuple[int, int | None]
ShapeRule = Callable[..., Sequence[Tensor | None]]

# A model's arg_scope puts these into every operator that a helper makes.
HELPER_ARGUMENTS = {"order", "use_cudnn", "cudnn_exhaustive_search", "exhaustive_search", "ws_nbytes_limit"}


@dataclass(frozen=True)
class Schema:
    """See `register_operator` for the fields."""

    name: str
    inputs: Count
    outputs: Count
    arguments: Collection[str] = ()
    in_place: Collection[tuple[int, int]] | bool = ()
    any_device: Collection[int] = ()
    opaque: Collection[int] = ()
    shapes: ShapeRule | None = None
    writes_to_host: bool = False
    side_effects: bool | Callable[[Arguments], bool] = False

    def has_side_effects(self, arguments: Arguments) -> bool:
        return self.side_effects(arguments) if callable(self.side_effects) else self.side_effects

    def check(self, definition: caffe2_pb2.OperatorDef) -> None:
        inputs, outputs = list(definition.input), list(definition.output)
        _check_count("input", self.inputs, len(inputs))
        _check_count("output", self.outputs, len(outputs))
        if len(set(outputs)) < len(outputs):
            raise ValueError(f"the outputs must be different blobs, got {outputs}")
        if self.in_place is True:
            return
        written = {name: position for position, name in enumerate(outputs)}
        for position, name in enumerate(inputs):
            if name in written and (position, written[name]) not in (self.in_place or ()):
                raise ValueError(f'cannot write output {written[name]} over input {position}, "{name}"')

    def check_arguments(self, arguments: Arguments, label: str) -> None:
        """Unknown arguments are ignored, as in Caffe2, but one that is nearly a known one is probably a slip."""
        for name in arguments.names():
            if name in self.arguments or name in HELPER_ARGUMENTS:
                continue
            if meant := near_misses(name, (known for known in self.arguments if known not in arguments), 0.75):
                warnings.warn(f"{label}: argument {name} is ignored; did you mean {meant[0]}?", stacklevel=2)


def _check_count(noun: str, allowed: Count, count: int) -> None:
    least, most = (allowed, allowed) if isinstance(allowed, int) else allowed
    if count < least or (most is not None and count > most):
        expected = f"{least}" if least == most else f"at least {least}" if most is None else f"{least} to {most}"
        raise ValueError(f"takes {expected} {noun}{'' if (most or least) == 1 else 's'}, got {count}")
