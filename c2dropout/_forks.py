"""State that a forked child must make afresh, such as a lock that one of its parent's other threads was holding."""

import os
import threading
import weakref


class Renewable:
    """`renew` is called when the object is made, and again in each forked child."""

    def __init__(self) -> None:
        self.renew()
        _live.add(self)

    def renew(self) -> None:
        raise NotImplementedError


class Guard(Renewable):
    """Write `with guard.lock`. Were it a context manager written in Python, Ctrl-C could leave it locked."""

    def renew(self) -> None:
        self.lock = threading.RLock()


_live: weakref.WeakSet[Renewable] = weakref.WeakSet()


def _renew_all() -> None:
    for each in list(_live):
        each.renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
