"""The modules that drop in one pass with their neighbours."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.utils.hooks import RemovableHandle

from c2dropout import _torch, functional
from c2dropout._warnings import warn_once
from c2dropout.kernels.fused import check_activation
from c2dropout.kernels.norm import check_options
from c2dropout.nn import sequence_parallel
from c2dropout.nn.plain import Dropout, checked_ratio

_Setting = tuple[float | Tensor, bool, bool]
"""The `p`, `training` and `always` of a call."""


def _is_traced_by_fx() -> bool:
    """For a call with no proxy among its operands. While torch.fx traces, it wraps the call of every module."""
    if torch.compiler.is_compiling():
        return False
    return hasattr(torch.nn.Module.__call__, "__wrapped__") and not _torch.is_recorded()


class _Fused(_torch.RenamingModule):
    """Holds the child `dropout`, which supplies the ratio and the mode, so that code which looks for dropout finds it.

    The child is not called as long as the kernel can do its work. If it has hooks or a `forward` of its own, or is
    replaced by a module of another kind, or if torch.fx is tracing, it is called between the other steps.
    """

    RENAMED = (("p", "dropout.p"),)  # A ratio that is a buffer.
    __jit_unused_properties__ = ("p", "always")

    def __init__(self, p: float | Tensor, always: bool) -> None:
        super().__init__()
        self.dropout: torch.nn.Module = Dropout(checked_ratio(p, type(self).__name__), always=always)

    @property
    def p(self) -> Any:
        """The child's ratio, or 0 if it has none."""
        return getattr(self.dropout, "p", 0.0)

    @p.setter
    def p(self, value: float | Tensor) -> None:
        self._set_on_child("p", value)

    @property
    def always(self) -> bool:
        """Whether the child drops in eval mode too."""
        return getattr(self.dropout, "always", False)

    @always.setter
    def always(self, value: bool) -> None:
        self._set_on_child("always", bool(value))

    def _set_on_child(self, name: str, value: Any) -> None:
        if hasattr(self.dropout, name):
            setattr(self.dropout, name, value)
        elif value:
            raise AttributeError(
                f"{type(self).__name__}: its dropout was replaced by {type(self.dropout).__name__}, which has no "
                f"{name}. Assign a c2dropout.nn.Dropout to `dropout` first"
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if hasattr(self, "dropout"):
            return
        # Release 0.1.0 had no child. Its `p` is not checked here, since a loader may fill in tensors later.
        self.dropout = child = Dropout(always=vars(self).pop("always")).train(self.training)
        if "p" in state:
            child.p = vars(self).pop("p")
        else:
            buffer: Any = super().__getattr__("p")
            del self.p, child.p
            child.register_buffer("p", buffer)

    def __prepare_scriptable__(self) -> "_Fused":
        """A scripted module has attributes where this one has properties, and its child's `p` is a constant."""
        p = self.p if isinstance(self.p, Tensor) else float(self.p)
        vars(self).update(p=p, always=self.always, fuses=self._setting_of_child() is not None)
        return self

    def register_forward_pre_hook(self, hook: Callable[..., Any], **options: Any) -> RemovableHandle:
        """As in torch, but a hook of SequenceParallel, which returns only the input, keeps the other operands."""
        if sequence_parallel.is_input_hook(hook) and not options.get("with_kwargs"):
            hook, options["with_kwargs"] = functools.partial(sequence_parallel.prepare_all, hook), True
        return super().register_forward_pre_hook(hook, **options)

    def _setting_of_child(self) -> _Setting | None:
        child = cast(Any, self.dropout)
        kind = type(child)
        if not _torch.has_forward_hooks(child) and "forward" not in child.__dict__:
            if kind is Dropout and not child.axes:
                return child.p, child.training, child.always
            if kind is torch.nn.Dropout:
                return child.p, child.training, False
            if kind is torch.nn.Identity:
                return 0.0, False, False
        if not torch.compiler.is_compiling():
            warn_once(f"{type(self).__name__} must call its dropout, {child}, so it takes separate passes")
        return None

    def _setting(self, input: Tensor, residual: Tensor | None) -> tuple[float | Tensor, bool, bool] | None:
        """None if the child must be called."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return (self.p, self.dropout.training, self.always) if self.fuses else None
        else:
            is_traced = isinstance(input, Proxy) or isinstance(residual, Proxy) or _is_traced_by_fx()
            return None if is_traced else self._setting_of_child()


class FusedDropout(_Fused):
    """dropout(activation(input + bias)) + residual, in one pass. It has no parameters.

    It is no torch.nn.Dropout, but its child `dropout` is. Replacing that by Identity turns off only the dropout.
    `activation` is "relu", "gelu", "gelu_tanh", "silu" or None, and the other arguments are those of `Dropout`.
    """

    def __init__(
        self, p: float | Tensor = 0.5, inplace: bool = False, *, activation: str | None = None, always: bool = False
    ) -> None:
        check_activation(activation, "FusedDropout: activation")
        super().__init__(p, always)
        self.inplace, self.activation = inplace, activation

    def forward(self, input: Tensor, residual: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        setting = self._setting(input, residual)
        if setting is None:
            return self._in_steps(input, residual, bias)
        p, training, always = setting
        return functional.fused_dropout(
            input, p, training, self.inplace, bias=bias, activation=self.activation, residual=residual, always=always
        )

    def _in_steps(self, input: Tensor, residual: Tensor | None, bias: Tensor | None) -> Tensor:
        y = input.clone() if self.inplace else input
        y = self.dropout(functional.fused_dropout(y, 0.0, bias=bias, activation=self.activation))
        y = y if residual is None else functional.fused_dropout(y, 0.0, residual=residual)
        return input.copy_(y) if self.inplace else y

    def extra_repr(self) -> str:
        return f"inplace={self.inplace}, activation={self.activation!r}"


class DropoutAddNorm(_Fused):
    """Gives the norm of dropout(input) + residual, and that sum.

    It loads the checkpoints of torch.nn.LayerNorm or RMSNorm. Its child `dropout` is as in FusedDropout.

    Args:
        normalized_shape: That of the input's last axes, and of the parameters.
        p, always: As for `Dropout`.
        norm: "layer" or "rms".
        eps: Is added to the variance. By default it is that of torch's module.
        bias: Whether it learns a shift. By default only a layer norm does.
        device, dtype: Those of the parameters.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        p: float | Tensor = 0.5,
        *,
        norm: str = "layer",
        eps: float | None = None,
        bias: bool | None = None,
        always: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_options(norm, 0.0 if eps is None else eps, "DropoutAddNorm")
        super().__init__(p, always)
        self.norm = norm
        self.eps = float(eps) if eps is not None else 1e-5 if norm == "layer" else None
        self.weight = torch.nn.Parameter(torch.empty(normalized_shape, device=device, dtype=dtype))
        has_bias = norm == "layer" if bias is None else bias
        self.bias = torch.nn.Parameter(torch.empty_like(self.weight)) if has_bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        setting = self._setting(input, residual)
        if setting is None:
            results = functional.dropout_add_norm(
                self.dropout(input), residual, self.weight, self.bias, 0.0, norm=self.norm, eps=self.eps
            )
        else:
            p, training, always = setting
            results = functional.dropout_add_norm(
                input, residual, self.weight, self.bias, p, training, norm=self.norm, eps=self.eps, always=always
            )
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return results
        else:  # TorchScript skips this branch.
            return results if type(input) is Tensor else sequence_parallel.as_output(input, results)

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, norm={self.norm!r}, eps={self.eps}, bias={self.bias is not None}"
