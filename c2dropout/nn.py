"""Dropout for PyTorch, as modules. Any other name is torch.nn's, so this module can stand in for it.

With `always`, a module drops in eval mode too, for Monte Carlo estimates.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from c2dropout import functional
from c2dropout.kernels import checks
from c2dropout.kernels.layout import listed_axes

__all__ = ["AlphaDropout", "DropPath", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "FeatureAlphaDropout"]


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
    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout1d(input, self.p, self.training or self.always, self.inplace)


class Dropout2d(_Always, torch.nn.Dropout2d):
    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout2d(input, self.p, self.training or self.always, self.inplace)


class Dropout3d(_Always, torch.nn.Dropout3d):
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


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not hasattr(torch.nn, name):
        raise AttributeError(f"neither {__name__} nor torch.nn has an attribute {name!r}")
    return getattr(torch.nn, name)
