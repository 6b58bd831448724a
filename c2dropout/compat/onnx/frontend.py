"""Caffe2's names for what `c2dropout convert` does."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from c2dropout.conversion.files import exported
from c2dropout.conversion.model import read_model

__all__ = ["Caffe2Frontend", "caffe2_net_to_onnx_graph", "caffe2_net_to_onnx_model"]

ValueInfo = Mapping[str, tuple[int, Sequence[int]]]


def caffe2_net_to_onnx_model(predict_net: Any, init_net: Any = None, value_info: ValueInfo | None = None) -> Any:
    """Returns an `onnx.ModelProto`, after checking it against the net. The nets are left as they are.

    Args:
        value_info: For each input's name, an `onnx.TensorProto` type and a shape. The batch size stays free.
    """
    import onnx

    if not isinstance(value_info or {}, Mapping):
        raise TypeError(f"value_info must map names to (type, shape), got {type(value_info).__name__}")
    inputs = {
        name: torch.from_numpy(np.empty(0, onnx.helper.tensor_dtype_to_np_dtype(kind))).new_empty(shape, device="meta")
        for name, (kind, shape) in (value_info or {}).items()
    }
    return onnx.load_from_string(exported(read_model(predict_net, init_net, inputs, None), ".onnx")[0])


def caffe2_net_to_onnx_graph(predict_net: Any, init_net: Any = None, value_info: ValueInfo | None = None) -> Any:
    """The `onnx.GraphProto` of `caffe2_net_to_onnx_model`'s result."""
    return caffe2_net_to_onnx_model(predict_net, init_net, value_info).graph


class Caffe2Frontend:
    """Holds the two functions, for scripts that call them through the class."""

    caffe2_net_to_onnx_model = staticmethod(caffe2_net_to_onnx_model)
    caffe2_net_to_onnx_graph = staticmethod(caffe2_net_to_onnx_graph)
