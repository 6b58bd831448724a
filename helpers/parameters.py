"""Parameters that start from a fill."""

from collections.abc import Sequence
from typing import Any

from c2dropout import initializers
from c2dropout.core.references import BlobLike, BlobReference
from c2dropout.model_helper import ModelHelper

Fill = tuple[str, dict[str, Any]]


def filled_parameter(
    model: ModelHelper, name: BlobLike, shape: Sequence[int] | int, fill: Fill | None, value: float, *tags: str
) -> BlobReference:
    """A parameter that starts from `fill`, or else from a constant `value`."""
    own = initializers.update_initializer(None, fill, ("ConstantFill", {"value": float(value)}))
    return model.create_param(name, shape, own if model.init_params else initializers.ExternalInitializer(), tags)
