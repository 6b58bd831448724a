"""`caffe2.python.timeout_guard`: ends a process that is stuck."""

import contextlib
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Iterator

__all__ = ["CompleteInTimeOrDie", "EuthanizeIfNecessary"]

_GRACE_SECONDS = 60


def _watch(seconds: float) -> threading.Timer:
    if not seconds > 0:
        raise ValueError(f"timeout_secs must be positive, got {seconds}")

    def end_process() -> None:
        # Straight to the descriptor: the stuck thread may hold the lock of a stream or a logger.
        with contextlib.suppress(OSError):
            os.write(2, f"timeout_guard: not done after {seconds:g} s, so process {os.getpid()} is ended\n".encode())
            faulthandler.dump_traceback(2)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A shell script's background jobs ignore it.
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(_GRACE_SECONDS)
        os._exit(1)

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), end_process)
    timer.daemon = True
    timer.start()
    return timer


@contextlib.contextmanager
def CompleteInTimeOrDie(timeout_secs: float) -> Iterator[None]:
    """If the block overruns, prints every thread's stack and interrupts the process.

    The process is ended a minute later, or at once if it ignores interrupts.
    """
    timer = _watch(timeout_secs)
    try:
        yield
    finally:
        timer.cancel()


def EuthanizeIfNecessary(timeout_secs: float = 120) -> None:
    """Ends the process as CompleteInTimeOrDie does, if it is still running after `timeout_secs`."""
    _watch(timeout_secs)
