"""What a model knows of each of its parameters."""

import math
from collections.abc import Sequence
from typing import Any

from c2dropout.core import BlobReference, GradientSlice

__all__ = ["ParameterInfo", "ParameterTags"]


class ParameterTags:
    """What `ModelHelper.create_param` may be told of a parameter. Weights decay, and biases do not."""

    BIAS = "BIAS"
    WEIGHT = "WEIGHT"
    COMPUTED_PARAM = "COMPUTED_PARAM"
    """Kept with the model, but updated by its operators and not by an optimizer."""


class ParameterInfo:
    """A parameter's `blob` and `shape`, its `grad` once there is one, and in `blob_copy` its copies by DataType."""

    def __init__(
        self,
        param_id: int | None,
        param: BlobReference,
        key: Any = None,
        shape: Sequence[int] | None = None,
        length: int | None = None,
        grad: BlobReference | GradientSlice | None = None,
        blob_copy: Any = None,
    ) -> None:
        self.param_id = param_id
        self.blob = param
        self.name = str(param)
        self.key = key
        self.shape = shape
        self.size = None if shape is None else math.prod(shape)
        self.length = max(1, length or 1)
        self.grad = grad
        self.blob_copy = blob_copy
        self.optimizer: Any = None
        """If set, it updates this parameter in place of the model's optimizer."""

    @property
    def parameter(self) -> BlobReference:
        return self.blob

    def __str__(self) -> str:
        return self.name
