from typing import Any

from c2dropout.core.building.references import BlobLike, BlobReference
from c2dropout.helpers.keywords import keywords_of, with_engine, without_inherited
from c2dropout.helpers.parameters import Fill, filled_parameter
from c2dropout.model_helper import ModelHelper

__all__ = ["prelu", "relu", "tanh"]


def relu(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: BlobLike,
    use_cudnn: bool = False,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """Adds a Relu, which may work in place. `use_cudnn` and `order` are as for `max_pool`."""
    return model.net.Relu(blob_in, blob_out, order=order, **with_engine(use_cudnn, kwargs))


def prelu(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: str | BlobReference,
    num_channels: int = 1,
    slope_init: Fill | None = None,
    *,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """Adds a PRelu and its parameter `<blob_out>_slope`, which starts at 0.25 and is not a weight to be decayed.

    Args:
        num_channels: The number of slopes: one for each channel, or 1 for all.
        slope_init: Another fill for them, as for `fc`'s `weight_init`.
        order: "NCHW" or "NHWC".
    """
    slopes = filled_parameter(model, blob_out + "_slope", num_channels, (None, slope_init), 0.25)
    arguments = without_inherited(kwargs, keywords_of("PRelu"))
    return model.net.PRelu([blob_in, slopes], blob_out, order=None if order == "NCHW" else order, **arguments)


def tanh(
    model: ModelHelper,
    blob_in: BlobLike,
    blob_out: BlobLike,
    use_cudnn: bool = False,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """Adds a Tanh, which may work in place. `use_cudnn` and `order` are as for `max_pool`."""
    return model.net.Tanh(blob_in, blob_out, order=order, **with_engine(use_cudnn, kwargs))
