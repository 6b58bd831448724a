"""How RecurrentNetwork runs: its two engines, its masks, its memory and its errors."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout import core, model_helper, recurrent, rnn_cell, workspace
from c2dropout._warnings import PerformanceWarning
from c2dropout.testing import NetGradientChecker
from tests.operators.dropout.test_cudnn import set_ups  # noqa: F401
from tests.rnn.stacks import CELLS, Stack, assert_all_close
from tests.spec import mask_stream
from tests.support import assert_independent, option_for, reference_mask, run_operator

WAYS = ["LAYERWISE", "STEPWISE"]


@pytest.mark.sanitize
@pytest.mark.parametrize("cell", [*CELLS, ("gru", "tanh", "lstm")], ids=str)
@given(
    options=st.fixed_dictionaries(
        {
            "width": st.sampled_from([1, 3, 8]),
            "layers": st.integers(2, 3),
            "residual": st.sampled_from([None, [0], [0, 1]]),
            "state_dropout_ratio": st.sampled_from([None, 0.25]),
            **dict.fromkeys(
                ["lengths", "drop_states", "memory_optimization", "variational", "every_output"], st.booleans()
            ),
        }
    ),
    shapes=st.lists(st.tuples(st.integers(0, 5), st.integers(1, 3), st.integers(1, 3)), min_size=2, max_size=2),
)
def test_a_layer_at_a_time_equals_a_step_at_a_time(device, cell, options, shapes):
    stack, results = Stack(cell=cell, **options), []
    # As in Caffe2, a plain cell masks its state with float32.
    dtype, tolerance = (np.float64, 1e-9) if cell in ("lstm", "gru", "linear_gru") else (np.float32, 1e-3)
    for way in WAYS:
        stack.create(way, dtype)
        for steps, batch, rank in shapes:
            results.append(stack.feed(steps, batch, dtype, state_shape=(1, batch, stack.width)[-rank:]).run())
        assert stack.engines("RecurrentNetwork") == {way}
    for layered, stepped in zip(results[:2], results[2:], strict=True):
        assert_all_close(layered, stepped, tolerance)


@pytest.mark.parametrize("cell", CELLS)
def test_stacks_run_a_layer_at_a_time_by_default(engine, cell):
    stack = Stack(cell=cell, use_cudnn=engine == "CUDNN", state_dropout_ratio=0.5)
    assert stack.create().engines("RecurrentNetwork") == {"LAYERWISE"}


def test_one_state_through_two_dropouts(device):
    cell = CELLS["gru"](4, 4, 0.0, False)
    for ratio in (0.25, 0.5):
        cell = rnn_cell.DropoutCell(cell, state_dropout_ratio=ratio, is_test=False)
    stack = Stack(layers=1, cell="gru", ratio=0)
    stack.model = model_helper.ModelHelper(name="nested")
    stack.net = stack.model.net
    stack.output, stack.states = cell.apply_over_sequence(stack.model, "x", "lengths", stack.initial)
    stack.gradients = stack.model.AddGradientOperators([stack.output])
    for net in (stack.net, stack.model.param_init_net):
        net.set_rand_seed(1, sequence_seed=False)
    assert_all_close(*(stack.create(way, np.float64).feed(4, 3, np.float64).run() for way in WAYS))


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(device, dtype, cell):
    stack = Stack(width=8, cell=cell).create().feed(3, 2)
    expected = stack.run()
    workspace.CreateNet(stack.net, overwrite=True)
    for blob in ("x", *stack.initial, *stack.model.params):
        workspace.FeedBlob(blob, workspace.fetch_tensor(blob).to(dtype))
    assert_all_close(stack.run(), expected, 20 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("variational", [False, True])
def test_unrolled_equals_recurrent_given_the_same_masks(device, way, variational):
    steps = 4
    looped = Stack(variational=variational).create(way, np.float64).feed(steps, 3, np.float64)
    inner, outer = workspace.get_dropout_state(looped.net)["streams"]
    expected = looped.run()

    unrolled = Stack(unroll=steps, variational=variational).create(dtype=np.float64)
    state = workspace.get_dropout_state(unrolled.net)
    *each_step, last = state["streams"]
    assert len(each_step) == (1 if variational else steps)
    for step, stream in enumerate(each_step):
        stream.update(seed=inner["seed"], offset=8 * step)
    last.update(seed=outer["seed"])
    workspace.set_dropout_state(unrolled.net, state)
    assert unrolled.model.params == looped.model.params
    assert_all_close(unrolled.run(), expected)


def step_dropout(engine="DEFAULT", recompute=False, **arguments):
    """y[t] = Dropout(x[t]) ** 2 through a step net, whose gradient needs both the mask and Dropout's output."""
    net, step = core.Net("outer"), core.Net("step")
    x, before = step.AddExternalInput("x_t", "y_before")
    dropped, mask = step.Dropout(x, ["dropped", "mask"], ratio=0.5, is_test=0, engine=engine, **arguments)
    y = step.Sum([dropped.Sqr(), before.Scale(scale=0.0)], "y_t")
    step.AddExternalOutput(y)
    outputs = recurrent.recurrent_net(
        net, step, [(x, "x")], [(before, "y0")], {before: y}, scope="rnn",
        recompute_blobs_on_backward=[dropped, mask] if recompute else None,
    )  # fmt: skip
    gradient = net.AddGradientOperators([outputs[0]])["x"]
    net.set_rand_seed(3, sequence_seed=False)
    workspace.FeedBlob("x", np.ones((3, 50, 101), np.float32))
    workspace.FeedBlob("y0", np.zeros(101, np.float32))
    workspace.CreateNet(net)

    def run():
        workspace.RunNet(net)
        y, dx = workspace.FetchBlobs([outputs[0], gradient])
        assert np.array_equal(dx, 2 * y)
        return y != 0

    return run


@pytest.mark.parametrize("recompute", [False, True])
def test_each_step_has_its_own_mask_and_backward_uses_it(device, engine, recompute):
    run = step_dropout(engine, recompute)
    masks = np.concatenate([run(), run()])
    for step, mask in enumerate(masks):
        assert_independent(mask, masks[step - 1], 0.5)
        if (device, engine) != ("cuda", "CUDNN"):
            assert np.array_equal(mask, reference_mask(mask.shape, 0.5, mask_stream.operator_seed(3, "mask"), 8 * step))


def test_a_variational_mask_lasts_for_one_run(device, engine):
    run = step_dropout(engine, variational=1)
    first, second = run(), run()
    assert (first == first[0]).all() and (second == second[0]).all()
    assert_independent(first[0], second[0], 0.5)


def test_outside_a_step_net_it_is_shared_along_the_first_axis(device, engine):
    y, mask = run_operator(
        "Dropout", [np.ones((4, 3, 7), "f")], 2, is_test=0, variational=1, engine=engine, random_seed=1
    )
    assert np.array_equal(y, 2 * mask)
    assert (mask == reference_mask((3, 7), 0.5, mask_stream.operator_seed(1, "out1")).numpy()).all()


@pytest.mark.cuda
@pytest.mark.parametrize("way", WAYS)
def test_the_cudnn_state_is_set_up_once_in_a_hundred_steps(set_ups, way):  # noqa: F811
    with core.DeviceScope(option_for("cuda")):
        stack = Stack(use_cudnn=True).create(way)
        for step in range(100):
            stack.feed(2 + step % 2, 1 + step % 7).run()
    assert stack.engines("Dropout") == {"CUDNN"}
    assert len(set_ups) == 1


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_forward_only_gives_the_same_and_keeps_no_scratch(device, way, cell):
    def scratch(stack):
        """Bytes in the tape and the inner blobs, outside the states."""
        (op,) = (op for op in workspace.spaces.current().nets[stack.net.Name()].operators if op.inner_operators)
        values = [blob.value for inner in op.inner_operators for blob in inner.output_blobs]
        assert not getattr(op.output_blobs[-1].value, "kept", None)
        return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))

    expected = Stack(ratio=0, cell=cell).create(way, np.float64).feed(150, 3, np.float64).run()
    stack = Stack(forward_only=True, cell=cell).create(way, np.float64)
    results = stack.run()
    assert_all_close(results, expected[: len(results)])
    sizes = [stack.feed(steps, 3, np.float64).run() and scratch(stack) for steps in (64, 640)]
    assert sizes[0] == sizes[1]
    with pytest.raises(core.OperatorError, match="built with forward_only"):
        stack.net.AddGradientOperators([stack.output])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("blob", "value", "message"),
    [
        ("lengths", np.array([3, 3, 3]), r'"lengths" must hold one length for each of 2 sequences, got \[3\]'),
        ("lengths", np.array([-1, 3]), 'the sequence lengths in "lengths" must be between 0 and .*, got -1'),
        ("lengths", np.array([3.0, 3.0]), "must be int32 or int64"),
        ("h1", np.ones((1, 3, 4), "f"), r'initial state "h1" must have shape .* for a batch of 2, got \[1, 3, 4\]'),
        ("c0", np.ones((2, 2, 4), "f"), r'initial state "c0" must have shape'),
        ("c0", np.ones((1, 2, 5), "f"), r'4 \* width.* "c0" torch.float32 \[1, 2, 5\]'),
        ("c0", "text", 'input "c0" must be a tensor of numbers, got bytes'),
        ("c0", np.ones((1, 2, 4), "d"), "a state is torch.float64"),
    ],
)
def test_wrong_lengths_and_states_are_named(device, way, blob, value, message):
    stack = Stack().create(way).feed(3, 2)
    workspace.FeedBlob(blob, value)
    with pytest.raises(core.OperatorError, match=message):
        stack.run()
    assert np.isfinite(stack.feed(3, 2).run()[0]).all()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_a_length_past_the_last_step_is_a_full_sequence(device, way, cell):
    stack, results = Stack(ratio=0, cell=cell).create(way).feed(3, 2), []
    for length in (3, 100_000):
        workspace.FeedBlob("lengths", np.array([length, 1], np.int32))
        results.append(stack.run())
    assert_all_close(*results, tolerance=0)


def test_a_second_sequence_and_a_blob_that_is_not_listed(device):
    model, step = model_helper.ModelHelper(), core.Net("step")
    a, b, before = step.AddExternalInput("a_t", "b_t", "before")
    after = step.Tanh(step.Add([step.Mul([a, before]), b]), "after")
    step.AddExternalOutput(after)
    outputs = recurrent.recurrent_net(model.net, step, [(a, "a"), (b, "b")], [(before, "start")], {before: after})
    random = np.random.default_rng(0)
    values = {"a": random.normal(size=(3, 2, 2)), "b": random.normal(size=(3, 2, 2)), "start": random.normal(size=2)}
    for name in values:
        NetGradientChecker.Check(model.net, outputs[:2], values, name, 1e-6, 1e-6)

    (argument,) = (each for each in model.Proto().op[0].arg if each.name == "step_net")
    argument.n.op[1].input[1] = "unlisted"
    model.Proto().op[0].engine = "LAYERWISE"
    workspace.FeedBlob("unlisted", np.full(2, 100.0))
    with pytest.warns(PerformanceWarning, match="runs a step at a time, because"):
        workspace.RunNetOnce(model.net)
    np.testing.assert_allclose(workspace.FetchBlob(outputs[0]), np.ones((3, 2, 2)))


@pytest.mark.parametrize(
    ("kind", "arguments", "expected"), [("Pow", {"exponent": 0.0}, 3), ("Scale", {"scale": 0.0}, 0)]
)
def test_an_edited_backward_net_is_honoured(kind, arguments, expected):
    stack = Stack()
    for op in stack.net.Proto().op:
        for argument in (each for each in op.arg if each.name == "backward_step_net"):
            name = str(stack.model.params[2]) + "_grad"
            argument.n.op.append(core.CreateOperator(kind, name, name, **arguments))
    stack.create().feed(3, 2).run()
    assert (workspace.FetchBlob(stack.gradients[stack.model.params[2]]) == expected).all()


def test_step_nets_as_text_clones_and_shapes():
    stack = Stack(ratio=0).create().feed(3, 2)
    expected = stack.run()
    shapes, _ = workspace.InferShapesAndTypes(
        [stack.net], {name: workspace.FetchBlob(name).shape for name in map(str, stack.net.external_inputs)}
    )
    assert shapes[str(stack.output)] == shapes["x_grad"] == [3, 2, 4]

    weight = stack.model.params[2]
    workspace.FeedBlob("renamed", workspace.FetchBlob(weight))
    workspace.FeedBlob(weight, np.zeros(1, "f"))
    stack.net = stack.net.Clone("clone", {weight: "renamed"})
    for argument in (each for op in stack.net.Proto().op for each in op.arg if each.HasField("n")):
        argument.s = str(argument.n).encode()
        argument.ClearField("n")
    workspace.CreateNet(stack.net)
    assert_all_close(stack.run(), expected)


def test_a_step_net_stored_as_text_may_have_the_old_name_for_a_device():
    step, net = core.Net("step"), core.Net("sums")
    step.Add(["row", "before"], "after")
    _, total = recurrent.recurrent_net(net, step, [("row", "x")], [("before", "start")], {"before": "after"})
    (argument,) = (each for each in net.Proto().op[0].arg if each.name == "step_net")
    argument.s = f"{argument.n}device_option {{ cuda_gpu_id: 0 }}".encode()
    argument.ClearField("n")
    workspace.FeedBlob("x", np.ones((3, 1, 2), np.float32))
    workspace.FeedBlob("start", np.zeros(2, np.float32))
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob(total).tolist() == [[[3, 3]]]


@pytest.mark.parametrize("steps", [1, 2, 3, 5])
def test_small_layers_on_the_cpu_have_the_bits_of_an_unrolled_net(steps):
    """NetGradientChecker.CompareNets allows them less than a last bit by default."""
    results = [Stack(ratio=0, unroll=unroll).create().feed(steps, 3).run()[0] for unroll in (None, steps)]
    assert np.array_equal(*results)
