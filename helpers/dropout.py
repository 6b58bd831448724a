from typing import Any

from c2dropout.core import DeviceOption
from c2dropout.core.building.references import BlobLike, BlobReference, Blobs, as_list
from c2dropout.core.errors import suggestion
from c2dropout.core.schema import HELPER_ARGUMENTS
from c2dropout.helpers.keywords import keywords_of, without_inherited
from c2dropout.kernels.fused import check_activation
from c2dropout.model_helper import ModelHelper
from c2dropout.proto import caffe2_pb2

__all__ = ["alpha_dropout", "drop_path", "dropout", "feature_alpha_dropout", "feature_dropout", "fused_dropout"]

_CHANNEL_AXES = {"NCHW": 1, "NHWC": -1}


def dropout(
    model: ModelHelper, blob_in: BlobLike, blob_out: BlobLike, use_cudnn: bool = False, **kwargs: Any
) -> BlobReference:
    """Adds a Dropout, which zeroes random elements and multiplies the rest by 1 / (1 - ratio).

    Args:
        blob_in, blob_out: The input and the output, which may be one blob. The mask goes to `_<blob_out>_mask`.
        ratio: The chance that an element is dropped; 0.5 by default. A BlobReference is read at each run.
        is_test: False to train, True to pass the input through, or a BlobReference. Required unless `always` is set.
        use_cudnn, engine: The engine is `engine` if given, and otherwise CUDNN or DEFAULT as `use_cudnn` says.
            Through `brew`, the model's arg_scope makes `use_cudnn` true by default.
        **kwargs: Dropout's other arguments, such as `always`, `axes` and `variational`; see docs/dropout.md.
    Returns:
        The output blob.
    Raises:
        AssertionError: Neither `is_test` nor `always` is given.
        TypeError: The call has a keyword that Dropout does not take. One from an arg_scope is discarded instead.
    """
    if use_cudnn not in (None, False, True) or isinstance(use_cudnn, float):
        raise TypeError(f"brew.dropout: use_cudnn must be true or false, got {use_cudnn}; pass the ratio as ratio=")
    kwargs["engine"] = kwargs.get("engine") or ("CUDNN" if use_cudnn else "DEFAULT")
    return _add("dropout", model, "Dropout", blob_in, blob_out, kwargs)


def feature_dropout(
    model: ModelHelper, blob_in: BlobLike, blob_out: BlobLike, *, order: str = "NCHW", **kwargs: Any
) -> BlobReference:
    """Drops whole channels at any rank, as torch's Dropout1d, Dropout2d and Dropout3d do.

    `order` is "NCHW" for channels on axis 1, or "NHWC" for the last axis. The other arguments are those of `dropout`.
    """
    return _add("feature_dropout", model, "Dropout", blob_in, blob_out, kwargs, mask_axes=_channels(order))


def drop_path(model: ModelHelper, blob_in: BlobLike, blob_out: BlobLike, **kwargs: Any) -> BlobReference:
    """Drops whole samples, along axis 0 (stochastic depth). The arguments are those of `dropout`."""
    return _add("drop_path", model, "Dropout", blob_in, blob_out, kwargs, mask_axes=[0])


def alpha_dropout(model: ModelHelper, blob_in: BlobLike, blob_out: BlobLike, **kwargs: Any) -> BlobReference:
    """Drops elements of a SELU net, keeping their mean and variance. The arguments are those of `dropout`."""
    return _add("alpha_dropout", model, "AlphaDropout", blob_in, blob_out, kwargs)


def feature_alpha_dropout(
    model: ModelHelper, blob_in: BlobLike, blob_out: BlobLike, *, order: str = "NCHW", **kwargs: Any
) -> BlobReference:
    """Applies `alpha_dropout` to whole channels. The arguments are those of `feature_dropout`."""
    return _add("feature_alpha_dropout", model, "AlphaDropout", blob_in, blob_out, kwargs, mask_axes=_channels(order))


def fused_dropout(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: BlobLike,
    *,
    bias: BlobLike | None = None,
    activation: str | None = None,
    residual: BlobLike | None = None,
    **kwargs: Any,
) -> BlobReference:
    """Adds one operator for dropout(activation(blob_in + bias)) + residual, and returns its output.

    Args:
        bias, residual: Blobs, or None to leave that term out. `blob_out` may be the residual.
        activation: "relu", "gelu", "gelu_tanh", "silu" or None. The other arguments are those of `dropout`.
    """
    check_activation(activation, "brew.fused_dropout: activation")
    inputs = [blob for blob in (blob_in, bias, residual) if blob is not None]
    parts = dict(has_bias=bias is not None, activation=activation, has_residual=residual is not None)
    return _add("fused_dropout", model, "FusedDropout", inputs, blob_out, kwargs, **parts)


def _channels(order: str) -> list[int]:
    if order not in _CHANNEL_AXES:
        raise ValueError(f'order must be "NCHW" or "NHWC", got {order!r}')
    return [0, _CHANNEL_AXES[order]]


def _add(
    helper: str,
    model: ModelHelper,
    operator: str,
    blob_in: Blobs,
    blob_out: BlobLike,
    given: dict[str, Any],
    **fixed: Any,
) -> BlobReference:
    taken = [name for name in keywords_of(operator) if name not in fixed]
    known = {*taken, *HELPER_ARGUMENTS}
    given = without_inherited(given, known)
    if unknown := [key for key in given if key not in known]:
        hint = suggestion(unknown[0], taken) or "; the chance of dropping is ratio"
        raise TypeError(f"brew.{helper} has no argument {unknown[0]}{hint}")
    if given.get("is_test") is None and not given.get("always"):
        raise AssertionError(f"brew.{helper} needs is_test: False to train, True to predict")
    given.pop("use_cudnn", None)  # It comes from the model's arg_scope, and only `dropout` has a use for it.
    name, inputs = blob_out.decode() if isinstance(blob_out, bytes) else blob_out, as_list(blob_in)
    if isinstance(given.get("is_test"), BlobReference) and not isinstance(given.get("ratio"), BlobReference):
        # The ratio comes before the mode among the inputs, so it must be a blob too.
        ratio = float(0.5 if given.get("ratio") is None else given["ratio"])
        fill = dict(shape=[1], value=ratio, device_option=DeviceOption(caffe2_pb2.CPU))
        given["ratio"] = model.net.ConstantFill([], "_" + name + "_ratio", **fill)
    inputs += [given.pop(each) for each in ("ratio", "is_test") if isinstance(given.get(each), BlobReference)]
    output: BlobReference = getattr(model.net, operator)(inputs, [name, "_" + name + "_mask"], **given, **fixed)[0]
    return output
