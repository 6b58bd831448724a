"""Holds Python's cycle collector off for a while."""

import contextlib
import gc
import threading
from collections.abc import Iterator, Sized

from c2dropout._forks import Renewable

_MANY_OPERATORS = 1000


class _Pauses(Renewable):
    """The collector belongs to the process, so it resumes when the last thread's pause ends."""

    def __init__(self) -> None:
        self._open: set[object] = set()
        self._resumes = False
        super().__init__()

    def renew(self) -> None:
        self._lock = threading.RLock()
        self._open.clear()
        self.end(None)

    def begin(self, pause: object) -> None:
        with self._lock:
            self._open.add(pause)
            self._resumes |= gc.isenabled()
            gc.disable()

    def end(self, pause: object) -> None:
        with self._lock:
            self._open.discard(pause)
            if self._resumes and not self._open:
                gc.enable()
                self._resumes = False


_pauses = _Pauses()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    pause = object()
    try:
        _pauses.begin(pause)
        yield
    finally:
        _pauses.end(pause)


def collector_paused_for(operators: Sized) -> contextlib.AbstractContextManager[None]:
    """A pass over a large net makes many lasting objects, and the collector would walk them all again and again."""
    return collector_paused() if len(operators) >= _MANY_OPERATORS else contextlib.nullcontext()
