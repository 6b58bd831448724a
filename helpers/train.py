from typing import Any

from c2dropout import core
from c2dropout.core.references import BlobLike, Blobs
from c2dropout.model_helper import ModelHelper
from c2dropout.proto import caffe2_pb2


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
