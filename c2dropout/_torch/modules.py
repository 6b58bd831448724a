"""The inner workings of torch.nn.Module, and of the tools that walk modules."""

from typing import Any

import torch

from c2dropout._torch.missing import private

CHILDREN = "_modules"
"""The attribute of a module that has its children by name."""
FEED_FORWARD = "_ff_block"
"""The method of torch's transformer layers that calls their `activation`, and hands the result to their `dropout`."""


def make_fx_leaf(module: torch.nn.Module) -> None:
    """Has every torch.fx tracer keep a call of this module, as it does for torch's own, and not look inside.

    Tracers ask the instance which package it is from. Pickle asks the class, which is left as it is.
    """
    vars(module)["__module__"] = "torch.nn"


@private(
    "torch.nn.Module._forward_hooks",
    "torch.nn.Module._forward_pre_hooks",
    feature="fused modules",
    otherwise=lambda _: True,
)
def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


@private(
    "torch.nn.Module._backward_hooks",
    "torch.nn.Module._backward_pre_hooks",
    feature="accelerate(model)",
    otherwise=lambda _: True,
)
def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it does more than call its class's `forward`."""
    every = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


class RenamingModule(torch.nn.Module):
    """A module that also loads state dicts with older names. `RENAMED` has pairs of an older name and today's."""

    RENAMED: tuple[tuple[str, str], ...] = ()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any) -> None:
        for older, newer in self.RENAMED:
            if prefix + older in state_dict:
                state_dict[prefix + newer] = state_dict.pop(prefix + older)
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)
