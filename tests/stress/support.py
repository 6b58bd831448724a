"""Ways to run work on many threads, in a forked child, or in a new interpreter."""

import contextlib
import gc
import multiprocessing
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from c2dropout import core, workspace
from tests.support import ROOT, option_for, run_python

THREADS = 8
PATIENCE = 120
"""Seconds after which something counts as hung. No test that passes waits for it."""
IMPOSSIBLE = 2**48
"""Elements that take a pebibyte as floats."""


def together(work):
    """The results of `work(number)` on THREADS threads, which start at once and take very short turns."""
    start, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def run(number):
        start.wait(PATIENCE)
        return work(number)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(run, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


@contextlib.contextmanager
def forked(work, threads=1):
    """Starts `work` in a child, and gives a function that waits for its result. None keeps torch's thread count."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        gc.disable()  # The parent's garbage may hold objects of a GPU.
        if threads:
            torch.set_num_threads(threads)
        try:
            sender.send((work(), None))
        except BaseException:
            sender.send((None, traceback.format_exc()))

    def result():
        assert receiver.poll(PATIENCE), "the child hangs"
        value, failure = receiver.recv()
        assert failure is None, failure
        return value

    child = context.Process(target=run)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        child.start()
    sender.close()
    try:
        yield result
    finally:
        child.kill()
        child.join()


def in_child(work, threads=1):
    with forked(work, threads) as result:
        return result()


def command_for(function, *arguments):
    return ["-c", f"from {function.__module__} import {function.__name__} as main; main(*{arguments!r})"]


def in_new_interpreter(function, *arguments):
    run_python(*command_for(function, *arguments), cwd=ROOT, timeout=3 * PATIENCE)


def dropout_net(device, seed=1, engine="DEFAULT", size=256):
    """Feeds ones as x, and creates a net with y = Dropout(x) at a ratio of a half, and x_grad for a gradient of x."""
    with core.DeviceScope(option_for(device, seed)):
        workspace.FeedBlob(core.ScopedName("x"), np.ones(size, np.float32))
        net = core.Net("dropout")
        y, _ = net.Dropout("x", ["y", "mask"], is_test=0, engine=engine)
        net.AddGradientOperators({y: core.ScopedBlobReference("x")})
    workspace.CreateNet(net)
    return net


def checked_run(net):
    """Runs a `dropout_net`, checks its output and gradient against its mask, and returns that."""
    workspace.RunNet(net)
    mask, y, slope = workspace.FetchBlobs(map(core.ScopedName, ["mask", "y", "x_grad"]))
    assert 0 < mask.sum() < mask.size and np.array_equal(y, 2 * mask) and np.array_equal(slope, y)
    return mask
