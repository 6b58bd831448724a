"""Children that are forked or spawned after the parent has used everything."""

import contextlib
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from c2dropout import core, functional, kernels, workspace
from c2dropout.core.building import net
from c2dropout.core.runtime import blobs
from c2dropout.core.runtime.randomness import Randomness
from c2dropout.files import databases, minidb
from c2dropout.workspace.values import _lenders_guard
from tests.stress.support import PATIENCE, checked_run, dropout_net, in_child, in_new_interpreter
from tests.support import reference_mask

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forking after use is safe only on Linux")
LARGEST_ON_ONE_THREAD = 32768  # In torch.


def run(kind, inputs, outputs, **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))


def drops_rightly(size):
    x = torch.from_numpy(np.ones(size, np.float32))
    results = [
        functional.dropout(x, key=kernels.Key(1)),
        functional.fused_dropout(x, activation="relu", key=kernels.Key(1)),
    ]
    return all(np.array_equal(y.numpy() != 0, reference_mask([size], 0.5, 1).numpy()) for y in results)


def sample(_):
    assert drops_rightly(2**17)
    return functional.dropout(torch.ones(128)).numpy().tobytes()


def forks_after_use():
    # While another thread is half way through loading the operators.
    threading.Thread(target=core.IsOperator, args=["Dropout"]).start()
    while "Dropout" not in core.registry._entries:
        pass
    assert in_child(lambda: checked_run(dropout_net("cpu")).any())

    # OpenMP's threads are gone in a child. Torch's own operators then hang, unless they are small or have one thread.
    torch.set_num_threads(2)
    assert drops_rightly(2**17)
    assert in_child(lambda: drops_rightly(LARGEST_ON_ONE_THREAD), threads=None)
    loader = DataLoader(range(8), num_workers=2, collate_fn=sample, multiprocessing_context="fork", timeout=PATIENCE)
    assert len({*loader, *loader}) == 16


def test_forking_after_use_hangs_nowhere_that_torch_does_not():
    in_new_interpreter(forks_after_use)


def test_a_child_goes_on_from_its_parents_position():
    created = dropout_net("cpu")
    checked_run(created)
    assert np.array_equal(in_child(lambda: checked_run(created)), checked_run(created))


@contextlib.contextmanager
def held_by_another_thread(locks):
    held, done = threading.Event(), threading.Event()

    def hold():
        with contextlib.ExitStack() as stack:
            for lock in locks:
                stack.enter_context(lock)
            held.set()
            done.wait()

    (thread := threading.Thread(target=hold)).start()
    try:
        assert held.wait(PATIENCE)
        yield
    finally:
        done.set()
        thread.join()


def test_a_child_does_not_wait_for_locks_that_its_parents_threads_held(tmp_path):
    run("CreateBlobsQueue", [], "queue")
    run("CreateMutex", [], "mutex")
    workspace.FeedBlob("count", np.int64([0]))
    minidb.write(tmp_path / "db", [(b"key", b"value")])
    reader, predict = databases.DBReader(str(tmp_path / "db"), "minidb"), core.Net("predict")
    predict.Relu("input", "output")
    predictor, values = workspace.Predictor(core.Net("init"), predict), workspace.spaces.current().blobs
    guards = [blobs.adding_blobs, net._net_names._guard, _lenders_guard, predictor._guard, values["mutex"].value]

    def use_everything():
        checked_run(dropout_net("cpu"))
        run("AtomicIter", ["mutex", "count"], "count")
        run("EnqueueBlobs", ["queue", "count"], "count")
        run("DequeueBlobs", "queue", "taken")
        workspace.feed_tensor("shared", workspace.fetch_tensor("taken"))
        return workspace.FetchBlob("shared").item(), predictor.run([np.float32([2])])[0].item(), reader.read()

    with held_by_another_thread([*(each.lock for each in guards), values["queue"].value._lock, reader._lock]):
        assert in_child(use_everything) == (1, 2, (b"key", b"value"))


def test_a_child_creates_nets_while_its_parent_is_in_the_middle_of_that(monkeypatch):
    inside, done, real, parent = threading.Event(), threading.Event(), Randomness.mask_stream, os.getpid()

    def stalling(*arguments):
        if os.getpid() == parent:
            inside.set()
            done.wait()
        return real(*arguments)

    monkeypatch.setattr(Randomness, "mask_stream", stalling)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(dropout_net, "cpu")
        try:
            assert inside.wait(PATIENCE) and in_child(lambda: checked_run(dropout_net("cpu")).any())
        finally:
            done.set()


def test_a_child_and_its_parent_each_read_a_whole_database(tmp_path):
    records = [(b"%d" % number, bytes([number]) * 10_000) for number in range(100)]
    minidb.write(tmp_path / "db", records)
    reader = databases.DBReader(str(tmp_path / "db"), "minidb")
    reader.read()

    def reads_the_rest():
        return [reader.read() for _ in records[1:]] == records[1:]

    assert in_child(reads_the_rest) and reads_the_rest()


@pytest.mark.cuda
def test_cuda_in_a_forked_child_gets_torchs_error():
    checked_run(dropout_net("cuda"))

    def work():
        with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
            workspace.FeedBlob("new", np.ones(3, np.float32), core.DeviceOption(workspace.GpuDeviceType))
        with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
            functional.keep_mask([8], 0.5, kernels.Key(1), device="cuda")
        return drops_rightly(100)

    assert in_child(work)


def resume(created, state, x):
    workspace.FeedBlob("x", x, created.Proto().op[0].device_option)
    workspace.CreateNet(created)
    workspace.set_dropout_state(created, state)
    return checked_run(created)


def test_a_spawned_child_resumes_a_net(device):
    created = dropout_net(device)
    checked_run(created)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        theirs = pool.submit(resume, created, workspace.get_dropout_state(created), workspace.FetchBlob("x"))
        assert np.array_equal(theirs.result(3 * PATIENCE), checked_run(created))
