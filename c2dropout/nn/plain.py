"""The modules that only drop. Each is a subclass of torch's, and is found and switched wherever that one is."""

import abc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from c2dropout import _torch, functional
from c2dropout.functional.ops.masking import read_ratio
from c2dropout.kernels.mask.layout import listed_axes

__all__ = ["AlphaDropout", "DropPath", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "FeatureAlphaDropout"]


def checked_ratio(p: float | Tensor, name: str) -> float | Tensor:
    """A tensor is kept, so that a schedule can write to it. One on the meta device has no value to check."""
    if isinstance(p, Tensor) and p.is_meta and p.numel() == 1:
        return p
    number = read_ratio(p, f"{name}: p")
    return p if isinstance(p, Tensor) else number


class _Namesake(abc.ABCMeta):
    """Under `from c2dropout import nn`, `isinstance(module, nn.Dropout)` must still find those in torch's layers."""

    def __instancecheck__(cls, instance: Any) -> bool:
        stands_in = cls.__module__ == "c2dropout.nn" and hasattr(torch.nn, cls.__name__)
        return isinstance(instance, getattr(torch.nn, cls.__name__)) if stands_in else issubclass(type(instance), cls)


class _Base(torch.nn.Module, metaclass=_Namesake):
    """What these modules add to torch's."""

    # TorchScript reads only the nearest annotations, so torch's `p: float` does not bind a tensor.
    always: bool

    def __init__(self, p: float | Tensor = 0.5, inplace: bool = False, *, always: bool = False) -> None:
        super().__init__(0.0, inplace)
        del self.p  # So that it may be a buffer.
        self.p: Any = checked_ratio(p, type(self).__name__)
        self.always = bool(always)
        _torch.make_fx_leaf(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _torch.make_fx_leaf(self)  # Release 0.1.0 pickled modules without the mark.

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "p" and isinstance(value, (int, float)) and "p" in dict(self.named_buffers(recurse=False)):
            value = torch.full_like(self.p, read_ratio(value, f"{type(self).__name__}: p"))  # A buffer takes no number.
        elif name == "training" and "_is_quantized" in vars(self):
            value = False
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        # The last step of quantization's `convert`. It leaves the mode alone, and replaces dropout, by exact type, with
        # a module that never drops. One with no qconfig, as in dynamic quantization, is not replaced.
        if name == "qconfig":
            if getattr(self, name, None) is not None:
                self._is_quantized = True
            self.eval()
        super().__delattr__(name)

    def __prepare_scriptable__(self) -> "_Base":
        constants = [name for name in type(self).__constants__ if name != "p"]  # type: ignore[attr-defined]
        if not isinstance(self.p, Tensor):  # TorchScript takes no tensor as a constant, and no int as a float.
            self.p = float(self.p)
            constants.append("p")
        vars(self)["__constants__"] = constants
        return self

    def extra_repr(self) -> str:
        return super().extra_repr() + (", always=True" if self.always else "")


class Dropout(_Base, torch.nn.Dropout):
    """y = x * mask / (1 - p) in training mode, where each element of the mask is 0 with probability p, and else 1.

    Args:
        p: That probability. A 0-d tensor is kept, so that a schedule can write to it.
        inplace: Writes the result over the input.
        axes: The axes along which the mask is shared.
        always: Drops in eval mode too, for Monte Carlo estimates.
    """

    def __init__(
        self, p: float | Tensor = 0.5, inplace: bool = False, *, axes: int | Sequence[int] = (), always: bool = False
    ) -> None:
        super().__init__(p, inplace, always=always)
        self.axes = listed_axes(axes, "Dropout: axes")

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout(input, self.p, self.training, self.inplace, axes=self.axes, always=self.always)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", axes={self.axes}" if self.axes else "")


class Dropout1d(_Base, torch.nn.Dropout1d):
    """Drops whole channels of (N, C, L) or (C, L). The arguments are those of `Dropout`, without `axes`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout1d(input, self.p, self.training, self.inplace, always=self.always)


class Dropout2d(_Base, torch.nn.Dropout2d):
    """Drops whole channels of (N, C, H, W). The arguments are those of `Dropout`, without `axes`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout2d(input, self.p, self.training, self.inplace, always=self.always)


class Dropout3d(_Base, torch.nn.Dropout3d):
    """Drops whole channels of (N, C, D, H, W) or (C, D, H, W). The arguments are those of `Dropout1d`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout3d(input, self.p, self.training, self.inplace, always=self.always)


class AlphaDropout(_Base, torch.nn.AlphaDropout):
    """The dropout for SELU nets, with the arguments of `Dropout1d`. As in torch, it never works in place."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.alpha_dropout(input, self.p, self.training, always=self.always)


class FeatureAlphaDropout(_Base, torch.nn.FeatureAlphaDropout):
    """As `AlphaDropout`, for whole channels of (N, C, ...)."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.feature_alpha_dropout(input, self.p, self.training, always=self.always)


class DropPath(_Base, torch.nn.Dropout):
    """Stochastic depth: drops whole samples, along the first axis. The arguments are those of `Dropout1d`."""

    def forward(self, input: Tensor) -> Tensor:
        return _drop_samples(input, self.p, self.training, self.inplace, self.always)


@torch.fx.wrap  # The axes depend on the input's rank, which a symbolic trace does not know.
def _drop_samples(input: Tensor, p: float, training: bool, inplace: bool, always: bool = False) -> Tensor:
    return functional.dropout(input, p, training, inplace, axes=list(range(1, input.dim())), always=always)
