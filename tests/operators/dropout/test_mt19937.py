"""The MT19937 engine. recorded/cases.py compares its masks with the original's."""

import pickle

import numpy as np
import pytest
import torch

from c2dropout import PerformanceWarning, core, workspace
from tests.operators.dropout.test_plain import dropout_net
from tests.operators.dropout.test_seeds import create, steps
from tests.rnn.stacks import Stack, assert_all_close
from tests.support import DTYPES, assert_same_bits, option_for, reference_values


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("in_place", [False, True])
def test_values_and_gradients_follow_one_generator(device, dtype, in_place):
    net, y, dx = dropout_net("MT19937", in_place, ratio=0.25, random_seed=9)
    generator = torch.Generator().manual_seed(9)
    for shape in [(5, 7), (), (0, 3), (1000,)]:
        x, dy = torch.randn(2, *shape).to(dtype)
        workspace.FeedBlob("x", x)
        workspace.FeedBlob("x_grad" if in_place else "dy", dy)
        workspace.RunNet(net)
        kept = torch.rand(shape, dtype=torch.float64, generator=generator) < 0.75
        assert np.array_equal(workspace.FetchBlob("mask"), kept)
        assert_same_bits(workspace.fetch_tensor(y), reference_values(x, kept, 0.25))
        assert_same_bits(workspace.fetch_tensor(dx), reference_values(dy, kept, 0.25))
    assert [use.engine for use in workspace.engines_used(net)] == ["MT19937", "DEFAULT"]


def test_operators_differ_only_without_a_seed(device):
    assert np.array_equal(*steps(create("MT19937", 1), 1)[0])
    assert not np.array_equal(*steps(create("MT19937"), 1)[0])


def test_a_shared_mask_goes_to_the_default_engine(device):
    net, _, _ = dropout_net("MT19937", axes=[0])
    assert workspace.engines_used(net)[0].engine == "DEFAULT"


def test_both_recurrent_engines_draw_the_same(device, monkeypatch):
    def results(engine):
        stack = Stack().create(engine, np.float64)
        found = [each for length in (3, 5) for each in stack.feed(length, 2, np.float64).run()]
        assert stack.engines("RecurrentNetwork") == {engine}
        assert "MT19937" in stack.engines("Dropout")
        return found

    monkeypatch.setenv("C2DROPOUT_ENGINE", "MT19937")
    assert_all_close(results("LAYERWISE"), results("STEPWISE"))


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("before", [0, 3])
def test_a_resumed_run_equals_an_uninterrupted_one(device, seed, before):
    steps(net := create("MT19937", seed), before)
    state, expected = pickle.dumps(workspace.get_dropout_state(net)), steps(net, 2)
    steps(resumed := create("MT19937", seed), 1)
    workspace.set_dropout_state(resumed, pickle.loads(state))
    assert np.array_equal(steps(resumed, 2), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("mt19937"), "for 0 operators on the MT19937 engine, but the net has 2"),
        (lambda state: state["mt19937"][1].update(steps=[b"1234"]), "damaged MT19937 generator"),
        (lambda state: state["mt19937"][1].update(steps=[7]), "not a state from"),
        (lambda state: state["mt19937"][1].update(seed=-1), "seed must be"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(damage, message):
    state = workspace.get_dropout_state(net := create("MT19937", 1))
    steps(net, 1)
    before = workspace.get_dropout_state(net)
    damage(state)
    with pytest.raises(ValueError, match=message):
        workspace.set_dropout_state(net, state)
    assert workspace.get_dropout_state(net) == before


@pytest.mark.cuda
def test_a_cuda_graph_is_refused_with_its_reason():
    with core.DeviceScope(option_for("cuda")):
        expected = steps(net := create("MT19937", 1), 4)
    with pytest.warns(PerformanceWarning, match="draws its masks on the CPU"):
        workspace.CreateNet(net, overwrite=True, cuda_graph=True)
    assert np.array_equal(steps(net, 4), expected)
