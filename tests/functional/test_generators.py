"""Taking a key from a CUDA generator moves its offset, and changes nothing else."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

from c2dropout import core
from c2dropout import functional as F
from c2dropout.functional.keys import generators
from c2dropout.kernels import Key, _native
from tests.stress.support import in_new_interpreter, together
from tests.support import option_for, run_operator


def test_the_offset_is_moved_through_a_twin():
    generator = mock.Mock(**{"get_offset.return_value": 12, "initial_seed.return_value": 2**64 - 1})
    assert generators.source.move_offset(generator) == Key(2**64 - 1, 12)
    assert generator.graphsafe_get_state().set_offset.call_args_list == [mock.call(20)]
    assert not generator.set_offset.called


@contextlib.contextmanager
def beside(work):
    """Calls `work(done)` again and again on another thread, until that event is set."""
    done, started = threading.Event(), threading.Event()

    def run():
        started.set()
        while not done.is_set():
            work(done)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run)
        started.wait()
        try:
            yield
        finally:
            done.set()
    future.result()


def offset_is_written_beside_an_idle_and_a_busy_thread():
    generator = mock.Mock(**{"get_offset.return_value": 0, "initial_seed.return_value": 0})
    reserve = _native.KeySource(Key, object(), generators._is_wait, lambda _: None).from_gpu
    with ThreadPoolExecutor(1) as pool:
        pool.submit(time.sleep, 0).result()
        assert any(time.sleep(0.01) or reserve(generator) for _ in range(1000))
        task = pool.submit(time.sleep, 1)
        while not task.running():
            time.sleep(0.001)
        assert reserve(generator) is None or task.done()
    assert reserve(generator) == Key(0)
    with beside(lambda done: done.wait()):
        assert any(time.sleep(0.01) or reserve(generator) for _ in range(1000))
    with beside(lambda _: time.sleep(0.001)):
        assert not any(time.sleep(0.001) or reserve(generator) for _ in range(20))


def test_the_offset_is_written_only_while_all_other_threads_wait():
    in_new_interpreter(offset_is_written_beside_an_idle_and_a_busy_thread)


DROPS = [F.dropout, lambda x: F.fused_dropout(x, activation="relu"), lambda x: F.dropout(x, save="bits", axes=0)]


@pytest.mark.cuda
def test_a_busy_thread_changes_no_mask():
    def masks():
        torch.manual_seed(2)
        x = torch.ones(2, 200, device="cuda")
        return torch.stack([drop(x) for drop in DROPS for _ in range(5)] + [torch.rand_like(x)])

    alone = masks()
    with beside(lambda _: time.sleep(0.001)):
        assert torch.equal(masks(), alone)


@pytest.mark.cuda
@pytest.mark.parametrize("drop", DROPS)
def test_neither_masks_nor_torchs_numbers_repeat_when_threads_draw_at_once(drop):
    x = torch.ones(2, 200, device="cuda")

    def work(number):
        if number < 2:
            return torch.stack([drop(x)[0] for _ in range(1500)])
        # A large draw moves the offset by more than dropout does, so one lost advance shows.
        return torch.stack([torch.rand(1 << number * 3, device="cuda")[:8].clone() for _ in range(1500)])

    found = together(work)
    for rows in (torch.cat(found[:2]), torch.cat(found[2:])):
        assert len(rows.unique(dim=0)) == len(rows)


def one_off_on_cudnn(x):
    with core.DeviceScope(option_for("cuda")):
        run_operator("Dropout", [np.ones(8, np.float32)], 2, is_test=0, engine="CUDNN")


@pytest.mark.cuda
@pytest.mark.parametrize("drop", [F.dropout, F.alpha_dropout, one_off_on_cudnn])
def test_torchs_lstm_does_not_take_it_for_a_new_seed(drop):
    """After `set_offset` it would draw a seed, wait for the GPU, and set cuDNN's dropout up again."""
    lstm, x = torch.nn.LSTM(8, 8, 2, dropout=0.5).cuda(), torch.ones(3, 2, 8, device="cuda")
    generator = torch.cuda.default_generators[0]

    def lstm_draws_after(step):
        lstm(x)
        step(x)
        before = generator.get_offset()
        lstm(x)
        return generator.get_offset() > before

    assert lstm_draws_after(lambda _: generator.set_offset(generator.get_offset()))
    assert not lstm_draws_after(drop)


@pytest.mark.cuda
def test_a_state_that_was_swapped_in_is_the_one_that_moves():
    x, generator = torch.ones(1000, device="cuda"), torch.Generator("cuda").manual_seed(1)
    first, second = generator.graphsafe_get_state(), generator.clone_state()
    y = F.dropout(x, generator=generator)
    generator.graphsafe_set_state(second)
    assert torch.equal(F.dropout(x, generator=generator), y)
    F.dropout(x, generator=generator)
    assert (first.get_offset(), second.get_offset()) == (8, 16)
