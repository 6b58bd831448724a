"""Reductions, losses, fills and tools, as scripts that run on the original Caffe2 and on c2dropout.

They must stay valid Python 3.8. Each returns plain data.
"""

import functools
import tempfile
from pathlib import Path

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, utils, workspace

from .cases import fetch, ints, listing, values

NUMBERS, STRUCTURES = {}, {}


def operator(name, kind, inputs, differentiate=True, **arguments):
    """Its output, and its inputs' gradients. A second case lists the gradient operators."""
    names = [f"in{position}" for position in range(len(inputs))]

    def build():
        net = core.Net("operator")
        getattr(net, kind)(names, "out", **arguments)
        return net

    def run():
        for blob, value in zip(names, inputs):
            workspace.FeedBlob(blob, value)
        net = build()
        workspace.RunNetOnce(net)
        results = {"out": fetch("out")}
        if differentiate:
            workspace.FeedBlob("slope", np.asarray(values(*results["out"]["shape"], seed=9)))
            gradients = net.AddGradientOperators({"out": net.AddExternalInput("slope")})
            workspace.RunNetOnce(net)
            results.update({blob + "_grad": fetch(gradients[blob]) for blob in names if blob in gradients})
        return results

    def structure():
        net = build()
        net.AddGradientOperators({"out": net.AddExternalInput("slope")})
        return listing(net)

    NUMBERS[name] = run
    if differentiate:
        STRUCTURES[name] = structure


CUBE, TIES = values(2, 3, 2), np.array([[1, 1, -2], [0, 0, 0]], np.float32)
for _kind in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2"):
    operator(_kind, _kind, [CUBE])
    operator(_kind + "_axes", _kind, [CUBE], axes=[2, 0], keepdims=0)
    operator(_kind + "_ties", _kind, [TIES], axes=[-1])
    operator(_kind + "_empty", _kind, [values(2, 0)], differentiate=False, axes=[1])
for _kind in ("ReduceSum", "ReduceMax", "ReduceMin"):
    operator(_kind + "_integers", _kind, [ints(3, -1, 7)], differentiate=False, keepdims=0)
for _kind, _lengths in (("ReduceFrontMax", ints(1, 2, 1)), ("ReduceBackMax", ints(1, 2))):
    operator(_kind, _kind, [CUBE], num_reduce_dim=2)
    operator(_kind + "_ties", _kind, [TIES])
    operator(_kind + "_lengths", _kind, [TIES - 3, _lengths])
for _shape in ((2, 3, 2), (3,), ()):
    _pair = [np.asarray(4 * values(*_shape), np.float32), np.asarray(values(*_shape, seed=1, low=0))]
    for _kind in ("SquaredL2Distance", "SigmoidCrossEntropyWithLogits"):
        operator(f"{_kind}_{len(_shape)}d", _kind, _pair)
for _form in ("log_D_trick", "unjoined_lr_loss"):
    operator(_form, "SigmoidCrossEntropyWithLogits", [4 * CUBE, values(2, 3, 2, seed=1, low=0)], **{_form: 1})
operator("huge_logits", "SigmoidCrossEntropyWithLogits", [500 * TIES, values(2, 3, low=0)])
operator("int16", "GivenTensorInt16Fill", [], differentiate=False, shape=[2, 1], values=[-300, 7])
operator("bytes", "GivenTensorByteStringToUInt8Fill", [], differentiate=False, shape=[1, 3], values=[b"a\xff\0"])
operator("Exp", "Exp", [CUBE])
operator("Sqrt", "Sqrt", [CUBE + 1.5])
operator("Abs", "Abs", [TIES])
operator("ArgMax_ties", "ArgMax", [TIES], differentiate=False)
operator("ArgMax_axis", "ArgMax", [CUBE], differentiate=False, axis=1, keepdims=0)
operator("ArgMax_integers", "ArgMax", [ints(3, -1, 7)], differentiate=False)
for _kind, _dtype in (("UniformFill", np.float32), ("UniformIntFill", np.int32)):
    for _form, _most in (("equal", 3), ("crossed", 2)):
        operator(f"{_kind}_{_form}", _kind, [CUBE, np.array(3, _dtype), np.array([_most], _dtype)], differentiate=False)
for _top in (1, 2, 5):
    operator(f"Accuracy_{_top}", "Accuracy", [TIES, ints(1, 2)], differentiate=False, top_k=_top)
operator("Summarize", "Summarize", [CUBE], differentiate=False)
operator("Summarize_one", "Summarize", [values(1)], differentiate=False)


def structure(function):
    STRUCTURES[function.__name__] = function
    return function


@structure
def strings():
    op = core.CreateOperator("GivenTensorStringFill", [], "out", shape=[1, 2], values=["text", b"\xff\0"])
    workspace.RunOperatorOnce(op)
    return repr(workspace.FetchBlob("out").tolist())


@structure
def constant_strings():
    net = core.Net("strings")
    net.ConstantFill([], "given", shape=[1, 2], dtype=core.DataType.STRING, value=b"a\xff\0")
    net.ConstantFill([], "default", shape=[2], dtype=core.DataType.STRING)
    workspace.RunNetOnce(net)
    return repr([array.tolist() for array in workspace.FetchBlobs(["given", "default"])])


def momentum_steps(outputs, nesterov):
    for seed, blob in enumerate(("grad", "velocity")):
        workspace.FeedBlob(blob, values(2, 3, seed=seed))
    workspace.FeedBlob("rate", np.array([0.3], np.float32))
    op = core.CreateOperator("MomentumSGD", ["grad", "velocity", "rate"], outputs, momentum=0.8, nesterov=nesterov)
    workspace.RunOperatorMultiple(op, 2)
    return [fetch(blob) for blob in ["grad", "velocity", *outputs]]


for _outputs in (["step", "moved"], ["grad", "velocity"]):
    for _nesterov in (0, 1):
        NUMBERS[f"MomentumSGD_{_outputs[0]}_{_nesterov}"] = functools.partial(momentum_steps, _outputs, _nesterov)


def extracted(**options):
    model = model_helper.ModelHelper("whole")
    model.Copy("raw", "data")
    model.StopGradient("data", "data")
    brew.fc(model, "data", "hidden", 2, 2)
    model.Relu("other", "aside")
    model.Accuracy(["hidden", "label"], "accuracy")
    brew.dropout(model, "hidden", "dropped", is_test=1)
    model.Sum(["dropped", "aside", "extra"], "scores")
    model.AddGradientOperators([model.AveragedLoss("scores", "loss")])
    net, others = model_helper.ExtractPredictorNet(model.Proto(), ["data"], ["scores"], **options)
    proto = net.Proto()
    return [listing(net), sorted(map(str, others)), sorted(proto.external_input), sorted(proto.external_output)]


STRUCTURES["extracted"] = extracted
STRUCTURES["extracted_renamed"] = lambda: extracted(renames={"data": "image", "hidden_w": "w", "scores": "y"})
STRUCTURES["extracted_moved"] = lambda: extracted(device=core.DeviceOption(caffe2_pb2.CUDA, 1))
STRUCTURES["extracted_disabled"] = lambda: extracted(disabled_inputs=["label"])


@structure
def tensor_messages():
    kinds = ("float32", "float64", "int8", "uint8", "int16", "uint16", "int32", "int64")
    messages = [utils.NumpyArrayToCaffe2Tensor(np.arange(6, dtype=kind).reshape(2, 3).T, kind) for kind in kinds]
    return [[each.SerializeToString().hex(), utils.Caffe2TensorToNumpyArray(each).tolist()] for each in messages]


@structure
def small_tools():
    init, net = core.Net("init"), core.Net("main")
    counters = [str(utils.BuildUniqueMutexIter(init, net, iter_val=3)) for _ in range(2)]
    first, second = (core.CreateOperator("Relu", "x", "y", name, a=1, b=[1.5], c="s", d=[]) for name in "ab")
    return {
        "counter": [counters, listing(init), listing(net)],
        "arguments": repr(utils.ArgsToDict(first.arg)),
        "equal": [utils.OpAlmostEqual(first, second), utils.OpAlmostEqual(first, second, "name")],
        "layouts": [utils.NHWC2NCHW(values(1, 2, 3, 4)).shape, utils.NCHW2NHWC(values(1, 2, 3, 4)).shape],
    }


@structure
def printed_files():
    with tempfile.TemporaryDirectory() as folder:
        workspace.ResetWorkspace(folder)
        workspace.FeedBlob("x", CUBE)
        workspace.FeedBlob("n", ints(4, -5))
        net = core.Net("printing")
        net.Print("x", [], to_file=1, limit=3, every_n=2)
        net.Print("n", [], to_file=1)
        net.Summarize("x", [], to_file=1)
        workspace.CreateNet(net)
        workspace.RunNet(net, 3)
        workspace.ResetWorkspace(".")
        return {path.name: path.read_text() for path in Path(folder).iterdir()}


@structure
def closed_queue():
    def run(kind, inputs, outputs, **arguments):
        workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))

    seen = []
    run("CreateBlobsQueue", [], "queue", capacity=2)
    for number in range(3):
        workspace.FeedBlob("x", ints(number))
        run("SafeEnqueueBlobs", ["queue", "x"], ["x", "failed"])
        run("CloseBlobsQueue", "queue", [])
        seen.append(fetch("failed"))
    for _ in range(3):
        run("SafeDequeueBlobs", "queue", ["y", "failed"])
        seen.append([fetch("y"), fetch("failed")])
    return seen


def python_product():
    def multiply(inputs, outputs):
        outputs[0].reshape(inputs[0].shape)
        outputs[0].data[...] = inputs[0].data * inputs[1].data
        outputs[1].init([1], caffe2_pb2.TensorProto.INT32)
        outputs[1].data[0] = inputs[0].data.size

    def multiply_gradient(inputs, outputs):
        a, _, _, _, slope = inputs
        outputs[0].feed(a.data * slope.data)

    for seed, blob in enumerate(("a", "b", "slope")):
        workspace.FeedBlob(blob, values(2, 2, seed=seed))
    net = core.Net("python")
    net.Python(multiply, multiply_gradient, grad_output_indices=[0], grad_input_indices=[1])(["a", "b"], ["y", "n"])
    gradients = net.AddGradientOperators({"y": net.AddExternalInput("slope")})
    workspace.RunNetOnce(net)
    return [fetch("y"), fetch("n"), fetch(gradients["b"])]


NUMBERS["python_product"] = python_product
