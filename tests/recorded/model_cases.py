"""Cases of whole models. The rules of cases.py hold here too."""

import argparse
import hashlib
import sys
from unittest import mock

import numpy as np

from caffe2.python import brew, core, data_parallel_model, experiment_util, model_helper, optimizer, workspace
from caffe2.python.models import resnet

from .cases import fetch, listing, values

NUMBERS, STRUCTURES = {}, {}


def structure(name, build):
    """A whole listing would take 50 KB, so it keeps the ends and a digest."""

    def run():
        model = model_helper.ModelHelper(name="m", arg_scope={"use_cudnn": False})
        with core.NameScope("gpu_0"):
            result = build(model)
        lines = listing(model.net) + listing(model.param_init_net)
        digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        return [str(result), len(lines), lines[:3], listing(model.net)[-2:], digest]

    STRUCTURES[name] = run


def blocks(model, normed=True):
    builder = resnet.ResNetBuilder(model, "data", no_bias=False, is_test=False, bn_epsilon=0.01, bn_momentum=0.5)
    builder.add_simple_block(2, 4, down_sampling=True, spatial_batch_norm=normed)
    width = builder.add_bottleneck(4, 4, 2, stride=2, group=2, spatial_batch_norm=normed)
    builder.add_conv(width, 3, kernel=1)
    builder.add_spatial_bn(3)
    return builder.add_relu()


structure("resnet50", lambda m: resnet.create_resnet50(m, "data", 3, 1000, label="label"))
structure("resnet50_scores", lambda m: resnet.create_resnet50(m, "data", 1, 5, None, True, True, 1, 3, 1, 4))
structure("resnext18", lambda m: resnet.create_resnext(m, "data", 3, 7, 18, 4, 2, bn_epsilon=0.1, bn_momentum=0.3))
structure("resnext101", lambda m: resnet.create_resnext(m, "data", 3, 7, 101, 32, 4, is_test=True))
structure("resnet_32x32", lambda m: resnet.create_resnet_32x32(m, "data", 3, 2, 10))
structure("resnet_blocks", blocks)
structure("resnet_blocks_without_norms", lambda m: blocks(m, normed=False))


def pictures():
    with mock.patch.dict(sys.modules, matplotlib=mock.MagicMock()):
        from caffe2.python import visualize

        viewer, data = visualize.PatchVisualizer(gap=2), np.arange(60.0)
        images = [
            viewer.ShowSingle(data[:9]),
            viewer.ShowMultiple(data.reshape(5, 2, 2, 3)),
            viewer.ShowMultiple(data.reshape(15, 4), ncols=6, bg_func=np.max),
            viewer.ShowImages(visualize.ChannelLast(data.reshape(10, 1, 2, 3))),
            viewer.ShowChannels(data.reshape(3, 4, 5)),
            visualize.ChannelFirst(data.reshape(3, 4, 5)),
        ]
    return [np.round(image, 6).tolist() for image in images]


def experiment_log():
    other = mock.Mock()
    log = experiment_util.ModelTrainerLog("run", argparse.Namespace(rate=0.5), [other])
    for count in (10, 30):
        log.log(count, count // 10, {"loss": 1 / count, "epoch": 0})
    with open(log.filename) as file:
        lines = file.read().splitlines()
    rows = [row.split(",")[2:5] + row.split(",")[6:] for row in lines[2:]]  # Without the times.
    return [lines[:2], rows, sorted(other.set_runtime_args.call_args[0][0]), list(other.log.call_args[0][0])]


STRUCTURES.update(pictures=pictures, experiment_log=experiment_log)


def joint_norms():
    def forward(model, loss_scale):
        x = "x"
        for name in ("first", "second"):
            x = brew.spatial_bn(model, brew.conv(model, x, name, 2, 2, 1, no_bias=True), name + "_bn", 2, is_test=False)
            x = brew.tanh(model, x, x)
        return [model.net.Scale(model.net.AveragedLoss(model.net.Mul([x, "x"], "y"), "mean"), "loss", scale=loss_scale)]

    model = model_helper.ModelHelper(name="m")
    data_parallel_model.Parallelize_CPU(
        model,
        lambda model: None,
        forward,
        optimizer_builder_fun=lambda model: optimizer.build_sgd(model, 0.5),
        devices=[0, 1, 2],
        combine_spatial_bn=True,
    )
    workspace.RunNetOnce(model.param_init_net)
    host = core.DeviceOption(0)
    for replica in range(3):
        workspace.FeedBlob(f"cpu_{replica}/x", values(2, 2, 3, 1, seed=replica), host)
        for seed, name in enumerate(("first_w", "second_w")):
            workspace.FeedBlob(f"cpu_{replica}/{name}", values(2, 2, 1, 1, seed=seed), host)
    for _ in range(2):
        workspace.RunNetOnce(model.net)
    names = "cpu_0/first_w", "cpu_0/first_bn_s", "cpu_0/second_bn_b", "cpu_0/second_bn_rm", "cpu_0/second_bn_riv"
    return {name: fetch(name) for name in (*names, "cpu_2/loss")}


NUMBERS["joint_norms"] = joint_norms
