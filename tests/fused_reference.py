"""The fused forms in float64, from torch's own operators and the reference's masks."""

import torch

from tests.support import DTYPES, reference_mask

T = torch.nn.functional
TYPE_PAIRS = [*((dtype, dtype) for dtype in DTYPES), (torch.bfloat16, torch.float32), (torch.float16, torch.float32)]
"""The input's type, and that of the other operands."""
FUNCTIONS = {
    None: lambda v: v,
    "relu": T.relu,
    "gelu": T.gelu,
    "gelu_tanh": lambda v: T.gelu(v, approximate="tanh"),
    "silu": T.silu,
}


def exact(tensor):
    return None if tensor is None else tensor.cpu().double()


def factors_for(shape, p, key):
    if p is None:
        return torch.ones(shape, dtype=torch.float64)
    return reference_mask(shape, p, key.seed, key.offset).double() * (1 / (1 - p) if p < 1 else 0)


def exact_fused(x, bias, residual, activation, factors):
    y = FUNCTIONS[activation](exact(x) if bias is None else exact(x) + exact(bias)) * factors
    return y if residual is None else y + exact(residual)


def exact_norm(total, weight, bias, kind, eps):
    y = (T.layer_norm if kind == "layer" else T.rms_norm)(exact(total), weight.shape, exact(weight), eps=eps)
    return y if bias is None else y + exact(bias)


def gradients_of(function, operands, dy):
    """A function's value and gradients, in float64. An operand may be None."""
    leaves = [None if each is None else exact(each.detach()).requires_grad_() for each in operands]
    y = function(*leaves)
    y.backward(exact(dy))
    return y.detach(), [None if each is None else each.grad for each in leaves]


def assert_near(actual, expected, dtype, terms=1, roundings=1):
    """Within rounding to `dtype`, and what arithmetic may lose on so many terms of a size near 1."""
    assert actual.dtype is dtype
    # In float64 the reference loses as much as we do.
    arithmetic = 4 * torch.finfo(dtype).eps if dtype is torch.float64 else torch.finfo(torch.float32).eps
    rtol = roundings * torch.finfo(dtype).eps / 2 + 8 * arithmetic
    atol = 64 * arithmetic * terms**0.5
    torch.testing.assert_close(exact(actual.detach()), expected.detach(), rtol=rtol, atol=atol, equal_nan=True)
