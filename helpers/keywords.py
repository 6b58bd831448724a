"""Sorts a helper's keywords into those that its operator takes, those inherited from an arg_scope, and mistakes."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from c2dropout.core import registry
from c2dropout.core.building.definitions import OPERATOR_KEYWORDS
from c2dropout.core.errors import misspelt
from c2dropout.core.schema import HELPER_ARGUMENTS, SHARED_ARGUMENTS
from c2dropout.helpers.arg_scope import inherited_keywords


def keywords_of(operator: str) -> list[str]:
    return [*registry.entry(operator).schema.arguments, *OPERATOR_KEYWORDS]


def without_inherited(kwargs: Mapping[str, Any], kept: Collection[str]) -> dict[str, Any]:
    """Leaves out the keywords that only a scope gave, other than `kept`."""
    return {key: value for key, value in kwargs.items() if key in kept or key not in inherited_keywords()}


def check_spelling(
    helper: str, parameters: Mapping[str, inspect.Parameter], operator: str, own: Mapping[str, Any]
) -> None:
    """Raises for a misspelling among the caller's `own` keywords that the operator itself would not notice.

    The operator cannot know the helper's parameters, nor tell a scope's arguments from the caller's.
    """
    arguments = keywords_of(operator)
    known = [*parameters, *arguments, *sorted(HELPER_ARGUMENTS)]
    for key, value in own.items():
        if key in known or value is None or not (meant := misspelt(key, known, own)):
            continue
        if meant in parameters:
            is_ignored = not isinstance(value, int | float | str) or value != parameters[meant].default
        else:
            is_ignored = key in SHARED_ARGUMENTS or meant in (*inherited_keywords(), *OPERATOR_KEYWORDS)
        if is_ignored:
            raise TypeError(f"brew.{helper} has no argument {key}; did you mean {meant}?")


def with_engine(use_cudnn: bool, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Names the CUDNN engine as Caffe2's helpers do, unless the caller has named one."""
    return {"engine": "CUDNN", **kwargs} if use_cudnn else kwargs
