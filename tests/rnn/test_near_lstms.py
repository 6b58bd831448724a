"""Step nets that are nearly stacks of LSTMs give the same on the default engine as a step at a time."""

import numpy as np
import pytest

from c2dropout import core, recurrent, workspace
from c2dropout.testing import NetGradientChecker
from tests.rnn.stacks import assert_all_close

SIZE = 3  # Steps, batch and width alike, so that a mix-up of axes gives wrong numbers and not an error.
SHAPES = {"x": (SIZE, SIZE, 4 * SIZE), "p": (SIZE, 4 * SIZE), "w": (4 * SIZE, SIZE), "b": (1, 4 * SIZE)}
SHAPES |= {"h0": (SIZE,), "c0": (SIZE,), "w2": (4 * SIZE, 4 * SIZE), "start": (4 * SIZE,)}


def unit(step, given, outputs=("h", "c"), bias="b"):
    gates = step.Sum([step.FC(["h_before", "w", bias], axis=2), given])
    return step.LSTMUnit(["h_before", "c_before", gates, "timestep"], outputs, sequence_lengths=0)


STEPS = {
    "plain": lambda step: unit(step, "x_t"),
    "a sequence of lower rank": lambda step: unit(step, step.Add(["x_t", "p_t"])),
    "two units on one state": lambda step: unit(step, step.FC([unit(step, "x_t", 2)[0], "w", "b"], axis=2)),
    "a shared bias": lambda step: unit(step, step.FC(["x_t", "w2", "b"], axis=2)),
    "a shared mask": lambda step: unit(step, step.Dropout("x_t", ["d", "mask"], is_test=0, axes=[1])[0]),
    "alpha dropout": lambda step: unit(step, step.AlphaDropout("x_t", ["d", "mask"], is_test=0)[0]),
}


def add_loop(net, build, source="x"):
    step = core.Net("step")
    step.AddExternalInput("timestep", "x_t", "h_before", "c_before")
    build(step)
    sequences = [("x_t", source), *([("p_t", "p")] if step.UsesBlob("p_t") else [])]
    states, links = [("h_before", "h0"), ("c_before", "c0")], {"h_before": "h", "c_before": "c"}
    return recurrent.recurrent_net(net, step, sequences, states, links, "timestep", "loop")[0]


@pytest.fixture
def values():
    random = np.random.default_rng(0)
    return {name: random.normal(size=shape) for name, shape in SHAPES.items()}


@pytest.mark.parametrize("name", STEPS)
def test_the_engines_agree(device, values, name):
    results = []
    for engine in ("DEFAULT", "STEPWISE"):
        net = core.Net("net")
        output = add_loop(net, STEPS[name])
        net.Proto().op[-1].engine = engine
        net.set_rand_seed(1, sequence_seed=False)
        gradients = net.AddGradientOperators([output])
        for blob, value in values.items():
            workspace.FeedBlob(blob, value)
        workspace.RunNetOnce(net)
        found = workspace.FetchBlobs([output, *(gradients[blob] for blob in values if blob in gradients)])
        results.append([each.reshape(-1) for each in found])
    assert_all_close(*results)


def test_an_lstm_inside_another_loop(device, values):
    net, outer = core.Net("net"), core.Net("outer")
    outer.AddExternalInput("row", "total_before")
    inner = add_loop(outer, STEPS["plain"], outer.Add(["x", outer.Add(["row", "total_before"])]))
    outer.Tile(outer.ReduceFrontSum(inner), "total", tiles=4, axis=1)
    output = recurrent.recurrent_net(
        net, outer, [("row", "x")], [("total_before", "start")], {"total_before": "total"}, "outer_time", "outer"
    )[0]
    NetGradientChecker.Check(net, [output], values, "w", 1e-6, 1e-5)
