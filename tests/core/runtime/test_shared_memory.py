"""Blobs that share memory: through Alias, with a Python function, and with the user's tensors."""

import numpy as np
import pytest
import torch

from c2dropout import core, model_helper, recurrent, workspace
from c2dropout._warnings import PerformanceWarning
from tests.support import option_for

X = np.float32([1, 2])


def run(*arguments, **options):
    workspace.RunOperatorOnce(core.CreateOperator(*arguments, **options))


def fetch(*names):
    return [workspace.FetchBlob(name).tolist() for name in names]


def double(inputs, outputs):
    inputs[0].data[...] *= 2


DOUBLINGS = {
    "in place": lambda net, name: net.Scale(name, name, scale=2.0),
    "from elsewhere": lambda net, name: net.Copy(net.Scale(name, "twice", scale=2.0), name),
    "python": lambda net, name: net.Python(double)(name, []),
}


@pytest.mark.parametrize("feed", [workspace.FeedBlob, workspace.feed_tensor])
@pytest.mark.parametrize("name", ["x", "view"])
@pytest.mark.parametrize("doubling", DOUBLINGS)
def test_a_write_shows_under_both_names_and_spares_the_fed_tensor(device, feed, name, doubling):
    feed("x", fed := torch.tensor(X, device=device))
    run("Alias", "x", "view")
    DOUBLINGS[doubling](net := core.Net("doubling"), name)
    workspace.CreateNet(net)
    workspace.RunNet(net, 2)
    assert fetch("x", "view") == [[4, 8]] * 2
    assert fed.tolist() == [1, 2]


@pytest.mark.parametrize("other", [np.float32([5]), np.int32([5, 6])])
def test_another_size_or_type_ends_a_tie(other):
    workspace.FeedBlob("x", X)
    run("Alias", "x", "view")
    workspace.FeedBlob("view", other)
    workspace.FeedBlob("view", 3 * X)
    assert fetch("x", "view") == [[1, 2], [3, 6]]


@pytest.mark.parametrize("tied", ["in the net", "before it is created", "after it has run"])
@pytest.mark.parametrize("doubling", DOUBLINGS)
def test_a_write_that_would_spoil_a_gradient_raises(tied, doubling):
    net = core.Net("training")
    if tied == "in the net":
        net.Alias("x", "view")
    y = net.Sqr("x", "y")
    DOUBLINGS[doubling](net, "view")
    for name in ("x", "view"):
        workspace.FeedBlob(name, X)
    if tied == "after it has run":
        net.AddGradientOperators([y])
        workspace.CreateNet(net)
        workspace.RunNet(net)
        assert fetch("x_grad") == [[2, 4]]

    def train():
        if tied != "in the net":
            run("Alias", "x", "view")
        if tied != "after it has run":
            net.AddGradientOperators([y])
            workspace.CreateNet(net)
        workspace.RunNet(net)

    with pytest.raises(core.OperatorError, match=r"Alias.*use Copy|a gradient depends on; change a copy"):
        train()
    assert fetch("x") == [[1, 2]]


def test_an_update_after_the_gradients_may_go_through_a_tie():
    workspace.FeedBlob("x", X)
    run("Alias", "x", "view")
    net = core.Net("training")
    net.AddGradientOperators([net.Sqr("x", "y")])
    net.Add(["view", "x_grad"], "view")
    workspace.RunNetOnce(net)
    assert fetch("x") == [[3, 6]]


def test_an_extracted_net_keeps_a_write_through_an_alias():
    net = core.Net("whole")
    net.Scale(net.Alias(net.Relu("x", "y"), "view"), "view", scale=2.0)
    cut, _ = model_helper.ExtractPredictorNet(net, ["x"], ["y"])
    assert workspace.Predictor(b"", cut).run([X])[0].tolist() == [2, 4]


def test_a_predictor_forgets_the_ties_of_a_request_and_keeps_those_of_its_init_net():
    init, net = core.Net("init"), core.Net("predict")
    init.Alias(init.ConstantFill([], "w", shape=[2], value=10.0), "view")
    net.Add([net.Relu("x", "hidden"), "view"], "view")
    net.AddExternalOutput(net.Alias("w", "hidden"))
    predictor = workspace.Predictor(init, net)
    assert [predictor.run({"x": X})[0].tolist() for _ in range(3)] == [[11, 12]] * 3


def test_a_predictors_python_function_does_not_see_its_last_answer():
    def unless_negative(inputs, outputs):
        if inputs[0].data[0] > 0:
            outputs[0].feed(inputs[0].data)

    net = core.Net("predict")
    net.Relu(net.Python(unless_negative)("x", "passed"), "y")
    predictor = workspace.Predictor(b"", net)
    assert predictor.run([X])[0].tolist() == [1, 2]
    with pytest.raises(core.OperatorError, match='"passed" has no value'):
        predictor.run([-X])


@pytest.mark.cuda
@pytest.mark.parametrize("way", ["alias", "outer alias", "python"])
def test_a_cuda_graph_gives_way_to_a_write_that_it_could_not_see(way):
    def results(**options):
        workspace.ResetWorkspace()
        workspace.FeedBlob("x", X)
        workspace.FeedBlob("count", np.int32([1, 1]))
        workspace.FeedBlob("view", X)
        net = core.Net("replayed")
        net.Add([net.Cast("count", "counted", to="float"), net.Gather(["x", "count"], "chosen")], "y")
        if way == "python":
            net.Python(lambda inputs, outputs: inputs[0].feed(1 - inputs[0].data))("count", [])
        else:
            net.Scale(net.Alias("x", "view") if way == "alias" else "view", "view", scale=2.0)
        workspace.CreateNet(net, **options)
        workspace.RunNet(net, 3)
        if way == "outer alias":
            run("Alias", "x", "view")
        return [workspace.RunNet(net) and fetch("x", "y") for _ in range(3)]

    with core.DeviceScope(option_for("cuda")):
        with pytest.warns(PerformanceWarning, match="an Alias ties|Python .* has side effects"):
            found = results(cuda_graph=True)
        assert found == results()


def run_created_net():
    workspace.RunNet(*workspace.Nets())


def predict():
    (net := core.Net("predict")).Add(["other", "x"], "y")
    workspace.Predictor(b"", net)


def run_until_x():
    workspace.RunPlan(core.execution_step("loop", core.Net("empty"), should_stop_blob=core.BlobReference("x")))


def share_by_feeding(device):
    workspace.feed_tensor("x", tensor := torch.ones(1000, device=device))
    return tensor


def share_by_fetching(device):
    return workspace.fetch_tensor("x")


def share_through_an_alias(device):
    workspace.feed_tensor("source", tensor := torch.ones(1000, device=device))
    run("Alias", "source", "x")
    return tensor


@pytest.mark.parametrize("share", [share_by_feeding, share_by_fetching, share_through_an_alias])
@pytest.mark.parametrize(
    "use",
    [
        run_created_net,
        lambda: run("ConstantFill", [], "x", shape=[1000]),
        lambda: workspace.FetchBlob("x"),
        lambda: workspace.SerializeBlob("x"),
        predict,
        run_until_x,
    ],
)
def test_a_shared_tensor_whose_storage_is_freed_later_is_refused(device, share, use):
    workspace.FeedBlob("x", torch.ones(1000))
    (net := core.Net("reading")).Relu("x", "y")
    workspace.CreateNet(net)
    workspace.RunNet(net)
    share(device).untyped_storage().resize_(0)
    with pytest.raises((ValueError, core.OperatorError), match=r'storage of blob "x" was freed.*feed the blob again'):
        use()
    workspace.FeedBlob("x", 2 * torch.ones(1000))
    workspace.RunNet(net)
    assert (workspace.FetchBlob("y") == 2).all()


@pytest.mark.parametrize("feed", [workspace.FeedBlob, workspace.feed_tensor])
def test_a_tensor_whose_storage_is_freed_cannot_be_fed(feed):
    (tensor := torch.ones(1000)).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="needs 4000 bytes of storage, but has 0"):
        feed("x", tensor)


def test_sharing_goes_on_once_the_storage_is_back():
    workspace.feed_tensor("x", tensor := torch.ones(2))
    for size in (0, tensor.nbytes):
        tensor.untyped_storage().resize_(size)
    tensor.fill_(3)
    run("Relu", "x", "y")
    assert fetch("y") == [[3, 3]]


def counting_steps(update):
    step, net = core.Net("step"), core.Net("loop")
    step.Add(["row", "before"], "after")
    update(step)
    for name, value in dict(x=np.ones((3, 1, 2)), start=np.zeros(2), count=X).items():
        workspace.FeedBlob(name, np.float32(value))
    sums, _ = recurrent.recurrent_net(net, step, [("row", "x")], [("before", "start")], {"before": "after"})
    return net, sums


@pytest.mark.parametrize("doubling", DOUBLINGS)
def test_a_step_nets_update_of_an_outer_blob_is_kept(doubling):
    net, sums = counting_steps(lambda step: DOUBLINGS[doubling](step, "count"))
    gradients = net.AddGradientOperators([sums])
    workspace.RunNetOnce(net)
    assert fetch("count") == [[8, 16]]
    assert workspace.FetchBlob(gradients["x"])[:, 0, 0].tolist() == [3, 2, 1]


def test_a_step_net_may_not_update_a_blob_that_has_a_gradient():
    def update(step):
        step.Add([step.Scale("count", "count", scale=2.0), "after"], "after")

    with pytest.raises(core.OperatorError, match='its step net overwrites "count", which has a gradient'):
        net, sums = counting_steps(update)
        net.AddGradientOperators([sums])
