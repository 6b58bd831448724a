"""Optimizers, their operators and learning-rate policies, under the rules in cases.py."""

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, optimizer, workspace
from caffe2.python.modeling.initializers import Initializer, PseudoFP16Initializer

from .cases import array, fetch, ints, values

CASES = {}
HOST = core.DeviceOption(caffe2_pb2.CPU)


def dense_layer(model, x, name, shape, half):
    kind = PseudoFP16Initializer if half else Initializer
    params = [
        model.create_param(name + suffix, size, kind("GivenTensorFill", values=values(*size)), tag)
        for suffix, size, tag in (("_w", shape, "WEIGHT"), ("_b", shape[:1], "BIAS"))
    ]
    # The original has no float16 FC on the CPU.
    return model.net.FC([x, *(model.net.HalfToFloat(p, p + "_wide") if half else p for p in params)], name)


def training(name, builder, rate, sparse=True, half=(False, False), decay=None, **settings):
    """Twenty steps. With `sparse` the model has an embedding, some of whose rows repeat in a batch."""

    def run():
        model, x = model_helper.ModelHelper(name="training"), "x"
        if sparse:
            table = model.create_param("table", [5, 4], Initializer("GivenTensorFill", values=values(5, 4)))
            x = model.net.Gather([table, "rows"], "embedded")
        hidden = brew.tanh(model, dense_layer(model, x, "fc1", [3, 4], half[0]), "tanh")
        scores = dense_layer(model, hidden, "fc2", [4, 3], half[1])
        _, loss = model.net.SoftmaxWithLoss([scores, "label"], ["prob", "loss"])
        model.AddGradientOperators([loss])
        if decay:
            optimizer.add_weight_decay(model, decay)
        state = getattr(optimizer, builder)(model, rate, **settings).get_auxiliary_parameters().local
        workspace.RunNetOnce(model.param_init_net)
        workspace.FeedBlob("x", values(6, 4))
        clips = sparse and "max_gradient_norm" in settings  # Caffe2's norm is wrong for rows that repeat.
        workspace.FeedBlob("rows", ints(4, 1, 3, 0) if clips else ints(4, 1, 4, 0, 4, 1))
        workspace.FeedBlob("label", ints(0, 1, 2, 3) if clips else ints(0, 1, 2, 3, 0, 1))
        if settings.get("allow_lr_injection"):
            workspace.FeedBlob("lr_injection", np.array([0.5], np.float32), HOST)
        workspace.CreateNet(model.net)
        workspace.RunNet(model.net, 20)
        extras = [blob for blob in workspace.Blobs() if blob.endswith(("_w_fp32", "_effective_lr", "_update"))]
        return {str(blob): fetch(blob) for blob in [*model.params, *state, *extras, loss, "optimizer_iteration"]}

    CASES[name] = run


training("weight_decay", "build_sgd", 0.2, decay=0.05, momentum=0.9)
training("adagrad", "build_adagrad", 0.1)
training("adagrad_weight_decay", "build_adagrad", 0.1, weight_decay=0.1, epsilon=0.01, sparse_dedup_aggregator="sum")
training("adagrad_decay", "build_adagrad", 0.1, sparse=False, decay=0.01, output_effective_lr_and_update=True)
training("adagrad_lars", "build_adagrad", 0.1, lars=0.5, output_effective_lr=True)
training("adam", "build_adam", 0.02)
training("adam_tuned", "build_adam", 0.05, beta1=0.5, beta2=0.9, epsilon=0.01, sparse_dedup_aggregator="mean")
training("adam_clipped", "build_adam", 0.05, max_gradient_norm=0.2, allow_lr_injection=True, policy="exp", gamma=0.9)
training("rms_prop", "build_rms_prop", 0.01, sparse=False)
training("rms_prop_momentum", "build_rms_prop", 0.05, sparse=False, momentum=0.9, epsilon=0.01)
training("half_plain", "build_multi_precision_sgd", 0.2, sparse=False, half=(True, True))
training("half_mixed", "build_multi_precision_sgd", 0.1, half=(True, False), momentum=0.9)


def operator(name, kind, inputs, outputs, **arguments):
    """One run. An output that is a number overwrites the input at that position."""

    def run():
        names = [f"in{position}" for position in range(len(inputs))]
        for blob, value in zip(names, inputs):
            workspace.FeedBlob(blob, value, HOST if value.dtype == np.int64 else None)
        written = [names[each] if isinstance(each, int) else each for each in outputs]
        workspace.RunOperatorOnce(core.CreateOperator(kind, names, written, **arguments))
        return [fetch(blob) for blob in written]

    CASES["operator_" + name] = run


PARAM, MEAN, SQUARE, GRAD = values(4, 2), values(4, 2, seed=1), values(4, 2, seed=2, low=0), values(4, 2, seed=3)
RATE, ITERATION, ROWS = np.array([-0.3], np.float32), np.array([3], np.int64), ints(2, 0, 2, 2)
operator("adagrad", "Adagrad", [PARAM, SQUARE, GRAD, RATE], "abcd", decay=0.8, weight_decay=0.1)
operator("sparse_adagrad", "SparseAdagrad", [PARAM[:, 0], SQUARE[:, 0], ROWS, GRAD[:, 0], RATE], [0, 1])
operator("adam", "Adam", [PARAM, MEAN, SQUARE, GRAD, RATE, ITERATION], "abcd")
operator("sparse_adam", "SparseAdam", [PARAM, MEAN, SQUARE, ROWS, GRAD, RATE, ITERATION], [0, 1, 2, "d"])
operator("rms_prop", "RmsProp", [GRAD, SQUARE, MEAN, RATE], [0, 1, 2], decay=0.7, momentum=0.5)
operator("float_to_half", "FloatToHalf", [np.array([0.1, -1e6, 1e6, 2049], np.float32)], "y", clip=True)


def policy(name, base_lr=0.01, **arguments):
    def run():
        rates = []
        for iteration in range(1, 31):
            workspace.FeedBlob("i", np.array([iteration], np.int64), HOST)
            workspace.RunOperatorOnce(core.CreateOperator("LearningRate", "i", "r", base_lr=base_lr, **arguments))
            rates.append(workspace.FetchBlob("r") / np.float32(base_lr))
        return array(np.array(rates))

    arguments["policy"] = name.split("_")[0]
    CASES["policy_" + name] = run


WARMUP = {"start_warmup_multiplier": 0.2, "constant_warmup_num_iter": 3, "linear_warmup_num_iter": 4}
policy("slope", num_iter_1=4, num_iter_2=12, multiplier_1=0.9, multiplier_2=0.2)
policy("slope_from_default", num_iter_2=9, multiplier_2=0.7)
policy("slope_rising", num_iter_1=4, num_iter_2=12, multiplier_1=0.2, multiplier_2=0.9)
policy("slope_to_default", num_iter_1=2, num_iter_2=9, multiplier_1=0.7)
policy("cyclical_dipping", stepsize=5)
policy("cosine_rising", min_lr=0.9, period=9)
policy("cyclical", base_lr=-0.01, max_lr=0.05, stepsize=4, decay=0.5)
policy("cyclical_defaults", base_lr=0.001, stepsize=3)
policy("cosine", min_lr=0.2, max_lr=0.9, period=7, lr_shrink=0.5)
policy("cosine_growing", period=4, t_mult=2.0)
policy("cosine_defaults")
policy("constantThenLinearWarmup", **WARMUP)
policy("constantThenLinearWarmup_defaults")
policy("compositeCyclical", cyclical_max_lr=0.03, cyclical_step_size=3, cyclical_decay=0.5, **WARMUP)
policy("compositeCyclical_defaults", cyclical_step_size=3, **WARMUP)
policy("compositeCosine", cosine_min_lr=0.3, cosine_max_lr=0.8, cosine_period=5, cosine_t_mult=1.5, **WARMUP)
policy("compositeCosine_defaults", constant_warmup_num_iter=2, linear_warmup_num_iter=2)
policy(
    "composite",
    sub_policy_num_iters=[5, 6, 7],
    sub_policy_0_policy="linearWarmup",
    sub_policy_0_num_iter=8,
    sub_policy_1_policy="exp",
    sub_policy_1_gamma=0.9,
    sub_policy_1_lr_scale=2.0,
    sub_policy_2_policy="cyclical",
    sub_policy_2_max_lr=0.04,
    sub_policy_2_stepsize=3,
)
