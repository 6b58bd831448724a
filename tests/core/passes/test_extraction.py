"""ExtractPredictorNet, where tests/recorded does not cover it."""

import numpy as np
import pytest

from c2dropout import brew, core, model_helper, rnn_cell, workspace


def test_an_extracted_recurrent_net_predicts_what_the_whole_one_does(device):
    model = model_helper.ModelHelper("whole")
    workspace.FeedBlob("x", np.random.default_rng(0).normal(size=(3, 2, 4)).astype(np.float32))
    workspace.FeedBlob("lengths", np.array([3, 2], np.int32))
    states = rnn_cell.LSTM(model, "x", "lengths", None, 4, 5, "lstm")[0]
    scores = brew.fc(model, states, "scores", 5, 2, axis=2)
    model.AddGradientOperators([model.AveragedLoss(scores, "loss")])
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    net, others = model_helper.ExtractPredictorNet(model.Proto(), ["x", "lengths"], [scores], renames={scores: "y"})
    needed, expected = {name: workspace.FetchBlob(name) for name in ("x", "lengths", *others)}, workspace.blobs[scores]
    workspace.ResetWorkspace()
    for name, value in needed.items():
        workspace.FeedBlob(name, value)
    workspace.RunNetOnce(net)
    np.testing.assert_allclose(workspace.FetchBlob("y"), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["missing"], ["b"], "reads any of the inputs"),
        (["x"], ["missing"], 'writes "missing"'),
        (["x"], [], "at least one output"),
        (["b"], ["a:0"], "a result from before"),
        (["x"], ["dropped"], "Dropout .* has is_test=0"),
    ],
)
def test_extraction_names_what_is_wrong(inputs, outputs, message):
    net = core.Net("small")
    net.Add([net.Tanh(net.Relu("x", "a:0"), "b"), "a:0"], "b")
    net.Dropout("b", ["dropped", "mask"], is_test=0)
    with pytest.raises(ValueError, match=message):
        model_helper.ExtractPredictorNet(net.Proto(), inputs, outputs)
