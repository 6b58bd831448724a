"""Dropout for PyTorch, as modules. Any other name is torch.nn's, so this module can stand in for it.

With `always`, a module drops in eval mode too, for Monte Carlo estimates.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from c2dropout import functional
from c2dropout.kernels import checks
from c2dropout.kernels.fused import check_activation
from c2dropout.kernels.layout import listed_axes
from c2dropout.kernels.norm import check_options
from c2dropout.kernels.operands import read_ratio

__all__ = [
    "AlphaDropout",
    "DropPath",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "DropoutAddNorm",
    "FeatureAlphaDropout",
    "FusedDropout",
]

sys.modules[f"{__name__}.functional"] = functional  # For `import c2dropout.nn.functional as F`, as with os.path.


class _Always(torch.nn.Module):
    """What these modules add to torch's."""

    def __init__(self, p: float = 0.5, inplace: bool = False, *, always: bool = False) -> None:
        super().__init__(checks.check_ratio(p, f"{type(self).__name__}: p"), inplace)
        self.always = always

    def extra_repr(self) -> str:
        return super().extra_repr() + (", always=True" if self.always else "")


class Dropout(_Always, torch.nn.Dropout):
    """torch.nn.Dropout, with a mask that is shared along `axes`."""

    def __init__(
        self, p: float = 0.5, inplace: bool = False, *, axes: int | Sequence[int] = (), always: bool = False
    ) -> None:
        super().__init__(p, inplace, always=always)
        self.axes = listed_axes(axes, "Dropout: axes")

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout(input, self.p, self.training or self.always, self.inplace, axes=self.axes)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", axes={self.axes}" if self.axes else "")


class Dropout1d(_Always, torch.nn.Dropout1d):
    """torch.nn.Dropout1d: drops whole channels of (N, C, L) or (C, L)."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout1d(input, self.p, self.training or self.always, self.inplace)


class Dropout2d(_Always, torch.nn.Dropout2d):
    """torch.nn.Dropout2d: drops whole channels of (N, C, H, W)."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout2d(input, self.p, self.training or self.always, self.inplace)


class Dropout3d(_Always, torch.nn.Dropout3d):
    """torch.nn.Dropout3d: drops whole channels of (N, C, D, H, W) or (C, D, H, W)."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout3d(input, self.p, self.training or self.always, self.inplace)


class AlphaDropout(_Always, torch.nn.AlphaDropout):
    """As torch's, which never works in place, whatever `inplace` says."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.alpha_dropout(input, self.p, self.training or self.always)


class FeatureAlphaDropout(_Always, torch.nn.FeatureAlphaDropout):
    """As torch's, which never works in place, whatever `inplace` says."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.feature_alpha_dropout(input, self.p, self.training or self.always)


class DropPath(_Always, torch.nn.Dropout):
    """Stochastic depth: drops whole samples, which lie along the first axis, and scales the others."""

    def forward(self, input: Tensor) -> Tensor:
        return _drop_samples(input, self.p, self.training or self.always, self.inplace)


@torch.fx.wrap  # The axes depend on the input's rank, which a symbolic trace does not know.
def _drop_samples(input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    return functional.dropout(input, p, training, inplace, axes=list(range(1, input.dim())))


def _ratio(p: float | Tensor, name: str) -> float | Tensor:
    return p if isinstance(p, Tensor) and p.numel() == 1 else read_ratio(p, f"{name}: p")


class FusedDropout(torch.nn.Module):
    """dropout(activation(input + bias)) + residual, in one pass. It has no parameters.

    It is no torch.nn.Dropout, since code that removes those from a model for inference must leave this one.
    """

    def __init__(
        self, p: float | Tensor = 0.5, inplace: bool = False, *, activation: str | None = None, always: bool = False
    ) -> None:
        super().__init__()
        check_activation(activation, "FusedDropout: activation")
        self.p, self.inplace, self.activation, self.always = _ratio(p, "FusedDropout"), inplace, activation, always

    def forward(self, input: Tensor, residual: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        training = self.training or self.always
        return functional.fused_dropout(
            input, self.p, training, self.inplace, bias=bias, activation=self.activation, residual=residual
        )

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}, activation={self.activation!r}, always={self.always}"


class DropoutAddNorm(torch.nn.Module):
    """Gives the norm of dropout(input) + residual, and that sum.

    Its parameters are those of torch.nn.LayerNorm or RMSNorm, whose checkpoints it loads; `eps` is not among them, and
    RMSNorm has another default. It has a bias by default if `norm` is "layer".
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        p: float | Tensor = 0.5,
        *,
        norm: str = "layer",
        eps: float = 1e-5,
        bias: bool | None = None,
        always: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_options(norm, eps, "DropoutAddNorm")
        self.p, self.norm, self.eps, self.always = _ratio(p, "DropoutAddNorm"), norm, float(eps), always
        self.weight = torch.nn.Parameter(torch.empty(normalized_shape, device=device, dtype=dtype))
        has_bias = norm == "layer" if bias is None else bias
        self.bias = torch.nn.Parameter(torch.empty_like(self.weight)) if has_bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        training = self.training or self.always
        return functional.dropout_add_norm(
            input, residual, self.weight, self.bias, self.p, training, norm=self.norm, eps=self.eps
        )

    def extra_repr(self) -> str:
        options = f"norm={self.norm!r}, eps={self.eps}, bias={self.bias is not None}, always={self.always}"
        return f"{tuple(self.weight.shape)}, p={self.p}, {options}"


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not hasattr(torch.nn, name):
        raise AttributeError(f"neither {__name__} nor torch.nn has an attribute {name!r}")
    return getattr(torch.nn, name)
