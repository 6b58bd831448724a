"""recurrent_net, on step nets whose gradients are awkward to link."""

import re

import numpy as np
import pytest

from c2dropout import core, recurrent, workspace
from c2dropout.testing.gradient_checker import NetGradientChecker
from tests.rnn.test_cells import values
from tests.support import option_for

SHAPES = {"x": (3, 2, 2), "y": (3, 2, 2), "p0": (1, 2, 2), "q0": (1, 2, 2), "w": (1, 2, 2), "table": (3, 2)}
STEP_NETS = {
    "state read in its step": "p1 = Mul(p, a); t = Tanh(p1); u = Mul(t, q); q1 = Add(u, p1)",
    "one gradient for all": "p1 = Sum(p, q, a, b, w); q1 = Tanh(q)",
    "shared inner gradient": "s = Sum(p, a, b, w); p1 = Tanh(s); q1 = Copy(q)",
    "swapped states": "p1 = Sum(q); q1 = Sum(p, a)",
    "unread states": "p1 = Tanh(a); q1 = Mul(b, w)",
    "unread inputs": "p1 = Mul(p, q); q1 = Tanh(p1)",
    "sparse parameter": "g = Gather(table, rows); s = Mul(g, p); p1 = Add(s, a); q1 = Mul(q, g)",
    "sparse twice": "g = Gather(table, rows); h = Gather(table, rows); p1 = Mul(g, p); q1 = Sum(h, q, a)",
    "in place": "p1 = Mul(p, a); p1 = Sum(p1, b); p1 = Tanh(p1); q1 = Mul(q, p1)",
    "dropout": "s = Mul(p, a); d, mask = Dropout(s); t = Mul(d, d); p1 = Add(t, b); q1 = Mul(q, d)",
}


def step_net(text):
    step = core.Net("step")
    step.AddScopedExternalInputs("a", "b", "p", "q")
    for line in text.split("; "):
        outputs, kind, inputs = re.fullmatch(r"(.*) = (\w+)\((.*)\)", line).groups()
        getattr(step, kind)(inputs.split(", "), outputs.split(", "), **({"is_test": 0} if "Dropout" in kind else {}))
    return step


def build(text, **changes):
    net = core.Net("outer")
    arguments = {
        "inputs": [("a", "x"), ("b", "y")],
        "initial_cell_inputs": [("p", "p0"), ("q", "q0")],
        "links": {"p": "p1", "q": "q1"},
    }
    results = recurrent.recurrent_net(net, step_net(text), **arguments | changes)
    for seed, (name, shape) in enumerate(SHAPES.items()):
        workspace.FeedBlob(core.ScopedBlobReference(name), values(*shape, seed=seed))
    workspace.FeedBlob(core.ScopedBlobReference("rows"), np.array([[2, 2]], np.int32))
    return net, results


def check_gradients(net, outputs):
    for name in map(core.ScopedBlobReference, SHAPES):
        if net.UsesBlob(name):
            point = {name: workspace.FetchBlob(name)}
            NetGradientChecker.Check(net, outputs, point, name, step_size=0.005, threshold=0.01, print_net=False)


@pytest.mark.parametrize("name", STEP_NETS)
def test_gradients(device, name):
    with core.DeviceScope(option_for(device, 3)):
        net, results = build(STEP_NETS[name], outputs_with_grads=(0, 3))
        check_gradients(net, [results[0], results[3]])

    # Caffe2 gives each of these its own storage, and expects the backward net to fill it.
    args = core.Arguments(net.Proto().op[0].arg)
    bound = args.strings("backward_link_internal") + args.strings("param_grads")
    assert len(set(bound)) == len(bound)
    assert set(bound) - {"p1_grad", "q1_grad"} <= {out for op in args.net("backward_step_net").op for out in op.output}


def test_strings_take_the_name_scope(device):
    with core.NameScope("outer"):
        net, results = build(STEP_NETS["shared inner gradient"])
        assert results[0] == "outer/p1_all"
        check_gradients(net, results[:1])


def test_a_stopped_state_gets_zeros(device):
    net, results = build("p = StopGradient(p); p1 = Mul(p, a); q1 = Copy(q)")
    gradients = net.AddGradientOperators(results[:1])
    workspace.RunNetOnce(net)
    assert not workspace.FetchBlob(gradients["p0"]).any()
    np.testing.assert_allclose(workspace.FetchBlob(gradients["x"])[1:], workspace.FetchBlob(results[0])[:-1])


@pytest.mark.parametrize(
    ("text", "wanted", "unsaved"),
    [
        (STEP_NETS["dropout"], ["s", "d", "mask", "p1"], ["s", "d"]),
        (STEP_NETS["dropout"].replace("Dropout", "AlphaDropout"), ["s", "d", "t"], ["s", "t"]),
        ("s = Mul(p, a); t = Sum(s, b); s = Tanh(s); p1 = Mul(t, s); q1 = Copy(q)", ["t"], ["t"]),
    ],
    ids=["masks are kept", "alpha dropout is not repeated", "an overwritten operand"],
)
def test_recomputing(device, text, wanted, unsaved):
    with core.DeviceScope(option_for(device, 3)):
        net, results = build(text, recompute_blobs_on_backward=wanted)
        check_gradients(net, results[:1])
    args = core.Arguments(net.Proto().op[0].arg)
    assert args.strings("recompute_blobs_on_backward") == unsaved
    assert not set(unsaved) & set(args.net("backward_step_net").external_input)


def test_two_unnamed_recurrences_keep_their_steps_apart():
    net = core.Net("outer")
    for after in ("first", "second"):
        recurrent.recurrent_net(net, step_net(f"{after} = Add(a, p)"), [("a", "x")], [("p", "p0")], {"p": after})
    assert len({op.output[-1] for op in net.Proto().op}) == 2


def test_executor_settings_are_stored_and_change_nothing():
    net, results = build("p1 = Add(p, a); q1 = Copy(q)")
    for threads in (2, 3):
        recurrent.set_rnn_executor_config(net.Proto().op[0], num_threads=threads, max_cuda_streams=4)
    assert core.Arguments(net.Proto().op[0].arg).int("rnn_executor.num_threads") == 3
    workspace.RunNetOnce(net)
    x, start, last = workspace.FetchBlobs(["x", "p0", results[1]])
    np.testing.assert_allclose(last, start + x.sum(0), atol=1e-6)
    with pytest.raises(ValueError, match="got Relu"):
        recurrent.set_rnn_executor_config(core.CreateOperator("Relu", "x", "y"), 2)


@pytest.mark.parametrize(
    ("extra", "changes", "message"),
    [
        ("", dict(inputs=[]), "at least one input sequence"),
        ("", dict(inputs=[("aa", "x")]), 'has no input "aa"'),
        ("", dict(links={"p": "p1"}), "links must map exactly"),
        ("", dict(links={"p": "p1", "q": "p1"}), '"p1" is named twice'),
        ("", dict(links={"p": "p1", "q": "q2"}), 'never writes "q2"'),
        ("; q = Tanh(q)", {}, 'must not overwrite the previous state "q"'),
        ("", dict(outputs_with_grads=[0, 0]), "distinct positions"),
        ("", dict(recompute_blobs_on_backward=["z"]), 'cannot recompute "z"'),
        ("; z = UniformFill(a)", dict(recompute_blobs_on_backward=["z"]), "draws new numbers"),
        ("; b = Tanh(b)", dict(recompute_blobs_on_backward=["b"]), "overwrites an input"),
    ],
)
def test_bad_wiring(extra, changes, message):
    with pytest.raises(ValueError, match=message):
        build("p1 = Add(p, a); q1 = Copy(q)" + extra, **changes)
