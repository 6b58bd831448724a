"""Operators that move an image's values about: ChannelShuffle."""

from torch import Tensor

from c2dropout.core import Operator, Run, register_operator
from c2dropout.operators.common import gradient_of
from c2dropout.operators.tensor.orders import ORDER, Order


@register_operator(
    "ChannelShuffle", inputs=1, outputs=1, arguments={**ORDER, "group": "How many groups are interleaved (1)"}
)
def channel_shuffle(op: Operator) -> Run:
    """Takes the first channel of each group, then the second of each, and so on."""
    (y,), order, groups = op.outputs, Order.of(op), op.args.int("group", 1)

    def run(x: Tensor) -> None:
        images = order.to_aten(x)
        if groups < 1 or images.shape[1] % groups:
            raise ValueError(f"{images.shape[1]} channels cannot be split into {groups} groups")
        sizes = groups, images.shape[1] // groups
        grid = images.unflatten(1, sizes[::-1] if op.definition.type.endswith("Gradient") else sizes)
        y.copy(order.from_aten(grid.transpose(1, 2).flatten(1, 2)))

    return run


gradient_of("ChannelShuffle", "dY -> dX", inputs=1, outputs=1)(channel_shuffle)
