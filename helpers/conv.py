from collections.abc import Callable, Sequence
from typing import Any

from c2dropout.core.building.references import BlobLike, BlobReference
from c2dropout.helpers.keywords import with_engine
from c2dropout.helpers.parameters import Fill, InitializerClass, InitSpec, bias_of, weight_of
from c2dropout.model_helper import ModelHelper

__all__ = ["conv", "conv_nd", "conv_transpose", "group_conv"]

Kernel = int | Sequence[int]
Name = str | BlobReference | None
Transform = Callable[[ModelHelper, Any, list[BlobLike]], object] | None


def _layer(
    model: ModelHelper,
    kind: str,
    blob_in: BlobLike,
    blob_out: Name,
    dim_in: int,
    dim_out: int,
    sizes: Sequence[int],
    weights: InitSpec,
    biases: InitSpec,
    /,
    group: int = 1,
    transform_inputs: Transform = None,
    order: str = "NCHW",
    use_cudnn: bool = False,
    cudnn_exhaustive_search: bool = False,
    ws_nbytes_limit: int | None = None,
    float16_compute: bool = False,
    no_bias: bool = False,
    **kwargs: Any,
) -> BlobReference:
    if order not in ("NCHW", "NHWC"):
        raise ValueError(f"order must be NCHW or NHWC, got {order!r}")
    if group < 1 or dim_in % group or dim_out % group:
        raise ValueError(f"{dim_in} input and {dim_out} output channels cannot be split into {group} groups")
    name = blob_out or model.net.NextName()
    count, depth = (dim_out, dim_in // group) if kind == "Conv" else (dim_in, dim_out // group)
    shape = [count, depth, *sizes] if order == "NCHW" else [count, *sizes, depth]
    inputs = [blob_in, weight_of(model, name, shape, weights)]
    if not no_bias:
        inputs.append(bias_of(model, name, dim_out, biases))
    if transform_inputs is not None:
        transform_inputs(model, name, inputs)
    # An argument of None is left out of the operator.
    arguments = {
        "order": order,
        "group": group if group != 1 else None,
        "no_bias": True if no_bias and kind != "Conv" else None,
        "float16_compute": float16_compute or None,
    }
    if use_cudnn:
        arguments.update(exhaustive_search=cudnn_exhaustive_search, ws_nbytes_limit=ws_nbytes_limit or None)
    output: BlobReference = getattr(model.net, kind)(inputs, name, **with_engine(use_cudnn, arguments | kwargs))
    return output


def _flat_kernel(kernel: Kernel) -> tuple[list[int], dict[str, Any]]:
    """The height and width, and the operator's arguments for them."""
    if not isinstance(kernel, Sequence):
        return [kernel, kernel], {"kernel": kernel}
    if len(kernel) != 2:
        raise ValueError(f"kernel must be a size, or a height and a width, got {list(kernel)}; see conv_nd")
    return list(kernel), {"kernel_h": kernel[0], "kernel_w": kernel[1]}


def conv(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: Name,
    dim_in: int,
    dim_out: int,
    kernel: Kernel,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: InitializerClass = None,
    BiasInitializer: InitializerClass = None,
    group: int = 1,
    transform_inputs: Transform = None,
    **kwargs: Any,
) -> BlobReference:
    """Adds a 2-D convolution with the parameters `<blob_out>_w` and `<blob_out>_b`, and returns its output.

    Args:
        dim_in, dim_out, group: The numbers of input channels, output channels and groups.
        kernel: A size, or a height and a width.
        weight_init, bias_init, WeightInitializer, BiasInitializer: As for `fc`.
        transform_inputs: Is called with `(model, blob_out, inputs)`, and may edit the operator's list of inputs.
        **kwargs: `no_bias`, which leaves the bias out, and Conv's arguments, such as `stride`, `pad` and `order`.
    Raises:
        ValueError: `group` does not divide the channels, `order` is not NCHW or NHWC, or `kernel` has not two sizes.
    """
    sizes, arguments = _flat_kernel(kernel)
    fills = (WeightInitializer, weight_init), (BiasInitializer, bias_init)
    return _layer(
        model, "Conv", blob_in, blob_out, dim_in, dim_out, sizes, *fills, group, transform_inputs, **arguments, **kwargs
    )


def conv_nd(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: Name,
    dim_in: int,
    dim_out: int,
    kernel: Kernel,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: InitializerClass = None,
    BiasInitializer: InitializerClass = None,
    group: int = 1,
    transform_inputs: Transform = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> BlobReference:
    """Adds a convolution over as many axes as `kernel` has sizes. The other arguments are those of `conv`."""
    sizes = list(kernel) if isinstance(kernel, Sequence) else [kernel]
    fills = (WeightInitializer, weight_init), (BiasInitializer, bias_init)
    kwargs.update(order=order, kernels=sizes)
    return _layer(model, "Conv", blob_in, blob_out, dim_in, dim_out, sizes, *fills, group, transform_inputs, **kwargs)


def group_conv(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: Name,
    dim_in: int,
    dim_out: int,
    kernel: Kernel,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    group: int = 1,
    *,
    WeightInitializer: InitializerClass = None,
    BiasInitializer: InitializerClass = None,
    **kwargs: Any,
) -> BlobReference:
    """Adds a grouped 2-D convolution. The arguments are those of `conv`, with `group` earlier among them."""
    fills = weight_init, bias_init, WeightInitializer, BiasInitializer
    return conv(model, blob_in, blob_out, dim_in, dim_out, kernel, *fills, group, **kwargs)


def conv_transpose(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: Name,
    dim_in: int,
    dim_out: int,
    kernel: Kernel,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    use_cudnn: bool = False,
    order: str = "NCHW",
    cudnn_exhaustive_search: bool = False,
    ws_nbytes_limit: int | None = None,
    *,
    WeightInitializer: InitializerClass = None,
    BiasInitializer: InitializerClass = None,
    **kwargs: Any,
) -> BlobReference:
    """Adds a transposed 2-D convolution, and returns its output. The arguments and parameters are as for `conv`."""
    sizes, arguments = _flat_kernel(kernel)
    fills = (WeightInitializer, weight_init), (BiasInitializer, bias_init)
    arguments.update(kwargs, order=order, use_cudnn=use_cudnn)
    arguments.update(cudnn_exhaustive_search=cudnn_exhaustive_search, ws_nbytes_limit=ws_nbytes_limit)
    return _layer(model, "ConvTranspose", blob_in, blob_out, dim_in, dim_out, sizes, *fills, **arguments)
