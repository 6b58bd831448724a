from typing import Any

from c2dropout.core.references import BlobLike, Blobs
from c2dropout.model_helper import ModelHelper


def sum(model: ModelHelper, blob_in: Blobs, blob_out: BlobLike, **kwargs: Any) -> Any:
    return model.net.Sum(blob_in, blob_out, **kwargs)
