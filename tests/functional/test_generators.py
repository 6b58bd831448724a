"""Taking a key from a CUDA generator moves its offset, and changes nothing else."""

from unittest import mock

import numpy as np
import pytest
import torch

from c2dropout import core
from c2dropout import functional as F
from c2dropout.kernels import Key, _native
from tests.support import option_for, run_operator


def test_the_offset_is_moved_through_a_twin():
    generator = mock.Mock(**{"get_offset.return_value": 12, "initial_seed.return_value": 2**64 - 1})
    assert _native.reserve(Key, generator) == Key(2**64 - 1, 12)
    assert generator.graphsafe_get_state().set_offset.call_args_list == [mock.call(20)]
    assert not generator.set_offset.called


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
