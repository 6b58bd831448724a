from typing import Any

from c2dropout.core.building.references import BlobLike, BlobReference
from c2dropout.helpers.parameters import Fill, filled_parameter
from c2dropout.model_helper import ModelHelper
from c2dropout.parameter_info import ParameterTags

__all__ = ["elementwise_linear"]


def elementwise_linear(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: str | BlobReference | None,
    dim: int,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
    **kwargs: Any,
) -> Any:
    """Multiplies each of `dim` features by `<blob_out>_w`, which starts at 1, and adds `<blob_out>_b`.

    Args:
        weight_init, bias_init: Other fills for them, as for `fc`.
    """
    name = blob_out or model.net.NextName()
    weight = filled_parameter(model, name + "_w", dim, (None, weight_init), 1.0, ParameterTags.WEIGHT)
    bias = filled_parameter(model, name + "_b", dim, (None, bias_init), 0.0, ParameterTags.BIAS)
    return model.net.ElementwiseLinear([blob_in, weight, bias], name, **kwargs)
