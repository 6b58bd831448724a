"""What a dropout does when it is given no mode, and the arguments that it refuses."""

import numpy as np
import pytest
from google.protobuf import text_format

from c2dropout import core, recurrent, workspace
from c2dropout.core.passes.survey import survey
from c2dropout.proto import caffe2_pb2
from c2dropout.testing.gradient_checker import GradientChecker, NetGradientChecker
from tests.support import run_operator

KINDS = ["Dropout", "AlphaDropout", "FusedDropout"]
X = np.ones((3, 2, 40), np.float32)
NO_MODE = "has no is_test.* set is_test=1 to predict, or is_test=0 to train"


def seeded(name="net"):
    net = core.Net(name)
    net.Proto().device_option.random_seed = 3
    workspace.FeedBlob("x", X)
    workspace.FeedBlob("start", X[:1])
    workspace.FeedBlob("ratio", np.float32(0.25))
    return net


def results(net, *names):
    before = net.Proto().SerializeToString()
    assert survey(net.Proto()).problems == {}
    workspace.RunNetOnce(net)
    assert net.Proto().SerializeToString() == before
    return workspace.FetchBlobs(names)


def assert_refused(net):
    with pytest.raises(core.OperatorError, match=NO_MODE):
        workspace.CreateNet(net)
    assert any("has no is_test" in problem for problem in survey(net.Proto()).problems)


def store_step_nets_as_text(net):
    for argument in [each for op in net.op for each in op.arg if each.HasField("n")]:
        store_step_nets_as_text(argument.n)
        argument.s = text_format.MessageToBytes(argument.n)
        argument.ClearField("n")


def add_loop(net, add_to_step, sequence="x", start="start", prefix="", **options):
    """state = add_to_step(row) + state, over the steps."""
    step = core.Net("step")
    row, before = step.AddExternalInputs(f"{prefix}row", f"{prefix}before")
    after = step.Sum([add_to_step(step, row), before], f"{prefix}after")
    return recurrent.recurrent_net(net, step, [(row, sequence)], [(before, start)], {before: after}, **options)[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("inputs", [["x"], ["x", "ratio"]])
def test_a_gradient_that_reads_the_mask_makes_it_train(kind, inputs):
    found = []
    for mode in ({}, {"always": False}, {"is_test": False}):
        y, _ = getattr(net := seeded(), kind)(inputs, ["y", "mask"], **mode)
        found.append(results(net, y, net.AddGradientOperators([y])["x"]))
    assert (found[0][0] != X).any()
    assert np.array_equal(found[0], found[2])
    assert np.array_equal(found[1], found[2])


def test_a_gradient_may_be_added_by_hand():
    (net := seeded()).DropoutGrad(["x", net.Dropout("x", ["y", "mask"])[1]], "dx")
    y, dx = results(net, "y", "dx")
    assert np.array_equal(y, dx)
    assert not y.all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("inputs", [["x"], ["x", "ratio"]])
def test_with_no_mask_it_passes_through(kind, inputs):
    getattr(net := seeded(), kind)(inputs, "y")
    assert np.array_equal(*results(net, "y"), X)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_with_no_mask_its_gradient_passes_through(kind):
    getattr(net := seeded(), kind)("x", "y")
    assert np.array_equal(results(net, "y", net.AddGradientOperators({"y": "x"})["x"]), [X, X])


def test_with_no_mask_fusion_removes_it():
    (net := seeded()).Tanh(net.Dropout("x", "y"), "z")
    assert [outcome.action for outcome in core.fuse_dropout(net)] == ["removed"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("inputs", [["x"], ["x", "ratio"]])
def test_with_a_mask_that_no_gradient_reads_it_raises(kind, inputs):
    getattr(net := seeded(), kind)(inputs, ["y", "mask"])
    assert_refused(net)
    net.Cast("mask", "numbers", to=caffe2_pb2.TensorProto.FLOAT)
    net.AddGradientOperators([net.Tanh("x", "other")])
    assert_refused(net)


def test_a_gradient_of_a_later_mask_with_the_same_name_does_not_count():
    net = seeded()
    net.Dropout("x", ["y", "mask"])
    net.AddGradientOperators([net.Dropout("x", ["z", "mask"], is_test=False)[0]])
    assert_refused(net)


def test_a_ratio_of_zero_needs_no_mode():
    (net := seeded()).Dropout("x", ["y", "mask"], ratio=0.0)
    assert np.array_equal(results(net, "y", "mask"), [X, X])


def test_fusion_changes_nothing():
    found = []
    for fuses in (False, True):
        net = seeded()
        net.Sum([net.Dropout(net.Relu("x", "h"), ["d", "mask"])[0], "x"], "y")
        if fuses:
            assert [outcome.action for outcome in core.fuse_dropout(net)] == ["fused"]
        assert_refused(net)
        found.append(results(net, "y", net.AddGradientOperators(["y"])["x"]))
    assert np.array_equal(*found)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("form", ["plain", "recomputed", "nested"])
def test_a_step_net_trains_only_if_its_backward_net_runs(kind, as_text, form):
    def build(**mode):
        def drop(step, row):
            return getattr(step, kind)(row, ["dropped", "mask"], **mode)[0]

        def inner_loop(step, row):
            return add_loop(step, drop, row, step.AddExternalInput("start"), "inner_")

        options = {"recompute_blobs_on_backward": ["dropped"]} if form == "recomputed" else {}
        y = add_loop(net := seeded(), inner_loop if form == "nested" else drop, **options)
        if as_text:
            store_step_nets_as_text(net.Proto())
        return net, y

    assert_refused(build()[0])
    found = [results(net, y, net.AddGradientOperators([y])["x"]) for net, y in (build(), build(is_test=False))]
    assert np.array_equal(*found)
    assert not found[0][1].all()


@pytest.mark.parametrize("whole_pass", [False, True])
def test_a_gradient_that_is_made_for_another_net_counts(whole_pass):
    (net := seeded()).Dropout("x", ["y", "mask"])
    if whole_pass:
        backward, _ = core.GradientRegistry.GetBackwardPass(net.Proto().op, {"y": "x"})
    else:
        backward, _ = core.GradientRegistry.GetGradientForOp(net.Proto().op[0], ["x", None])
    workspace.RunNetOnce(net)
    workspace.RunOperatorsOnce(backward)
    assert np.array_equal(*workspace.FetchBlobs(["y", "x_grad"]))
    assert not workspace.FetchBlob("y").all()


def test_a_copy_without_the_gradient_does_not_train():
    (net := seeded()).AddGradientOperators([net.Dropout("x", ["y", "mask"])[0]])
    assert_refused(net.Clone("forward", op_id_mask=[0]))


def test_a_list_of_operators_counts_as_a_net():
    (net := seeded()).Dropout("x", ["y", "mask"])
    dx = net.AddGradientOperators(["y"])["x"]
    workspace.RunOperatorsOnce(net.Proto().op)
    assert np.array_equal(*workspace.FetchBlobs(["y", dx]))
    assert not workspace.FetchBlob("y").all()


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_checkers_train_it(kind):
    op, x = core.CreateOperator(kind, "x", ["y", "mask"]), np.ones(30)
    is_right, gradient, _ = GradientChecker(0.01, 0.001).CheckSimple(op, [x], 0, [0])
    assert is_right
    assert 0 < np.count_nonzero(gradient) < len(x)
    assert not op.arg
    (net := core.Net("checked")).extend_ops([op])
    NetGradientChecker.Check(net, ["y"], {"x": x}, "x")
    assert not workspace.FetchBlob("mask").all()


OTHER_NAMES = "p prob probability rate keep_prob keepProb keep_ratio dropout dropout_ratio dropout_rate dropout_p"
OTHER_NAMES += " drop_prob drop_path_rate survival_prob p_drop attn_pdrop"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", OTHER_NAMES.split())
@pytest.mark.parametrize("value", [0, 0.1])
def test_another_name_for_the_ratio_is_refused(kind, name, value):
    with pytest.raises(core.OperatorError, match=f"{name}.*ratio"):
        run_operator(kind, [X], 2, is_test=False, **{name: value})


def test_another_name_for_the_ratio_is_refused_after_fusion():
    net = seeded()
    net.Dropout(net.Relu("x", "h"), ["y", "mask"], is_test=False, p=0.1)
    core.fuse_dropout(net)
    with pytest.raises(core.OperatorError, match="does not take p"):
        workspace.CreateNet(net)


def test_a_fed_mask_is_not_scaled_by_the_default_in_place_of_another_name():
    with pytest.raises(core.OperatorError, match="does not take p"):
        run_operator("DropoutGrad", [X, X > 0], p=0.1)


@pytest.mark.parametrize(
    ("arguments", "values"),
    [({"is_test": True, "p": 0.1}, {1}), ({"ratio": 0.75, "dropout_ratio": 0.1}, {0, 4}), ({"p": 0.5}, {0, 2})],
)
def test_another_name_is_accepted_where_it_would_change_nothing(arguments, values):
    assert set(run_operator("Dropout", [X], 2, **{"is_test": False, **arguments})[0].flat) == values


@pytest.mark.parametrize("arguments", [{"ratio": 0.25}, {"is_test": True}])
def test_a_fused_gradient_refuses_other_settings_than_its_masks(arguments):
    y, _ = run_operator("FusedDropout", [X], 2, is_test=False, variational=False, axes=[])
    workspace.RunOperatorOnce(core.CreateOperator("FusedDropoutGrad", ["in0", "out1"], "dx", ratio=0.5))
    assert np.array_equal(workspace.FetchBlob("dx"), y)
    with pytest.raises(core.OperatorError, match="must be those of the FusedDropout"):
        workspace.RunOperatorOnce(core.CreateOperator("FusedDropoutGrad", ["in0", "out1"], "dx", **arguments))


@pytest.mark.parametrize("kind", ["Dropout", "AlphaDropout", "FusedDropout"])
@pytest.mark.parametrize(
    "arguments",
    [dict(is_test=0, training=0), dict(is_test=1, train=True), dict(is_test=0, noise_shape=[1, 4])],
    ids=str,
)
def test_another_librarys_word_for_the_mode_or_the_shape_is_refused(kind, arguments):
    workspace.FeedBlob("x", np.ones((3, 4), np.float32))
    with pytest.raises(RuntimeError, match=f"does not take {list(arguments)[1]}"):
        workspace.RunOperatorOnce(core.CreateOperator(kind, "x", ["y", "mask"], **arguments))
