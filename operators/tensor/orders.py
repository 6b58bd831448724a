"""The two storage orders of images, NCHW and NHWC, and the operators that switch between them."""

from dataclasses import dataclass

from torch import Tensor

from c2dropout.core import Operator, Run, register_operator
from c2dropout.operators.common import gradient_rule

ORDER = {"order": "Where the channels are: `NCHW`, the default, or `NHWC`"}


@dataclass(frozen=True)
class Order:
    """Makes views, so NHWC data reaches ATen in its channels-last format without a copy."""

    channels_last: bool

    @classmethod
    def of(cls, op: Operator) -> "Order":
        return cls.named(op.args.string("order", "NCHW"))

    @classmethod
    def named(cls, name: str) -> "Order":
        if name.upper() not in ("NCHW", "NHWC"):
            raise ValueError(f"order must be NCHW or NHWC, got {name!r}")
        return cls(name.upper() == "NHWC")

    @property
    def channel_axis(self) -> int:
        return -1 if self.channels_last else 1

    def to_aten(self, tensor: Tensor) -> Tensor:
        if tensor.dim() < 2:
            raise ValueError(f"needs a batch axis and a channel axis, got shape {list(tensor.shape)}")
        return tensor.movedim(-1, 1) if self.channels_last else tensor

    def from_aten(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(1, -1) if self.channels_last else tensor

    def shape(self, batch: int, channels: int, *sizes: int) -> tuple[int, ...]:
        return (batch, *sizes, channels) if self.channels_last else (batch, channels, *sizes)


def _register(name: str, inverse: str, source: int, destination: int) -> None:
    @register_operator(name, inputs=1, outputs=1)
    def switch(op: Operator) -> Run:
        def run(x: Tensor) -> None:
            if x.dim() < 3:
                raise ValueError(f"the input must have at least 3 dimensions, got shape {list(x.shape)}")
            op.outputs[0].copy(x.movedim(source, destination))

        return run

    gradient_rule(name, inverse, "dY -> dX")


_register("NCHW2NHWC", "NHWC2NCHW", 1, -1)
_register("NHWC2NCHW", "NCHW2NHWC", -1, 1)
