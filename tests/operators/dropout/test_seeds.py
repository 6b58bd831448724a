"""Which masks a net draws, and how its position is saved."""

import io
import json

import numpy as np
import pytest
import torch

from c2dropout import core, workspace
from tests.spec import mask_stream
from tests.support import assert_independent, reference_mask

SIZE, RATIO = 20_000, 0.25


def create(engine="DEFAULT", seed=None, masks=("a", "b")):
    net = core.Net("net")
    if seed is not None:
        net.Proto().device_option.random_seed = seed
    for position, mask in enumerate(masks):
        net.Dropout("x", [f"y{position}", mask], ratio=RATIO, is_test=0, engine=engine)
    workspace.FeedBlob("x", np.ones(SIZE, np.float32))
    workspace.CreateNet(net)
    return net


def steps(net, count):
    """The masks, by step and operator."""
    outputs = [op.output[0] for op in net.Proto().op]
    return np.array([workspace.RunNet(net) and workspace.FetchBlobs(outputs) for _ in range(count)]) != 0


def test_seeded_masks_are_the_streams(device):
    names = ("gpu_0/m", "other", "gpu_1/m")
    drawn = steps(create(seed=1701, masks=names), 3)
    for position, (name, occurrence) in enumerate(zip(names, (0, 0, 1), strict=True)):
        for step in range(3):
            seed = mask_stream.operator_seed(1701, name, occurrence)
            assert np.array_equal(drawn[step, position], reference_mask([SIZE], RATIO, seed, 8 * step))


def test_an_operators_own_seed_beats_the_nets(device):
    net = create(seed=1)
    net.Proto().op[1].device_option.random_seed = 2
    workspace.CreateNet(net, overwrite=True)
    for mask, (seed, name) in zip(steps(net, 1)[0], [(1, "a"), (2, "b")], strict=True):
        assert np.array_equal(mask, reference_mask([SIZE], RATIO, mask_stream.operator_seed(seed, name)))


@pytest.mark.parametrize("seed", [None, 7])
def test_layers_steps_and_nets_are_uncorrelated(device, engine, seed):
    first, second = steps(create(engine, seed, ("m", "m")), 2), steps(create(engine, seed and seed + 1, ("m", "m")), 1)
    for other in (first[0, 1], first[1, 0], second[0, 0]):
        assert_independent(first[0, 0], other, RATIO)


def test_creating_a_seeded_net_again_restarts_it(device, engine):
    net = create(engine, 3)
    first = steps(net, 2)
    torch.manual_seed(99)
    workspace.CreateNet(net, overwrite=True)
    assert np.array_equal(steps(net, 2), first)


def test_an_unseeded_net_follows_torchs_seed(device, engine):
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(steps(create(engine), 2))
    assert np.array_equal(runs[0], runs[1])
    assert_independent(runs[0], runs[2], RATIO)


def test_one_off_runs_differ_and_follow_torchs_seed(device, engine):
    net, runs = create(engine), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append([workspace.RunNetOnce(net) and workspace.FetchBlob("a") for _ in range(2)])
    assert np.array_equal(runs[0], runs[1])
    assert_independent(*runs[0], RATIO)
    assert_independent(runs[0], runs[2], RATIO)


@pytest.mark.parametrize("seed", [None, 7])
def test_three_steps_a_checkpoint_and_two_more_equal_five(device, engine, seed):
    net, file = create(engine, seed), io.BytesIO()
    steps(net, 3)
    torch.save(workspace.get_dropout_state(net), file)
    uninterrupted = steps(net, 2)
    workspace.ResetWorkspace()
    resumed = create(engine, seed)
    workspace.set_dropout_state(resumed, torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert np.array_equal(steps(resumed, 2), uninterrupted)


def test_a_version_1_state_loads():
    stored = '{"version": 1, "streams": [{"mask": "a", "seed": 18295345626431686523, "offset": 24}], "cudnn": []}'
    net = create(masks=["a"])
    workspace.set_dropout_state(net, json.loads(stored))
    assert workspace.get_dropout_state(net) == json.loads(stored)
    assert np.array_equal(steps(net, 1)[0, 0], reference_mask([SIZE], RATIO, 18295345626431686523, 24))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(version=2), "has version 2"),
        (lambda state: state.pop("streams"), "not a state from get_dropout_state"),
        (lambda state: state["streams"].pop(), r"for the masks \['a'\], but the net has \['a', 'b'\]"),
        (lambda state: state["streams"][1].update(offset=3), "multiple of 4"),
        (lambda state: state["streams"][1].update(seed="7"), "not a state from"),
        (lambda state: state["cudnn"].append(b"1234"), "saved with other engines or devices"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(device, engine, damage, message):
    net = create(engine, 1)
    state = workspace.get_dropout_state(net)
    steps(net, 1)
    before = workspace.get_dropout_state(net)
    damage(state)
    with pytest.raises(ValueError, match=message):
        workspace.set_dropout_state(net, state)
    assert workspace.get_dropout_state(net) == before
