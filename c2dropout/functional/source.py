"""What the fused functions share: where a call's mask comes from, and the choice of a route."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from c2dropout import _torch
from c2dropout.functional import arguments, eager
from c2dropout.functional.adapters import dtensor, recorded
from c2dropout.functional.arguments import Save
from c2dropout.functional.keys import blocks
from c2dropout.functional.ops import masking
from c2dropout.functional.routing import route
from c2dropout.kernels import _native
from c2dropout.kernels.mask.key import AnyKey
from c2dropout.kernels.mask.shards import Shard


class Source(NamedTuple):
    """A call's checked options for its mask. `name` is the function's, and `p` is 0 unless it drops."""

    name: str
    p: float | Tensor
    generator: torch.Generator | None
    key: AnyKey | None
    save: Save
    shard: Shard

    def eagerly(self, planner: Any, options: tuple[Any, ...], *tensors: Any) -> Any:
        """As eager.run. The planner also gets the shard, and the ratio if the kernel is to read that."""
        _, p, generator, key, _, shard = self
        if is_dynamo_compiling() or (type(p) is not float and (eager.is_watched() or not _native.is_plain(p))):
            return None
        if type(p) is not float and self.is_keyed(tensors[0]):
            return None  # It takes a position even if it is 0.
        number, ratio = masking.number_or_tensor(tensors[0], p)
        return eager.run(
            planner, (*options, shard), (*tensors, ratio), number if ratio is None else ratio, key, generator
        )

    def is_keyed(self, x: Tensor) -> bool:
        """Whether the call has yet to take its key from a `keyed()` block."""
        drops = isinstance(self.p, Tensor) or self.p > 0
        return drops and self.key is None and self.generator is None and blocks.decides(x)

    def with_next_key(self, shape: Sequence[int], has_samples: bool = True) -> "Source":
        """For a call that `is_keyed`, and whose mask has this shape."""
        key, shard = blocks.take(shape, self.shard, (), has_samples)
        return Source(self.name, self.p, None, key, self.save, shard)

    def operator_arguments(self, x: Tensor) -> tuple[Any, ...]:
        return masking.arguments(self.p, self.key, self.generator, x, self.shard)

    def is_recorded(self, x: Tensor) -> bool:
        return recorded.takes(x, self.generator, self.key, self.shard)

    def dropout(self, x: Tensor) -> Tensor:
        """Unfused. On a rank outside the mesh of `x`, it only takes the key that the others do."""
        p: Any = 0.5 if dtensor.is_elsewhere(x) and dtensor.is_dtensor(self.p) else self.p
        return route("dropout", x, p, True, False, (), False, self.generator, self.key, self.save, self.shard)

    def split(self, x: Tensor, whole_axes: int = 0) -> tuple[dtensor.Split, "Source"]:
        """For a call on DTensors: how it is shared out, and the source for this rank's part."""
        split, p = dtensor.split_of(self.name, x, self.shard, whole_axes), self.p
        p = p.full_tensor() if dtensor.is_dtensor(p) else p  # type: ignore[union-attr]
        key = dtensor.common_key(x, p, self.generator) if self.key is None else self.key
        return split, Source(self.name, p, None, key, self.save, split.shard())

    def check_tensors(self, input: Tensor, **operands: Any) -> None:
        arguments.check_storage(self.name, input=input, **operands)
        for role, operand in operands.items():
            if not isinstance(operand, Tensor) and (operand is not None or role == "weight"):
                raise TypeError(f"{self.name}: {role} must be a torch.Tensor, got {type(operand).__name__}")
            if operand is not None and operand.device != input.device:
                raise ValueError(f"{self.name}: {role} is on {operand.device}, but the input is on {input.device}")

    def warn(self, reason: str) -> None:
        arguments.warn(f"{self.name}: {reason}, so it takes separate passes")

    def must_be_unfused(self, *operands: Tensor | None) -> bool:
        if not isinstance(self.p, Tensor) and self.p == 0 and recorded.is_recording():
            return True  # So that the program needs no operator of ours.
        if _torch.is_transforming() or _torch.has_forward_mode():
            self.warn("it is under torch.func or forward-mode AD")
            return True
        for operand in operands:
            if operand is not None and (kind := arguments.unsupported(operand)) is not None:
                self.warn(f"there is no kernel for {kind}")
                return True
        return False


def checked_source(
    name: str, x: Tensor, p: Any, training: bool, always: bool, generator: Any, key: Any, save: Save, shard: Any
) -> tuple[float | Tensor, Source]:
    """The ratio whatever the mode, and the source. A tensor's value is checked when a kernel needs it."""
    p = p if arguments.is_ratio_tensor(p, name) and p.is_floating_point() else arguments.ratio(p, name)
    arguments.check_options(name, training, generator, key, save)
    place = arguments.flat_shard(name, x, shard)
    return p, Source(name, p if training or always else 0.0, generator, key, save, place)
