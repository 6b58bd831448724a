"""The elementwise kernels and the loss's against ATen in float64."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from c2dropout.kernels import plans
from c2dropout.kernels.layers import elementwise

pytestmark = pytest.mark.sanitize
UNUSUAL = torch.tensor([0.0, -0.0, 1e-30, -87.0, 88.0, -200.0, 1e30, torch.inf, -torch.inf, torch.nan])


def check_function(name, size, in_place=False, device="cpu"):
    unary = name in ("Relu", "Tanh", "Sigmoid")
    inputs = [torch.cat([UNUSUAL, 5 * torch.randn(size)])] + [torch.rand(size + 10).round(decimals=1) - 0.3] * (
        not unary
    )
    expected = torch.empty(size + 10, dtype=torch.float64)
    elementwise.WITH_ATEN[name](*(each.double() for each in inputs), out=expected)
    inputs = [each.to(device) for each in inputs]
    out = inputs[0] if in_place else torch.empty(size + 10, device=device)
    elementwise.applying(name, *inputs, out=out)()
    torch.testing.assert_close(out.cpu(), expected.float(), rtol=1e-6, atol=1e-37, equal_nan=True)
    assert plans.runner.plans


@pytest.mark.parametrize("name", elementwise.FUNCTIONS)
@given(st.sampled_from([0, 6, 23, 70001]), st.booleans())
def test_functions(where, name, size, in_place):
    check_function(name, size, in_place, where)


def check_loss(rows, columns, dtype=torch.int32, spread=3, special=None, device="cpu"):
    x, labels = spread * torch.randn(rows, columns), torch.randint(columns, [rows, 1], dtype=dtype)
    if special is not None:
        x[0, columns // 2] = special
    x, labels = x.to(device), labels.to(device)
    probabilities, loss, dx = torch.empty_like(x), x.new_empty(()), torch.empty_like(x)
    elementwise.softmax_loss(0.25, False, x, labels, probabilities, loss)()
    elementwise.softmax_loss(0.25, True, probabilities, labels, dx, x.new_tensor(3.0))()
    wide = x.double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(wide, labels[:, 0].long(), reduction="sum") / 4
    (slopes,) = torch.autograd.grad(3 * expected, wide)
    torch.testing.assert_close((loss, dx), (expected.float(), slopes.float()), equal_nan=True)
    torch.testing.assert_close(probabilities, wide.softmax(1).float(), rtol=2e-5, atol=1e-37, equal_nan=True)


@given(
    st.sampled_from([1, 2, 6, 65]),
    st.sampled_from([1, 2, 10, 16, 37, 1000]),
    st.sampled_from([torch.int32, torch.int64]),
    st.sampled_from([0, 3, 200]),
    st.sampled_from([None, None, -torch.inf, torch.inf, torch.nan]),
)
@example(2, 30000, torch.int32, 3, None)
def test_the_loss(where, rows, columns, dtype, spread, special):
    check_loss(rows, columns, dtype, spread, special, where)
