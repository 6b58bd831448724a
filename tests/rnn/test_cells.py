"""Cells against torch and against each other, cells that users write, and bad arguments."""

import numpy as np
import pytest
import torch

from c2dropout import brew, core, gru_cell, model_helper, rnn_cell, workspace
from c2dropout.attention import AttentionType
from c2dropout.testing.gradient_checker import NetGradientChecker

STEPS, BATCH, WIDTH = 4, 3, 3
LENGTHS = np.array([4, 1, 2], np.int32)
CELLS = {
    "lstm": lambda **more: rnn_cell.LSTMCell(WIDTH, WIDTH, 0.0, False, **more),
    "gru": lambda **more: gru_cell.GRUCell(WIDTH, WIDTH, 0.0, False, **more),
    "basic": lambda **more: rnn_cell.BasicRNNCell(WIDTH, WIDTH, 0.0, False, activation="tanh", **more),
}
lstm = CELLS["lstm"]


def values(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def apply_cell(cell, lengths="lengths", steps=STEPS):
    """Applies a cell to fed data. Its parameters get values that depend only on their order."""
    model = model_helper.ModelHelper(name="model")
    initial = [f"state{n}" for n in range(len(cell.get_state_names()))]
    output, states = cell.apply_over_sequence(model, "x", lengths, initial)
    workspace.RunNetOnce(model.param_init_net)
    for seed, name in enumerate(model.params):
        workspace.FeedBlob(name, values(*workspace.FetchBlob(name).shape, seed=seed))
    for seed, name in enumerate(initial):
        workspace.FeedBlob(name, values(1, BATCH, WIDTH, seed=100 + seed))
    workspace.FeedBlob("x", values(steps, BATCH, WIDTH, seed=99))
    workspace.FeedBlob("lengths", LENGTHS.clip(max=steps))
    return model, output, states


def outputs_and_gradients(cell):
    model, output, states = apply_cell(cell)
    gradients = model.AddGradientOperators([model.net.Sqr(output, "squares"), states[-1]])
    workspace.RunNetOnce(model.net)
    slopes = {str(blob): workspace.FetchBlob(gradients[blob]) for blob in (*model.params, "x", "state0")}
    return {"output": workspace.FetchBlob(output), "last": workspace.FetchBlob(states[-1]), **slopes}


def assert_all_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


def check_gradient(model, output, name):
    point = {name: workspace.FetchBlob(name)}
    NetGradientChecker.Check(model.net, [output], point, name, step_size=0.005, threshold=0.01, print_net=False)


@pytest.mark.parametrize("lengths", [None, "lengths"])
def test_stacked_lstms_equal_torch(device, lengths):
    model, output, states = apply_cell(rnn_cell.MultiRNNCell([lstm(), lstm()], name="s"), lengths)
    running = np.arange(STEPS)[:, None] < (LENGTHS if lengths else np.full(BATCH, STEPS))
    slope = values(STEPS, BATCH, WIDTH, seed=7) * running[..., None]
    workspace.FeedBlob("slope", slope)
    gradients = model.AddGradientOperators({output: "slope"})
    workspace.RunNetOnce(model.net)

    def in_torch_order(blob):
        first, forget, out, candidate = torch.from_numpy(workspace.FetchBlob(blob)).chunk(4)
        return torch.cat([first, forget, candidate, out])

    reference = torch.nn.LSTM(WIDTH, WIDTH, 2)
    names = [f"{kind}_{side}_l{layer}" for layer in (0, 1) for side in ("ih", "hh") for kind in ("weight", "bias")]
    pairs = dict(zip(names, model.params, strict=True))
    reference.load_state_dict({name: in_torch_order(blob) for name, blob in pairs.items()})
    x = torch.from_numpy(workspace.FetchBlob("x")).requires_grad_()
    initial = torch.from_numpy(np.concatenate(workspace.FetchBlobs([f"state{n}" for n in range(4)])))
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, running.sum(0), enforce_sorted=False)
    result, (hidden, cell) = reference(packed, (initial[0::2], initial[1::2]))
    result, _ = torch.nn.utils.rnn.pad_packed_sequence(result)
    result.backward(torch.from_numpy(slope))

    expected = {"y": result.detach()[running], "hidden": hidden.detach(), "cell": cell.detach(), "x": x.grad}
    actual = {
        "y": workspace.FetchBlob(output)[running],
        "hidden": np.concatenate(workspace.FetchBlobs(states[1::4])),
        "cell": np.concatenate(workspace.FetchBlobs(states[3::4])),
        "x": workspace.FetchBlob(gradients["x"]),
    }
    expected |= {name: parameter.grad for name, parameter in reference.named_parameters()}
    actual |= {name: in_torch_order(gradients[blob]) for name, blob in pairs.items()}
    assert_all_close(actual, expected)


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("drop_states", [False, True])
def test_unrolled_equals_recurrent(device, kind, drop_states):
    cell = rnn_cell.MultiRNNCell([CELLS[kind](drop_states=drop_states) for _ in range(3)], [1, 2], name="stack")
    assert_all_close(outputs_and_gradients(rnn_cell.UnrolledCell(cell, STEPS)), outputs_and_gradients(cell))


@pytest.mark.parametrize("name", ["x", "state0", "gates_t_w"])
def test_a_basic_cell_with_lengths_has_gradients(device, name):
    model, output, _ = apply_cell(CELLS["basic"]())
    check_gradient(model, output, name)


def test_a_gru_stack_returns_its_top_layer():
    results = gru_cell.GRU(model_helper.ModelHelper(), "x", None, ["a", "b"], 2, [3, 4], "gru")
    assert results == ("gru/layer_1/hidden_t_all", "gru/layer_1/hidden_t_last")


def test_return_params_names_the_parameters():
    model = model_helper.ModelHelper()
    *_, names = rnn_cell.LSTM(model, "x", None, ["h", "c"], 2, 3, "lstm", return_params=True)
    assert [names[side][kind] for side in ("input", "recurrent") for kind in ("weights", "biases")] == model.params


def test_a_model_without_init_params_fills_nothing():
    model = model_helper.ModelHelper(init_params=False)
    rnn_cell.LSTM(model, "x", None, None, 2, [3, 3], "lstm")
    assert (len(model.params), len(model.InitProto().op)) == (12, 0)


def test_unrolling_within_a_name_scope_shares_parameters():
    model = model_helper.ModelHelper()
    with core.NameScope("a"):
        results = rnn_cell.LSTM(model, "x", "lengths", ["h", "c"], 2, 3, "lstm", static_rnn_unroll_size=2)
    assert model.params == [f"a/lstm/{layer}_{part}" for layer in ("i2h", "gates_t") for part in "wb"]
    assert results[:2] == ("a/lstm/hidden_state_concat", "a/timestep_1/lstm/hidden_state")
    assert {"a/x", "a/lengths", "a/h", "a/c"} <= set(model.Proto().external_input)


def test_attention_gives_no_weight_past_the_encoder_lengths(device):
    cell = rnn_cell.LSTMWithAttentionCell(2, "enc", "lengths", 2, 2, "a", AttentionType.Regular, None, 0, False, False)
    model = model_helper.ModelHelper()
    output, _ = cell.apply(model, "x", None, ["x", "x", "x"], "t")
    for name, value in {"enc": values(STEPS, BATCH, 2), "x": values(1, BATCH, 2), "lengths": LENGTHS}.items():
        workspace.FeedBlob(name, value)
    workspace.FeedBlob("t", np.zeros(1, np.int32), core.DeviceOption(0))
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    weights = workspace.FetchBlob(cell.get_attention_weights())[..., 0]
    assert np.array_equal(weights > 0, np.arange(STEPS) < LENGTHS[:, None])
    assert workspace.FetchBlob(output).shape == (1, BATCH, cell.get_output_dim())
    assert model.GetComputedParams() == ["a/attention_logits_b"]


class ByOverride(rnn_cell.RNNCell):
    def get_state_names_override(self):
        return ["total"]

    def apply_override(self, model, input_t, seq_lengths, states, timestep):
        return [model.net.Add([brew.fc(model, input_t, "fc", WIDTH, WIDTH, axis=2), *states], "new")]


class ByApply(rnn_cell.RNNCell):
    def get_state_names(self):
        return [self.scope("total")]

    def _apply(self, model, input_t, seq_lengths, states, timestep, extra_inputs=None):
        projected = brew.fc(model, input_t, self.scope("fc"), WIDTH, WIDTH, axis=2)
        return (model.net.Add([projected, *states], self.scope("new")),)


@pytest.mark.parametrize("kind", [ByOverride, ByApply])
@pytest.mark.parametrize(
    "wrap",
    [lambda cell: cell, lambda cell: rnn_cell.UnrolledCell(rnn_cell.DropoutCell(cell, 0.5, is_test=True), STEPS)],
    ids=["plain", "wrapped"],
)
def test_a_subclass(device, kind, wrap):
    model, output, _ = apply_cell(wrap(kind(name="own")))
    workspace.RunNetOnce(model.net)
    x, start, weight, bias = workspace.FetchBlobs(["x", "state0", "own/fc_w", "own/fc_b"])
    np.testing.assert_allclose(workspace.FetchBlob(output), start + (x @ weight.T + bias).cumsum(0), atol=1e-5)


def attending(decoder, kind=AttentionType.Dot):
    return rnn_cell.AttentionCell(WIDTH, "enc", None, decoder, WIDTH, kind, None, False, name="a")


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda m: rnn_cell.LSTMCell(2, 0, 0.0, False), ValueError, "hidden_size must be at least 1, got 0"),
        (lambda m: gru_cell.GRUCell(2.5, 2, 0.0, False), TypeError, "input_size must be an integer, got 2.5"),
        (lambda m: lstm(name=3), TypeError, "name must be a string"),
        (lambda m: rnn_cell.BasicRNNCell(2, 2, 0.0, False), ValueError, 'activation must be "relu" or "tanh"'),
        (lambda m: lstm().apply_over_sequence(m, "x", None, "hc"), ValueError, "expected 2 initial states.*got 1"),
        (lambda m: lstm().apply(m, "x", None, ["a", "b", "c"], "t"), ValueError, "expected 2 states.*got 3"),
        (lambda m: CELLS["gru"]().apply_over_sequence(m, "x"), ValueError, "GRUCell has no initializer"),
        (lambda m: rnn_cell.RNNCell().get_state_names(), NotImplementedError, "must define get_state_names_override"),
        (lambda m: rnn_cell.MultiRNNCell([]), ValueError, "at least one cell"),
        (lambda m: rnn_cell.MultiRNNCell([rnn_cell.LSTMCell]), TypeError, "each layer must be an RNNCell"),
        (lambda m: rnn_cell.MultiRNNCell([lstm()], [1]), ValueError, "must be from 0 to 0, got 1"),
        (lambda m: rnn_cell.MultiRNNCell([lstm(), rnn_cell.LSTMCell(3, 5, 0, False)], [1]), ValueError, "width 5"),
        (lambda m: rnn_cell.UnrolledCell(lstm(), 0), ValueError, "T must be at least 1"),
        (lambda m: rnn_cell.UnrolledCell(lstm(), 2).apply_over_sequence(m, "x"), ValueError, "needs initial_states"),
        (lambda m: rnn_cell.LSTM(m, "x", None, None, 2, []), ValueError, "at least one width"),
        (lambda m: rnn_cell.LSTM(m, "x", None, None, 2, [2, 2], return_params=True), ValueError, "a single LSTM"),
        (lambda m: rnn_cell.LSTM(m, "x", None, None, 2, 2, outputs_with_grads=[4]), ValueError, "from 0 to 3"),
        (lambda m: attending(lstm(), "dot"), ValueError, "must be an AttentionType"),
        (lambda m: attending(lstm()).build_initial_coverage(m), ValueError, "only SoftCoverage"),
        (lambda m: attending(lstm()).get_attention_weights(), RuntimeError, "not been applied"),
        (lambda m: attending(ByOverride()).apply(m, "x", None, ["a", "b"], "t"), TypeError, "take extra_inputs"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build(model_helper.ModelHelper())
