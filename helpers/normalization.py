from collections.abc import Sequence
from typing import Any

from c2dropout.core import scope
from c2dropout.core.building.references import BlobLike, BlobReference, blob_name
from c2dropout.helpers.keywords import with_engine
from c2dropout.helpers.parameters import InitializerClass, filled_parameter
from c2dropout.model_helper import ModelHelper
from c2dropout.parameter_info import ParameterTags
from c2dropout.proto import caffe2_pb2

__all__ = ["instance_norm", "layer_norm", "lrn", "softmax", "spatial_bn", "spatial_gn"]


def softmax(
    model: ModelHelper, blob_in: BlobLike, blob_out: BlobLike | None = None, use_cudnn: bool = False, **kwargs: Any
) -> Any:
    """Adds a Softmax over the axes from `axis` on. Without `blob_out`, a name is made up."""
    return model.net.Softmax(blob_in, blob_out, **with_engine(use_cudnn, kwargs))


def lrn(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: BlobLike,
    order: str = "NCHW",
    use_cudnn: bool = False,
    **kwargs: Any,
) -> Any:
    """Adds a local response normalization, and returns its result. The arguments are as for `max_pool`.

    Without cuDNN it also writes `_<blob_out>_scale`.
    """
    option = kwargs.get("device_option") or scope.CurrentDeviceScope()
    if use_cudnn and option is not None and option.device_type == caffe2_pb2.CUDA:
        return model.net.LRN(blob_in, blob_out, order=order, **with_engine(True, kwargs))
    return model.net.LRN(blob_in, [blob_out, f"_{blob_name(blob_out)}_scale"], order=order, **kwargs)[0]


def spatial_bn(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: str | BlobReference | None,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    ScaleInitializer: InitializerClass = None,
    BiasInitializer: InitializerClass = None,
    RunningMeanInitializer: InitializerClass = None,
    RunningVarianceInitializer: InitializerClass = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """Adds a batch normalization over `dim_in` channels, and returns its output.

    Args:
        init_scale, init_bias: The first values of the trained parameters `<blob_out>_s` and `<blob_out>_b`.
        ScaleInitializer, BiasInitializer, RunningMeanInitializer, RunningVarianceInitializer: Initializer classes.
            The running mean and variance are the computed parameters `<blob_out>_rm` and `<blob_out>_riv`.
        **kwargs: SpatialBN's arguments, such as `is_test`, `epsilon` and `momentum`.
    """
    name = blob_out or model.net.NextName()
    computed = ParameterTags.COMPUTED_PARAM
    scale = filled_parameter(model, name + "_s", dim_in, (ScaleInitializer, None), init_scale, ParameterTags.WEIGHT)
    bias = filled_parameter(model, name + "_b", dim_in, (BiasInitializer, None), init_bias, ParameterTags.BIAS)
    mean = filled_parameter(model, name + "_rm", dim_in, (RunningMeanInitializer, None), 0, computed)
    variance = filled_parameter(model, name + "_riv", dim_in, (RunningVarianceInitializer, None), 1, computed)
    inputs = [blob_in, scale, bias, mean, variance]
    if kwargs.get("is_test"):
        return model.net.SpatialBN(inputs, name, order=order, **kwargs)
    return model.net.SpatialBN(inputs, [name, mean, variance, name + "_sm", name + "_siv"], order=order, **kwargs)[0]


def instance_norm(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: str | BlobReference | None,
    dim_in: int,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """Normalises each channel of each image. The parameters are `<blob_out>_s` and `<blob_out>_b`."""
    name = blob_out or model.net.NextName()
    scale = filled_parameter(model, name + "_s", dim_in, (None, None), 1, ParameterTags.WEIGHT)
    bias = filled_parameter(model, name + "_b", dim_in, (None, None), 0, ParameterTags.BIAS)
    if kwargs.get("is_test"):
        return model.net.InstanceNorm([blob_in, scale, bias], name, order=order, **kwargs)
    return model.net.InstanceNorm([blob_in, scale, bias], [name, name + "_sm", name + "_siv"], order=order, **kwargs)[0]


def spatial_gn(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: str | BlobReference | None,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    ScaleInitializer: InitializerClass = None,
    BiasInitializer: InitializerClass = None,
    *,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """Normalises each image's channels in `group` groups, by default 32. The rest is as for `spatial_bn`."""
    name = blob_out or model.net.NextName()
    scale = filled_parameter(model, name + "_s", dim_in, (ScaleInitializer, None), init_scale, ParameterTags.WEIGHT)
    bias = filled_parameter(model, name + "_b", dim_in, (BiasInitializer, None), init_bias, ParameterTags.BIAS)
    kwargs.update(order=None if order == "NCHW" else order)
    return model.net.GroupNorm([blob_in, scale, bias], [name, name + "_mean", name + "_std"], **kwargs)[0]


def layer_norm(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: str | BlobReference,
    dim_in: Sequence[int] | int,
    axis: int = 1,
    epsilon: float = 1e-4,
    initial_scale: float = 1.0,
    initial_bias: float = 0.0,
) -> Any:
    """Normalises over the axes from `axis` on, whose sizes are `dim_in`. Returns the output, mean and deviation.

    The trained parameters `<blob_out>_scale` and `<blob_out>_bias` start at `initial_scale` and `initial_bias`.
    """
    scale = filled_parameter(model, blob_out + "_scale", dim_in, (None, None), initial_scale, ParameterTags.WEIGHT)
    bias = filled_parameter(model, blob_out + "_bias", dim_in, (None, None), initial_bias, ParameterTags.BIAS)
    outputs = [blob_out, blob_out + "_mean", blob_out + "_std"]
    return model.net.LayerNorm([blob_in, scale, bias], outputs, axis=axis, epsilon=epsilon, elementwise_affine=True)
