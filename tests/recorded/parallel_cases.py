"""data_parallel_model in one process, under the rules in cases.py."""

import re

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, data_parallel_model, model_helper, optimizer, scope, workspace

from .cases import fetch, values

STRUCTURE, NUMBERS = {}, {}


def forward(model, loss_scale):
    def given(*shape):
        return "GivenTensorFill", {"values": values(*shape)}

    hidden = brew.fc(model, "x", "fc1", 4, 3, weight_init=given(3, 4))
    images = model.net.ExpandDims(brew.tanh(model, hidden, "tanh"), "images", dims=[2])
    hidden = brew.spatial_bn(model, images, "bn", 3, is_test=False)
    scores = brew.fc(model, hidden, "fc2", 3, 4, weight_init=given(4, 3))
    _, loss = model.net.SoftmaxWithLoss([scores, "label"], ["prob", "mean_loss"])
    return [model.Scale(loss, "loss", scale=loss_scale)]


def update_by_hand(model):
    rate = model.net.LearningRate(brew.iter(model, "ITER"), "LR", base_lr=0.2, policy="step", stepsize=2, gamma=0.5)
    for param in model.GetParams():
        grad, speed = model.param_to_grad[param], model.param_init_net.ConstantFill(param, param + "_m", value=0.0)
        model.net.MomentumSGDUpdate([grad, speed, rate, param], [grad, speed, param], momentum=0.5)


def with_optimizer(**settings):
    def build(model):
        optimizer.add_weight_decay(model, 0.01)
        return optimizer.build_sgd(model, 0.2, momentum=0.9, **settings)

    return {"optimizer_builder_fun": build}


BY_HAND = {"param_update_builder_fun": update_by_hand}


def names(blobs):
    """Optimizers are numbered within a process."""
    return sorted(re.sub(r"Optimizer_\d+", "Optimizer", str(blob)) for blob in blobs)


def calls(name, **settings):
    """What each builder function receives, in order, and what the model then says of itself."""

    def run():
        heard = []

        def listening(label, function):
            def listen(model, *arguments):
                device = scope.CurrentDeviceScope()
                place = None if device is None else [device.device_type, device.device_id]
                heard.append([label, list(arguments), scope.CurrentNameScope(), place, names(model.GetParams())])
                return function(model, *arguments)

            return listen

        functions = {"forward_pass_builder_fun": forward, **{k: v for k, v in settings.items() if callable(v)}}
        for label in ("input_builder_fun", "post_sync_builder_fun", "pre_grad_net_transformer_fun"):
            functions[label] = lambda model: None
        functions["net_transformer_fun"] = lambda model, *_: None
        model = model_helper.ModelHelper(name=name)
        arguments = {"devices": [2, 5], **settings, **{k: listening(k, v) for k, v in functions.items()}}
        data_parallel_model.Parallelize_CPU(model, **arguments)
        found = {"heard": heard, "model": [model._devices, model._device_prefix, model._device_type]}
        if model.param_to_grad:
            found["gradients"] = sorted([str(param), str(grad)] for param, grad in model.param_to_grad.items())
            found["checkpoint"] = names(data_parallel_model.GetCheckpointParams(model))
        if "optimizer_builder_fun" in settings:  # Without one, the original raises.
            found["rates"] = names(data_parallel_model.GetLearningRateBlobNames(model))
        return found

    STRUCTURE[name] = run


calls("calls_by_hand", **BY_HAND)
calls("calls_optimizer", **with_optimizer())
calls("calls_forward_only")
calls("calls_rendezvous", rendezvous=dict(kv_handler="store", shard_id=1, num_shards=3, engine="GLOO"), **BY_HAND)


def helpers():
    def summary(net):
        return [[op.type, list(op.input), list(op.output), op.device_option.device_id] for op in net.Proto().op]

    other = core.Net("other")
    other.Add([other.Relu("a", "b"), "c"], "d")
    converted = data_parallel_model.ConvertNetForDevice(other, core.DeviceOption(caffe2_pb2.CUDA, 3))
    model = model_helper.ModelHelper(name="extracted")
    data_parallel_model.Parallelize_CPU(model, lambda model: None, forward, devices=[1, 2])
    net, needed = data_parallel_model.ExtractPredictorNet(model, ["x"], ["tanh"], core.DeviceOption(caffe2_pb2.CPU))
    sparse = core.GradientSlice(core.BlobReference("gpu_0/i"), core.BlobReference("gpu_0/v"))
    return {
        "converted": [summary(converted), list(converted.Proto().external_input)],
        "extracted": [summary(net), names(needed)],
        "stripped": [data_parallel_model.stripBlobName(each) for each in ("gpu_0/a/b", sparse)],
    }


STRUCTURE["helpers"] = helpers


def training(name, blockwise=False, sync=(), **settings):
    """Four rounds on three devices, each with its own data."""

    def run():
        model, devices = model_helper.ModelHelper(name=name), [0, 1, 2]
        build = data_parallel_model.Parallelize_CPU_BMUF if blockwise else data_parallel_model.Parallelize_CPU
        build(model, lambda model: None, forward, devices=devices, **settings)
        if sync:
            data_parallel_model.AddBlobSync(model, sync)
        random = np.random.RandomState(0)
        for turn in range(4):
            for device in devices:
                workspace.FeedBlob(f"cpu_{device}/x", random.randn(6, 4).astype(np.float32))
                workspace.FeedBlob(f"cpu_{device}/label", random.randint(4, size=6).astype(np.int32))
            if turn == 0:
                data_parallel_model.RunInitNet(model)
                if "warmup_iterations" in settings:
                    data_parallel_model.RunWarmup(model)
            data_parallel_model.RunNet(model, 2)
        shown = [f"cpu_{device}/{blob}" for device in (0, 2) for blob in ("loss", "bn_rm", *sync)]
        trained = (0,) if settings.get("shared_model") else (0, 2)
        shown += [f"cpu_{device}/{blob}" for device in trained for blob in ("fc1_w", "bn_s", "fc2_b")]
        return {blob: fetch(blob) for blob in shown}

    NUMBERS[name] = run


training("by_hand", **BY_HAND)
training("optimizer", **with_optimizer())
# The original counts the gradient once for each of the three devices, and c2dropout counts it once.
COPIES = 3 if optimizer.__name__.startswith("c2dropout") else 1
training("clipped", **with_optimizer(max_gradient_norm=0.1 / COPIES**0.5))
training("shared_model", shared_model=True, **with_optimizer(max_gradient_norm=0.1))
training("shared_model_by_hand", shared_model=True, **BY_HAND)
training("own_statistics", broadcast_computed_params=False, **BY_HAND)
training("blob_sync", sync=["prob"], **BY_HAND)
training("blocks", blockwise=True, **BY_HAND)
training("blocks_nesterov", blockwise=True, nesterov=True, block_momentum=0.4, block_learning_rate=0.7, **BY_HAND)
training(
    "blocks_warmed",
    blockwise=True,
    warmup_iterations=3,
    reset_momentum_sgd=True,
    add_blobs_to_sync=["bn_rm"],
    **BY_HAND,
)
CASES = {**STRUCTURE, **NUMBERS}
