"""Tells the user when work takes a slower path."""

import functools
import warnings


class PerformanceWarning(UserWarning):
    """The result is right, but it was reached by a slower path than usual."""

    __module__ = "c2dropout"


@functools.lru_cache(maxsize=4096)  # Messages may name a net, and nets may be made without end.
def warn_once(message: str) -> None:
    warnings.warn(message, PerformanceWarning, stacklevel=2)
