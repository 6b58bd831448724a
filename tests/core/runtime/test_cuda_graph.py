"""Nets that are replayed as CUDA graphs give what they would have given anyway."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from c2dropout import brew, core, functional, gru_cell, model_helper, optimizer, rnn_cell, workspace
from c2dropout._warnings import PerformanceWarning
from c2dropout.initializers import Initializer
from tests.rnn.stacks import Stack, assert_all_close
from tests.support import assert_independent, assert_rate, option_for

ONES = np.ones(20_000, np.float32)


@pytest.fixture
def replays(monkeypatch):
    """Puts the test on the GPU, and counts the graphs that are replayed."""
    seen, real = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(1) or real(graph))
    with core.DeviceScope(option_for("cuda")):
        yield seen


def classifier(engine="DEFAULT", **sgd):
    model = model_helper.ModelHelper(name="classifier")
    table = model.create_param("table", [9, 8], Initializer("XavierFill"))
    hidden = brew.relu(model, brew.fc(model, model.Gather([table, "rows"], "x"), "fc1", 8, 32), "relu")
    hidden = brew.dropout(model, hidden, "drop", is_test=False, engine=engine)
    labels = model.FlattenToVec("label", "flat_label")
    model.AddGradientOperators(
        [model.SoftmaxWithLoss([brew.fc(model, hidden, "fc2", 32, 3), labels], ["p", "loss"])[1]]
    )
    optimizer.build_sgd(model, 0.5, policy="exp", gamma=0.9, max_gradient_norm=0.5, **sgd)
    for net in (model.net, model.param_init_net):
        net.set_rand_seed(1, sequence_seed=False)
    return model


def train(model, batches, feed=workspace.FeedBlob, **options):
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, True, ["rows", "label"], **options)
    random, results = torch.Generator().manual_seed(0), []
    for batch in batches:
        feed("rows", torch.randint(9, [batch], generator=random).cuda())
        feed("label", torch.randint(3, [batch, 1], generator=random).cuda())
        workspace.RunNet(model.net)
        results += workspace.FetchBlobs(["loss", "_drop_mask", "optimizer_iteration", *model.params])
    return results


def dropout_net(inputs=("x",), **arguments):
    net = core.Net("net")
    y, _ = net.Dropout(list(inputs), ["y", "mask"], is_test=0, **arguments)
    net.AddGradientOperators([y])
    workspace.FeedBlob("x", ONES)
    workspace.CreateNet(net, input_blobs=inputs, cuda_graph=True)
    return net


def masks(net, count):
    results = np.array([workspace.RunNet(net) and workspace.FetchBlobs(["y", "x_grad"]) for _ in range(count)])
    assert np.array_equal(results[:, 0], results[:, 1])
    return results[:, 0] != 0


@pytest.mark.cuda
@pytest.mark.parametrize("feed", [workspace.FeedBlob, workspace.feed_tensor])
def test_training_with_new_batches_and_shapes(replays, engine, feed):
    model, batches = classifier(engine, allow_lr_injection=True), [4, 4, 4, 4, 7, 4, 4, 4]
    assert_all_close(train(model, batches, feed, cuda_graph=True), train(model, batches), 1e-5)
    assert len(replays) == 5


@pytest.mark.cuda
@pytest.mark.parametrize("way", ["LAYERWISE", "STEPWISE"])
@pytest.mark.parametrize("options", [{}, {"width": 8, "variational": True, "state_dropout_ratio": 0.25}])
def test_recurrent_nets_that_carry_their_state_on(replays, way, options):
    stack, results = Stack(**options), {True: [], False: []}
    for last, initial in zip(stack.states[1::2], stack.initial, strict=True):
        stack.net.Copy(last, initial)
    for cuda_graph, found in results.items():
        stack.create(way, cuda_graph=cuda_graph).feed(3, 2)
        for lengths in ([3, 3], [3, 1], [0, 2], [3, 3]):
            workspace.FeedBlob("lengths", np.array(lengths, np.int32))
            found += stack.run()  # noqa: PLW2901
    assert_all_close(*results.values(), 1e-5)
    assert len(replays) == 3


def attending(model, x, lengths, start):
    return rnn_cell.LSTMWithAttention(model, x, lengths, start, start, start, 4, x, lengths, 4, 4, "attending")[0]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "build",
    [
        lambda model, x, lengths, start: gru_cell.GRU(model, x, lengths, [start], 4, 4, "gru")[0],
        lambda model, x, lengths, start: rnn_cell.BasicRNN(
            model, x, lengths, [start], 4, 4, "basic", activation="tanh"
        )[0],
        lambda model, x, lengths, start: rnn_cell.LSTM(
            model, x, lengths, [start] * 2, 4, 4, "lstm", static_rnn_unroll_size=3
        )[0],
        attending,
    ],
    ids=["gru", "basic", "unrolled", "attention"],
)
def test_every_kind_of_cell(replays, build):
    model, results = model_helper.ModelHelper(), {True: [], False: []}
    output = build(model, *model.net.AddExternalInput("x", "lengths", "start"))
    wanted = [output, model.AddGradientOperators([output])["x"]]
    workspace.RunNetOnce(model.param_init_net)
    workspace.FeedBlob("start", np.ones((1, 2, 4), np.float32))
    for cuda_graph, found in results.items():
        workspace.CreateNet(model.net, True, ["x", "lengths"], cuda_graph=cuda_graph)
        for step in range(1, 4):
            workspace.FeedBlob("x", np.random.default_rng(step).random((3, 2, 4), np.float32))
            workspace.FeedBlob("lengths", np.array([3, step], np.int32))
            workspace.RunNet(model.net)
            found.extend(workspace.FetchBlobs(wanted))
    assert_all_close(*results.values(), 1e-5)
    assert len(replays) == 2


@pytest.mark.cuda
def test_graphs_outlive_each_other_and_recapturing_takes_no_more_memory(replays):
    first, second = (Stack(width=64, ratio=0).create(cuda_graph=True).feed(4, 8) for _ in range(2))
    expected = [[stack.run() for _ in range(2)][-1] for stack in (first, second)][-1]
    reserved = []
    for batch in (3, 5) * 6:
        first.feed(4, batch)
        workspace.RunNet(first.net, 2)
        reserved.append(torch.cuda.memory_reserved())
    assert max(reserved[6:]) <= max(reserved[:6])
    assert_all_close(second.feed(4, 8).run(), expected, 1e-5)
    assert len(replays) == 15


@pytest.mark.cuda
def test_an_input_that_is_fed_back_to_its_own_blob_stays_shared(replays):
    net = dropout_net(ratio=0)
    workspace.RunNet(net, 2)
    workspace.feed_tensor("x", x := workspace.fetch_tensor("x"))
    x += 1
    workspace.RunNet(net)
    assert (workspace.FetchBlob("y") == 2).all()


@pytest.mark.cuda
def test_replays_draw_fresh_masks_that_follow_the_seed_and_the_saved_state(replays, engine):
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(masks(net := dropout_net(engine=engine), 4))
    assert np.array_equal(runs[0], runs[1])
    assert_independent(runs[0], runs[2], 0.5)
    assert_independent(runs[0][2], runs[0][3], 0.5)
    state = workspace.get_dropout_state(net)
    expected = masks(net, 2)
    workspace.set_dropout_state(net, state)
    assert np.array_equal(masks(net, 2), expected)
    assert len(replays) == 13


@pytest.mark.cuda
def test_a_new_value_on_the_cpu_is_noticed(replays):
    net = dropout_net(["x", "ratio"])
    for ratio in (0.5, 0.75):
        workspace.FeedBlob("ratio", np.float32(ratio), option_for("cpu"))
        assert_rate(~masks(net, 3), ratio)
    assert len(replays) == 4


@pytest.mark.cuda
def test_fed_tensors_are_read_afresh_and_never_written(replays):
    net = core.Net("net")
    net.Scale(net.Add(["x", "total"], "total"), "y", scale=2.0)
    x = torch.ones(3, 2, device="cuda").t()
    workspace.feed_tensor("x", x)
    workspace.FeedBlob("total", np.zeros((2, 3), np.float32))
    workspace.CreateNet(net, cuda_graph=True)
    workspace.RunNet(net, 3)
    x.fill_(10)
    workspace.feed_tensor("kept", workspace.fetch_tensor("y"))
    start = torch.full((2, 3), 100.0, device="cuda")
    workspace.feed_tensor("total", start)
    workspace.FeedBlob("y", np.zeros(1))
    workspace.RunNet(net, 2)
    assert [workspace.FetchBlob(name).flat[0] for name in ("total", "y", "kept")] == [120, 240, 6]
    assert (start == 100).all()
    assert len(replays) == 4


@pytest.mark.cuda
def test_bad_indices_are_caught_before_a_replay(replays):
    model = classifier()
    before = train(model, [4] * 3, cuda_graph=True)[-len(model.params) :]
    workspace.FeedBlob("label", np.array([[0], [1], [2], [3]]))
    with pytest.raises(core.OperatorError, match=r"SoftmaxWithLoss .*labels must be between 0 and 2, got 3"):
        workspace.RunNet(model.net)
    assert_all_close(workspace.FetchBlobs(model.params), before, 0)
    assert len(replays) == 2


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.CopyGPUToCPU("loss"), "CopyGPUToCPU .* waits for the GPU"),
        (lambda model: model.CopyGPUToCPU("loss").Sqr(device_option=option_for("cpu")), "Sqr .* runs on the CPU"),
        (
            lambda model: model.Gather(["table", model.Cast("p", to=core.DataType.INT32)]),
            "come from the net's own results",
        ),
    ],
)
def test_a_net_that_cannot_be_captured_says_why_and_runs_as_usual(replays, engine, change, reason):
    model = classifier(engine)
    change(model)
    with pytest.warns(PerformanceWarning, match=f"cannot be a CUDA graph, and runs as usual: .*{reason}"):
        results = train(model, [4] * 4, cuda_graph=True)
    assert_all_close(results, train(model, [4] * 4), 1e-5)
    assert not replays
    assert torch.rand(3, device="cuda").isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize(
    "wait",
    [
        torch.Tensor.cpu,
        torch.nonzero,
        torch.unique,
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: torch.ones(3).cuda(),
        lambda x: torch.linalg.inv(x[:1].view(1, 1)),
        lambda x: torch.cuda.current_stream().synchronize(),
        lambda x: torch.cuda.synchronize(),
    ],
)
def test_a_failed_capture_changes_no_result_and_spoils_no_later_one(replays, scratch_registry, engine, wait):
    @core.register_operator("Waiting", inputs=1, outputs=1)
    def waiting(op):
        return lambda x: (wait(x), op.outputs[0].copy(x))

    def results(seed, **options):
        torch.manual_seed(0)
        net = core.Net("net")
        h, _ = net.Dropout("x", ["h", "mask"], is_test=0, engine=engine, random_seed=1)
        net.Add([net.Waiting(net.Add([h, net.GaussianFill(h, "noise", random_seed=seed)], "sum"), "x1"), h], "y")
        workspace.FeedBlob("x", ONES)
        workspace.CreateNet(net, **options)
        return [workspace.RunNet(net) and workspace.FetchBlob("y") for _ in range(4)]

    for seed in (None, 3):
        with pytest.warns(PerformanceWarning, match="runs as usual: .*(wait|capturing)"):
            assert np.array_equal(results(seed, cuda_graph=True), results(seed))
    assert not replays
    assert_rate(masks(dropout_net(), 3), 0.5)
    assert replays


@pytest.mark.cuda
def test_other_threads_may_use_the_gpu_during_a_capture(replays, scratch_registry):
    def load():
        workspace.FeedBlob("batch", ONES, option_for("cuda"))
        dropped = functional.dropout(torch.from_numpy(workspace.FetchBlob("batch")).cuda())
        return dropped.unique().tolist()

    @core.register_operator("Pausing", inputs=1, outputs=1)
    def pausing(op):
        def run(x):
            if torch.cuda.is_current_stream_capturing():
                loaded.append(pool.submit(load).result())
            op.outputs[0].copy(x)

        return run

    net, loaded = core.Net("net"), []
    net.Pausing("x", "y")
    workspace.FeedBlob("x", ONES)
    workspace.CreateNet(net, cuda_graph=True)
    with ThreadPoolExecutor(1) as pool:
        workspace.RunNet(net, 3)
    assert (loaded, len(replays)) == ([[0, 2]], 2)


@pytest.mark.cuda
def test_shapes_that_never_settle_get_a_warning(replays):
    with pytest.warns(PerformanceWarning, match="gains nothing from cuda_graph"):
        train(classifier(), range(1, 13), cuda_graph=True)


def test_a_net_on_the_cpu_says_so():
    with pytest.warns(PerformanceWarning, match="runs as usual: it runs on 0 GPUs"):
        net = dropout_net()
    assert_rate(masks(net, 3), 0.5)
