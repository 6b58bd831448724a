"""Ctrl-C: a real signal in the long waits, and its exception at every point of the short ones."""

import gc
import itertools
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from c2dropout import core, model_helper, rnn_cell, workspace
from c2dropout.core.runtime import blobs
from tests.stress.support import PATIENCE, checked_run, command_for, dropout_net
from tests.support import DEVICES, ROOT, option_for

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
FOR_EVER = 2**62


def run(kind, inputs, outputs, **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))


def interrupt(name, call, *arguments, **options):
    """Asks the parent for a signal."""
    with pytest.raises(KeyboardInterrupt):
        print(name, flush=True)
        call(*arguments, **options)


def interrupt_the_loading():
    def trace(frame, event, _):
        if "Dropout" in core.registry._entries:
            raise KeyboardInterrupt

    sys.settrace(trace)
    with pytest.raises(KeyboardInterrupt):
        core.IsOperator("Dropout")


def interrupt_nets(device):
    net = dropout_net(device)
    interrupt("RunNet", workspace.RunNet, net, FOR_EVER, allow_fail=True)
    checked_run(net)
    interrupt(
        "RunPlan",
        workspace.RunPlan,
        core.execution_step("outer", core.execution_step("inner", net, FOR_EVER), FOR_EVER),
    )
    checked_run(net)


def interrupt_a_recurrent_net():
    def result():
        workspace.FeedBlob("x", np.ones((3, 1, 2), np.float32))
        workspace.RunNet(model.net)
        return workspace.FetchBlob(output)

    model = model_helper.ModelHelper("recurrent")
    output = rnn_cell.LSTM(model, "x", None, None, 2, 2, "lstm")[0]
    for op in model.Proto().op:
        op.engine = "STEPWISE" if op.type == "RecurrentNetwork" else op.engine
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, input_blobs=["x"])
    before = result()
    workspace.FeedBlob("x", np.ones((1_000_000, 1, 2), np.float32))  # Minutes of steps, in one operator.
    interrupt("RecurrentNetwork", workspace.RunNet, model.net)
    assert np.array_equal(result(), before)


def interrupt_queues():
    run("CreateBlobsQueue", [], "queue")
    workspace.FeedBlob("record", np.float32([7]))
    interrupt("DequeueBlobs", run, "DequeueBlobs", "queue", "taken")
    run("EnqueueBlobs", ["queue", "record"], "record")
    interrupt("EnqueueBlobs", run, "EnqueueBlobs", ["queue", "record"], "record")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run, "DequeueBlobs", "queue", "taken").result(PATIENCE)
    assert workspace.FetchBlob("taken") == 7


def interrupt_everything(device):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits one that ignores it.
    interrupt_the_loading()
    with core.DeviceScope(option_for(device)):
        interrupt_nets(device)
        interrupt_a_recurrent_net()
        interrupt_queues()


@pytest.mark.parametrize("kind", DEVICES)
def test_a_signal_ends_each_endless_call_and_the_workspace_works_afterwards(kind):
    command, seen = [sys.executable, *command_for(interrupt_everything, kind)], []
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as child:
        (watchdog := threading.Timer(2 * PATIENCE, child.kill)).start()
        for line in child.stdout:
            seen.append(line.strip())
            time.sleep(0.3)
            child.send_signal(signal.SIGINT)
        watchdog.cancel()
    assert (child.returncode, seen) == (0, ["RunNet", "RunPlan", "RecurrentNetwork", "DequeueBlobs", "EnqueueBlobs"])


def is_cut_short(work, point):
    """Raises KeyboardInterrupt at the nth start or end of a call in the package. False if there are fewer."""
    left = itertools.count(point, -1)

    def profile(frame, event, function):
        # Python 3.14 itself skips `__exit__` after an interrupt at the end of a lock's `__enter__` (its gh-148874).
        if event == "c_call" or (event == "c_return" and function.__name__ == "__enter__"):
            return
        if "c2dropout" in frame.f_globals.get("__name__", "") and next(left) == 0:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(left) < 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # From generators that are being closed.
def test_wherever_it_lands_a_blob_has_its_old_value_or_its_new_one(device, monkeypatch):
    real, net = blobs.allocate, core.Net("double")
    net.Scale("w", "w", scale=2.0)  # This loads the operators, which would otherwise import the patch and keep it.
    monkeypatch.setattr(blobs, "allocate", lambda *arguments: real(*arguments).fill_(torch.nan))

    def work():
        workspace.CreateNet(net, overwrite=True)
        workspace.RunNet(net)
        workspace.FeedBlob("w", np.float32([3, 3]))

    seen = set()
    with ThreadPoolExecutor(1) as pool:
        for point in itertools.count():
            workspace.feed_tensor("w", torch.ones(1, device=device))
            if not is_cut_short(work, point):
                break
            seen.add(tuple(workspace.FetchBlob("w").tolist()))
            assert pool.submit(workspace.CreateBlob, f"new{point}").result(PATIENCE) and gc.isenabled()
    assert seen - {(3, 3)} == {(1,), (2,)}
