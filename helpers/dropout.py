from typing import Any

from c2dropout.core.references import BlobLike, BlobReference
from c2dropout.model_helper import ModelHelper


def dropout(
    model: ModelHelper, blob_in: BlobLike, blob_out: BlobLike, use_cudnn: bool = False, **kwargs: Any
) -> BlobReference:
    """Adds a Dropout, and returns its output. The mask goes to the blob `_<blob_out>_mask`.

    `is_test` is required, and `ratio` is 0.5 unless given. The engine is `engine` if that is given, and otherwise
    CUDNN or DEFAULT as `use_cudnn` says. Through `brew`, a model's arg_scope makes `use_cudnn` true by default.
    """
    if kwargs.get("is_test") is None:
        raise AssertionError("brew.dropout needs is_test: False to train, True to predict")
    if isinstance(use_cudnn, float):
        raise TypeError(f"brew.dropout: use_cudnn must be true or false, got {use_cudnn}; pass the ratio as ratio=")
    kwargs["engine"] = kwargs.get("engine") or ("CUDNN" if use_cudnn else "DEFAULT")
    name = blob_out.decode() if isinstance(blob_out, bytes) else blob_out
    output: BlobReference = model.net.Dropout(blob_in, [name, "_" + name + "_mask"], **kwargs)[0]
    return output
