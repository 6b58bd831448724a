"""What a definition of an operator must look like."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from c2dropout.core.arguments import Arguments
from c2dropout.core.errors import misspelt
from c2dropout.proto import caffe2_pb2

Count = int | tuple[int, int | None]
ShapeRule = Callable[..., Sequence[Tensor | None]]

HELPER_ARGUMENTS = {"order", "use_cudnn", "cudnn_exhaustive_search", "exhaustive_search", "ws_nbytes_limit"}
"""A model's arg_scope puts these into every operator that a helper makes."""
SHARED_ARGUMENTS = {"axis", "axes", "axis_w", "axis_a", "axis_b", "adjs"}
"""One operator's arguments that look like another's. In an operator that a helper made, they may be a scope's too."""
_LEAKED = {*HELPER_ARGUMENTS, "init_bias"}  # The last is spatial_bn's, and looks like Conv's no_bias.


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

    def misspellings(self, arguments: Arguments) -> dict[str, str]:
        """Each unknown argument that is nearly a known one which is not given, and that known one."""
        is_from_helper = "cudnn_exhaustive_search" in arguments  # Every model's arg_scope has it.
        ignored = _LEAKED | SHARED_ARGUMENTS if is_from_helper else _LEAKED
        unknown = (name for name in arguments._unread() if name not in self.arguments and name not in ignored)
        return {name: meant for name in unknown if (meant := misspelt(name, self.arguments, arguments.names()))}

    def check_arguments(self, arguments: Arguments, label: str) -> None:
        """Refuses a misspelling, unless it holds the default. Call it once an engine has read the arguments.

        Other unknown arguments are ignored, as in Caffe2, whose nets have many.
        """
        for name, meant in self.misspellings(arguments).items():
            if not arguments._holds_default_of(name, meant):
                raise ValueError(f"there is no argument {name}; did you mean {meant}?")


def _check_count(noun: str, allowed: Count, count: int) -> None:
    least, most = (allowed, allowed) if isinstance(allowed, int) else allowed
    if count < least or (most is not None and count > most):
        expected = f"{least}" if least == most else f"at least {least}" if most is None else f"{least} to {most}"
        raise ValueError(f"takes {expected} {noun}{'' if (most or least) == 1 else 's'}, got {count}")
