from typing import Any

from c2dropout.core.building.references import BlobLike
from c2dropout.helpers.keywords import with_engine
from c2dropout.model_helper import ModelHelper

__all__ = ["average_pool", "max_pool"]


def max_pool(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: BlobLike,
    use_cudnn: bool = False,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """Adds a MaxPool. `kernel`, `stride`, `pad` and other keywords become its arguments.

    Args:
        use_cudnn: Names CUDNN as the operator's engine.
        order: "NCHW" or "NHWC".
    """
    return model.net.MaxPool(blob_in, blob_out, order=order, **with_engine(use_cudnn, kwargs))


def average_pool(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: BlobLike,
    use_cudnn: bool = False,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """Adds an AveragePool. The arguments are those of `max_pool`."""
    return model.net.AveragePool(blob_in, blob_out, order=order, **with_engine(use_cudnn, kwargs))
