"""A CUDNN Dropout that cannot drop sets up no state, and changes nothing for those that can."""

import numpy as np
import pytest
import torch

from c2dropout import core, workspace
from c2dropout.core.runtime.blobs import Blob
from c2dropout.core.runtime.executor import BoundNet
from c2dropout.core.runtime.randomness import Randomness
from c2dropout.kernels.backends import cudnn
from tests.support import option_for


def layers(*settings):
    """A CUDNN Dropout for each (ratio, seed), and their gradients."""
    net, hidden = core.Net("layers"), "x"
    with core.DeviceScope(option_for("cuda")):
        for n, (ratio, seed) in enumerate(settings):
            hidden, _ = net.Dropout(
                hidden, [f"y{n}", f"m{n}"], ratio=ratio, is_test=0, engine="CUDNN", random_seed=seed
            )
    net.AddGradientOperators([hidden])
    return net


class RecordedState:
    def __init__(self, device, seed):
        self.seed, self.content = seed, b"new"

    def to_bytes(self):
        return self.content

    def check_bytes(self, content):
        assert isinstance(content, bytes)

    def restore(self, content):
        self.content = content


@pytest.fixture
def set_up(monkeypatch):
    """Binds a net for a GPU that need not exist, and returns its Randomness and the number of trials of cuDNN."""
    trials = []
    monkeypatch.setattr(cudnn, "State", RecordedState)
    monkeypatch.setattr(cudnn, "is_usable", lambda device: not trials.append(device))

    def bind(net):
        dropouts = [op for op in net.Proto().op if op.type.startswith("Dropout")]
        blobs = {name: Blob(name) for op in dropouts for name in op.input}
        definition = type(net.Proto())(op=dropouts)
        return BoundNet(definition, blobs, Randomness(), device=torch.device("cuda", 0)).randomness, len(trials)

    return bind


@pytest.mark.parametrize("seed", [1, None])
def test_a_ratio_of_zero_sets_nothing_up(set_up, seed):
    randomness, trials = set_up(layers((0.0, seed)))
    assert (randomness.get_state()["cudnn"], trials) == ([], 0)


def test_it_still_seeds_the_state_of_later_layers(set_up):
    randomness, _ = set_up(layers((0.0, 1), (0.5, 1)))
    assert [state.seed for state in randomness.cudnn_states.values()] == [randomness.streams[0].seed]


def test_a_saved_state_may_hold_a_cudnn_state_for_it(set_up):
    randomness, _ = set_up(layers((0.0, 1), (0.0, 2), (0.5, 3), (0.5, 1)))
    randomness.set_state({**randomness.get_state(), "cudnn": [b"one", b"two", b"three"]})
    assert {seed: each.content for (_, seed), each in randomness.cudnn_states.items()} == {1: b"one", 3: b"three"}
    randomness.set_state(saved := randomness.get_state())
    assert randomness.get_state() == saved


@pytest.mark.cuda
def test_later_masks_are_those_that_follow_a_ratio_of_zero_in_a_blob():
    workspace.FeedBlob("x", np.ones(1000, np.float32), option_for("cuda"))
    workspace.FeedBlob("zero", np.float32(0))
    fixed, from_blob, alone = layers((0.0, 1), (0.5, 1)), layers((0.0, 1), (0.5, 1)), layers((0.0, 1))
    from_blob.Proto().op[0].input.append("zero")
    masks = [workspace.RunNetOnce(net) and workspace.FetchBlob("m1") for net in (fixed, from_blob)]
    assert np.array_equal(*masks)
    workspace.CreateNet(alone)
    workspace.RunNet(alone)
    assert workspace.get_dropout_state(alone)["cudnn"] == []
    assert workspace.FetchBlob("x_grad").all()


@pytest.mark.cuda
@pytest.mark.parametrize(("engine", "dropped"), [("DEFAULT", np.nan), ("CUDNN", 0)])
def test_what_becomes_of_a_dropped_nan(engine, dropped):
    with core.DeviceScope(option_for("cuda")):
        workspace.FeedBlob("x", np.full(1000, np.nan, np.float32))
        workspace.RunOperatorOnce(core.CreateOperator("Dropout", "x", ["y", "mask"], is_test=0, engine=engine))
    y, mask = workspace.FetchBlobs(["y", "mask"])
    np.testing.assert_array_equal(y, np.where(mask, np.nan, dropped))
