from typing import Any

from c2dropout.core.building.references import BlobLike, BlobReference
from c2dropout.helpers.parameters import Fill, InitializerClass, bias_of, weight_of
from c2dropout.model_helper import ModelHelper
from c2dropout.parameter_info import ParameterTags

__all__ = ["fc"]


def fc(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: str | BlobReference | None,
    dim_in: int,
    dim_out: int,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    WeightInitializer: InitializerClass = None,
    BiasInitializer: InitializerClass = None,
    enable_tensor_core: bool = False,
    float16_compute: bool = False,
    *,
    freeze_bias: bool | None = None,
    **kwargs: Any,
) -> BlobReference:
    """Adds a fully connected layer with the parameters `<blob_out>_w` and `<blob_out>_b`, and returns its output.

    Args:
        dim_in, dim_out: The widths of the input and the output. The weight is [dim_out, dim_in].
        weight_init, bias_init: Fills, such as `("GaussianFill", {"std": 0.01})`. By default, XavierFill and zeros.
        WeightInitializer, BiasInitializer: The Initializer classes that apply those fills.
        enable_tensor_core: Only names an engine: torch's settings decide the precision. FC refuses `float16_compute`.
        freeze_bias: Makes the bias a computed parameter, which optimizers leave alone.
        **kwargs: FC's other arguments, such as `axis`.
    """
    blob_out = blob_out or model.net.NextName()
    frozen = [ParameterTags.COMPUTED_PARAM] if freeze_bias else []
    weight = weight_of(model, blob_out, [dim_out, dim_in], (WeightInitializer, weight_init))
    bias = bias_of(model, blob_out, dim_out, (BiasInitializer, bias_init), *frozen)
    if enable_tensor_core:
        kwargs.setdefault("engine", "TENSORCORE")
    kwargs.update(float16_compute=float16_compute or None, freeze_bias=freeze_bias)
    output: BlobReference = model.net.FC([blob_in, weight, bias], blob_out, **kwargs)
    return output
