"""Cast: a change of element type."""

from c2dropout.core import Arguments, Gradient, Operator, register_gradient, register_operator
from c2dropout.core.datatypes import DataType, torch_dtype
from c2dropout.core.registry import Run


def _type_number(args: Arguments, name: str) -> int:
    """An argument that gives a member of core.DataType, or its name in either case."""
    if args.field(name) != "s":
        return args.int(name, int(DataType["FLOAT"]))
    word = args.string(name)
    if word.upper() not in DataType.__members__:
        raise ValueError(f"{name} must name one of core.DataType's types, got {word!r}")
    return int(DataType[word.upper()])


@register_operator("Cast", inputs=1, outputs=1, arguments=("to", "from_type"), in_place=True)
def cast(op: Operator) -> Run:
    """Converts to the type `to`, which is float32 by default. Only the gradient uses `from_type`."""
    (y,) = op.outputs
    dtype = torch_dtype(_type_number(op.args, "to"))
    return lambda x: y.empty(x.shape, dtype).copy_(x)


@register_gradient("Cast")
def cast_rule(g: Gradient) -> None:
    target = _type_number(g.args, "to")
    if not torch_dtype(target).is_floating_point:
        return  # The result is constant between its steps.
    if "from_type" not in g.args:
        raise ValueError("its gradient needs the input's type as from_type; give that, or put a StopGradient after it")
    g.emit("Cast", [g.output_grad()], [g.input_grad()], to=_type_number(g.args, "from_type"), from_type=target)
