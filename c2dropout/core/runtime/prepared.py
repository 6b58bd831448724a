"""Operators whose checks, views and output memory are settled once, and not at every run.

An engine opts in by returning a function that is marked `@prepared`. That function gets the inputs, and yields
**steps**: functions of no arguments, which do the arithmetic. The steps are kept, and later runs take only those, for
as long as every input is the same tensor in the same place and every output still has its memory.

So outside its steps, a prepared function may look at shapes and types, make views, and take its outputs, and nothing
more. Whatever reads values, draws numbers or has side effects belongs in a step, which runs every time. If a value
decides a shape, `Operator.read` gives it, and the steps last only while it stays the same.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from c2dropout.core.runtime.blobs import Blob
from c2dropout.kernels import _native

Step = Callable[[], object]
Steps = Iterable[Step]
Reading = tuple[Callable[[], object], object]
"""A function that reads values, and what it gave."""

step = functools.partial


class Prepared:
    """An engine's function, with the steps that it last yielded."""

    __slots__ = ("__weakref__", "_prepare", "kept")

    def __init__(self, prepare: Callable[..., Steps]) -> None:
        self._prepare = prepare
        self.kept: _native.Steps | None = None

    def __call__(self, *inputs: Any) -> tuple[Step, ...]:
        """Prepares the steps, and takes them."""
        self.kept = None
        steps = self.steps_for(inputs)
        for each in steps:
            each()
        return steps

    def steps_for(self, inputs: Iterable[Any]) -> tuple[Step, ...]:
        return tuple(self._prepare(*inputs))

    def keep(
        self, steps: tuple[Step, ...], inputs: list[Blob], values: list[Any], outputs: list[Blob], read: list[Reading]
    ) -> None:
        self.kept = _native.Steps(steps, inputs, values, outputs, read)
        for blob in (*inputs, *outputs):
            blob.add_user(self)

    def forget(self) -> None:
        self.kept = None


prepared = Prepared


def unchanged(inputs: list[Blob], outputs: list[Blob]) -> Callable[[], bool]:
    """The test that kept steps make, as of now. If it holds, the outputs get back the values that they have now."""
    return _native.Steps((), inputs, [blob.value for blob in inputs], outputs, []).run
