"""`caffe2.python.net_printer`: nets as text, with a line for each operator."""

from collections.abc import Iterator
from typing import Any

from c2dropout import core
from c2dropout.core.building.net import as_net_definition
from c2dropout.proto import as_message, caffe2_pb2, is_message

__all__ = ["to_string"]

_LONGEST = 64


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return repr(value[:_LONGEST].decode(errors="replace")) + "..." * (len(value) > _LONGEST)
    return f"[{', '.join(map(_text, value))}]" if hasattr(value, "append") else " ".join(str(value).split())


def _operator_lines(op: caffe2_pb2.OperatorDef, net_name: str | None, c2_syntax: bool) -> Iterator[str]:
    settings, inner = [], [each for each in op.arg if each.HasField("n")]
    for argument in (each for each in op.arg if not each.HasField("n")):
        values = [_text(value) for field, value in argument.ListFields() if field.name != "name"]
        settings.append(f"{argument.name}={values[0] if values else []}")
    if (option := op.device_option).device_type or option.device_id or option.node_name:
        settings.append(f"device_option=DeviceOption({option.device_type}, {option.device_id}, {option.node_name!r})")
    if net_name:
        yield f"{net_name}.{op.type}({', '.join([str(list(op.input)), str(list(op.output)), *settings])})"
    else:
        yield f"{', '.join(op.output)}{' = ' * bool(op.output)}{op.type}({', '.join([*op.input, *settings])})"
    for argument in inner:
        yield f"with arg: {argument.name}:"
        yield from (f"    {line}" for line in _lines(argument.n, c2_syntax))


def _lines(obj: Any, c2_syntax: bool) -> Iterator[str]:
    if is_message(obj, caffe2_pb2.OperatorDef):
        yield from _operator_lines(as_message(obj, caffe2_pb2.OperatorDef), None, c2_syntax)
    elif isinstance(obj, core.ExecutionStep):
        step, nets = obj.Proto(), {net.Name(): net for net in obj.Nets()}
        is_loop = bool(step.should_stop_blob) or step.num_iter > 1
        yield from [f"with loop({step.num_iter or ''}):"] * is_loop
        for part in [*obj.Substeps(), *map(nets.get, step.network)]:
            stop = [f"yield stop_if({step.should_stop_blob})"] * bool(step.should_stop_blob)
            yield from ("    " * is_loop + line for line in [*_lines(part, c2_syntax), *stop])
    else:
        net = as_net_definition(obj)
        yield f"{net.name} = core.Net({net.name!r})" if c2_syntax else f"# net: {net.name}"
        for op in net.op:
            yield from _operator_lines(op, net.name if c2_syntax else None, c2_syntax)


def to_string(obj: Any, *, c2_syntax: bool = True, factor_prefixes: bool = False) -> str:
    """The text of a Net, a NetDef, an OperatorDef or an ExecutionStep.

    Args:
        c2_syntax: Shows the calls that would build the net. Without it, each line is `outputs = Type(inputs)`.
        factor_prefixes: Has no effect. Names are always written in full.
    """
    return "\n".join(_lines(obj, c2_syntax))
