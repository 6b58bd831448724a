from typing import Any

from c2dropout.core.references import BlobLike
from c2dropout.helpers.nonlinearity import with_engine
from c2dropout.model_helper import ModelHelper


def softmax(
    model: ModelHelper, blob_in: BlobLike, blob_out: BlobLike | None = None, use_cudnn: bool = False, **kwargs: Any
) -> Any:
    return model.net.Softmax(blob_in, blob_out, **with_engine(use_cudnn, kwargs))
