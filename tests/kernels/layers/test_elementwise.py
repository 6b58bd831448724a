"""The CPU's elementwise kernels and its loss against ATen in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout.kernels import plans
from c2dropout.kernels.layers import elementwise

pytestmark = pytest.mark.sanitize
UNUSUAL = torch.tensor([0.0, -0.0, 1e-30, -87.0, 88.0, -200.0, 1e30, torch.inf, -torch.inf, torch.nan])


def check_function(name, size, in_place=False):
    unary = name in ("Relu", "Tanh", "Sigmoid")
    inputs = [torch.cat([UNUSUAL, 5 * torch.randn(size)])] + [torch.rand(size + 10).round(decimals=1) - 0.3] * (
        not unary
    )
    expected = torch.empty(size + 10, dtype=torch.float64)
    elementwise.FUNCTIONS[name](*(each.double() for each in inputs), out=expected)
    out = inputs[0] if in_place else torch.empty(size + 10)
    elementwise.applying(name, *inputs, out=out)()
    torch.testing.assert_close(out, expected.float(), rtol=1e-6, atol=0, equal_nan=True)
    assert plans.runner.plans


@pytest.mark.parametrize("name", elementwise.FUNCTIONS)
@given(st.sampled_from([0, 6, 23, 70001]), st.booleans())
def test_functions(instruction_set, name, size, in_place):
    check_function(name, size, in_place)


def check_loss(rows, columns, dtype=torch.int32, spread=3, special=None):
    x, labels = spread * torch.randn(rows, columns), torch.randint(columns, [rows, 1], dtype=dtype)
    if special is not None:
        x[0, columns // 2] = special
    probabilities, loss, dx = torch.empty_like(x), torch.empty(()), torch.empty_like(x)
    elementwise.softmax_loss(0.25, False, x, labels, probabilities, loss)()
    elementwise.softmax_loss(0.25, True, probabilities, labels, dx, torch.tensor(3.0))()
    wide = x.double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(wide, labels[:, 0].long(), reduction="sum") / 4
    (slopes,) = torch.autograd.grad(3 * expected, wide)
    torch.testing.assert_close((loss, dx), (expected.float(), slopes.float()), equal_nan=True)
    torch.testing.assert_close(probabilities, wide.softmax(1).float(), rtol=2e-5, atol=1e-37, equal_nan=True)


@given(
    st.integers(1, 6),
    st.sampled_from([1, 2, 10, 16, 37, 10000]),
    st.sampled_from([torch.int32, torch.int64]),
    st.sampled_from([0, 3, 200]),
    st.sampled_from([None, None, -torch.inf, torch.inf, torch.nan]),
)
def test_the_loss(instruction_set, rows, columns, dtype, spread, special):
    check_loss(rows, columns, dtype, spread, special)
