"""DropoutCell: what it drops, with which masks, and the gradients through it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from c2dropout import brew, core, model_helper, rnn_cell, workspace
from c2dropout.rnn_cell import DropoutCell, MultiRNNCell, UnrolledCell
from tests.rnn.test_cells import (
    BATCH,
    CELLS,
    LENGTHS,
    STEPS,
    ByOverride,
    apply_cell,
    assert_all_close,
    check_gradient,
    lstm,
    outputs_and_gradients,
)
from tests.support import assert_independent, assert_rate, option_for, run_python


def dropouts(net):
    found = []
    for op in net.op:
        found += [op] * (op.type == "Dropout")
        found += [each for message in op.arg if message.name == "step_net" for each in dropouts(message.n)]
    return found


class Passing(rnn_cell.RNNCell):
    """Its state is its input, or else its previous state as gates would see it."""

    def __init__(self, from_state=False, **kwargs):
        super().__init__(**kwargs)
        self.from_state = from_state

    def get_state_names_override(self):
        return ["shown", "carried"]

    def apply_override(self, model, input_t, seq_lengths, states, timestep):
        shown = self.recurrent_input(model, states[1]) if self.from_state else input_t
        return [model.net.Copy(shown, "shown"), model.net.Copy(states[1], "carried")]


PLACES = {
    "top": lambda **more: DropoutCell(Passing(), 0.4, **more),
    "inner": lambda **more: MultiRNNCell([DropoutCell(Passing(), 0.4, **more), Passing()]),
    "state": lambda **more: DropoutCell(Passing(from_state=True), state_dropout_ratio=0.4, **more),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("unrolled", [False, True])
@pytest.mark.parametrize("variational", [False, True])
def test_steps_share_a_mask_only_if_variational(device, engine, place, unrolled, variational):
    cell = PLACES[place](is_test=False, variational=variational, use_cudnn=engine == "CUDNN")
    model = model_helper.ModelHelper()
    initial = ["ones"] * len(cell.get_state_names())
    output, _ = (UnrolledCell(cell, 3) if unrolled else cell).apply_over_sequence(model, "x", None, initial)
    gradients = model.AddGradientOperators([output])
    workspace.FeedBlob("x", np.ones((3, 8, 100), np.float32))
    workspace.FeedBlob("ones", np.ones((1, 8, 100), np.float32))
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    runs = []
    for _ in range(2):
        workspace.RunNet(model.net)
        runs.append(y := workspace.FetchBlob(output))
        slope = workspace.FetchBlob(gradients["ones" if place == "state" else "x"])
        np.testing.assert_allclose(slope, y.sum(0, keepdims=True) if place == "state" else y, rtol=1e-6)
        np.testing.assert_allclose(y[y != 0], 1 / 0.6, rtol=1e-6)
        assert_rate(y[0] == 0, 0.4)
        if variational:
            assert (y == y[0]).all()
        else:
            assert_independent(y[1:] == 0, y[:-1] == 0, 0.4)
    assert_independent(runs[0][0] == 0, runs[1][0] == 0, 0.4)


@settings(max_examples=8)
@given(
    kinds=st.lists(st.sampled_from(list(CELLS)), min_size=2, max_size=2),
    ratio=st.sampled_from([0.2, 0.5]),
    state_ratio=st.sampled_from([None, 0.3]),
    variational=st.booleans(),
    residual=st.sampled_from([None, [1]]),
    unrolled=st.booleans(),
    steps=st.integers(1, 3),
    seed=st.integers(0, 2**31),
    checked=st.integers(0, 100),
)
def test_gradients_through_stacks(
    device, engine, kinds, ratio, state_ratio, variational, residual, unrolled, steps, seed, checked
):
    more = dict(is_test=False, variational=variational, state_dropout_ratio=state_ratio)
    cell = MultiRNNCell([DropoutCell(CELLS[kind](), ratio, engine == "CUDNN", **more) for kind in kinds], residual)
    with core.DeviceScope(option_for(device, seed)):
        model, output, _ = apply_cell(UnrolledCell(cell, steps) if unrolled else cell, steps=steps)
        for name in ("x", "state0", model.params[checked % len(model.params)]):
            check_gradient(model, output, name)


@pytest.mark.parametrize("variational", [False, True])
@pytest.mark.parametrize("name", ["x", "state0", "layer_0/gates_t_w", "layer_1/i2h_w", "layer_1/gates_t_w"])
def test_gradients_through_stacked_lstms(device, engine, variational, name):
    more = dict(is_test=False, variational=variational, state_dropout_ratio=0.3)
    cell = MultiRNNCell([DropoutCell(lstm(), 0.5, engine == "CUDNN", **more) for _ in range(2)])
    with core.DeviceScope(option_for(device, 5)):
        model, output, _ = apply_cell(cell)
        check_gradient(model, output, name)


@pytest.mark.parametrize("variational", [False, True])
@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("way", ["LAYERWISE", "STEPWISE"])
def test_gradients_through_stacked_grus(device, engine, variational, linear, way):
    more = dict(is_test=False, variational=variational, state_dropout_ratio=0.3)
    grus = [CELLS["gru"](linear_before_reset=linear) for _ in range(2)]
    with core.DeviceScope(option_for(device, 5)):
        model, output, _ = apply_cell(MultiRNNCell([DropoutCell(gru, 0.5, engine == "CUDNN", **more) for gru in grus]))
        next(op for op in model.net.Proto().op if op.type == "RecurrentNetwork").engine = way
        for name in ("x", "state0", "layer_0/reset_gate_t_w", "layer_1/output_gate_t_w", "layer_1/output_gate_t_b"):
            check_gradient(model, output, name)


@pytest.mark.parametrize("kind", CELLS)
def test_dropping_the_whole_state_equals_zero_recurrent_weights(device, kind):
    """So the state that is carried on, or that a finished sequence keeps, is left whole."""
    model, _, states = apply_cell(DropoutCell(CELLS[kind](), state_dropout_ratio=1, is_test=False))
    workspace.RunNetOnce(model.net)
    dropped = dict(enumerate(workspace.FetchBlobs(states)))
    assert dropped[0].all()
    assert np.array_equal(dropped[1][0], dropped[0][LENGTHS - 1, range(BATCH)])

    model, _, states = apply_cell(CELLS[kind]())
    for weights in model.params[2::2]:
        workspace.FeedBlob(weights, workspace.FetchBlob(weights) * 0)
    workspace.RunNetOnce(model.net)
    assert_all_close(dropped, dict(enumerate(workspace.FetchBlobs(states))))


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("unrolled", [False, True])
def test_nothing_is_dropped_in_test_mode(device, kind, unrolled):
    more = dict(is_test=True, variational=True, state_dropout_ratio=0.5)
    cell = MultiRNNCell([DropoutCell(CELLS[kind](), 0.5, **more) for _ in range(2)])
    actual = outputs_and_gradients(UnrolledCell(cell, STEPS) if unrolled else cell)
    assert_all_close(actual, outputs_and_gradients(MultiRNNCell([CELLS[kind]() for _ in range(2)])))


@pytest.mark.parametrize(
    "arguments", [{}, dict(dropout_ratio=0), dict(dropout_ratio=0.5, state_dropout_ratio=0.5, forward_only=True)]
)
def test_when_no_operator_is_added(arguments):
    model, output, states = apply_cell(DropoutCell(lstm(), is_test=False, **arguments))
    assert (dropouts(model.Proto()), output) == ([], states[0])


@pytest.mark.parametrize("use_cudnn", [False, True])
@pytest.mark.parametrize("variational", [False, True])
def test_the_cell_alone_sets_its_operators(use_cudnn, variational):
    model = model_helper.ModelHelper(arg_scope={"use_cudnn": not use_cudnn})
    stack = MultiRNNCell([lstm(), lstm()])
    cell = DropoutCell(stack, 0.5, use_cudnn, is_test=False, variational=variational, state_dropout_ratio=0.25)
    with brew.arg_scope([brew.dropout], engine="DEFAULT" if use_cudnn else "CUDNN", ratio=0.1, is_test=True):
        cell.apply_over_sequence(model, "x")
    found = [(op.engine, core.Arguments(op.arg)) for op in dropouts(model.Proto())]
    assert [args.float("ratio") for _, args in found] == [0.25, 0.25, 0.5]
    assert {(engine, args.bool("is_test"), "variational" in args) for engine, args in found} == {
        ("CUDNN" if use_cudnn else "DEFAULT", False, variational)
    }


def test_wrapping_changes_neither_the_parameters_nor_the_inner_cell():
    inner, wrapped, plain = lstm(name="lstm"), model_helper.ModelHelper(), model_helper.ModelHelper()
    DropoutCell(inner, 0.5, state_dropout_ratio=0.5, is_test=False, name="drop").apply_over_sequence(wrapped, "x")
    inner.apply_over_sequence(plain, "x")
    assert (wrapped.params, dropouts(plain.Proto())) == (plain.params, [])


def test_is_test_is_required_even_when_python_drops_assertions():
    script = "from c2dropout.rnn_cell import *; DropoutCell(LSTMCell(1, 1, 0, False), 0.5)"
    assert "AssertionError: DropoutCell needs is_test" in run_python("-O", "-c", script, check=False).stderr


@pytest.mark.parametrize("name", ["dropout_ratio", "state_dropout_ratio"])
@pytest.mark.parametrize(("ratio", "error"), [(1.5, ValueError), (float("nan"), ValueError), ("0.5", TypeError)])
def test_a_bad_ratio(name, ratio, error):
    with pytest.raises(error, match=f"DropoutCell: {name} must be"):
        DropoutCell(lstm(), is_test=False, **{name: ratio})


def test_state_dropout_is_never_ignored():
    with pytest.raises(ValueError, match="would do nothing for ByOverride"):
        apply_cell(DropoutCell(MultiRNNCell([lstm(), ByOverride()]), state_dropout_ratio=0.5, is_test=False))
