"""Cases of whole models. The rules of cases.py hold here too."""

import argparse
import hashlib
import sys
from unittest import mock

import numpy as np

from caffe2.python import core, experiment_util, model_helper
from caffe2.python.models import resnet

from .cases import listing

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
