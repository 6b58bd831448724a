"""Workspaces as objects, in scripts and in Python operators."""

import pickle
import threading

import numpy as np
import pytest

from c2dropout import core, workspace
from c2dropout.compat import memonger, utils

X = np.array([1, -2], np.float32)


def test_the_current_workspace_as_an_object():
    space = workspace.Workspace.current
    tensor = space.create_blob("x").tensor()
    tensor.init([2], core.DataType.INT32)
    tensor.data[1] = 7
    assert workspace.FetchBlob("x").tolist() == [0, 7] and tensor.shape == (2,)
    net = core.Net("copying")
    net.Copy("x", "y")
    space.create_net(net)
    space.remove_blob("x")
    assert not workspace.HasBlob("x")
    with pytest.raises(core.OperatorError, match='"x" has no value'):
        workspace.RunNet(net)


def test_a_function_that_gets_the_workspace_sees_every_blob_after_a_memory_pass():
    seen, net = [], core.Net("looking")
    net.Scale("x", "a", scale=2.0).Scale([], "b", scale=2.0).Scale([], "c", scale=2.0)
    net.Python(lambda inputs, outputs, ws: seen.append(ws.fetch_blob("a").tolist()), pass_workspace=True)([], [])
    space = workspace.Workspace()
    space.feed_blob("x", X)
    space.run(memonger.optimize_inference_fast(net, ["x"]))
    space.run(memonger.release_blobs_when_used(net, ["x"]))
    assert seen == [[2, -4]] * 2 and workspace.Blobs() == []


class RefusedError(Exception):
    def __init__(self, code, reason):
        super().__init__(reason)
        self.code = code


@pytest.mark.parametrize("error", [RefusedError(3, "no"), KeyError("no"), OSError(2, "no"), RuntimeError("no")])
def test_an_error_of_a_python_operator_keeps_its_type(error):
    def fail(inputs, outputs):
        raise error

    with pytest.raises(type(error), match=r"^Python: .*no") as caught:
        utils.debug(workspace.RunOperatorOnce)(core.CreatePythonOperator(fail, [], []))
    assert isinstance(caught.value, core.OperatorError) and caught.value.__cause__ is error
    assert vars(caught.value) == vars(error)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_each_created_net_builds_its_own_function():
    def counter(start):
        numbers = iter(range(start, 10))
        return lambda inputs, outputs: outputs[0].feed(np.array(next(numbers)))

    net = core.Net("built")
    net.Python((counter, [5], {}))([], "n")
    for _ in range(2):
        workspace.CreateNet(net, overwrite=True)
        workspace.RunNet(net, 2)
        assert workspace.FetchBlob("n") == 6


def test_cancelling_a_net_ends_its_wait():
    space, net = workspace.Workspace(), core.Net("waiting")
    space.run(core.CreateOperator("CreateBlobsQueue", [], "queue"))
    net.Python(lambda inputs, outputs: threading.Timer(0.5, created.cancel).start())([], [])
    net.SafeDequeueBlobs("queue", ["record", "is_closed"], timeout_secs=20.0)
    created = space.create_net(net)
    with pytest.raises(core.OperatorError, match="cancelled"):
        created.run()
    space.run(net.Proto().op[1])
    assert space.fetch_blob("is_closed")
