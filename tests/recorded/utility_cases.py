"""Reductions, losses, fills and tools, as scripts that run on the original Caffe2 and on c2dropout.

They must stay valid Python 3.8. Each returns plain data.
"""

import numpy as np

from caffe2.python import core, workspace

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


def structure(function):
    STRUCTURES[function.__name__] = function
    return function


@structure
def strings():
    op = core.CreateOperator("GivenTensorStringFill", [], "out", shape=[1, 2], values=["text", b"\xff\0"])
    workspace.RunOperatorOnce(op)
    return repr(workspace.FetchBlob("out").tolist())
