"""Replaces a method for some modules. That is done in their class, so that copies and pickles of them stay sound."""

import collections
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

Method = Callable[..., Any]
_MARK = "_is_accelerated"


class _Served:
    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy of a module is not served, and a pickle of one needs nothing of ours."""
        return bool, ()


_SERVED = _Served()


def is_served(module: nn.Module) -> bool:
    return module.__dict__.get(_MARK) is _SERVED


def owner_of(name: str, module: nn.Module) -> Any:
    """The class from which it has this method."""
    return next(each for each in type(module).__mro__ if name in vars(each))


class Replacement:
    """`in_place_of(original)` makes the new method, which must leave a module that is not served to the original."""

    def __init__(self, name: str, in_place_of: Callable[[Method], Method]) -> None:
        self._name, self._in_place_of = name, in_place_of
        self._handles_of: collections.Counter[Any] = collections.Counter()
        """How many handles serve each class, and each module by a weak reference."""
        self._methods: dict[type, tuple[Method, Method]] = {}
        """By class, its own and ours."""

    @property
    def served(self) -> frozenset[object]:
        return frozenset(each for each in self._handles_of if not isinstance(each, type))

    def serve(self, modules: Iterable[nn.Module]) -> Callable[[], None]:
        """Returns what undoes it."""
        held: list[Any] = []
        for module in modules:
            if (owner := owner_of(self._name, module)) not in self._methods:
                original = getattr(owner, self._name)
                self._methods[owner] = original, (ours := self._in_place_of(original))
                setattr(owner, self._name, ours)
            vars(module)[_MARK] = _SERVED
            held += owner, weakref.ref(module)
        self._handles_of.update(held)
        return lambda: self._release(held)

    def _release(self, held: list[Any]) -> None:
        for each in held:
            self._handles_of[each] -= 1
            if self._handles_of[each]:
                continue
            del self._handles_of[each]
            if isinstance(each, type):
                original, ours = self._methods.pop(each)
                if getattr(each, self._name) is ours:  # Or else it has been replaced again.
                    setattr(each, self._name, original)
            elif (module := each()) is not None:
                vars(module).pop(_MARK, None)
