"""What happens when torch no longer has a private name."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from c2dropout._warnings import warn_once

_Function = TypeVar("_Function", bound=Callable[..., Any])

NAMES: dict[str, str] = {}
"""Each private name, with the feature that needs it."""


def private(
    *names: str, feature: str, otherwise: Callable[..., Any] | None = None, slower: bool = True
) -> Callable[[_Function], _Function]:
    """Marks a function that uses these names. If one is gone, it raises, or else calls `otherwise` in its place.

    That comes with a warning, unless it is no `slower`.
    """
    NAMES.update(dict.fromkeys(names, feature))

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def guarded(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except (AttributeError, ImportError) as error:
                lost = [name for name in names if re.search(rf"\b{name.rpartition('.')[2]}\b", str(error))] or names
                problem = f"torch {torch.__version__} has no {lost[0]}, which c2dropout needs for {feature}"
                if otherwise is None:
                    raise RuntimeError(f"{problem}; upgrade c2dropout, or use an earlier torch") from error
            if slower:
                warn_once(f"{problem}, so it takes a slower way")
            return otherwise(*arguments)

        return cast(_Function, guarded)

    return decorate
