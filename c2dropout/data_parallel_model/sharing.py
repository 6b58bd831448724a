"""Adds the operators that sum blobs over the replicas, or give them all the first one's values."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from c2dropout import core
from c2dropout.core import BlobReference, GradientSlice
from c2dropout.core.passes.dataflow import inner_nets
from c2dropout.core.runtime.executor import device_option_of
from c2dropout.data_parallel_model.building import parameter_groups
from c2dropout.data_parallel_model.replicas import Replicas, operator
from c2dropout.model_helper import ModelHelper
from c2dropout.proto import caffe2_pb2, copy_of

Operators = list[caffe2_pb2.OperatorDef]
DeviceMap = Mapping[str, caffe2_pb2.DeviceOption]


def device_map_of(*nets: core.Net) -> dict[str, caffe2_pb2.DeviceOption]:
    """The device of each blob that the nets write, going by the first net that does."""
    found: dict[str, caffe2_pb2.DeviceOption] = {}
    for op, option in ((op, device_option_of(op, net.Proto())) for net in nets for op in net.Proto().op):
        on_host = op.type in ("Iter", "AtomicIter") or (
            core.IsOperator(op.type) and core.registry.entry(op.type).schema.writes_to_host
        )
        kind = caffe2_pb2.CPU if on_host else option.device_type
        for name in op.output:
            found.setdefault(name, core.DeviceOption(kind, option.device_id))
    return found


def device_of(replicas: Replicas, device_map: DeviceMap, name: str) -> caffe2_pb2.DeviceOption:
    return device_map[name] if name in device_map else replicas.options[replicas.owner(name) or 0]


def copies(replicas: Replicas, groups: Iterable[Sequence[str]], device_map: DeviceMap) -> Operators:
    """Copies each group's first blob into its others."""
    return [
        operator("Copy", [first], [other], device_of(replicas, device_map, other))
        for first, *others in groups
        for other in others
    ]


def broadcasts(
    replicas: Replicas, groups: Sequence[Sequence[str]], device_map: DeviceMap, resize: bool = False
) -> Operators:
    """Gives each group, in every process, the values that its first blob has on rank 0."""
    firsts = [group[0] for group in groups]
    across = [replicas.collective("_Broadcast", firsts, firsts, resize=resize)] if replicas.processes and groups else []
    return [*across, *copies(replicas, groups, device_map)]


def add_sums(net: core.Net, replicas: Replicas, groups: Sequence[Sequence[str]], device_map: DeviceMap) -> None:
    """Leaves the sum of each group, over all processes, in its first blob.

    A sum starts after the last operator that uses its terms, so that communication overlaps with the rest of the net.
    """
    operators, pending = [copy_of(op) for op in net.Proto().op], f"_{net.Name()}_sums"
    if replicas.processes:
        _postpone_input_gradient(operators, {name for group in groups for name in group})
    last_use = {name: position for position, op in enumerate(operators) for name in _named_by(op)}
    ready = collections.defaultdict(list)
    for group in groups:
        ready[max(last_use.get(name, -1) for name in group)].append(group)

    result: Operators = []
    started: list[str] = []
    for position in range(-1, len(operators)):
        result += operators[position : position + 1] if position >= 0 else []
        for first, *others in ready[position]:
            result += _local_sum(first, others, device_of(replicas, device_map, first))
            if replicas.processes:
                inputs = [first, pending] if started else [first]
                is_last = len(started) == len(groups) - 1
                result.append(replicas.collective("_StartSum", inputs, [first, pending], last=is_last))
                result[-1].device_option.CopyFrom(device_of(replicas, device_map, first))
                started.append(first)
    if started:
        result.append(replicas.collective("_FinishSums", [pending, *started], started))
    del net.Proto().op[:]
    net.extend_ops(result)


def _postpone_input_gradient(operators: Operators, summed: set[str]) -> None:
    """Splits the FCGradient that feeds the last all-reduce, so that computing its input gradient overlaps with that."""
    users = [position for position, op in enumerate(operators) if summed.intersection(_named_by(op))]
    if not users or (op := operators[users[-1]]).type != "FCGradient" or len(op.output) != 3:
        return
    rest = copy_of(op)
    rest.type = "_FCInputGradient"
    del rest.output[:2], op.output[2:]
    operators.insert(users[-1] + 1, rest)


def _named_by(op: caffe2_pb2.OperatorDef) -> list[str]:
    return [*op.input, *op.output, *(name for net in inner_nets(op) for inner in net.op for name in _named_by(inner))]


def _local_sum(first: str, others: Sequence[str], option: caffe2_pb2.DeviceOption) -> Operators:
    if not core.IsGPUDeviceType(option.device_type):
        return [operator("Sum", [first, *others], [first], option)] if others else []
    term, operators = f"{first}_term", []
    for other in others:
        operators += [operator("Copy", [other], [term], option), operator("Sum", [first, term], [first], option)]
    return operators


def share_gradients(model: ModelHelper, replicas: Replicas) -> None:
    """Makes each parameter's gradient the sum of all replicas' gradients."""
    if replicas.total == 1 and not replicas.processes:
        return
    dense: dict[tuple[str, ...], None] = {}  # Several parameters may have one gradient blob.
    for group in parameter_groups(replicas, model.param_to_grad, "has a gradient"):
        gradients = [model.param_to_grad[BlobReference(name)] for name in group]
        slices = [each for each in gradients if isinstance(each, GradientSlice)]
        if not slices:
            dense[tuple(map(str, gradients))] = None
        elif len(slices) == len(gradients):
            _share_slices(model, replicas, group, slices)
        else:
            raise ValueError(f'the gradient of "{group[0]}" is sparse in some replicas and dense in others')
    device_map = device_map_of(model.net)
    add_sums(model.net, replicas, list(dense), device_map)
    model.net.extend_ops(copies(replicas, dense, device_map))


def _share_slices(model: ModelHelper, replicas: Replicas, group: list[str], slices: list[GradientSlice]) -> None:
    """The joined slices get blobs of their own, since the indices are usually the model's input."""
    device_map = device_map_of(model.param_init_net)
    joined = [[f"{name}_grad_all_{part}" for part in GradientSlice._fields] for name in group]
    gather = replicas.collective("_GatherSlices", [str(part) for each in slices for part in each], joined[0])
    gather.device_option.CopyFrom(device_of(replicas, device_map, group[0]))
    places = {
        part: device_of(replicas, device_map, name) for name, parts in zip(group, joined, strict=True) for part in parts
    }
    model.net.extend_ops([gather, *copies(replicas, zip(*joined, strict=True), places)])
    for name, parts in zip(group, joined, strict=True):
        gradient = GradientSlice(*(BlobReference(part, model.net) for part in parts))
        model.param_to_grad[BlobReference(name)] = model.grad_map[BlobReference(name)] = gradient
        if (info := model.get_param_info(name)) is not None:
            info.grad = gradient
