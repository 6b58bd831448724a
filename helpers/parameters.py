"""Parameters that start from a fill."""

from collections.abc import Sequence
from typing import Any

from c2dropout import initializers
from c2dropout.core.building.references import BlobLike, BlobReference
from c2dropout.model_helper import ModelHelper
from c2dropout.parameter_info import ParameterTags

Fill = tuple[str, dict[str, Any]]
InitializerClass = type[initializers.Initializer] | None
InitSpec = tuple[InitializerClass, Fill | None]
"""The initializer class and the fill that a helper's caller has asked for, if any."""


def chosen_parameter(
    model: ModelHelper, name: BlobLike, shape: Sequence[int] | int, spec: InitSpec, usual: Fill, *tags: str
) -> BlobReference:
    """A parameter that starts as the caller chose, or else from `usual`. Without `init_params`, nothing fills it."""
    own = initializers.update_initializer(*spec, usual)
    return model.create_param(name, shape, own if model.init_params else initializers.ExternalInitializer(), tags)


def filled_parameter(
    model: ModelHelper, name: BlobLike, shape: Sequence[int] | int, spec: InitSpec, value: float, *tags: str
) -> BlobReference:
    """The same, where the usual start is a constant."""
    return chosen_parameter(model, name, shape, spec, ("ConstantFill", {"value": float(value)}), *tags)


def weight_of(model: ModelHelper, layer: str | BlobReference, shape: Sequence[int], spec: InitSpec) -> BlobReference:
    return chosen_parameter(model, layer + "_w", shape, spec, ("XavierFill", {}), ParameterTags.WEIGHT)


def bias_of(model: ModelHelper, layer: str | BlobReference, size: int, spec: InitSpec, *tags: str) -> BlobReference:
    return chosen_parameter(model, layer + "_b", [size], spec, ("ConstantFill", {}), ParameterTags.BIAS, *tags)
