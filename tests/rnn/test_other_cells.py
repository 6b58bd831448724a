"""What Caffe2's CPU build cannot record: cudnn_LSTM, the uses of cells that fail there, and our errors."""

import numpy as np
import pytest
import torch

from c2dropout import core, model_helper, recurrent, rnn_cell, workspace
from c2dropout.attention import AttentionType
from c2dropout.testing.gradient_checker import NetGradientChecker
from tests.rnn.stacks import Stack, assert_all_close

X, HIDDEN, CELL = map(core.BlobReference, "xhc")


def feed(**shapes):
    random = np.random.default_rng(0)
    arrays = {name: random.uniform(-1, 1, shape) for name, shape in shapes.items()}
    for name, array in arrays.items():
        workspace.FeedBlob(name, array)
    return arrays


@pytest.mark.parametrize(("layers", "state_shape"), [(1, (1, 2, 4)), (3, (3, 2, 4)), (2, (1, 2, 8))])
def test_cudnn_lstm_is_torchs_lstm(device, layers, state_shape):
    model, reference = model_helper.ModelHelper(), torch.nn.LSTM(3, 4, layers).double()
    results = rnn_cell.cudnn_LSTM(model, X, (HIDDEN, CELL), 3, 4, "rnn", num_layers=layers)
    gradients = model.AddGradientOperators([model.net.Sqr(blob) for blob in results])
    parameters = [each for kind in "wb" for name, each in reference.named_parameters() if name[0] == kind]
    workspace.RunNetOnce(model.param_init_net)
    (weight,) = model.weights
    arrays = feed(x=(5, 2, 3), h=state_shape, c=state_shape, **{str(weight): workspace.FetchBlob(weight).shape})
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, 2)

    x, h, c, vector = (torch.tensor(array, requires_grad=True) for array in arrays.values())
    torch.nn.utils.vector_to_parameters(vector.detach(), parameters)
    output, lasts = reference(x, (h.view(layers, 2, 4), c.view(layers, 2, 4)))
    sum(each.square().sum() for each in (output, *lasts)).backward()
    expected = [output, *lasts, x.grad, h.grad, c.grad, torch.cat([each.grad.flatten() for each in parameters])]
    found = workspace.FetchBlobs([*results, *(gradients[name] for name in arrays)])
    assert_all_close(found, [each.detach().numpy() for each in expected])
    assert {use.engine for use in workspace.engines_used(model.net) if "Recurrent" in use.operator} == {"LAYERWISE"}


def test_gates_go_into_cudnn_lstm_and_on_to_an_lstm(device):
    for name, array in feed(x=(5, 2, 3), h=(1, 2, 4), c=(1, 2, 4), given=(4, 4)).items():
        workspace.FeedBlob(name, array.astype(np.float32))
    model, given = model_helper.ModelHelper(), {"cell_w": core.BlobReference("given")}
    flat, _, _, (net, blobs) = rnn_cell.cudnn_LSTM(model, X, (HIDDEN, CELL), 3, 4, "flat", given, return_params=True)
    output, *_, names = rnn_cell.LSTM(model, X, None, (HIDDEN, CELL), 3, 4, "own", return_params=True)
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(net)
    arrays = {side: {name: workspace.FetchBlob(each[0]) for name, each in blobs[side].items()} for side in blobs}
    assert np.array_equal(arrays["recurrent"]["cell_w"], workspace.FetchBlob("given").ravel())
    rnn_cell.InitFromLSTMParams(names, arrays)
    workspace.RunNetOnce(model.net)
    assert_all_close([workspace.FetchBlob(flat)], [workspace.FetchBlob(output)], 1e-5)

    arrays["input"]["cell_b"] = np.zeros(5)
    with pytest.raises(ValueError, match='input "cell_b" needs 4 values, got 5'):
        rnn_cell.InitFromLSTMParams(names, arrays)


def results_of(build):
    """The output and every gradient, from parameters that depend only on their order and shapes."""
    model = model_helper.ModelHelper()
    output = build(model)
    gradients = model.AddGradientOperators([model.net.Sqr(output)])
    workspace.RunNetOnce(model.param_init_net)
    shapes = {str(blob): workspace.FetchBlob(blob).shape for blob in model.GetAllParams()}
    feed(x=(3, 2, 2), h=(1, 2, 4), c=(1, 2, 4), context=(1, 2, 3), encoded=(5, 2, 3), **shapes)
    workspace.RunNetOnce(model.net)
    return workspace.FetchBlobs([output, *(gradients[name] for name in ("x", *model.GetParams()))])


@pytest.mark.parametrize("function", [rnn_cell.MILSTM, rnn_cell.LayerNormLSTM, rnn_cell.LayerNormMILSTM])
@pytest.mark.parametrize("setting", [{"memory_optimization": True}, {"static_rnn_unroll_size": 3}])
def test_recomputing_and_unrolling_change_nothing(device, function, setting):
    def results(**settings):
        return results_of(lambda model: function(model, X, None, (HIDDEN, CELL), 2, 4, "rnn", **settings)[0])

    assert_all_close(results(**setting), results())


def test_layered_lstm_passes_gradients_through_the_states_that_it_hands_up(device):
    model = model_helper.ModelHelper()
    output = rnn_cell.layered_LSTM(model, X, None, (HIDDEN, CELL), 2, [2, 2], "rnn")[0]
    workspace.RunNetOnce(model.param_init_net)
    arrays = feed(x=(3, 2, 2), h=(2,), c=(2,), **{str(blob): workspace.FetchBlob(blob).shape for blob in model.params})
    NetGradientChecker.Check(model.net, [output], arrays, "x", 1e-6, 1e-6)


def test_milstm_with_attention_is_an_attention_cell_around_an_milstm(device):
    def results(cell):
        return results_of(lambda model: cell.apply_over_sequence(model, X, None, ["h", "c", "context"])[0])

    decoder, kind = rnn_cell.MILSTMCell(2, 4, 0.5, False, name="a/decoder"), AttentionType.Regular
    whole = rnn_cell.MILSTMWithAttentionCell(3, "encoded", 2, 4, "a", kind, None, 0.5, False, False)
    parts = rnn_cell.AttentionCell(3, "encoded", None, decoder, 4, kind, None, False, name="a")
    assert_all_close(results(whole), results(parts))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_both_engines_keep_the_same_steps(device, cell):
    found = []
    for engine in ("LAYERWISE", "STEPWISE"):
        stack = Stack(cell=cell).create(engine, np.float64).feed(3, 2, np.float64)
        stack.run()
        names = [name.decode() for name in recurrent.retrieve_step_blobs(stack.net, engine)]
        stack.feed(3, 2, np.float64, seed=1).run()
        found.append({name.removeprefix(engine): workspace.FetchBlob(name) for name in names})
    common = sorted(found[0].keys() & found[1].keys())
    assert any("with_dropout" in name for name in common)
    assert any(array.dtype == bool for array in found[1].values())
    assert_all_close(*([each[name] for name in common] for each in found))


def window_net(**changes):
    step, net = core.Net("step"), core.Net("outer")
    step.Add(["row", "before"], "after")
    recurrent.recurrent_net(net, step, [("row", "x")], [("before", "h")], {"before": "after"})
    net.Proto().op[0].arg.extend(core.CreateOperator("Relu", [], [], **changes).arg)
    return net


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda m: rnn_cell.cudnn_LSTM(m, X, [HIDDEN], 2, 2, "s"), "expected 2 initial states"),
        (lambda m: rnn_cell.cudnn_LSTM(m, X, [X, X], 2, 2, "s", num_layers=0), "cudnn_LSTM: num_layers must be at"),
        (lambda m: rnn_cell.cudnn_LSTM(m, X, [X, X], 2, 2, "s", {"cell": X}), '"cell" is not among'),
        (lambda m: rnn_cell.layered_LSTM(m, X, None, None, 2, [2, 3], "s"), r"needs one width, got \[2, 3\]"),
        (lambda m: recurrent.retrieve_step_blobs(Stack().net), "run the net first"),
        (lambda m: recurrent.retrieve_step_blobs(Stack(forward_only=True).net), "forward_only keeps nothing"),
        (lambda m: workspace.RunNetOnce(window_net(link_window=[3, 1, 1])), '"before" reaches past the next value'),
        (lambda m: window_net(link_window=[2, 1, 1]).AddGradientOperators(["after_all"]), "from the same step"),
    ],
)
def test_errors(act, message):
    feed(x=(3, 2, 2), h=(2,))
    with pytest.raises((ValueError, core.OperatorError), match=message):
        act(model_helper.ModelHelper())
