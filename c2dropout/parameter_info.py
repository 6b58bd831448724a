"""What a model knows of each of its parameters."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from c2dropout.core import BlobReference, CurrentNameScope, GradientSlice
from c2dropout.core.building.references import BlobLike, full_name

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

    def set_optimizer(self, optimizer: Any) -> None:
        """Has this optimizer update the parameter, in place of the model's."""
        self.optimizer = optimizer

    @property
    def parameter(self) -> BlobReference:
        return self.blob

    def __str__(self) -> str:
        return self.name


_rules: ContextVar[tuple[Mapping[str, str], Mapping[str, Any]]] = ContextVar("parameter_rules", default=({}, {}))


@contextlib.contextmanager
def parameter_rules(shared: Mapping[str, str] = {}, optimizers: Mapping[str, Any] = {}) -> Iterator[None]:
    """For the parameters made in the block, adds name scopes that stand for others, and optimizers by tag."""
    outer_shared, outer_optimizers = _rules.get()
    token = _rules.set(({**outer_shared, **shared}, optimizers or outer_optimizers))
    try:
        yield
    finally:
        _rules.reset(token)


def parameter_name(name: BlobLike) -> str:
    """A parameter's full name, in the scope that the current one stands for. A BlobReference is a full name already."""
    scope, unused = CurrentNameScope(), dict(_rules.get()[0])
    if not unused or isinstance(name, BlobReference):
        return full_name(name)
    rest = full_name(name).removeprefix(scope)
    while keys := [key for key in unused if scope.startswith(key)]:
        scope = unused.pop(key := max(keys, key=len)) + scope.removeprefix(key)
    return scope + rest


def chosen_optimizer(tags: Iterable[str]) -> Any:
    optimizers = _rules.get()[1]
    return next((optimizers[tag] for tag in (*sorted(tags), "DEFAULT") if tag in optimizers), None)
