from typing import Any

from c2dropout.core.building.references import BlobReference, Blobs
from c2dropout.model_helper import ModelHelper

__all__ = ["concat", "depth_concat"]


def concat(model: ModelHelper, blobs_in: Blobs, blob_out: str | BlobReference, **kwargs: Any) -> Any:
    """Joins blobs along `axis`, or else along the channels of `order`."""
    if kwargs.get("axis") is not None:
        kwargs.pop("order", None)  # Caffe2 refuses a Concat that has both.
    return model.net.Concat(blobs_in, [blob_out, "_" + blob_out + "_concat_dims"], **kwargs)[0]


def depth_concat(model: ModelHelper, blobs_in: Blobs, blob_out: str | BlobReference, **kwargs: Any) -> Any:
    """An older name for `concat`."""
    return concat(model, blobs_in, blob_out, **kwargs)
