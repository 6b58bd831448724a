from typing import Any

from c2dropout.core.references import BlobLike
from c2dropout.model_helper import ModelHelper


def with_engine(use_cudnn: bool, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Names the CUDNN engine as Caffe2's helpers do, unless the caller has named one."""
    return {"engine": "CUDNN", **kwargs} if use_cudnn else kwargs


def relu(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: BlobLike,
    use_cudnn: bool = False,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    return model.net.Relu(blob_in, blob_out, order=order, **with_engine(use_cudnn, kwargs))


def tanh(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: BlobLike,
    use_cudnn: bool = False,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    return model.net.Tanh(blob_in, blob_out, order=order, **with_engine(use_cudnn, kwargs))
