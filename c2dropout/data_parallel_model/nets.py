"""Reads and edits the nets of a data-parallel model."""

from c2dropout import core, model_helper
from c2dropout.core import GradientSlice
from c2dropout.core.building.references import BlobLike, Blobs, as_list, blob_name
from c2dropout.core.passes.dataflow import inner_nets
from c2dropout.data_parallel_model import sharing
from c2dropout.data_parallel_model.replicas import replicas_of, scope_name
from c2dropout.model_helper import ModelHelper
from c2dropout.proto import as_message, caffe2_pb2


def stripBlobName(param: BlobLike | GradientSlice) -> str:
    """The name without its first scope. A sparse gradient gives `indices:values`."""
    if isinstance(param, GradientSlice):
        return ":".join(map(stripBlobName, param))
    return blob_name(param).split("/", 1)[-1]


def GetLearningRateBlobNames(model: ModelHelper) -> list[str]:
    """The outputs of the net's LearningRate operators. CPU replicas that have one optimizer share one."""
    replicas_of(model)
    return list(dict.fromkeys(op.output[0] for op in model.net.Proto().op if op.type == "LearningRate"))


def AddBlobSync(model: ModelHelper, blobs: Blobs, net: core.Net | None = None) -> None:
    """Has `net`, or the model's, end by copying blobs from rank 0's first replica to all others.

    They are named without their `gpu_N/` or `cpu_N/`.
    """
    replicas, names = replicas_of(model), [blob_name(blob) for blob in as_list(blobs)]
    if scoped := [name for name in names if replicas.owner(name) is not None]:
        raise ValueError(f'AddBlobSync takes names without a device\'s scope, got "{scoped[0]}"')
    net = model.net if net is None else net
    groups = [replicas.counterparts(replicas.prefixes[0] + name) for name in sorted(set(names))]
    device_map = sharing.device_map_of(model.param_init_net, model.net, net)
    net.extend_ops(sharing.broadcasts(replicas, groups, device_map, resize=True))


def ConvertNetForDevice(net: core.Net, device: caffe2_pb2.DeviceOption | None = None) -> core.Net:
    """A copy of `net` on `device`, or the current scope's, with every blob in that device's name scope."""
    option = core.CurrentDeviceScope() if device is None else as_message(device, caffe2_pb2.DeviceOption)
    if option is None:
        raise ValueError("ConvertNetForDevice needs a device: pass one, or call it from a builder function")
    if any(inner_nets(op) for op in net.Proto().op):
        raise ValueError(f'net "{net}" has step nets, which cannot be converted; build it in the builder function')
    prefix = scope_name(option)
    converted = net.Clone(f"{net}_{prefix}", {name: f"{prefix}/{name}" for name in net.UsedBlobNames()})
    for op in converted.Proto().op:
        op.device_option.MergeFrom(option)
    return converted


def ExtractPredictorNet(
    model: ModelHelper, inputs: Blobs, outputs: Blobs, device: caffe2_pb2.DeviceOption | None
) -> tuple[core.Net, list[str]]:
    """As model_helper's, for the first replica. Inputs and outputs lose its scope, and parameters keep it."""
    prefix = replicas_of(model).prefixes[0]
    sources, results = ({prefix + blob_name(blob): blob for blob in as_list(blobs)} for blobs in (inputs, outputs))
    return model_helper.ExtractPredictorNet(model.net, list(sources), list(results), device, {**sources, **results})
