from typing import Any

from c2dropout import core
from c2dropout.core.references import BlobLike, Blobs
from c2dropout.model_helper import ModelHelper
from c2dropout.proto import caffe2_pb2

__all__ = ["accuracy", "add_weight_decay", "iter"]


def iter(model: ModelHelper, blob_out: BlobLike, **kwargs: Any) -> Any:
    """A counter on the CPU that goes up by one at each run."""
    kwargs.pop("device_option", None)
    host = core.DeviceOption(caffe2_pb2.CPU)
    model.param_init_net.ConstantFill(
        [], blob_out, shape=[1], value=0, dtype=caffe2_pb2.TensorProto.INT64, device_option=host, **kwargs
    )
    return model.net.Iter(blob_out, blob_out, **kwargs)


def accuracy(model: ModelHelper, blob_in: Blobs, blob_out: BlobLike, **kwargs: Any) -> Any:
    """The share of rows of `blob_in[0]` whose label, in `blob_in[1]`, is among the `top_k` highest scores."""
    return model.net.Accuracy(blob_in, blob_out, top_k=kwargs.get("top_k"), device_option=kwargs.get("device_option"))


def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Adds `weight_decay` times each weight to its gradient. Biases are left alone."""
    if weight_decay <= 0:
        return
    decay = model.param_init_net.ConstantFill([], "wd", shape=[1], value=float(weight_decay))
    one = model.param_init_net.ConstantFill([], "ONE", shape=[1], value=1.0)
    for weight in model.weights:
        if not isinstance(gradient := model.param_to_grad.get(weight), core.BlobReference):
            raise ValueError(f'weight decay: "{weight}" has no dense gradient; call AddGradientOperators first')
        model.net.WeightedSum([gradient, one, weight, decay], gradient)
