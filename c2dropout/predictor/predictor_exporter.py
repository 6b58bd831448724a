"""Exports a model's nets and parameters as one database, and makes a net from such a database."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from c2dropout import core, workspace
from c2dropout.core.arguments import MakeArgument
from c2dropout.core.building.net import as_net_definition
from c2dropout.core.building.references import BlobLike, blob_name
from c2dropout.core.passes.dropout_modes import forbid_dropping
from c2dropout.predictor import constants
from c2dropout.predictor.predictor_py_utils import GetNetOriginal, get_comp_name
from c2dropout.proto import as_message, caffe2_pb2, copy_of

__all__ = ["PredictorExportMeta", "get_meta_net_def", "load_from_db", "prepare_prediction_net", "save_to_db"]

FileName = str | os.PathLike[str]


def _key_method(role: str, part: str) -> Callable[["PredictorExportMeta"], str]:
    def method(self: "PredictorExportMeta") -> str:
        return get_comp_name(role, self.name)

    method.__doc__ = f"The key of {part} in a MetaNetDef."
    return method


class PredictorExportMeta:
    """Describes what `save_to_db` exports: a net, and the names of its `parameters`, `inputs` and `outputs`.

    Args:
        shapes: The shapes of inputs and outputs, by name. One that is left out takes its shape from the workspace.
        name: A suffix for the model's keys. `net_type` and `num_workers` are stored in the predict net.
        extra_init_net, global_init_net: Nets to run after the inputs are made, and after the parameters are loaded.
    """

    def __init__(
        self,
        predict_net: Any,
        parameters: Iterable[BlobLike],
        inputs: Iterable[BlobLike],
        outputs: Iterable[BlobLike],
        shapes: Mapping[Any, Sequence[int]] | None = None,
        name: str = "",
        extra_init_net: Any = None,
        global_init_net: Any = None,
        net_type: str | None = None,
        num_workers: int | None = None,
    ) -> None:
        self.predict_net = as_net_definition(predict_net)
        self.parameters = list(dict.fromkeys(map(blob_name, parameters)))
        self.inputs, self.outputs = list(map(blob_name, inputs)), list(map(blob_name, outputs))
        if both := set(self.parameters) & {*self.inputs, *self.outputs}:
            raise ValueError(f"a parameter cannot also be an input or an output: {sorted(both)}")
        self.shapes = {blob_name(blob): shape for blob, shape in (shapes or {}).items()}
        self.name, self.net_type, self.num_workers = name, net_type, num_workers
        self.extra_init_net, self.global_init_net = extra_init_net, global_init_net

    inputs_name = _key_method(constants.INPUTS_BLOB_TYPE, "the list of inputs")
    outputs_name = _key_method(constants.OUTPUTS_BLOB_TYPE, "the list of outputs")
    parameters_name = _key_method(constants.PARAMETERS_BLOB_TYPE, "the list of parameters")
    global_init_name = _key_method(constants.GLOBAL_INIT_NET_TYPE, "the net that loads the parameters")
    predict_init_name = _key_method(constants.PREDICT_INIT_NET_TYPE, "the net that makes the inputs and outputs")
    predict_net_name = _key_method(constants.PREDICT_NET_TYPE, "the predict net")
    train_init_plan_name = _key_method(constants.TRAIN_INIT_PLAN_TYPE, "a plan that sets up training")
    train_plan_name = _key_method(constants.TRAIN_PLAN_TYPE, "a training plan")


def _operator(kind: str, inputs: Sequence[str], outputs: Sequence[str], **arguments: Any) -> caffe2_pb2.OperatorDef:
    """Unlike CreateOperator, it ignores the caller's scopes, which must not leak into a file."""
    messages = [MakeArgument(key, value) for key, value in arguments.items()]
    return caffe2_pb2.OperatorDef(type=kind, input=inputs, output=outputs, arg=messages)


def _placeholder(meta: PredictorExportMeta, name: str) -> caffe2_pb2.OperatorDef:
    if name not in meta.shapes and not workspace.HasBlob(name):
        raise ValueError(f'the shape of "{name}" is unknown: give it in shapes, or run the net before exporting it')
    shape = meta.shapes[name] if name in meta.shapes else workspace.fetch_tensor(name).shape
    return _operator("ConstantFill", [], [name], shape=list(shape), value=0.0)


def get_meta_net_def(predictor_export_meta: PredictorExportMeta) -> caffe2_pb2.MetaNetDef:
    """The nets and the lists of blobs that `save_to_db` stores."""
    meta, reader = predictor_export_meta, constants.PREDICTOR_DBREADER
    global_init = caffe2_pb2.NetDef(name="global-init", external_input=[reader], external_output=meta.parameters)
    global_init.op.append(_operator("Load", [reader], meta.parameters))
    ends = dict.fromkeys([*meta.inputs, *meta.outputs])
    predict_init = caffe2_pb2.NetDef(name="predict-init", op=[_placeholder(meta, name) for name in ends])
    for net, extra in ((global_init, meta.global_init_net), (predict_init, meta.extra_init_net)):
        if extra is not None:
            net.op.extend(as_net_definition(extra).op)

    predict = copy_of(meta.predict_net)
    predict.external_input[:] = [*meta.inputs, *meta.parameters]
    predict.external_output[:] = meta.outputs
    # Caffe2 refuses a net that reads a blob which it has not declared.
    made = (name for net in (global_init, predict_init) for op in net.op for name in op.output)
    known = {*ends, *meta.parameters}
    predict.external_input.extend(name for name in dict.fromkeys(made) if name not in known)
    predict.MergeFrom(caffe2_pb2.NetDef(type=meta.net_type, num_workers=meta.num_workers))

    stored = caffe2_pb2.MetaNetDef()
    stored.blobs.add(key=meta.parameters_name(), value=meta.parameters)
    stored.blobs.add(key=meta.inputs_name(), value=meta.inputs)
    stored.blobs.add(key=meta.outputs_name(), value=meta.outputs)
    stored.nets.add(key=meta.predict_init_name(), value=predict_init)
    stored.nets.add(key=meta.global_init_name(), value=global_init)
    stored.nets.add(key=meta.predict_net_name(), value=predict)
    return stored


def save_to_db(
    db_type: str, db_destination: FileName, predictor_export_meta: PredictorExportMeta, use_ideep: bool = False
) -> None:
    """Writes the nets, and the parameters' values in the current workspace, to the database `db_destination`."""
    if use_ideep:
        raise ValueError("save_to_db: use_ideep is not supported, since no blob here is on an IDEEP device")
    workspace.FeedBlob(constants.META_NET_DEF, get_meta_net_def(predictor_export_meta))
    names, path = [constants.META_NET_DEF, *predictor_export_meta.parameters], os.fspath(db_destination)
    workspace.RunOperatorOnce(_operator("Save", names, [], db=path, db_type=db_type, absolute_path=True))


def load_from_db(
    filename: FileName, db_type: str, device_option: caffe2_pb2.DeviceOption | None = None
) -> caffe2_pb2.MetaNetDef:
    """Reads the nets, on `device_option` or the current scope's. Run the global init net to load the parameters."""
    reader, path = constants.PREDICTOR_DBREADER, os.fspath(filename)
    workspace.RunOperatorOnce(_operator("CreateDB", [], [reader], db=path, db_type=db_type))
    workspace.RunOperatorOnce(_operator("Load", [reader], [constants.META_NET_DEF]))
    meta = as_message(workspace.FetchBlob(constants.META_NET_DEF), caffe2_pb2.MetaNetDef)
    option = core.CurrentDeviceScope() if device_option is None else as_message(device_option, caffe2_pb2.DeviceOption)
    if option is not None:
        for op in (op for entry in meta.nets for op in entry.value.op):
            op.device_option.CopyFrom(option)
    return meta


def prepare_prediction_net(
    filename: FileName, db_type: str, device_option: caffe2_pb2.DeviceOption | None = None
) -> core.Net:
    """Loads a model that `save_to_db` wrote into the current workspace, and returns its net, created and ready to run.

    Raises:
        ValueError: A dropout would drop, and does not say `always`.
    """
    meta = load_from_db(filename, db_type, device_option)
    net = core.Net(GetNetOriginal(meta, constants.PREDICT_NET_TYPE))
    forbid_dropping(net.Proto().op, "prepare_prediction_net")
    for key in (constants.GLOBAL_INIT_NET_TYPE, constants.PREDICT_INIT_NET_TYPE):
        workspace.RunNetOnce(GetNetOriginal(meta, key))
    workspace.CreateNet(net)
    return net
