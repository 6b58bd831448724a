"""Older files hold step nets as text. Every pass must treat those as it treats messages."""

import numpy as np
import pytest

from c2dropout import core, recurrent, workspace


def store_as_text(net):
    for argument in [each for op in net.Proto().op for each in op.arg if each.HasField("n")]:
        argument.s = str(argument.n).encode()
        argument.ClearField("n")


def weighted_sums(net):
    step = core.Net("step")
    step.Add([step.Mul(["row", "weight"], "weighted"), "before"], "after")
    return recurrent.recurrent_net(net, step, [("row", "x")], [("before", "start")], {"before": "after"})[1]


@pytest.fixture(params=[lambda net: None, store_as_text], ids=["message", "text"])
def store(request):
    workspace.FeedBlob("x", np.ones((3, 1, 1), np.float32))
    workspace.FeedBlob("start", np.zeros(1, np.float32))
    return request.param


def test_a_clone_renames_blobs_inside(store):
    net = core.Net("sums")
    total = weighted_sums(net)
    gradients = net.AddGradientOperators([total])
    store(net)
    before = net.Proto().SerializeToString()
    clone = net.Clone("clone", {"weight": "other"})
    assert net.Proto().SerializeToString() == before
    workspace.FeedBlob("weight", np.full((1, 1, 1), 100, np.float32))
    workspace.FeedBlob("other", np.full((1, 1, 1), 2, np.float32))
    workspace.RunNetOnce(clone)
    assert workspace.FetchBlob(total).item() == 6
    assert workspace.FetchBlob(gradients["x"]).ravel().tolist() == [2, 2, 2]


def test_fusion_keeps_a_blob_that_is_read_inside(store):
    net = core.Net("sums")
    net.Dropout("given", ["weight", "mask"], is_test=True)
    total = weighted_sums(net)
    store(net)
    assert [outcome.action for outcome in core.fuse_dropout(net)] == ["left"]
    workspace.FeedBlob("given", np.full((1, 1, 1), 2, np.float32))
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob(total).item() == 6
