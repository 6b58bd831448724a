"""Operators that move an image's values about: ChannelShuffle, PadImage, the resizers and RoIAlign."""

import math
import sys

import torch
from torch import Tensor
from torch.nn import functional

from c2dropout._torch import aten
from c2dropout.core import Operator, Run, register_operator
from c2dropout.operators.common import check_floating, checked_indices, gradient_of
from c2dropout.operators.formulas import formula
from c2dropout.operators.nn.windows import Setting, crop, pad, spellings
from c2dropout.operators.tensor.orders import ORDER, Order

ORDER_SETTING = {"order": ("NCHW", ORDER["order"])}


def _images(x: Tensor, order: Order) -> Tensor:
    if x.dim() != 4:
        raise ValueError(f"the input must have 4 dimensions, got shape {list(x.shape)}")
    return order.to_aten(x)


def _shuffled(x: Tensor, order: str, group: int, back: bool = False) -> Tensor:
    """Takes the first channel of each group, then the second of each, and so on."""
    images = Order.named(order).to_aten(x)
    if group < 1 or images.shape[1] % group:
        raise ValueError(f"{images.shape[1]} channels cannot be split into {group} groups")
    sizes = group, images.shape[1] // group
    return Order.named(order).from_aten(
        images.unflatten(1, sizes[::-1] if back else sizes).transpose(1, 2).flatten(1, 2)
    )


_SHUFFLE = {**ORDER_SETTING, "group": (1, "How many groups of channels are interleaved (1)")}
formula(
    "ChannelShuffle", _shuffled, "dY", lambda dy, **s: _shuffled(dy, **s, back=True), arguments=_SHUFFLE, in_place=()
)

_PAD_ARGUMENTS = {
    **ORDER,
    **dict.fromkeys(spellings("pad"), "The padding (0), as for Conv. A negative one crops"),
    "mode": "`constant`, the default, `reflect` or `edge`",
    "value": "The constant (0)",
}
_PAD_MODES = {
    "reflect": (aten.reflection_pad2d, aten.reflection_pad2d_backward),
    "edge": (aten.replication_pad2d, aten.replication_pad2d_backward),
}


@register_operator("PadImage", inputs=1, outputs=1, arguments=_PAD_ARGUMENTS)
def pad_image(op: Operator) -> Run:
    order, mode, value = Order.of(op), op.args.string("mode", "constant"), op.args.float("value", 0.0)
    top, left, bottom, right = Setting(op, "pad", -sys.maxsize, default=0).expand(4)
    if mode != "constant" and mode not in _PAD_MODES:
        raise ValueError(f"mode must be constant, reflect or edge, got {mode!r}")

    def forward(x: Tensor) -> Tensor:
        if mode == "constant":
            return pad(x, (top, left), (bottom, right), value)
        return torch.as_tensor(_PAD_MODES[mode][0](x, [left, right, top, bottom]))

    def backward(dy: Tensor) -> Tensor:
        inner = crop(dy, (top, left), (bottom, right))
        return inner if mode == "constant" else _PAD_MODES[mode][1](dy, inner, [left, right, top, bottom])

    function = forward if op.definition.type == "PadImage" else backward
    return lambda x: op.outputs[0].copy(order.from_aten(function(_images(x, order))))


gradient_of("PadImage", "dY -> dX", inputs=1, outputs=1)(pad_image)


def _resizer(name: str, is_bilinear: bool) -> None:
    def resized(
        x: Tensor, given: Tensor | None = None, *, order: str, height_scale: float, width_scale: float
    ) -> Tensor:
        images = _images(x, Order.named(order))
        scales = [height_scale, width_scale] if given is None else given.reshape(-1).tolist()
        if len(scales) != 2 or not all(0 < scale < math.inf for scale in scales):
            raise ValueError(f"needs a positive scale for the height and for the width, got {scales}")
        # Caffe2 multiplies in float32, where 10 * 0.7 is 7.
        sizes = [
            torch.sym_int(size * scale * (1 + 2**-24)) for size, scale in zip(images.shape[2:], scales, strict=True)
        ]
        if is_bilinear:
            images = functional.interpolate(images, sizes, mode="bilinear", align_corners=True)
        else:
            for axis, size, scale in zip((2, 3), sizes, scales, strict=True):
                places = torch.arange(size, device=x.device).double().div(scale).float()
                images = images.index_select(axis, places.long().clamp(max=images.shape[axis] - 1))
        return Order.named(order).from_aten(images)

    scales = dict.fromkeys(("height_scale", "width_scale"), (1.0, "The factors (1), unless a second input has them"))
    formula(name, resized, "dY, X -> dX0", arguments={**ORDER_SETTING, **scales}, inputs=(1, 2), in_place=())


_resizer("ResizeNearest", is_bilinear=False)
_resizer("UpsampleBilinear", is_bilinear=True)


def _bin_weights(start: Tensor, length: Tensor, bins: int, size: int, ratio: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the pixels that each bin of each box reads, and their weights. Both are [boxes, bins, pixels].

    A bin is the mean of evenly spaced samples, each of which is a blend of the two pixels around it.
    """
    width = (length / bins).view(-1, 1, 1, 1)
    count = torch.full_like(width, ratio) if ratio > 0 else width.ceil().clamp_min(1)
    edge = start.view(-1, 1, 1, 1) + width * torch.arange(bins, device=start.device).view(-1, 1, 1)
    span = size if width.is_meta or not len(width) else min(size, int(width.max().nan_to_num(0, size)) + 3)
    pixels = edge.nan_to_num().floor().clamp(0, size - span).long() + torch.arange(span, device=start.device)[:, None]
    samples = torch.arange(ratio if ratio > 0 else 6, device=start.device)
    if ratio <= 0:  # These lie over half a pixel apart, so few are near any one pixel, however large the box.
        samples = samples + ((pixels - 1 - edge) * count / width.clamp_min(0.5) - 1).floor().clamp_min(0)
    places = edge + (samples + 0.5) * width / count
    shares = (1 - (places.clamp(0, size - 1) - pixels).abs()).clamp_min(0) / count
    return pixels[..., 0], (shares * ((samples < count) & (places >= -1) & (places <= size))).sum(-1)


def _roi_align(
    x: Tensor, rois: Tensor, order: str, spatial_scale: float, pooled_h: int, pooled_w: int, sampling_ratio: int,
    aligned: bool,
) -> Tensor:  # fmt: skip
    """Pools each box to one size. A row of `rois` is an image's index, which may be left out, and x1, y1, x2, y2."""
    check_floating(x)
    batch, channels, height, width = (images := _images(x, Order.named(order))).shape
    if rois.dim() != 2 or rois.shape[1] not in (4, 5) or not min(pooled_h, pooled_w, height, width, spatial_scale) > 0:
        raise ValueError(f"needs boxes of 4 or 5 columns, and positive sizes and scale, got boxes {list(rois.shape)}")
    image = checked_indices(rois[:, 0].long() * (rois.shape[1] == 5), batch, "the boxes' image indices")
    corners = rois[:, -4:].float() * spatial_scale - 0.5 * aligned
    lengths = (corners[:, 2:] - corners[:, :2]).clamp_min(0 if aligned else 1)
    rows, down = _bin_weights(corners[:, 1], lengths[:, 1], pooled_h, height, sampling_ratio)
    columns, across = _bin_weights(corners[:, 0], lengths[:, 0], pooled_w, width, sampling_ratio)
    places = ((image.view(-1, 1, 1) * height + rows) * width)[:, :, None, :, None] + columns[:, None, :, None, :]
    weights = (down[:, :, None, :, None] * across[:, None, :, None, :]).flatten(3).flatten(0, 2).to(x.dtype)
    table = images.movedim(1, -1).flatten(0, 2).contiguous()
    pooled = functional.embedding_bag(places.flatten(3).flatten(0, 2), table, mode="sum", per_sample_weights=weights)
    return Order.named(order).from_aten(pooled.view(rois.shape[0], pooled_h, pooled_w, channels).movedim(-1, 1))


_ROI = {
    **ORDER_SETTING,
    "spatial_scale": (1.0, "Multiplies the boxes' coordinates (1)"),
    **dict.fromkeys(("pooled_h", "pooled_w"), (1, "The output's height and width (1)")),
    "sampling_ratio": (-1, "The samples in a bin along each axis. Unless it is positive, about one for each pixel"),
    "aligned": (False, "Shifts the boxes by half a pixel, and allows ones that are smaller than a pixel"),
}
formula("RoIAlign", _roi_align, "X, dY -> dX0", arguments=_ROI, inputs=2, in_place=())
