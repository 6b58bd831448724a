"""Cuts the part that predicts out of a larger net."""

from collections.abc import Iterable, Mapping
from typing import Any

from c2dropout.core.arguments import Arguments
from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.building.net import Net, as_net_definition
from c2dropout.core.building.references import BlobLike, Blobs, as_list, blob_name
from c2dropout.core.errors import suggestion
from c2dropout.core.passes.dataflow import editable_inner_nets, ties_at, written_through
from c2dropout.core.passes.dropout_arguments import DROPOUTS
from c2dropout.core.passes.dropout_modes import forbid_dropping
from c2dropout.core.passes.memory import without_frees
from c2dropout.proto import caffe2_pb2, copy_of


def ExtractPredictorNet(
    net_proto: Net | caffe2_pb2.NetDef,
    input_blobs: Blobs,
    output_blobs: Blobs,
    device: caffe2_pb2.DeviceOption | None = None,
    renames: Mapping[Any, BlobLike] | None = None,
    disabled_inputs: Iterable[BlobLike] | None = None,
) -> tuple[Net, list[str]]:
    """Cuts out the operators from the first that reads an input to the last that writes an output.

    Args:
        device: Moves every operator there.
        renames: New names for blobs, applied last.
        disabled_inputs: Blobs, such as labels, whose readers are left out. So are those of earlier results.

    Returns:
        The new net, and the names of the other blobs that it reads, such as weights.

    Raises:
        ValueError: If an output is out of reach, or an operator would train. A dropout may if it says `always`.
    """
    source = without_frees(as_net_definition(net_proto))
    inputs, outputs = ([blob_name(blob) for blob in as_list(blobs)] for blobs in (input_blobs, output_blobs))
    disabled = {blob_name(blob) for blob in disabled_inputs or ()}
    operators = [copy_of(op) for op in _runnable(source, inputs, outputs, disabled)]
    forbid_dropping(operators, "ExtractPredictorNet")
    for op in operators:
        _prepare(op, device)

    cut = caffe2_pb2.NetDef(op=operators)
    if source.device_option.HasField("random_seed"):
        cut.device_option.random_seed = source.device_option.random_seed
    cut.external_input.extend(dict.fromkeys([*inputs, *free_blobs(cut)]))
    cut.external_output.extend(dict.fromkeys(outputs))
    net = Net(cut, inplace=True).Clone(f"{source.name}_predict", renames)
    return net, list(net.Proto().external_input[len(set(inputs)) :])


def _runnable(
    net: caffe2_pb2.NetDef, inputs: list[str], outputs: list[str], disabled: set[str]
) -> list[caffe2_pb2.OperatorDef]:
    # A StopGradient on the data belongs to the input pipeline.
    readers = [i for i, op in enumerate(net.op) if op.type != "StopGradient" and set(op.input) & set(inputs)]
    if not readers:
        raise ValueError(f'no operator of net "{net.name}" reads any of the inputs {inputs}')
    if not outputs:
        raise ValueError("a predictor net needs at least one output")
    last_writes: dict[str, int] = {}
    for position, (op, ties) in enumerate(zip(net.op, ties_at(net.op), strict=True)):
        last_writes.update(dict.fromkeys([*op.output, *written_through(op, ties)], position))
    for name in outputs:
        if name not in last_writes:
            raise ValueError(f'no operator of net "{net.name}" writes "{name}"{suggestion(name, last_writes)}')

    chosen, reached = [], {*inputs, *net.external_input, *free_blobs(net)} - disabled
    for op in net.op[readers[0] : max(last_writes[name] for name in outputs) + 1]:
        if reached.issuperset(op.input):
            chosen.append(op)
            reached.update(op.output)
    if missed := [name for name in outputs if name not in reached]:
        raise ValueError(f"the outputs {missed} need a disabled input, or a result from before {inputs} are read")
    return chosen


def _prepare(op: caffe2_pb2.OperatorDef, device: caffe2_pb2.DeviceOption | None) -> None:
    # SpatialBN trains unless it is told not to.
    if op.type not in DROPOUTS and not Arguments(op.arg).bool("is_test", op.type != "SpatialBN"):
        raise ValueError(
            f"the {op.type} that writes {list(op.output)} has is_test=0; extract from a model built with is_test=1"
        )
    if device is not None:
        op.device_option.device_type, op.device_option.device_id = device.device_type, device.device_id
    for position in reversed(range(len(op.arg))):
        if op.arg[position].name == "backward_step_net":
            del op.arg[position]
    for net in editable_inner_nets(op):
        if device is not None:
            net.ClearField("device_option")
        for inner in net.op:
            _prepare(inner, device)
