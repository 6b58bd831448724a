"""Ranks that die, hang or disagree give the others an error, and a run goes on from its last checkpoint."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch

from c2dropout import core, data_parallel_model, workspace
from tests.parallel import models
from tests.parallel.launching import Rank, launch
from tests.support import run_python

STEPS = 6


def error_of(work, *arguments):
    """The message, and how many seconds it took to come."""
    start = time.monotonic()
    with pytest.raises(core.OperatorError) as raised:
        work(*arguments)
    return str(raised.value), time.monotonic() - start


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def run_with_checkpoints(rank, run, path, victim=None, while_saving=False):
    """Goes on from the checkpoint if there is one. The victim is killed after the fourth step."""
    torch.manual_seed(100 * os.path.exists(path))  # A resumed run must owe nothing to the seeds that it draws.
    options = dict(devices=[0, 1], ratio=models.RATIO, norm=True, barrier_net_timeout_sec=60)
    model = models.start(models.parallel(rendezvous=rank.rendezvous(run), **options))
    if rank.index == 0 and os.path.exists(path):
        models.load(path)
    data_parallel_model.FinalizeAfterCheckpoint(model)
    first = int(workspace.FetchBlob("optimizer_iteration")[0])
    for step in range(first, STEPS):
        if victim is not None and step == 4:
            Path(rank.folder, f"{rank.index}.arrived").touch()
            return error_of(models.train, model, [step], rank.index)
        models.train(model, [step], rank.index)
        if (rank.index, step) == (victim, 3):
            while len(list(Path(rank.folder).glob("*.arrived"))) < rank.count - 1:
                time.sleep(0.01)
            if while_saving:
                os.fsync = die
            else:
                die()
        if rank.index == 0 and step in (1, 3):
            models.save(model, path)
    return first, models.parameters(model), models.fetch_each(model, "_drop_mask")


@pytest.mark.parametrize(("victim", "while_saving", "last_saved"), [(2, False, 4), (0, True, 2)])
def test_a_killed_run_resumes_to_the_uninterrupted_result(victim, while_saving, last_saved, tmp_path):
    whole = launch(run_with_checkpoints, 3, tmp_path, "whole", str(tmp_path / "other"))
    path = str(tmp_path / "checkpoint")
    errors = launch(run_with_checkpoints, 3, tmp_path, "killed", path, victim, while_saving, lost=[victim])
    for rank, error in enumerate(errors):
        if rank != victim:
            assert f"rank {rank} of 3 cannot reach the others" in error[0]
            assert error[1] < 50

    resumed = launch(run_with_checkpoints, 3, tmp_path, "resumed", path)
    for (first, parameters, masks), (_, expected_parameters, expected_masks) in zip(resumed, whole, strict=True):
        assert first == last_saved
        assert all((found == expected).all() for found, expected in zip(masks, expected_masks, strict=True))
        for found, expected in zip(parameters, expected_parameters, strict=True):
            models.assert_alike(found, expected)


def hang(rank, where):
    rank.join()
    model = models.start(models.parallel(barrier_net_timeout_sec=3 if where == "step" else 100))
    models.train(model, [0], rank.index)
    if rank.index == 1:
        time.sleep(1000)
    if where == "step":
        return error_of(models.train, model, [1], rank.index)
    return error_of(data_parallel_model.Synchronize, model, 3)


@pytest.mark.parametrize("where", ["step", "barrier"])
def test_a_rank_that_hangs_gives_the_others_an_error(where, tmp_path):
    results = launch(hang, 3, tmp_path, where, lost=[1])
    for message, seconds in results[::2]:
        assert "has not answered within 3 s" in message
        assert seconds < 30
    assert max(seconds for _, seconds in results[::2]) > 2.5


def wait_alone(rank):
    def attempt():
        model = models.parallel(rendezvous=Rank(0, 2, rank.folder).rendezvous(), barrier_net_timeout_sec=1)
        return error_of(models.start, model)[0]

    return attempt(), attempt()


def test_a_rank_that_never_comes_and_a_store_that_is_used_again(tmp_path):
    ((first, second),) = launch(wait_alone, 1, tmp_path)
    assert "rank 0 of 2 cannot reach the others" in first
    assert "give FileStoreHandlerCreate a new prefix" in second


def disagree(rank):
    rank.join()

    def frozen(model):
        if rank.index:
            model.params[:] = model.params[:-1]

    def attempt(**options):
        workspace.ResetWorkspace()
        return error_of(lambda: models.train(models.start(models.parallel(**options)), [0]))[0]

    return [
        attempt(width=4 + rank.index),
        attempt(devices=range(1 + rank.index)),
        attempt(pre_grad_net_transformer_fun=frozen, param_update_builder_fun=lambda model: None),
        attempt(rendezvous=dict(shard_id=rank.index, num_shards=3)),
    ]


def test_ranks_with_different_models_all_say_how_they_differ(tmp_path):
    for width, devices, gradients, size in launch(disagree, 2, tmp_path):
        assert (
            'rank 0 has torch.float32 [4, 6] on cpu for "cpu_0/fc1_w", where rank 1 has torch.float32 [5, 6]' in width
        )
        assert "rank 0 has 1 for the number of devices, where rank 1 has 2" in devices
        assert 'torch.float32 [5] on cpu for "cpu_0/fc2_b_grad"' in gradients
        assert "of 3, but in torch.distributed this process is" in size


GUARDED = """
import signal, sys, time
from c2dropout import compat
compat.install()
from caffe2.python import timeout_guard
signal.signal(signal.SIGINT, getattr(signal, sys.argv[1]))
with timeout_guard.CompleteInTimeOrDie(1):
    pass
time.sleep(1.2)
timeout_guard.EuthanizeIfNecessary(100)
print("in time", flush=True)
with timeout_guard.CompleteInTimeOrDie(0.1):
    time.sleep(30)
print("too late")
"""


@pytest.mark.parametrize("handler", ["default_int_handler", "SIG_IGN", "SIG_DFL"])
def test_timeout_guard_ends_only_a_block_that_overruns(handler):
    done = run_python("-c", GUARDED, handler, check=False, timeout=60)
    assert done.stdout == "in time\n"
    assert done.returncode != 0
    assert "not done after 0.1 s" in done.stderr
