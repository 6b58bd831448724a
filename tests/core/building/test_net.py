"""Building nets: scopes, references, arguments and whole-net edits."""

import copy
import pickle

import numpy as np
import pytest

from c2dropout import core, workspace
from c2dropout.proto import caffe2_pb2


def test_name_scopes_nest_reset_and_unwind():
    with pytest.raises(KeyError), core.NameScope("a"), core.NameScope(""), core.NameScope("b"):
        op = core.CreateOperator("Sum", ["x", b"y", core.BlobReference("z")], "out")
        with core.NameScope("c", reset=True):
            assert core.ScopedName("x") == "c/x"
        raise KeyError
    assert (op.input, op.output, core.CurrentNameScope()) == (["a/b/x", "a/b/y", "z"], ["a/b/out"], "")


def test_a_device_scope_inherits_the_node_and_can_be_left():
    with core.DeviceScope(None, node_name="node"), core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA)):
        assert core.CurrentDeviceScope().node_name == "node"
        with core.scope.EmptyDeviceScope():
            assert not core.CreateOperator("Relu", "x", "y").HasField("device_option")


def test_references_act_like_their_names():
    blob = core.BlobReference("a/b/c")
    assert blob == "a/b/c" == blob and blob == b"a/b/c" and blob != 3
    assert {"a/b/c": 1}[blob] == 1
    assert (blob.GetNameScope(), blob.GetUnscopedName(), repr("_" + blob + "_m")) == (
        "a/b/",
        "c",
        'BlobReference("_a/b/c_m")',
    )
    with pytest.raises(AttributeError, match="belongs to no net"):
        blob.Relu()


def test_nets_and_references_can_be_copied_and_pickled():
    net = core.Net("net")
    blob = net.Relu("x", "y")
    for duplicate in (copy.deepcopy(blob), pickle.loads(pickle.dumps(blob))):
        assert duplicate.Tanh([], "z") == "z"
        assert (len(duplicate.Net().Proto().op), len(net.Proto().op)) == (2, 1)


def test_an_unknown_operator_gets_a_suggestion():
    with pytest.raises(AttributeError, match=r"Dropuot is not a registered operator.*did you mean Dropout"):
        core.Net("net").Dropuot("x")


@pytest.mark.parametrize(
    ("inputs", "arguments", "message"),
    [
        ([None], {}, "Relu: a blob must be named by a string or a BlobReference, got NoneType"),
        (np.ones(2), {}, "got float64"),
        ("x", {"a": {"b": 1}}, "Relu: argument a must hold numbers"),
        ("x", {"a": [1, "b"]}, "argument a mixes ints and strings"),
        ("x", {"a": 2**70}, "must fit in 64 bits"),
        ("x", {"device_option": "cuda"}, "expected a DeviceOption, got str"),
    ],
)
def test_bad_definitions(inputs, arguments, message):
    net = core.Net("net")
    with pytest.raises((TypeError, ValueError), match=message):
        net.Relu(inputs, "y", **arguments)
    assert not net.Proto().op


def test_edits_of_the_proto_are_noticed():
    net = core.Net("net")
    net.Relu("x", "y")
    assert net.BlobIsDefined("y")
    net.Proto().op[0].output[0] = "z"
    net.Sum(["y", "z"], "sum")
    assert net.external_inputs == ["x", "y"]
    assert net.UsesBlob("z") and not net.UsesBlob("sum")


def test_clone_and_append():
    first = core.Net("first")
    first.AddExternalOutput(first.Scale("x", "y", scale=2.0))
    first.Negative("x", "unwanted")
    both = first.AppendNet(first.Clone("second", {"x": "y", "y": "z"}, op_id_mask=[0]))
    assert (both.external_inputs, both.external_outputs, len(both.Proto().op)) == (["x"], ["y", "z"], 3)
    workspace.FeedBlob("x", np.float32(1))
    workspace.RunNetOnce(both)
    assert workspace.FetchBlob("z") == 4
    with pytest.raises(KeyError, match="has no blob"):
        both.AddExternalOutput("nothing")


def test_moving_to_the_gpu_keeps_the_seed():
    net = core.Net("net")
    net.Relu("x", "y")
    net.set_rand_seed(5, sequence_seed=False)
    net.RunAllOnGPU(1, use_cudnn=True)
    assert net.Proto().device_option == core.DeviceOption(caffe2_pb2.CUDA, 1, random_seed=5)
    assert net.Proto().op[0].engine == "CUDNN"
