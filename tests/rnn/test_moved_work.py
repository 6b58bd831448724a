"""Work that leaves a step net's loop, before it or after it, changes no result."""

import collections
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from c2dropout import core, model_helper, recurrent, rnn_cell, workspace
from c2dropout.attention import AttentionType
from c2dropout.compat import memonger
from c2dropout.core.runtime.executor import with_inner_operators
from c2dropout.proto import caffe2_pb2
from c2dropout.workspace.nets import created_net
from tests.rnn.stacks import Stack
from tests.rnn.test_cells import BATCH, STEPS, WIDTH, apply_cell, check_gradient, lstm, values

SIZE = 3  # Steps, batch and width alike, so that a mix-up of axes gives wrong numbers and not an error.
SHARED = {"w": (SIZE, SIZE), "v": (SIZE, SIZE), "b": (SIZE,), "table": (5, SIZE), "memory": (SIZE, SIZE, SIZE)}
UNARY = {"Tanh": torch.tanh, "Sigmoid": torch.sigmoid, "Copy": torch.clone, "Negative": torch.neg}


class RandomStep:
    """`steps` repeat the net in torch. Rows have shape [1, batch, width], and matrices are the same at every step."""

    def __init__(self, seed):
        self.draws, self.net, self.steps = random.Random(seed), core.Net("step"), []
        self.rows, self.matrices = ["before", "x_t"], ["w", "v"]
        self.net.AddExternalInput("before", "x_t", "ids_t")
        kinds = [self.unary, self.binary, self.layer, self.layer, self.matrix, self.product, self.attend, self.look_up]
        for _ in range(self.draws.randint(2, 10)):
            self.draws.choice(kinds)()
        self.add("Sum", [self.rows[-1], self.draws.choice(self.rows), "before"], "total", lambda *x: sum(x))
        self.add("Tanh", ["total"], "after", torch.tanh)

    def add(self, kind, inputs, outputs, function, **arguments):
        getattr(self.net, kind)(inputs, outputs, **arguments)
        self.steps.append((function, inputs, outputs if isinstance(outputs, str) else outputs[0]))
        return self.steps[-1][2]

    def place(self, among, inputs=(), in_place=False):
        """A new name, or now and then one that is in use."""
        used = [name for name in among[2:] if in_place or name not in inputs]
        among.append(self.draws.choice(used) if used and self.draws.random() < 0.25 else f"b{len(self.steps)}")
        return among[-1]

    def row(self):
        return self.rows[-1] if self.draws.random() < 0.5 else self.draws.choice(self.rows)

    def unary(self):
        kind, inputs = self.draws.choice(list(UNARY)), [self.row()]
        self.add(kind, inputs, self.place(self.rows, inputs, True), UNARY[kind])

    def binary(self):
        kind, function = self.draws.choice([("Sum", torch.add), ("Mul", torch.mul), ("Add", torch.add)])
        inputs = [self.row(), self.row() if kind == "Sum" or self.draws.random() < 0.7 else "b"]
        self.add(kind, inputs, self.place(self.rows, inputs, kind == "Sum"), function)

    def layer(self):
        inputs = [self.row(), self.draws.choice(self.matrices), "b"]
        self.add("FC", inputs, self.place(self.rows, inputs), F.linear, axis=self.draws.choice([2, 2, -1]))

    def matrix(self):
        kind, function = self.draws.choice([("Transpose", torch.t), ("Tanh", torch.tanh)])
        inputs = [self.draws.choice(self.matrices)]
        self.add(kind, inputs, self.place(self.matrices, inputs, kind == "Tanh"), function)

    def product(self):
        turns, inputs = self.draws.random() < 0.5, [self.row(), self.draws.choice(self.matrices)]
        flat = self.add(
            "MatMul", inputs, f"b{len(self.steps)}", lambda x, w: x[0] @ (w.T if turns else w), axis_a=2, trans_b=turns
        )
        self.add("ExpandDims", [flat], flat, lambda x: x[None], dims=[0])
        self.rows.append(flat)

    def attend(self):
        column = self.add(
            "Transpose", [self.row()], f"b{len(self.steps)}", lambda x: x.permute(1, 2, 0), axes=[1, 2, 0]
        )
        turns, name = self.draws.random() < 0.5, f"b{len(self.steps)}"
        self.add("BatchMatMul", ["memory", column], name, lambda m, x: (m.mT if turns else m) @ x, trans_a=turns)
        self.add("Reshape", [name], [name, f"{name}_shape"], lambda x: x.reshape(1, -1, SIZE), shape=[1, -1, SIZE])
        self.rows.append(name)

    def look_up(self):
        self.add("Gather", ["table", "ids_t"], self.place(self.rows), lambda table, ids: table[ids.long()])

    def expected(self, fed):
        leaves = {name: torch.tensor(value, requires_grad=value.dtype.kind == "f") for name, value in fed.items()}
        states = [leaves["start"]]
        for t in range(len(fed["x"])):
            blobs = leaves | {"before": states[-1], "x_t": leaves["x"][t : t + 1], "ids_t": leaves["ids"][t : t + 1]}
            for function, inputs, output in self.steps:
                blobs[output] = function(*(blobs[name] for name in inputs))
            states.append(blobs["after"])
        output = torch.cat(states)[1:]
        output.square().sum().backward()
        slopes = {name: np.zeros(x.shape) if x.grad is None else x.grad.numpy() for name, x in leaves.items()}
        return output.detach().numpy(), slopes


@settings(max_examples=settings().max_examples * 8)
@given(seed=st.integers(0, 2**32), shapes=st.lists(st.integers(0, 4), min_size=3, max_size=3))
def test_random_step_nets_equal_autograd(device, seed, shapes):
    workspace.ResetWorkspace()
    step, net, draws = RandomStep(seed), core.Net("loop"), np.random.default_rng(seed)
    try:
        sequences = [("x_t", "x"), ("ids_t", "ids")]
        output, _ = recurrent.recurrent_net(net, step.net, sequences, [("before", "start")], {"before": "after"})
    except (core.OperatorError, ValueError):
        assume(False)  # It overwrites a blob that a gradient needs.
    net.Proto().op[-1].engine = "STEPWISE"
    gradients = net.AddGradientOperators([net.Sqr(output)])
    workspace.CreateNet(net, input_blobs=[*SHARED, "x", "ids", "start"])
    for steps in shapes:
        sizes = SHARED | {"x": (steps, SIZE, SIZE), "start": (1, SIZE, SIZE)}
        fed = {name: draws.normal(size=shape) / 2 for name, shape in sizes.items()}
        fed["ids"] = draws.integers(5, size=(steps, SIZE))
        for name, value in fed.items():
            workspace.FeedBlob(name, value)
        workspace.RunNet(net)
        expected, slopes = step.expected(fed)
        np.testing.assert_allclose(workspace.FetchBlob(output), expected, atol=1e-9)
        for name in sizes:
            found = workspace.FetchBlob(gradients[name]) if name in gradients else 0
            np.testing.assert_allclose(found, slopes[name], atol=1e-9, err_msg=name)


@pytest.fixture
def runs(monkeypatch):
    """How often the operators inside a RecurrentNetwork have run, by type and by first output."""
    counts, original = collections.Counter(), core.Operator.run

    def run(op):
        counts.update([op.definition.type, *op.definition.output[:1]] if op.clock else [])
        original(op)

    monkeypatch.setattr(core.Operator, "run", run)
    return counts


def test_what_needs_no_state_runs_once(runs, scratch_registry):
    core.register_operator("Noise", inputs=1, outputs=1)(lambda op: lambda x: op.outputs[0].set(torch.rand_like(x)))
    net, step = core.Net("loop"), core.Net("step")
    turned = step.Transpose("w", "turned")
    given = step.Relu(step.FC([step.Gather(["w", "ids_t"], "found"), turned, "b"], "projected", axis=2), "given")
    drawn = step.Sum(
        [step.Noise("b", "own"), step.UniformFill("b", "filled"), step.Dropout("b", ["dropped", "mask"], is_test=0)[0]]
    )
    step.Add([step.Sum([step.FC(["before", turned, "b"], "fed", axis=2), given]), drawn], "after")
    recurrent.recurrent_net(net, step, [("ids_t", "ids")], [("before", "b")], {"before": "after"}, forward_only=True)
    for name, value in dict(w=values(3, 3), b=values(3), ids=np.ones((5, 2), np.int32)).items():
        workspace.FeedBlob(name, value)
    workspace.RunNetOnce(net)
    assert [runs[name] for name in ("turned", "found", "projected", "given")] == [1] * 4
    assert [runs[name] for name in ("own", "filled", "dropped", "fed")] == [5] * 4


@pytest.mark.parametrize("kind", AttentionType)
def test_an_attention_decoder_has_no_weight_gradient_in_its_loop(device, runs, kind):
    workspace.FeedBlob("memory", values(WIDTH, BATCH, WIDTH, seed=5))
    cell = rnn_cell.AttentionCell(WIDTH, "memory", None, lstm(name="lstm"), WIDTH, kind, None, False, name="a")
    model, output, _ = apply_cell(cell)
    for name in ("memory", *model.params):
        check_gradient(model, output, name)
    runs.clear()
    model.AddGradientOperators([output])
    workspace.RunNetOnce(model.net)
    products = 2 if kind is AttentionType.Dot else 1
    assert not runs["FCGradient"] and runs["_FCInputGradient"] and runs["BatchMatMul"] == 2 * products * STEPS


def test_a_blob_whose_shape_changes_from_step_to_step(device):
    """Step t projects t + 1 rows of a table, and adds them up."""
    net, step = core.Net("loop"), core.Net("step")
    step.AddExternalInput("timestep", "x_t", "before")
    count = step.StopGradient(step.Add([step.CopyFromCPUInput("timestep"), "one"]))
    rows = step.FC([step.Slice(["table", step.StopGradient("zero"), count]), "w", "b"])
    step.Tanh(step.Add([step.Sum(["x_t", "before"]), step.ReduceFrontSum(rows)]), "after")
    output, _ = recurrent.recurrent_net(net, step, [("x_t", "x")], [("before", "b")], {"before": "after"}, "timestep")
    fed = dict(x=values(4, 2, 3), table=values(4, 3, seed=1), w=values(3, 3, seed=2), b=values(3, seed=3))
    for name, value in {**fed, "one": np.ones(1, np.int32), "zero": np.zeros(1, np.int32)}.items():
        workspace.FeedBlob(name, value)
    model = model_helper.ModelHelper()
    model.net = net
    for name in fed:
        check_gradient(model, output, name)


def plain_loop(first=lambda step: "x_t", fed=lambda step: "before", activation="Tanh", engine="", **options):
    """A plain layer, after whatever `first` does to its input and `fed` to its state."""
    net, step = core.Net("loop"), core.Net("step")
    step.AddExternalInput("x_t", "before")
    total = step.Sum([step.FC([fed(step), "w", "b"], axis=2, engine=engine), first(step)])
    getattr(step, activation)(total, "after")
    output, _ = recurrent.recurrent_net(net, step, [("x_t", "x")], [("before", "h")], {"before": "after"}, **options)
    for name, value in dict(x=values(5, 2, 3), w=values(3, 3), b=values(3), h=values(3)).items():
        workspace.FeedBlob(name, value)
    return net, output


def way_of(net):
    return next(use.engine for use in workspace.engines_used(net) if use.operator == "RecurrentNetwork")


@pytest.mark.parametrize("kind", ["FC", "FCGradient", "Sum", "Tanh", "TanhGradient"])
@pytest.mark.parametrize("is_preferred", [False, True])
def test_a_users_engine_runs_at_every_step(scratch_registry, kind, is_preferred):
    calls, usual = [], core.registry.entry(kind).engines["cpu", "DEFAULT"]

    @core.register_engine(kind, "MINE")
    def counting(op):
        run = usual(op)
        return lambda *inputs: (calls.append(1), run(*inputs))

    core.SetOpEnginePref(kind, {caffe2_pb2.CPU: ["MINE"] * is_preferred})
    net, output = plain_loop(engine="MINE")
    net.AddGradientOperators([output])
    workspace.CreateNet(net)
    workspace.RunNet(net)
    is_chosen = is_preferred or kind.startswith("FC")
    assert len(calls) >= 5 * is_chosen and way_of(net) == ("STEPWISE" if is_chosen else "LAYERWISE")


@pytest.mark.parametrize("activation", ["Tanh", "Sigmoid"])
def test_autocast_changes_no_gradient(device, activation):
    net, output = plain_loop(activation=activation)
    gradient = net.AddGradientOperators([output])["w"]
    workspace.RunNetOnce(net)
    expected = workspace.fetch_tensor(gradient).clone()
    with torch.autocast(device, torch.bfloat16):
        workspace.RunNetOnce(net)
    torch.testing.assert_close(workspace.fetch_tensor(gradient), expected)


def test_masks_keep_the_order_that_a_step_at_a_time_gives_them():
    def dropping(name):
        return lambda step: step.Dropout(name, [f"{name}_dropped", f"{name}_mask"], is_test=0)[0]

    net, _ = plain_loop(dropping("x_t"), dropping("before"))
    workspace.CreateNet(net)
    assert [each["mask"] for each in workspace.get_dropout_state(net)["streams"]] == ["before_mask", "x_t_mask"]


def test_a_plain_layer_of_integers():
    net, output = plain_loop(activation="Relu", forward_only=True)
    for name, shape in dict(x=(2, 2, 3), w=(3, 3), b=3, h=3).items():
        workspace.FeedBlob(name, np.ones(shape, np.int64))
    workspace.CreateNet(net)
    workspace.RunNet(net)
    assert workspace.FetchBlob(output)[:, 0, 0].tolist() == [5, 17] and way_of(net) == "LAYERWISE"


def inner_bytes(net):
    blobs = {blob for op in with_inner_operators(created_net(net).operators) if op.clock for blob in op.input_blobs}
    return sum(blob.value.untyped_storage().nbytes() for blob in blobs if isinstance(blob.value, torch.Tensor))


def test_hoisted_work_takes_some_steps_at_a_time(device):
    def first(step):
        return step.FC([step.Relu(step.FC(["x_t", "w", "b"], axis=2)), "w", "b"], axis=2)

    net, output = plain_loop(first, activation="Sigmoid", forward_only=True)
    workspace.CreateNet(net)
    sizes, (w, b) = [], map(torch.from_numpy, (values(3, 3), values(3)))
    for steps in (70, 262):
        workspace.FeedBlob("x", x := values(steps, 2, 3))
        workspace.RunNet(net)
        sizes.append(inner_bytes(net))
    states = [b]
    for row in F.linear(F.linear(torch.from_numpy(x), w, b).relu(), w, b):
        states.append((F.linear(states[-1], w, b) + row).sigmoid())
    np.testing.assert_allclose(workspace.FetchBlob(output), torch.stack(states[1:]), atol=1e-5)
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("way", ["LAYERWISE", "STEPWISE"])
def test_freeing_a_recurrent_nets_blobs_frees_its_inner_ones(device, way):
    stack, sizes = Stack(cell="gru").create(way), []
    wanted = [str(stack.gradients[blob]) for blob in stack.model.params]
    workspace.CreateNet(net := memonger.release_blobs_when_used(stack.net.Clone("freeing").Proto(), wanted))
    for steps in (3, 30):
        stack.feed(steps, 2).run()
        expected = workspace.FetchBlobs(wanted)
        workspace.RunNet(net)
        sizes.append(inner_bytes(net))
        np.testing.assert_equal(workspace.FetchBlobs(wanted), expected)
    assert sizes[1] == sizes[0]
