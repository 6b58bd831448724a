"""The forms of dropout, each as we do it and as eager torch does. A function's parameters name its operands."""

import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as T

from benchmarks.timing import P, Work
from c2dropout import functional

Function = Callable[..., Tensor]
UNFUSED: dict[str, tuple[Function, Function]] = {
    "dropout": (lambda x: functional.dropout(x, P), lambda x: T.dropout(x, P)),
    "dropout2d": (lambda x: functional.dropout2d(x, P), lambda x: T.dropout2d(x, P)),
    "alpha_dropout": (lambda x: functional.alpha_dropout(x, P, True), lambda x: T.alpha_dropout(x, P, True)),
}
NORM = "dropout + add + LayerNorm"
FUSED: dict[str, tuple[Function, Function]] = {
    "dropout + add": (lambda x, r: functional.fused_dropout(x, P, residual=r), lambda x, r, F=T: F.dropout(x, P) + r),
    "bias + dropout + add": (
        lambda x, bias, r: functional.fused_dropout(x, P, bias=bias, residual=r),
        lambda x, bias, r, F=T: F.dropout(x + bias, P) + r,
    ),
    "ReLU + dropout": (
        lambda x: functional.fused_dropout(x, P, activation="relu"),
        lambda x, F=T: F.dropout(x.relu(), P),
    ),
    "bias + GELU + dropout": (
        lambda x, bias: functional.fused_dropout(x, P, bias=bias, activation="gelu"),
        lambda x, bias, F=T: F.dropout(T.gelu(x + bias), P),
    ),
    NORM: (
        lambda x, r, weight, bias: functional.dropout_add_norm(x, r, weight, bias, P)[0],
        lambda x, r, weight, bias, F=T: T.layer_norm(F.dropout(x, P) + r, weight.shape, weight, bias),
    ),
}
"""`r` is the residual, and `F` is the module whose dropout to use."""


def steps(entrants: dict[str, Function], x: Tensor, *, backward: bool = True) -> dict[str, Work]:
    """Calls on the same operands, which the first entrant names. All of them require gradients."""
    names = list(inspect.signature(next(iter(entrants.values()))).parameters)[1:]
    others = (torch.randn_like(x) if name == "r" else x.new_empty(x.shape[-1]).normal_() for name in names)
    operands, dy = [each.detach().requires_grad_() for each in (x, *others)], torch.randn_like(x)

    def step(function: Function) -> object:
        return torch.autograd.grad(function(*operands), operands, dy) if backward else function(*operands)

    return {name: functools.partial(step, function) for name, function in entrants.items()}
