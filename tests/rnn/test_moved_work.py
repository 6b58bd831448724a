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
