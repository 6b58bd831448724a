"""ResNet (He et al., 2015) and ResNeXt (Xie et al., 2016), with Caffe2's blob names, so that its checkpoints fit."""

from collections.abc import Sequence
from typing import Any

from c2dropout import brew
from c2dropout.model_helper import ModelHelper

__all__ = [
    "RESNEXT_BLOCK_CONFIG", "RESNEXT_STRIDES", "ResNetBuilder", "create_resnet50", "create_resnet_32x32",
    "create_resnext",
]  # fmt: skip

_STAGES = {
    (18,): (2, 2, 2, 2),
    (34, 50): (3, 4, 6, 3),
    (101,): (3, 4, 23, 3),
    (152,): (3, 8, 36, 3),
    (200,): (3, 24, 36, 3),
}
RESNEXT_BLOCK_CONFIG = {depth: counts for depths, counts in _STAGES.items() for depth in depths}
"""For each depth, the number of blocks in each stage."""
RESNEXT_STRIDES = [1, 2, 2, 2]


class ResNetBuilder:
    """Adds layers after `prev_blob`, which then names the last one's output.

    Blobs are numbered by `comp_count`, the finished blocks, and `comp_idx`, the convolutions in the present block.
    """

    def __init__(
        self,
        model: ModelHelper,
        prev_blob: Any,
        no_bias: int,
        is_test: int,
        bn_epsilon: float = 1e-5,
        bn_momentum: float = 0.9,
    ) -> None:
        self.model, self.prev_blob, self.no_bias, self.is_test = model, prev_blob, int(bool(no_bias)), is_test
        self.bn_epsilon, self.bn_momentum = bn_epsilon, bn_momentum
        self.comp_count = self.comp_idx = 0

    def _add_layer(self, helper: Any, name: Any, *sizes: int, **arguments: Any) -> Any:
        self.prev_blob = helper(self.model, self.prev_blob, name, *sizes, **arguments)
        return self.prev_blob

    def _name(self, kind: str) -> str:
        return f"comp_{self.comp_count}_{kind}_{self.comp_idx}"

    def _conv(self, name: str, *sizes: int, **window: int) -> Any:
        return self._add_layer(brew.conv, name, *sizes, weight_init=("MSRAFill", {}), no_bias=self.no_bias, **window)

    def _norm(self, name: str, channels: int, **settings: float) -> Any:
        settings = settings or {"epsilon": self.bn_epsilon, "momentum": self.bn_momentum}
        return self._add_layer(brew.spatial_bn, name, channels, is_test=self.is_test, **settings)

    def add_conv(
        self, in_filters: int, out_filters: int, kernel: int, stride: int = 1, group: int = 1, pad: int = 0
    ) -> Any:
        """Adds a convolution with He's initial weights, and returns its output."""
        self.comp_idx += 1
        return self._conv(
            self._name("conv"), in_filters, out_filters, kernel=kernel, stride=stride, group=group, pad=pad
        )

    def add_spatial_bn(self, num_filters: int) -> Any:
        """Adds a batch norm, and returns its output."""
        return self._norm(self._name("spatbn"), num_filters)

    def add_relu(self) -> Any:
        """Adds a Relu in place, and returns its output."""
        return self._add_layer(brew.relu, self.prev_blob)

    def _block(
        self, channels: int, layers: Sequence[tuple[int, int, int, int]], normed: bool, **shortcut_norm: float
    ) -> None:
        """Each layer is a convolution's width, kernel, stride and number of groups."""
        source, width, self.comp_idx = self.prev_blob, channels, 0
        for position, (wider, kernel, stride, group) in enumerate(layers):
            if position:
                self.add_relu()
            self.add_conv(width, wider, kernel, stride, group, pad=kernel // 2)
            if normed:
                self.add_spatial_bn(wider)
            width = wider
        residual, self.prev_blob = self.prev_blob, source
        if width != channels:
            name = f"shortcut_projection_{self.comp_count}"
            self._conv(name, channels, width, kernel=1, stride=max(layer[2] for layer in layers))
            if normed:
                self._norm(f"{name}_spatbn", width, **shortcut_norm)
        self.prev_blob = brew.sum(self.model, [self.prev_blob, residual], self._name("sum"))
        self.add_relu()
        self.comp_count, self.comp_idx = self.comp_count + 1, self.comp_idx + 1

    def add_bottleneck(
        self,
        input_filters: int,
        base_filters: int,
        output_filters: int,
        stride: int = 1,
        group: int = 1,
        spatial_batch_norm: bool = True,
    ) -> int:
        """Adds a block of 1x1, 3x3 and 1x1 convolutions, and returns `output_filters`."""
        layers = [(base_filters, 1, 1, 1), (base_filters, 3, stride, group), (output_filters, 1, 1, 1)]
        self._block(input_filters, layers, spatial_batch_norm)
        return output_filters

    def add_simple_block(
        self, input_filters: int, num_filters: int, down_sampling: bool = False, spatial_batch_norm: bool = True
    ) -> None:
        """Adds a block of two 3x3 convolutions. As in Caffe2, its shortcut's norm has an epsilon of 0.001."""
        layers = [(num_filters, 3, 2 if down_sampling else 1, 1), (num_filters, 3, 1, 1)]
        self._block(input_filters, layers, spatial_batch_norm, epsilon=1e-3)


def create_resnet_32x32(
    model: ModelHelper, data: Any, num_input_channels: int, num_groups: int, num_labels: int, is_test: bool = False
) -> Any:
    """Adds the net for CIFAR's images, with `2 * num_groups` blocks in each of three stages. Returns the softmax."""
    layers, channels = ResNetBuilder(model, data, False, is_test), 16
    layers._add_layer(brew.conv, "conv1", num_input_channels, channels, kernel=3, stride=1)
    layers._norm("conv1_spatbn", channels, epsilon=1e-3)
    layers._add_layer(brew.relu, "relu1")
    for width in (each for each in (16, 32, 64) for _ in range(2 * num_groups)):
        layers.add_simple_block(channels, width, down_sampling=width > channels)
        channels = width
    layers._add_layer(brew.average_pool, "final_avg", kernel=8, stride=1)
    layers._add_layer(brew.fc, "last_out", 64, num_labels)
    return layers._add_layer(brew.softmax, "softmax")


def create_resnext(
    model: ModelHelper,
    data: Any,
    num_input_channels: int,
    num_labels: int,
    num_layers: int,
    num_groups: int,
    num_width_per_group: int,
    label: Any = None,
    is_test: bool = False,
    no_loss: bool = False,
    no_bias: int = 1,
    conv1_kernel: int = 7,
    conv1_stride: int = 2,
    final_avg_kernel: int = 7,
    log: object = None,
    bn_epsilon: float = 1e-5,
    bn_momentum: float = 0.9,
) -> Any:
    """Adds a ResNeXt. Returns the scores with `no_loss`, the softmax and loss with a `label`, or else the softmax.

    As in Caffe2, whose checkpoints depend on it, `bn_epsilon` and `bn_momentum` are for the first norm only.
    The last pool covers the whole image, whatever `final_avg_kernel` is. `log` is not used.
    """
    if num_layers not in RESNEXT_BLOCK_CONFIG:
        raise ValueError(f"num_layers must be one of {list(RESNEXT_BLOCK_CONFIG)}, got {num_layers!r}")
    layers, channels = ResNetBuilder(model, data, no_bias, is_test), 64
    layers._conv("conv1", num_input_channels, channels, kernel=conv1_kernel, stride=conv1_stride, pad=3)
    layers._norm("conv1_spatbn_relu", channels, epsilon=bn_epsilon, momentum=bn_momentum)
    layers.add_relu()
    layers._add_layer(brew.max_pool, "pool1", kernel=3, stride=2, pad=1)
    for stage, (count, stride) in enumerate(zip(RESNEXT_BLOCK_CONFIG[num_layers], RESNEXT_STRIDES, strict=True)):
        inner, outer = num_groups * num_width_per_group << stage, (64 if num_layers in (18, 34) else 256) << stage
        for block in range(count):
            channels = layers.add_bottleneck(channels, inner, outer, 1 if block else stride, num_groups)
    layers._add_layer(brew.average_pool, "final_avg", kernel=final_avg_kernel, stride=1, global_pooling=True)
    scores = layers._add_layer(brew.fc, f"last_out_L{num_labels}", channels, num_labels)
    if no_loss:
        return scores
    if label is None:
        return layers._add_layer(brew.softmax, "softmax")
    return model.net.SoftmaxWithLoss([scores, label], ["softmax", "loss"])


def create_resnet50(
    model: ModelHelper,
    data: Any,
    num_input_channels: int,
    num_labels: int,
    label: Any = None,
    is_test: bool = False,
    no_loss: bool = False,
    no_bias: int = 0,
    conv1_kernel: int = 7,
    conv1_stride: int = 2,
    final_avg_kernel: int = 7,
) -> Any:
    """`create_resnext` with 50 layers and one group of width 64. Here convolutions have biases by default."""
    options = (label, is_test, no_loss, no_bias, conv1_kernel, conv1_stride, final_avg_kernel)
    return create_resnext(model, data, num_input_channels, num_labels, 50, 1, 64, *options)
