"""Print, Summarize, Python and the queues."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from c2dropout import core, workspace
from c2dropout._warnings import PerformanceWarning
from c2dropout.testing import GradientChecker
from tests.support import option_for, run_operator

X = np.array([1.5, -2], np.float32)


def run(kind, inputs, outputs, **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))


def square(inputs, outputs):
    outputs[0].feed(inputs[0].data ** 2)


def square_gradient(inputs, outputs):
    outputs[0].feed(2 * inputs[0].data * inputs[2].data)


def test_print_writes_to_standard_error(device, capsys):
    run_operator("Print", [X], 0)
    run_operator("Print", [np.array(["a", "b"])], 0, limit=1)
    assert capsys.readouterr().err.splitlines() == [
        "Tensor in0 of type float. Dims: (2,): 1.5,-2",
        "Tensor in0 of type string. Dims: (2,): a",
    ]


@pytest.mark.parametrize("kind", ["Print", "Summarize"])
def test_files_stay_in_the_root_folder(kind, tmp_path):
    with workspace.WorkspaceGuard("printing"):
        workspace.ResetWorkspace(tmp_path / "root")
        for name in ("gpu_0/x", "../x"):
            workspace.FeedBlob(name, X)
        run(kind, "gpu_0/x", [], to_file=1)
        with pytest.raises(core.OperatorError, match="outside the workspace's root folder"):
            run(kind, "../x", [], to_file=1)
    assert [path.parent for path in tmp_path.rglob("x.*")] == [tmp_path / "root" / "gpu_0"]


def test_shape_inference_has_no_effects(capsys):
    net = core.Net("quiet")
    net.Print("x", [])
    net.Summarize("x", "summary")
    net.Python(lambda inputs, outputs: pytest.fail("called"))("x", "y")
    net.DequeueBlobs(net.CreateBlobsQueue([], "queue"), "z")
    assert workspace.InferShapesAndTypes([net], {"x": [3]})[0] == {"x": [3], "summary": [4]}
    assert not capsys.readouterr().err


def test_a_python_gradient(device):
    op = core.CreatePythonOperator(square, "x", "y", square_gradient)
    assert GradientChecker(1e-5, 1e-5).CheckSimple(op, [np.random.default_rng(0).normal(size=3)], 0, [0])[0]


def test_python_in_place_leaves_a_shared_tensor_alone(device):
    def build(factor):
        return lambda inputs, outputs: outputs[0].to_torch().mul_(factor)

    workspace.feed_tensor("x", shared := torch.ones(2, device=device))
    net = core.Net("scaling")
    for factor in (2, 3):
        net.Python((build, [factor], {}))("x", "x")
    workspace.RunNetOnce(net)
    assert (workspace.fetch_tensor("x").tolist(), shared.tolist()) == ([6, 6], [1, 1])
    assert workspace.fetch_tensor("x").device == shared.device


def test_python_errors():
    workspace.FeedBlob("x", X)
    with pytest.raises(core.OperatorError, match='output "y" has no shape yet'):
        workspace.RunOperatorOnce(core.CreatePythonOperator(lambda inputs, outputs: outputs[0].data, "x", "y"))
    net = core.Net("errors")
    with pytest.raises(core.OperatorError, match="pass grad_f"):
        net.AddGradientOperators([net.Python(square)("x", "y")])
    with pytest.raises(core.OperatorError, match="grad_input_indices must be between 0 and 0"):
        net.AddGradientOperators([net.Python(square, square_gradient, grad_input_indices=[1])("x", "z")])
    with pytest.raises(TypeError, match="needs a function, got str"):
        net.Python("square")


def test_a_thread_feeds_a_net_in_order(device):
    run("CreateBlobsQueue", [], "queue", capacity=2)

    def load():
        for number in range(20):
            workspace.FeedBlob("loaded", X * number, option_for(device))
            run("EnqueueBlobs", ["queue", "loaded"], "loaded")

    loader = threading.Thread(target=load, daemon=True)
    loader.start()
    for number in range(20):
        run("DequeueBlobs", "queue", "x", timeout_secs=30.0)
        np.testing.assert_array_equal(workspace.FetchBlob("x"), X * number)
    loader.join()


def test_closing_a_queue_wakes_its_reader():
    run("CreateBlobsQueue", [], "queue")
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(run, "DequeueBlobs", "queue", "x", timeout_secs=30.0)
        threading.Timer(0.05, run, ["CloseBlobsQueue", "queue", []]).start()
        with pytest.raises(core.OperatorError, match="closed and empty"):
            reader.result(10)


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "arguments", "message"),
    [
        ("Print", "x", [], {"every_n": 0}, "every_n at least 1"),
        ("Print", "queue", [], {}, "must hold numbers or strings, got BlobsQueue"),
        ("Summarize", "empty", "y", {}, "at least one element"),
        ("Python", "x", "y", {"token": "math.sqrt"}, 'no function "math.sqrt" is registered'),
        ("Python", "x", "y", {"pickled_builder": pickle.dumps((dict, (), {}))}, "pickled code, which is never loaded"),
        ("CreateBlobsQueue", [], "y", {"capacity": 0}, "must be at least 1"),
        ("EnqueueBlobs", ["queue", "x"], "y", {}, r"outputs must be \['x'\]"),
        ("DequeueBlobs", "x", "y", {}, "must come from CreateBlobsQueue"),
        ("DequeueBlobs", "queue", ["y", "z"], {}, "num_blobs=1, but the operator names 2"),
        ("DequeueBlobs", "queue", "y", {"timeout_secs": 0.01}, "stayed empty for 0.01 seconds"),
        ("SafeDequeueBlobs", "queue", ["y", "z"], {"num_records": 2}, "num_records is not supported"),
    ],
)
def test_bad_input(kind, inputs, outputs, arguments, message):
    workspace.FeedBlob("x", X)
    workspace.FeedBlob("empty", X[:0])
    run("CreateBlobsQueue", [], "queue")
    with pytest.raises(core.OperatorError, match=message):
        run(kind, inputs, outputs, **arguments)


@pytest.mark.cuda
def test_a_graph_does_not_swallow_side_effects():
    calls = []
    with core.DeviceScope(option_for("cuda")):
        workspace.FeedBlob("x", X)
        net = core.Net("watched")
        net.Python(lambda inputs, outputs: calls.append(inputs[0].shape))(net.Relu("x", "y"), [])
    workspace.CreateNet(net, cuda_graph=True)
    with pytest.warns(PerformanceWarning, match="Python .* has side effects"):
        workspace.RunNet(net, 4)
    assert calls == [(2,)] * 4


@pytest.mark.cuda
def test_a_graph_gets_a_new_record_at_each_replay():
    with core.DeviceScope(option_for("cuda")):
        run("CreateBlobsQueue", [], "queue", capacity=5)
        for number in range(5):
            workspace.FeedBlob("loaded", X * number)
            run("EnqueueBlobs", ["queue", "loaded"], "loaded")
        net = core.Net("fed")
        net.Negative(net.DequeueBlobs("queue", "x"), "y")
    workspace.CreateNet(net, cuda_graph=True)
    for number in range(5):
        workspace.RunNet(net)
        np.testing.assert_array_equal(workspace.FetchBlob("y"), -X * number)
