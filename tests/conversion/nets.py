"""Small nets to convert, and a way to run a net beside its module."""

import numpy as np
import torch

from c2dropout import brew, model_helper, workspace

IMAGES = {"data": (1, 1, 8, 8)}


def convnet(is_test=True, order="NCHW"):
    model = model_helper.ModelHelper(name="convnet", arg_scope={"order": order})
    x = brew.conv(model, "data", "conv", 1, 4, 3)
    x = brew.spatial_bn(model, x, "res.bn", 4, is_test=is_test, momentum=0.8)
    x = brew.lrn(model, brew.relu(model, x, x), "lrn", size=3, alpha=0.1, beta=0.75)
    x = brew.fc(model, brew.max_pool(model, x, "pool", kernel=2, stride=2), "head/fc", 36, 10)
    brew.softmax(model, brew.dropout(model, x, "dropped", ratio=0.25, is_test=is_test), "prob")
    workspace.RunNetOnce(model.param_init_net)
    random = np.random.default_rng(0)
    for name in ("res.bn_rm", "res.bn_riv", "res.bn_b", "conv_b"):
        workspace.FeedBlob(name, random.uniform(0.5, 1.5, 4).astype(np.float32))
    return model


def run_net(net, outputs, **inputs):
    for name, value in inputs.items():
        workspace.FeedBlob(name, value.detach().cpu().numpy())
    workspace.RunNetOnce(net)
    return [torch.from_numpy(workspace.FetchBlob(name)) for name in outputs]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_device=False)
