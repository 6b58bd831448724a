"""Sorts a helper's keywords into those that its operator takes, leaks from a scope, and mistakes."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from c2dropout.core import registry
from c2dropout.core.building.definitions import OPERATOR_KEYWORDS
from c2dropout.core.errors import misspelt
from c2dropout.core.schema import HELPER_ARGUMENTS, SHARED_ARGUMENTS
from c2dropout.helpers.arg_scope import inherited_keywords


def taken_by(operator: str) -> list[str]:
    return [*registry.entry(operator).schema.arguments, *OPERATOR_KEYWORDS]


def without_leaks(kwargs: Mapping[str, Any], kept: Collection[str]) -> dict[str, Any]:
    """Leaves out the keywords that only a scope gave, other than `kept`."""
    return {key: value for key, value in kwargs.items() if key in kept or key not in inherited_keywords()}


def check_spelling(
    helper: str, parameters: Mapping[str, inspect.Parameter], operator: str, own: Mapping[str, Any]
) -> None:
    """Refuses the misspellings among the caller's `own` keywords that the operator would take for something else.

    The operator cannot know the helper's parameters, nor tell a scope's arguments from the caller's.
    """
    arguments = taken_by(operator)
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
