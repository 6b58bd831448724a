"""Builds operator definitions, and reads what a list of them needs."""

from collections.abc import Iterable
from typing import Any

from c2dropout.core import scope
from c2dropout.core.arguments import MakeArgument
from c2dropout.core.building.references import Blobs, as_list, full_name
from c2dropout.proto import as_message, caffe2_pb2

OPERATOR_KEYWORDS = ("name", "control_input", "device_option", "arg", "engine", "debug_info", "random_seed")
"""The keywords of CreateOperator that do not become arguments."""


def CreateOperator(
    operator_type: str,
    inputs: Blobs | None,
    outputs: Blobs | None,
    name: str = "",
    control_input: Blobs | None = None,
    device_option: caffe2_pb2.DeviceOption | None = None,
    arg: Iterable[caffe2_pb2.Argument] | None = None,
    engine: str | None = None,
    debug_info: str | None = None,
    **kwargs: Any,
) -> caffe2_pb2.OperatorDef:
    """Returns an OperatorDef in the current name and device scopes.

    Args:
        inputs, outputs: A blob or a list of them. A string gets the name scope, and a BlobReference does not.
        arg: Arguments that are already messages.
        engine: The engines to try, separated by commas.
        **kwargs: The operator's arguments. None leaves one out, and `random_seed` goes to the device option.
    """
    random_seed = kwargs.pop("random_seed", None)
    if device_option is None:
        device_option = scope.CurrentDeviceScope()
    try:
        arguments = [as_message(message, caffe2_pb2.Argument) for message in arg or ()]
        arguments += [MakeArgument(key, value) for key, value in kwargs.items() if value is not None]
        definition = caffe2_pb2.OperatorDef(
            type=operator_type,
            name=name,
            input=map(full_name, as_list(inputs)),
            output=map(full_name, as_list(outputs)),
            control_input=map(full_name, as_list(control_input)),
            arg=arguments,
            engine=engine,
            debug_info=debug_info,
        )
        if device_option is not None:
            definition.device_option.CopyFrom(as_message(device_option, caffe2_pb2.DeviceOption))
        if random_seed is not None:
            definition.device_option.random_seed = random_seed
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{operator_type}: {error}") from None
    return definition


def free_blobs(net: caffe2_pb2.NetDef) -> list[str]:
    """The blobs that a net reads before it writes them."""
    free: dict[str, None] = {}
    written: set[str] = set()
    for op in net.op:
        free.update(dict.fromkeys(name for name in op.input if name not in written))
        written.update(op.output)
    return list(free)
