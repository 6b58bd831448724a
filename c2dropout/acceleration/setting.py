"""What is being accelerated now."""

from collections.abc import Callable

from c2dropout import _torch

_CHANGED = (
    "a checkpoint is being recomputed, but accelerate() or remove() was called since its forward pass, so its dropout "
    "would get other masks and the gradient would be wrong. Call them between steps"
)


class _Setting:
    is_on = False
    lora_layers: frozenset[object] = frozenset()
    has_lora = False
    """Compiled code reads this in the place of the set, so that it is not compiled again for each model."""


setting = _Setting()


def remember() -> Callable[[], None]:
    """For checkpoints.carry."""
    then = setting.is_on, setting.lora_layers

    def check() -> None:
        if then != (setting.is_on, setting.lora_layers) and _torch.is_in_backward():
            raise RuntimeError(_CHANGED)

    return check
