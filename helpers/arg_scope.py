"""Default arguments for helpers, within a `with` block. Each thread has its own."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

__all__ = ["arg_scope", "get_current_scope"]

Helper = Callable[..., Any]


class _Current(threading.local):
    defaults: Mapping[str, Mapping[str, Any]] = {}
    inherited: Collection[str] = ()


_current = _Current()


def get_current_scope() -> Mapping[str, Mapping[str, Any]]:
    """The defaults in force, by helper name."""
    return _current.defaults


def inherited_keywords() -> Collection[str]:
    """The keywords of the running helper that come from a scope, and not from its caller."""
    return _current.inherited


@contextlib.contextmanager
def inheriting(keywords: Collection[str]) -> Iterator[None]:
    outer, _current.inherited = _current.inherited, keywords
    try:
        yield
    finally:
        _current.inherited = outer


def overlay(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """`upper` over `lower`. `engine` and `use_cudnn` set the same thing, so a later `use_cudnn` hides an `engine`."""
    hidden = "engine" if "use_cudnn" in upper else None
    return {**{key: value for key, value in lower.items() if key != hidden}, **upper}


@contextlib.contextmanager
def arg_scope(single_helper_or_list: Helper | Sequence[Helper], **kwargs: Any) -> Iterator[None]:
    """Within the block, makes `kwargs` the default arguments of one helper, or of each helper in a list."""
    helpers = single_helper_or_list if isinstance(single_helper_or_list, Sequence) else [single_helper_or_list]
    outer = _current.defaults
    inner = dict(outer)
    for helper in helpers:
        if not callable(helper):
            raise TypeError(f"arg_scope takes helpers such as brew.dropout, got {helper!r}")
        inner[helper.__name__] = overlay(inner.get(helper.__name__, {}), kwargs)
    _current.defaults = inner
    try:
        yield
    finally:
        _current.defaults = outer
