"""Functions of each element of one tensor. Gradient operators read their inputs in Caffe2's order, which varies."""

import math

import torch
from torch import Tensor

from c2dropout.core import stops_gradient
from c2dropout.operators.common import check_integers, gradient_rule
from c2dropout.operators.formulas import elementwise, formula

elementwise("Sin", torch.sin, "X, dY", lambda x, dy: dy * x.cos())
elementwise("Cos", torch.cos, "X, dY", lambda x, dy: -dy * x.sin())
elementwise("Tan", torch.tan, "X, dY", lambda x, dy: dy / x.cos().square())
elementwise("Asin", torch.asin, "X, dY", lambda x, dy: dy * (1 - x * x).rsqrt())
elementwise("Acos", torch.acos, "X, dY", lambda x, dy: -dy * (1 - x * x).rsqrt())
elementwise("Atan", torch.atan, "X, dY", lambda x, dy: dy / (1 + x * x))
elementwise("Sinh", torch.sinh, "dY, X", lambda dy, x: dy * x.cosh())
elementwise("Cosh", torch.cosh, "dY, X", lambda dy, x: dy * x.sinh())
elementwise("Erf", torch.erf, "X, dY", lambda x, dy: dy * (-x * x).exp() * (2 / math.sqrt(math.pi)))
elementwise("Log1p", torch.log1p, "X, dY", lambda x, dy: dy / (1 + x))
elementwise("Rsqrt", torch.rsqrt, "dY, Y", lambda dy, y: -0.5 * dy * y**3)
elementwise("Cbrt", lambda x: x.sign() * x.abs() ** (1 / 3), "dY, Y", lambda dy, y: dy / (3 * y * y))
elementwise("Reciprocal", torch.reciprocal, "Y, dY", lambda y, dy: -dy * y * y)
elementwise("Softsign", lambda x: x / (1 + x.abs()), "X, dY", lambda x, dy: dy / (1 + x.abs()).square())
elementwise(
    "HardSigmoid",
    lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1),
    "Y, dY",
    lambda y, dy, alpha, beta: torch.where((y > 0) & (y < 1), alpha * dy, 0),
    arguments={"alpha": (0.2, "Y is `alpha * X + beta`, clamped to [0, 1] (0.2)"), "beta": (0.5, "See `alpha` (0.5)")},
)
elementwise("Ceil", torch.ceil)
elementwise("Floor", torch.floor)
formula("Cube", lambda x: x * x * x, "dY, X", lambda dy, x: 3 * dy * x * x)
formula("Sign", torch.sign)
formula("Not", torch.logical_not)
formula("IsNaN", lambda x: x.isnan().to(torch.uint8))
formula("NegateGradient", lambda x: x)
gradient_rule("NegateGradient", "Negative", "dY -> dX")


def _logit(x: Tensor, eps: float) -> Tensor:
    if not 0 < eps < 0.5:
        raise ValueError(f"eps must be above 0 and below 0.5, got {eps}")
    return torch.logit(x, eps)


elementwise(
    "Logit",
    _logit,
    "X, dY",
    lambda x, dy, eps: torch.where((x < eps) | (x > 1 - eps), 0, dy / (x * (1 - x))),
    arguments={"eps": (1e-6, "The input is first clamped to [eps, 1 - eps] (1e-6)")},
)


def _remainder(x: Tensor, divisor: int, sign_follow_divisor: bool) -> Tensor:
    check_integers(x, "the input")
    if not divisor:
        raise ValueError("the divisor must not be 0")
    # Dividing the least integer by -1 traps on x86. A divisor of 1 leaves the same remainder.
    divide = torch.remainder if sign_follow_divisor else torch.fmod
    return divide(x.long(), 1 if divisor == -1 else divisor).to(x.dtype)


formula(
    "Mod",
    _remainder,
    arguments={
        "divisor": (int, "What to divide by"),
        "sign_follow_divisor": (False, "The remainder has the divisor's sign, and not the input's"),
    },
)
stops_gradient("Not", "IsNaN", "Mod")
formula("MakeTwoClass", lambda x: torch.stack((1 - x, x), -1), "dY", lambda dy: dy[..., 1] - dy[..., 0])


def _finite(x: Tensor, *others: Tensor) -> Tensor:
    if len(places := (~x.isfinite()).nonzero()):
        raise ValueError(f"element {places[0].tolist()} is NaN or infinite")
    return x


formula("NanCheck", _finite, inputs=(1, None), shapes=lambda args, x, *others: [x], side_effects=True)
gradient_rule("NanCheck", "NanCheck", "dY -> dX0")
