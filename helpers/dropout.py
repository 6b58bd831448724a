from typing import Any

from c2dropout.core.references import BlobLike, BlobReference
from c2dropout.model_helper import ModelHelper

_CHANNEL_AXES = {"NCHW": 1, "NHWC": -1}


def dropout(
    model: ModelHelper, blob_in: BlobLike, blob_out: BlobLike, use_cudnn: bool = False, **kwargs: Any
) -> BlobReference:
    """Adds a Dropout, and returns its output. The mask goes to the blob `_<blob_out>_mask`.

    `is_test` is required unless `always` is set, and `ratio` is 0.5 unless given. The engine is `engine` if that is
    given, and otherwise CUDNN or DEFAULT as `use_cudnn` says. Through `brew`, a model's arg_scope makes `use_cudnn`
    true by default.
    """
    if isinstance(use_cudnn, float):
        raise TypeError(f"brew.dropout: use_cudnn must be true or false, got {use_cudnn}; pass the ratio as ratio=")
    kwargs["engine"] = kwargs.get("engine") or ("CUDNN" if use_cudnn else "DEFAULT")
    return _add("dropout", model.net.Dropout, blob_in, blob_out, kwargs)


def feature_dropout(
    model: ModelHelper, blob_in: BlobLike, blob_out: BlobLike, *, order: str = "NCHW", **kwargs: Any
) -> BlobReference:
    """As `dropout`, for whole channels at any rank: torch's Dropout1d, Dropout2d and Dropout3d."""
    return _add("feature_dropout", model.net.Dropout, blob_in, blob_out, kwargs, mask_axes=_channels(order))


def drop_path(model: ModelHelper, blob_in: BlobLike, blob_out: BlobLike, **kwargs: Any) -> BlobReference:
    """As `dropout`, for whole samples: stochastic depth."""
    return _add("drop_path", model.net.Dropout, blob_in, blob_out, kwargs, mask_axes=[0])


def alpha_dropout(model: ModelHelper, blob_in: BlobLike, blob_out: BlobLike, **kwargs: Any) -> BlobReference:
    """As `dropout`, for SELU nets."""
    return _add("alpha_dropout", model.net.AlphaDropout, blob_in, blob_out, kwargs)


def feature_alpha_dropout(
    model: ModelHelper, blob_in: BlobLike, blob_out: BlobLike, *, order: str = "NCHW", **kwargs: Any
) -> BlobReference:
    """As `alpha_dropout`, for whole channels."""
    return _add("feature_alpha_dropout", model.net.AlphaDropout, blob_in, blob_out, kwargs, mask_axes=_channels(order))


def _channels(order: str) -> list[int]:
    if order not in _CHANNEL_AXES:
        raise ValueError(f'order must be "NCHW" or "NHWC", got {order!r}')
    return [0, _CHANNEL_AXES[order]]


def _add(
    helper: str, operator: Any, blob_in: BlobLike, blob_out: BlobLike, given: dict[str, Any], **fixed: Any
) -> BlobReference:
    if given.get("is_test") is None and not given.get("always"):
        raise AssertionError(f"brew.{helper} needs is_test: False to train, True to predict")
    given.pop("use_cudnn", None)  # It comes from the model's arg_scope, and only `dropout` has a use for it.
    name = blob_out.decode() if isinstance(blob_out, bytes) else blob_out
    output: BlobReference = operator(blob_in, [name, "_" + name + "_mask"], **given, **fixed)[0]
    return output
