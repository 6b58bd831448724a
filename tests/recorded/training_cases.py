"""Cases of activations, losses, norms and update rules. The rules of cases.py hold here too."""

import numpy as np

from caffe2.python import brew, cnn, core, model_helper, optimizer, workspace
from caffe2.python.modeling.initializers import Initializer
from caffe2.python.modeling.parameter_sharing import ParameterSharing
from caffe2.python.optimizer_context import UseOptimizer

from .cases import fetch, ints, listing, values
from .optimizer_cases import GRAD, HOST, ITERATION, MEAN, PARAM, RATE, ROWS, SQUARE

NUMBERS, STRUCTURES, LAYERS = {}, {}, {}


def floats(*items):
    return np.array(items, np.float32)


def layer(kind, *inputs, name="", outputs=1, through=0, **arguments):
    """Its outputs, and its inputs' gradients for a random gradient of output `through`."""
    feeds = {f"in{position}": value for position, value in enumerate(inputs)}
    written = [f"out{position}" for position in range(outputs)]

    def build():
        net = core.Net("layer")
        getattr(net, kind)(list(feeds), written, **arguments)
        return net

    def run():
        for blob, value in feeds.items():
            workspace.FeedBlob(blob, value)
        net, gradients = build(), {}
        workspace.RunNetOnce(net)
        if through is not None:
            workspace.FeedBlob("slope", np.asarray(values(*workspace.FetchBlob(written[through]).shape, seed=9)))
            gradients = net.AddGradientOperators({written[through]: net.AddExternalInput("slope")})
            workspace.RunNetOnce(net)
        return {str(blob): fetch(blob) for blob in [*written, *(gradients[x] for x in feeds if x in gradients)]}

    NUMBERS[f"operator_{kind}{name}"], LAYERS[f"operator_{kind}{name}"] = run, (build, feeds)


def last(images):
    return np.ascontiguousarray(np.moveaxis(images, 1, -1))


RAMP, IMAGE, DEEP = floats(-3, -0.5, 0, 0.5, 1, 1.5, 7), values(2, 2, 3, 4), values(2, 6, 1, 3)
for _kind in ("Selu", "Softplus", "Mish", "ThresholdedRelu", "ReluN"):
    layer(_kind, RAMP)
layer("Selu", RAMP, name="_tuned", alpha=0.5, scale=2.0)
layer("Glu", DEEP, through=None, dim=1)
layer("ChannelShuffle", DEEP, group=2, kernel=1)
layer("ChannelShuffle", last(DEEP), name="_nhwc", group=3, order="NHWC")
layer("LpPool", IMAGE, kernel=2, stride=2, pad=1)
layer("LpPool", last(IMAGE), name="_nhwc", global_pooling=1, p=3.0, order="NHWC")
for _mode in ("constant", "reflect", "edge"):
    layer("PadImage", IMAGE[:1], name="_" + _mode, pads=[0, 2, 1, 1], mode=_mode, value=3.0)
layer("PadImage", last(IMAGE[:1]), name="_nhwc", pad=1, mode="reflect", order="NHWC")
layer("ResizeNearest", values(1, 1, 2, 10), height_scale=1.5, width_scale=0.7)
layer("ResizeNearest", last(IMAGE[:1]), floats(2, 0.5), name="_nhwc", order="NHWC")
layer("UpsampleBilinear", IMAGE[:1], height_scale=1.5, width_scale=2.0)
BOXES = floats([1, 0.2, 0, 3, 2.2], [0, 1, 1, 1.2, 1.5], [1, -6, -3, 11, 9], [0, 5, 3.5, 12.5, 8], [0, -9, -9, -4, -4])
layer("RoIAlign", values(2, 1, 7, 9), BOXES, pooled_h=2, pooled_w=3)
layer("RoIAlign", IMAGE, BOXES, name="_sampled", pooled_h=2, sampling_ratio=2, spatial_scale=0.5)
layer("RoIAlign", last(values(2, 2, 7, 9)), BOXES, name="_nhwc", through=None, pooled_w=2, aligned=1, order="NHWC")
layer("InstanceNorm", IMAGE, values(2), values(2, seed=1), outputs=3, epsilon=0.01)
layer("InstanceNorm", last(IMAGE), values(2), values(2, seed=1), name="_nhwc", order="NHWC")
layer("GroupNorm", DEEP, values(6), values(6, seed=1), outputs=3, group=2)
layer("GroupNorm", last(DEEP), values(6), values(6, seed=1), name="_nhwc", outputs=3, group=3, order="NHWC")
layer("CrossEntropy", values(2, 3, low=0.1), values(2, 3, seed=1, low=0))
layer("WeightedSigmoidCrossEntropyWithLogits", values(2, 3), values(2, 3, seed=1, low=0), values(2, 3, seed=2))
CLASSES = ints([[0, -1, 5]], [[2, 2, -1]])
layer("SpatialSoftmaxWithLoss", DEEP, CLASSES, outputs=2, through=1)
layer("SpatialSoftmaxWithLoss", DEEP, CLASSES, values(2, 1, 3, low=0), name="_weighted", outputs=2, through=1)


def update(kind, state, *others, name="", extras="", **arguments):
    """One step, with the state in place."""

    def run():
        names = [f"in{position}" for position in range(len(state) + len(others))]
        for blob, value in zip(names, [*state, *others]):
            workspace.FeedBlob(blob, value, HOST if value is ITERATION else None)
        written = [*names[: len(state)], *extras]
        workspace.RunOperatorOnce(core.CreateOperator(kind, names, written, **arguments))
        return [fetch(blob) for blob in written]

    NUMBERS[f"operator_{kind}{name}"] = run


PAIRS, SOME, FEW = np.stack([SQUARE, MEAN], -1), ints(3, 0), GRAD[:2]
update("Adadelta", [PARAM, SQUARE, SQUARE / 2], GRAD, RATE)
update("SparseAdadelta", [PARAM, SQUARE, SQUARE / 2], ROWS, GRAD, RATE)
update("Wngrad", [PARAM, floats(2)], GRAD, RATE, extras="ab", epsilon=0.5)
update("SparseWngrad", [PARAM, floats(2)], ROWS, GRAD, RATE, epsilon=0.5)
update("Storm", [PARAM, MEAN, floats(2)], GRAD, RATE)
update("SparseStorm", [PARAM, MEAN, floats(2)], GRAD, ROWS, RATE)
update("DecayAdagrad", [PARAM, MEAN, SQUARE], GRAD, RATE, ITERATION, weight_decay=0.1)
update("RowWiseSparseAdagrad", [PARAM, SQUARE[:, 0]], ROWS, GRAD, RATE)
COUNTED = {"weight_decay": 0.1, "counter_halflife": 3, "name": "_counted"}
update("RowWiseSparseAdagrad", [PARAM, SQUARE[:, 0]], SOME, FEW, RATE, np.arange(4.0) * 2, **COUNTED)
update("RowWiseSparseAdam", [PARAM, MEAN, SQUARE[:, 0]], ROWS, GRAD, RATE, ITERATION, extras="a")
update("SmartDecaySparseAdam", [PARAM, MEAN, SQUARE, np.arange(4)], SOME, FEW, RATE, ITERATION)
update("SmartDecaySparseAdam", [PARAM, MEAN, SQUARE, np.arange(4)], ROWS, GRAD, RATE, ITERATION, name="_repeated")
update("Ftrl", [PARAM, PAIRS], GRAD)
update("SparseFtrl", [PARAM, PAIRS], SOME, FEW, floats(0.5), lambda1=0.5)
update("GFtrl", [PARAM, PAIRS], GRAD, alpha=0.5, lambda1=0.3)
TUNED = [floats(0.1), floats(0.5), values(4), MEAN / 9, SQUARE, floats(0.5, 0.6, -0.1, 0.1, 0.4)]
update("YellowFin", [PARAM, MEAN, *TUNED], GRAD, ITERATION, beta=0.8, curv_win_width=4)
update("YellowFin", [PARAM, MEAN, *TUNED], GRAD, ITERATION, name="_nesterov", curv_win_width=4, nesterov=1)


def training(name, builder, *rate, sparse=True, dense=True, **settings):
    """Twelve steps towards 0, for a whole parameter and for rows of another that change at each step."""

    def run():
        model = model_helper.ModelHelper(name="training")
        start = Initializer("GivenTensorFill", values=PARAM)
        parts = [model.create_param("w", [4, 2], start)] if dense else []
        parts += [model.net.Gather([model.create_param("table", [4, 2], start), "rows"], "picked")] if sparse else []
        model.AddGradientOperators([model.net.Sqr(part) for part in parts])
        state = getattr(optimizer, builder)(model, *rate, **settings).get_auxiliary_parameters().local
        workspace.RunNetOnce(model.param_init_net)
        for step in range(12):
            workspace.FeedBlob("rows", ints(step % 3, 3))
            workspace.RunNetOnce(model.net)
        return {str(blob): fetch(blob) for blob in [*model.params, *state]}

    NUMBERS[name] = run


training("adadelta", "build_adadelta", 1.0, max_gradient_norm=1.0)
training("wngrad", "build_wngrad", 5.0, lars=0.5)
training("storm", "build_storm", 0.2, policy="inv")
training("decay_adagrad", "build_decay_adagrad", 0.1, sparse=False, beta1=0.5)
training("ftrl", "build_ftrl", engine="", alpha=0.1, lambda1=0.1, lambda2=0.1)
training("gftrl", "build_gftrl", sparse=False, alpha=0.1, lambda1=0.1, lambda2=0.1)
training("yellowfin", "build_yellowfin", 0.02, sparse=False, beta=0.9, curv_win_width=5)
training("row_wise_adagrad", "build_adagrad", 0.1, dense=False, rowWise=True)
training("row_wise_adam", "build_adam", 0.02, dense=False, rowWise=True)
training("rectified_adam", "build_adam", 0.02, dense=False, enableRAdam=True, beta2=0.9)
training("smart_decay_adam", "build_adam", 0.002, dense=False, use_smart_decay=True)


def branches_in_a_loop():
    """Adds 10 while the count is below 3, and doubles after that. The inner nets' `scratch` is their own."""
    model, test, body, then, otherwise = (model_helper.ModelHelper(name=name) for name in "abcde")
    feeds = {"count": 0, "one": 1, "three": 3, "five": 5, "ten": 10, "total": 0, "scratch": -1}
    for blob, value in feeds.items():
        workspace.FeedBlob(blob, ints(value))
    workspace.FeedBlob("going", np.array([False]))
    test.net.LT(["count", "five"], "going")
    then.net.Copy(then.net.Add(["total", "ten"], "scratch"), "total")
    otherwise.net.Add(["total", "total"], "total")
    brew.cond(body, body.net.LT(["count", "three"], "early"), ["total", "ten"], then, otherwise)
    body.net.Add(["count", "one"], "count")
    brew.loop(model, "going", ["going", *list(feeds)[:-1]], body, test)
    workspace.RunNetOnce(model.net)
    return {blob: fetch(blob) for blob in feeds}


NUMBERS["operator_If_and_While"] = branches_in_a_loop


def norms():
    model = cnn.CNNModelHelper(name="norms")
    model.InstanceNorm("x", "a", 4)
    model.InstanceNorm("x", "b", 4, is_test=True)
    model.SpatialGN("x", "c", 4, init_scale=2.0, group=2)
    brew.arg_min(model, "x", "d", axis=1)
    return [listing(model.param_init_net), listing(model.net), [str(blob) for blob in model.weights + model.biases]]


def shared_parameters_and_their_optimizers():
    model = model_helper.ModelHelper(name="sharing")
    chosen = [optimizer.SgdOptimizer(), optimizer.SgdOptimizer(), None]
    with core.NameScope("top"), ParameterSharing({"b": "a", "c/d": "b"}):
        with core.NameScope("a"), UseOptimizer({"BIAS": chosen[0], "DEFAULT": chosen[1]}):
            brew.fc(model, "x", "fc", 2, 2)
        with core.NameScope("b"), ParameterSharing({"inner": ""}), core.NameScope("inner"):
            brew.fc(model, "x", "fc", 2, 2)
        with core.NameScope("c"):
            with UseOptimizer(chosen[0]):
                brew.fc(model, "x", "fc", 2, 2)
            with core.NameScope("d"):
                brew.fc(model, "x", "other", 2, 2)
    return [listing(model.net), {str(p): chosen.index(model.get_param_info(p).optimizer) for p in model.params}]


STRUCTURES.update(norms=norms, sharing=shared_parameters_and_their_optimizers)
