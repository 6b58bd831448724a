"""A run that takes kept steps equals one that prepares every operator afresh, and does nothing but the arithmetic."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from c2dropout import brew, core, model_helper, optimizer, workspace
from c2dropout.compat import memonger
from c2dropout.core.runtime.prepared import Prepared, prepared
from tests.core.passes.test_memory import PASSES, LongerNet, changing_feeds, names
from tests.core.runtime.auditing import Calls
from tests.operators.stride_cases import CASES
from tests.rnn.stacks import Stack, assert_all_close
from tests.support import option_for

pytestmark = pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning")


@pytest.fixture
def prepared_anew(monkeypatch):
    """A list that grows whenever an operator prepares its steps."""
    found, original = [], Prepared.steps_for
    monkeypatch.setattr(Prepared, "steps_for", lambda *arguments: found.append(1) or original(*arguments))
    return found


def perceptron(batch=16, build=lambda model: optimizer.build_sgd(model, 0.01, momentum=0.9)):
    model, blob = model_helper.ModelHelper(name="perceptron"), "x"
    for layer in range(2):
        blob = brew.relu(model, brew.fc(model, blob, f"fc{layer}", 8, 8), f"relu{layer}")
        blob = brew.dropout(model, blob, f"drop{layer}", ratio=0.3, is_test=False, use_cudnn=False)
    model.AddGradientOperators([model.net.SoftmaxWithLoss([blob, "label"], ["prob", "loss"])[1]])
    build(model)
    feed(batch)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    return model.net


def feed(batch):
    workspace.FeedBlob("x", torch.randn(batch, 8))
    workspace.FeedBlob("label", np.zeros(batch, np.int32))


def copied(name, tensor):
    workspace.FeedBlob(name, tensor)


def shared(name, tensor):
    workspace.feed_tensor(name, tensor.clone())


def spread(name, tensor):
    workspace.feed_tensor(name, tensor.repeat_interleave(2, -1)[..., ::2])


def written_over(name, tensor):
    """As a user does who keeps one tensor, and changes its values."""
    held = workspace.fetch_tensor(name) if workspace.HasBlob(name) else None
    fits = held is not None and (held.shape, held.dtype) == (tensor.shape, tensor.dtype)
    held.copy_(tensor) if fits else shared(name, tensor)


def history(net, seed, ways, device):
    """Every blob after each run. Each set of shapes gets three runs, with new values."""
    workspace.ResetWorkspace()
    torch.manual_seed(0)
    found, ways = [], iter(ways * 4)
    for fed in changing_feeds(seed):
        fed["rows"] = np.arange(len(fed["rows"]))  # A GPU adds up repeated rows in any order.
        for repeat in range(3):
            put = next(ways)
            for name, value in fed.items():
                if not repeat or name in ("x", "rows"):
                    put(name, torch.from_numpy(np.roll(value, repeat)).to(device))
            try:
                if not found:
                    workspace.CreateNet(net)
                with torch.inference_mode(len(found) % 5 == 1):
                    workspace.RunNet(net)
            except core.OperatorError as error:
                assert "would run only once" not in str(error)
                return [*found, str(error)]
            found.append({name: workspace.FetchBlob(name) for name in names(net)})
    return found


@settings(max_examples=settings().max_examples * 4)
@given(
    seed=st.integers(0, 2**32),
    more=st.sampled_from([(), (), ("alias",), ("python", "change")]),
    ways=st.lists(st.sampled_from([copied, copied, shared, spread, written_over]), min_size=3, max_size=3),
    shares=st.booleans(),
)
def test_kept_steps_equal_new_ones(device, seed, more, ways, shares):
    made = LongerNet(seed, more)
    with contextlib.suppress(core.OperatorError):  # If it overwrites what a gradient needs, the forward pass will do.
        made.net.AddGradientOperators([made.names[-1]])
    net = memonger.optimize_inference_fast(made.net.Proto(), []) if shares else made.net.Proto()
    found = history(net, seed, ways, device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Prepared, "keep", lambda *_: None)
        np.testing.assert_equal(found, history(net, seed, ways, device))


@pytest.mark.parametrize("name", CASES)
def test_every_operator_gives_the_same_from_kept_steps(device, monkeypatch, tmp_path, name):
    """Its steps are prepared while its floating-point inputs hold other values."""

    def call(self, *inputs):
        floats = [x for x in inputs if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel() > 1]
        floats = [x for x in floats if x.is_contiguous() and not x.is_meta] if all(map(is_plain, inputs)) else []
        saved = [x.clone() for x in floats]
        for x in floats:
            x.fill_(torch.nan)
        steps = self.steps_for(inputs)
        for x, values in zip(floats, saved, strict=True):
            x.copy_(values)
        for each in steps:
            each()
        return steps

    def is_plain(x):
        return not isinstance(x, torch.Tensor) or x.is_contiguous()

    def blobs(folder):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        workspace.ResetWorkspace(".")
        torch.manual_seed(0)
        CASES[name]()
        values = [blob.value for blob in workspace.spaces.current().blobs.values()]
        return [each.cpu() for each in values if isinstance(each, torch.Tensor)]

    expected = blobs("usual")
    monkeypatch.setattr(Prepared, "__call__", call)
    torch.testing.assert_close(blobs("prepared"), expected, equal_nan=True, rtol=1e-3, atol=1e-3)


def test_the_audit_finds_work_outside_the_steps(scratch_registry):
    faults = {"Computes": lambda x: x * 2, "Reads": lambda x: x[0].item(), "Writes": lambda x: x.zero_()}
    faults["Copies"] = lambda x: x.view(2, 2).t().reshape(4)
    workspace.FeedBlob("x", np.ones(4))
    for name, fault in faults.items():
        core.register_operator(name, inputs=1, outputs=1)(lambda op, f=fault: prepared(lambda x: [f(x)][:0]))
        with pytest.raises(core.OperatorError, match="would run only once"):
            workspace.RunOperatorOnce(core.CreateOperator(name, "x", "y"))


@pytest.mark.parametrize("build", [optimizer.build_sgd, optimizer.build_adam, optimizer.build_adagrad])
def test_a_steady_run_prepares_nothing(device, prepared_anew, build):
    net = perceptron(build=lambda model: build(model, 0.01))
    workspace.RunNet(net, 2)
    prepared_anew.clear()
    feed(16)
    with Calls() as calls:
        workspace.RunNet(net)
    assert not prepared_anew and calls.working and not {"view", "t", "reshape", "empty"} & set(calls.idle)
    feed(5)
    workspace.RunNet(net)
    assert prepared_anew and workspace.FetchBlob("_drop1_mask").shape == (5, 8)


@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_a_step_net_is_prepared_once_for_all_its_steps(device, prepared_anew, cell):
    stack, counts = Stack(cell=cell, state_dropout_ratio=0.5).create("STEPWISE"), []
    for steps, batch in ((3, 2), (30, 3), (3, 4)):
        prepared_anew.clear()
        stack.feed(steps, batch).run()
        counts.append(len(prepared_anew))
    assert counts[1] == counts[2] > 0


def test_errors_of_a_steady_run_name_the_operator(device):
    net = perceptron()
    workspace.RunNet(net, 3)
    workspace.FeedBlob("label", np.full(16, 8, np.int32))
    with pytest.raises(core.OperatorError, match=r"SoftmaxWithLoss \(operator 6 of .* between 0 and 7, got 8"):
        workspace.RunNet(net)
    feed(16)
    assert workspace.RunNet(net)


def test_values_that_decide_shapes_are_read_at_every_run(device):
    net = core.Net("reshaping")
    net.Relu(net.Reshape(["x", "shape"], ["y", "old"])[0], "z")
    net.Dropout(["x", "ratio"], ["dropped", "mask"], is_test=0)
    workspace.FeedBlob("x", np.ones(12, np.float32))
    workspace.CreateNet(net, input_blobs=["shape", "ratio"])
    for shape, ratio in (((3, 4), 0), ((3, 4), 1), ((4, 3), 1), ((2, 6), 0)):
        workspace.FeedBlob("shape", np.array(shape))
        workspace.FeedBlob("ratio", np.float32(ratio))
        workspace.RunNet(net, 2)
        assert workspace.FetchBlob("z").shape == shape and (workspace.FetchBlob("dropped") == 1 - ratio).all()


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_users_operator_runs_every_time_and_may_resize_its_output(scratch_registry):
    @core.register_operator("Positive", inputs=1, outputs=1)
    def positive(op):
        return lambda x: torch.masked_select(x, x > 0, out=op.outputs[0].like(x))

    net = core.Net("selecting")
    net.Scale(net.Positive("x").FlattenToVec(), "y", scale=2.0)
    workspace.CreateNet(net, input_blobs=["x"])
    for x in ([1, 2, 3], [4, 5, 6], [1, -2, 3], [-1, -2, 3], [1, 2, 3]):
        workspace.FeedBlob("x", np.array(x, np.float32))
        workspace.RunNet(net)
        assert workspace.FetchBlob("y").tolist() == [2 * each for each in x if each > 0]


def test_nothing_writes_into_memory_that_a_users_operator_has_shared(scratch_registry):
    core.register_operator("Head", inputs=1, outputs=1)(lambda op: lambda x: op.outputs[0].share(x[:2]))
    net = core.Net("sharing")
    net.Head(net.Copy("x", "copy"), "head")
    net.Negative("copy", "copy")
    workspace.FeedBlob("x", np.ones(4, np.float32))
    workspace.CreateNet(net)
    workspace.RunNet(net, 3)
    assert workspace.FetchBlob("head").tolist() == [1, 1]


def test_kept_steps_let_go_of_memory_that_their_blobs_have_left(device):
    workspace.RunNet(perceptron(), 2)
    old = weakref.ref(workspace.spaces.current().blobs["relu0"].value)
    gc.disable()
    try:
        workspace.FeedBlob("relu0", np.zeros(1, np.float32))
        assert old() is None
    finally:
        gc.enable()


@pytest.mark.cuda
@pytest.mark.parametrize("memory_pass", ["none", "activations", "release"])
@pytest.mark.parametrize("way", ["LAYERWISE", "STEPWISE"])
@pytest.mark.parametrize("cell", ["gru", "linear_gru", "tanh"])
def test_a_cuda_graph_keeps_the_memory_that_its_steps_used(recwarn, memory_pass, way, cell):
    """Between replays another net takes over the blobs, and other work takes whatever memory is free."""
    found = []
    for graphed in (False, True):
        workspace.ResetWorkspace()
        with core.DeviceScope(option_for("cuda")):
            stack = Stack(cell=cell, width=8, state_dropout_ratio=0.25).create(way)
            wanted = [str(stack.gradients[blob]) for blob in ("x", *stack.model.params)]
            net = PASSES.get(memory_pass, lambda net, kept: net)(stack.net.Clone("graphed").Proto(), wanted)
            workspace.CreateNet(net, cuda_graph=graphed)
            found.append([])
            for run in range(5):
                stack.feed(5, 3, seed=run)
                workspace.RunNet(net)
                found[-1] += workspace.FetchBlobs(wanted)
                if run == 2:
                    stack.feed(2, 4).run()
                litter = [torch.full([size], torch.nan, device="cuda") for size in (1, 24, 200, 400) * 50]
                del litter
    assert_all_close(*found, 1e-5)
    assert not [each for each in recwarn if "graph" in str(each.message)]
