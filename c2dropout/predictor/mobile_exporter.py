"""Exports a model as the init_net and predict_net that `workspace.Predictor` takes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from c2dropout.core.arguments import MakeArgument
from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.building.net import as_net_definition
from c2dropout.core.building.references import BlobLike, blob_name
from c2dropout.core.passes.dropout_arguments import DROPOUTS
from c2dropout.core.passes.dropout_modes import forbid_dropping
from c2dropout.proto import caffe2_pb2, copy_of

__all__ = ["Export", "add_tensor"]

# float64 is left out, since an argument would round it to float32.
_FILLS = {
    "float32": "", "int32": "Int", "int64": "Int64", "bool": "Bool", "uint8": "ByteStringToUInt8", "strings": "String",
}  # fmt: skip
# The results among the outputs of each operator whose other outputs are there for its gradient, or are empty.
_RESULTS = {
    **dict.fromkeys((*DROPOUTS, "Concat", "LayerNorm", "LRN", "Reshape", "SpatialBN"), slice(1)),
    **dict.fromkeys(("DepthConcat", "GroupNorm", "InstanceNorm"), slice(1)),
    "RecurrentNetwork": slice(-1),
    "Free": slice(0),
}


def add_tensor(net: caffe2_pb2.NetDef, name: BlobLike, blob: Any) -> None:
    """Appends an operator that fills `name` with the array `blob`."""
    kind = blob.dtype.name if isinstance(blob, np.ndarray) else "no array"
    if kind != "no array" and blob.dtype.kind in "OSU":
        kind = "strings"
    if kind not in _FILLS:
        raise TypeError(f'blob "{blob_name(name)}" holds {kind}, but an init net can hold only {", ".join(_FILLS)}')
    values = [blob.tobytes()] if kind == "uint8" else blob
    arguments = [MakeArgument("shape", np.array(blob.shape, np.int64)), MakeArgument("values", values)]
    net.op.add(type=f"GivenTensor{_FILLS[kind]}Fill", output=[blob_name(name)], arg=arguments)


def _results(net: caffe2_pb2.NetDef) -> list[str]:
    """The blobs whose last value no operator reads, less by-products such as masks."""
    unread: dict[str, None] = {}
    for op in net.op:
        for name in (*op.input, *op.output):
            unread.pop(name, None)
        unread.update(dict.fromkeys(op.output[_RESULTS.get(op.type, slice(None))]))
    return list(unread)


def Export(workspace: Any, net: Any, params: Iterable[BlobLike]) -> tuple[caffe2_pb2.NetDef, caffe2_pb2.NetDef]:
    """Exports `net` and the values that its `params` have in `workspace`, for `workspace.Predictor`.

    Returns:
        Two NetDefs: an init net that holds the values, and a copy of `net` that lists its inputs and outputs.
    Raises:
        TypeError: A parameter has a type that an init net cannot hold, such as float64.
        ValueError: A dropout would drop and does not say `always`. A net with gradients is not checked.
    """
    predict_net, init_net = copy_of(as_net_definition(net)), caffe2_pb2.NetDef()
    if not any(op.is_gradient_op for op in predict_net.op):
        forbid_dropping(predict_net.op, "Export")
    parameters = dict.fromkeys(map(blob_name, params))
    inputs = [name for name in free_blobs(predict_net) if name not in parameters]
    for name in parameters:
        add_tensor(init_net, name, workspace.FetchBlob(name))
    # Caffe2 creates a net only if its inputs exist.
    for name in inputs:
        add_tensor(init_net, name, np.zeros((1, 1), np.float32))
    available = {*inputs, *parameters}
    declared = [name for name in predict_net.external_input if name in available]
    predict_net.external_input[:] = list(dict.fromkeys([*inputs, *declared, *parameters]))
    predict_net.external_output[:] = list(dict.fromkeys([*predict_net.external_output, *_results(predict_net)]))
    return init_net, predict_net
