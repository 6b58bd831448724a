import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from c2dropout import core, workspace
from c2dropout.proto import caffe2_pb2
from tests.support import option_for, run_operator

ONES = np.ones((2, 3), np.float32)


def doubling(source="x", target="y"):
    net = core.Net("doubling")
    net.Scale(source, target, scale=2.0)
    workspace.CreateNet(net, input_blobs=[source])
    return net


@given(
    numpy_strategies.arrays(
        st.sampled_from(["?", "i1", "u1", "i2", "u2", "i4", ">i4", "i8", "f2", "f4", ">f4", "f8"]),
        numpy_strategies.array_shapes(min_dims=0, min_side=0),
    ),
    st.sampled_from([np.asarray, np.transpose, np.flip, lambda a: np.broadcast_to(a, (2, *a.shape))]),
)
def test_any_array_comes_back_equal(device, array, view):
    array = view(array)
    workspace.FeedBlob("x", array)
    fetched = workspace.FetchBlob("x")
    assert (fetched.dtype.name, fetched.shape) == (array.dtype.name, array.shape)
    np.testing.assert_array_equal(fetched, array)
    assert workspace.fetch_tensor("x").device.type == device


@pytest.mark.parametrize("make", [np.copy, torch.tensor])
def test_feed_and_fetch_copy(device, make):
    fed = make(ONES)
    workspace.FeedBlob("x", fed)
    fed[:] = 5
    workspace.FetchBlob("x")[:] = 7
    assert np.array_equal(workspace.blobs["x"], ONES)


def test_strings_and_bfloat16():
    for name, value in {"s": "é", "a": np.array([["a", "bc"]]), "h": torch.tensor([1.5]).bfloat16()}.items():
        workspace.FeedBlob(name, value)
    text, array, half = workspace.FetchBlobs(["s", "a", "h"])
    assert (text, array.tolist(), half.tolist(), half.dtype) == ("é".encode(), [[b"a", b"bc"]], [1.5], np.float32)


@pytest.mark.parametrize("bad", [[1, 2], 1.0, None, np.array([1j]), np.array([None]), torch.ones(2).to_sparse()])
def test_a_refused_value_leaves_the_blob_as_it_was(bad):
    workspace.FeedBlob("x", ONES)
    with pytest.raises(TypeError, match="must"):
        workspace.FeedBlob("x", bad)
    assert np.array_equal(workspace.FetchBlob("x"), ONES)


def test_tensors_are_shared_and_outputs_reused(device):
    x, net = torch.ones(4, device=device, requires_grad=True), doubling()
    workspace.feed_tensor("x", x)
    workspace.RunNet(net)
    y = workspace.fetch_tensor("y")
    x.data += 1
    workspace.RunNet(net)
    assert y.tolist() == [4] * 4
    assert not y.requires_grad


@pytest.mark.parametrize(
    "add",
    [
        lambda net: net.Scale("x", "x", scale=2.0),
        lambda net: net.Dropout("x", ["x", "mask"], ratio=1, is_test=0),
        lambda net: net.ConstantFill([], "x", shape=[2, 3]),
        lambda net: net.ScatterWeightedSum(["x", "one", "rows", "x_copy", "one"], "x"),
        lambda net: net.MomentumSGDUpdate(["x_copy", "velocity", "one", "x"], ["x_copy", "velocity", "x"]),
    ],
)
def test_a_net_never_writes_into_a_fed_tensor(device, add):
    net, fed = core.Net("net"), torch.ones(2, 3, device=device)
    add(net)
    for name, value in {"one": np.float32(1), "rows": np.arange(2), "x_copy": ONES, "velocity": ONES}.items():
        workspace.FeedBlob(name, value)
    workspace.feed_tensor("x", fed)
    workspace.RunNetOnce(net)
    assert not np.array_equal(workspace.FetchBlob("x"), ONES)
    workspace.feed_tensor("x", fed)
    workspace.FeedBlob("x", ONES * 9)
    assert (fed == 1).all()


def test_nor_into_one_that_was_fetched_and_fed_back(device):
    net = doubling()
    workspace.FeedBlob("x", ONES)
    workspace.RunNet(net)
    state = workspace.fetch_tensor("y")[:]
    workspace.feed_tensor("x", state)
    workspace.RunNet(net, 3)
    assert (state == 2).all()
    assert (workspace.FetchBlob("y") == 4).all()


def test_nor_into_one_that_came_back_by_way_of_numpy():
    workspace.FeedBlob("x", ONES)
    workspace.RunNet(net := doubling())
    workspace.feed_tensor("kept", torch.from_numpy(workspace.fetch_tensor("y").numpy()[1:]))
    workspace.FeedBlob("x", ONES * 5)
    workspace.RunNet(net.Name().encode())
    assert (workspace.FetchBlob("kept") == 2).all()


def test_a_fetched_tensor_outlives_a_feed():
    workspace.FeedBlob("x", ONES)
    fetched = workspace.fetch_tensor("x")
    workspace.FeedBlob("x", ONES * 2)
    assert (fetched == 1).all()


def test_torchs_modes_and_defaults_do_not_matter():
    net = core.Net("net")
    y, _ = net.Dropout(
        net.FC(["x", net.XavierFill([], "w", shape=[2, 3]), net.Const([1.0, 2.0])]), ["y", "m"], is_test=0
    )
    net.AddGradientOperators([net.SoftmaxWithLoss([y, "label"], 2)[1]])
    workspace.FeedBlob("x", ONES)
    workspace.FeedBlob("label", np.arange(2))
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        workspace.CreateNet(net)
        workspace.RunNet(net)
    workspace.RunNet(net)
    assert workspace.FetchBlob("x_grad").dtype == np.float32


def test_a_created_net_is_fixed_until_it_is_overwritten():
    net = doubling()
    net.Negative("y", "y")
    workspace.FeedBlob("x", ONES)
    with pytest.raises(RuntimeError, match="pass overwrite=True"):
        workspace.CreateNet(net)
    workspace.RunNet(net.Name())
    assert (workspace.FetchBlob("y") == 2).all()
    workspace.CreateNet(net, overwrite=True)
    workspace.RunNet(net.Proto())
    assert (workspace.FetchBlob("y") == -2).all()


def test_missing_things_are_named():
    net = doubling("data")
    with pytest.raises(core.OperatorError, match=r'Scale \(operator 0 of net .*\): input "data" has no value'):
        workspace.RunNet(net)
    with pytest.warns(UserWarning, match="has no value"):
        assert workspace.RunNet(net, allow_fail=True) is False
    with pytest.raises(RuntimeError, match='no blob "dtaa" in the workspace; did you mean data'):
        workspace.FetchBlob("dtaa")
    with pytest.raises(RuntimeError, match="call CreateNet first"):
        workspace.RunNet("unknown")
    with pytest.raises(core.OperatorError, match='Relu: input "date" is not in the workspace; did you mean data'):
        workspace.RunOperatorOnce(core.CreateOperator("Relu", "date", "y"))
    with pytest.raises(core.OperatorError, match="there is no operator Rleu; did you mean Relu"):
        workspace.RunOperatorOnce(core.CreateOperator("Rleu", "data", "y"))
    with pytest.raises(RuntimeError, match="CUDA device 99 was asked for"):
        workspace.FeedBlob("x", ONES, core.DeviceOption(caffe2_pb2.CUDA, 99))
    with pytest.raises(core.OperatorError, match="device type must be CPU"):
        run_operator("Relu", [ONES], device_option=core.DeviceOption(caffe2_pb2.IDEEP))


@pytest.mark.cuda
def test_devices_are_checked_and_crossed_by_copies():
    with pytest.raises(core.OperatorError, match='input "in0" is on cpu, but the operator runs on cuda:0'):
        run_operator("Relu", [ONES], device_option=option_for("cuda"))
    net = core.Net("net")
    gradient = net.AddGradientOperators(net.CopyCPUToGPU("in0").Sqr().CopyGPUToCPU([], "y"))["in0"]
    net.RunAllOnGPU()
    workspace.RunNetOnce(net)
    assert workspace.fetch_tensor("y").is_cpu
    assert torch.equal(workspace.fetch_tensor(gradient), torch.full((2, 3), 2.0))


def test_workspaces_are_separate(tmp_path):
    workspace.FeedBlob("x", ONES)
    with workspace.WorkspaceGuard("other"):
        workspace.ResetWorkspace(tmp_path / "root")
        assert (workspace.Blobs(), workspace.RootFolder()) == ([], str(tmp_path / "root"))
    assert (workspace.CurrentWorkspace(), list(workspace.blobs)) == ("default", ["x"])
    with pytest.raises(RuntimeError, match="create_if_missing"):
        workspace.SwitchWorkspace("third")


def test_shapes_are_inferred_from_the_workspace_as_far_as_they_can_be():
    net = core.Net("net")
    net.Concat(["x", "x"], ["wide", "sizes"])[0].Split(["sizes"], ["left", "right"])
    net.Unique("rows", "distinct").Copy([], "after")
    net.Relu("unknown", "also_unknown")
    workspace.FeedBlob("x", ONES)
    workspace.FeedBlob("rows", np.arange(3))
    shapes, types = workspace.InferShapesAndTypes([net])
    assert shapes == {"x": [2, 3], "rows": [3], "wide": [2, 6], "sizes": [2], "left": [2, 3], "right": [2, 3]}
    assert (types["left"], types["sizes"]) == (core.DataType.FLOAT, core.DataType.INT32)
    assert workspace.Blobs() == ["x", "rows"]
    net.FC(["x", "wide", "x"])
    with pytest.raises(core.OperatorError, match=r"FC \(operator 5 .* has 3 features"):
        workspace.InferShapesAndTypes([net])


def test_global_init_takes_thread_counts():
    before = torch.get_num_threads()
    try:
        workspace.GlobalInit(["caffe2", "--caffe2_log_level=0", f"--caffe2_omp_num_threads={before + 1}"])
        assert torch.get_num_threads() == before + 1
    finally:
        torch.set_num_threads(before)
