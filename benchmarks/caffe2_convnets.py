"""Well-known convnets with dropout, written for Caffe2. They run both on c2dropout and on the original's Python 3.8.

Each takes a CNNModelHelper and whether it predicts, reads the blob "data", and returns its logits.
"""

from __future__ import annotations

from typing import Any


def _conv(model: Any, x: Any, name: str, before: int, after: int, kernel: int, **options: Any) -> Any:
    x = model.Conv(x, name, before, after, kernel, weight_init=model.MSRAInit, **options)
    return model.Relu(x, x)


def _classifier(model: Any, x: Any, width: int, hidden: int, is_test: bool) -> Any:
    for name in ("fc6", "fc7"):
        x, width = model.Relu(model.FC(x, name, width, hidden), name), hidden
        x = model.Dropout(x, f"{name}_drop", is_test=is_test)
    return model.FC(x, "logits", hidden, 1000)


def alexnet(model: Any, is_test: bool) -> Any:
    x = model.LRN(_conv(model, "data", "conv1", 3, 96, 11, stride=4), "norm1", size=5, alpha=1e-4, beta=0.75, bias=1.0)
    x = _conv(model, model.MaxPool(x, "pool1", kernel=3, stride=2), "conv2", 96, 256, 5, pad=2, group=2)
    x = model.MaxPool(model.LRN(x, "norm2", size=5, alpha=1e-4, beta=0.75, bias=1.0), "pool2", kernel=3, stride=2)
    x = _conv(model, _conv(model, x, "conv3", 256, 384, 3, pad=1), "conv4", 384, 384, 3, pad=1, group=2)
    x = model.MaxPool(_conv(model, x, "conv5", 384, 256, 3, pad=1, group=2), "pool5", kernel=3, stride=2)
    return _classifier(model, x, 256 * 6 * 6, 4096, is_test)


def vgg(model: Any, is_test: bool) -> Any:
    """With 11 layers."""
    x, before = "data", 3
    for stage, widths in enumerate([[64], [128], [256, 256], [512, 512], [512, 512]]):
        for position, width in enumerate(widths):
            x, before = _conv(model, x, f"conv{stage}_{position}", before, width, 3, pad=1), width
        x = model.MaxPool(x, f"pool{stage}", kernel=2, stride=2)
    return _classifier(model, x, 512 * 7 * 7, 4096, is_test)


def squeezenet(model: Any, is_test: bool) -> Any:
    """Version 1.1."""
    x, before = _conv(model, "data", "conv1", 3, 64, 3, stride=2), 64
    for fire, narrow in enumerate([16, 16, 32, 32, 48, 48, 64, 64]):
        if fire in (0, 2, 4):
            x = model.MaxPool(x, f"pool{fire}", kernel=3, stride=2, legacy_pad=3)
        x = _conv(model, x, f"squeeze{fire}", before, narrow, 1)
        wide = [_conv(model, x, f"expand{fire}_{side}", narrow, 4 * narrow, side, pad=side // 2) for side in (1, 3)]
        x, before = model.Concat(wide, f"fire{fire}"), 8 * narrow
    x = _conv(model, model.Dropout(x, "drop", is_test=is_test), "conv10", before, 1000, 1)
    return model.net.Flatten(model.AveragePool(x, "pool10", global_pooling=True), "logits")


_INCEPTIONS = [
    (64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64), (192, 96, 208, 16, 48, 64), (160, 112, 224, 24, 64, 64),
    (128, 128, 256, 24, 64, 64), (112, 144, 288, 32, 64, 64), (256, 160, 320, 32, 128, 128),
    (256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128),
]  # fmt: skip


def googlenet(model: Any, is_test: bool) -> Any:
    x = model.MaxPool(_conv(model, "data", "conv1", 3, 64, 7, stride=2, pad=3), "pool1", kernel=3, stride=2, pad=1)
    x, before = _conv(model, _conv(model, x, "conv2a", 64, 64, 1), "conv2", 64, 192, 3, pad=1), 192
    for n, (single, before_3, three, before_5, five, pooled) in enumerate(_INCEPTIONS):
        if n in (0, 2, 7):
            x = model.MaxPool(x, f"pool_before{n}", kernel=3, stride=2, legacy_pad=3)
        branches = [
            _conv(model, x, f"i{n}_1", before, single, 1),
            _conv(model, _conv(model, x, f"i{n}_3a", before, before_3, 1), f"i{n}_3", before_3, three, 3, pad=1),
            _conv(model, _conv(model, x, f"i{n}_5a", before, before_5, 1), f"i{n}_5", before_5, five, 5, pad=2),
            _conv(model, model.MaxPool(x, f"i{n}_pool", kernel=3, stride=1, pad=1), f"i{n}_p", before, pooled, 1),
        ]
        x, before = model.Concat(branches, f"i{n}"), single + three + five + pooled
    x = model.Dropout(model.AveragePool(x, "pool5", global_pooling=True), "drop", ratio=0.4, is_test=is_test)
    return model.FC(x, "logits", before, 1000)


def clips(model: Any, is_test: bool) -> Any:
    """A small 3-D convnet."""
    x, before = "data", 3
    for n, width in enumerate([16, 32]):
        x = model.ConvNd(x, f"conv{n}", before, width, [3, 3, 3], pads=[1] * 6, weight_init=model.MSRAInit)
        x, before = model.MaxPool(model.Relu(x, x), f"pool{n}", kernels=[2, 2, 2], strides=[2, 2, 2]), width
    return _classifier(model, x, 32 * 2 * 4 * 4, 128, is_test)


SAMPLE_SHAPES = {
    "alexnet": (3, 227, 227),
    "vgg": (3, 224, 224),
    "squeezenet": (3, 227, 227),
    "googlenet": (3, 224, 224),
    "clips": (3, 8, 16, 16),
}
