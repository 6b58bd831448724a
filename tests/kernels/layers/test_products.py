"""Our matrix products against torch's in float64."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from c2dropout.kernels import plans
from c2dropout.kernels.layers import products

SIZES = st.one_of(st.integers(1, 40), st.sampled_from([63, 64, 65, 129, 260]))
LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.t().contiguous().t(),
    "spread": lambda x: x.repeat_interleave(2, 0).repeat_interleave(3, 1)[::2, ::3],
}


def check_small(rows, depth, columns, left_layout, right_layout, has_bias):
    left, right = LAYOUTS[left_layout](torch.randn(rows, depth)), LAYOUTS[right_layout](torch.randn(depth, columns))
    bias, result = torch.randn(columns) if has_bias else None, torch.full((rows, columns), torch.nan)
    products.product(left, right, result, bias)()
    expected = left.double() @ right.double() + (bias if has_bias else 0)
    torch.testing.assert_close(result.double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.sanitize
@given(SIZES, SIZES, SIZES, st.sampled_from(list(LAYOUTS)), st.sampled_from(list(LAYOUTS)), st.booleans())
@example(260, 129, 65, "plain", "transposed", True)
@example(2, 260, 65, "transposed", "plain", True)
def test_small_products(instruction_set, monkeypatch, rows, depth, columns, left_layout, right_layout, has_bias):
    monkeypatch.setattr(products, "_is_small", lambda *sizes: True)
    check_small(rows, depth, columns, left_layout, right_layout, has_bias)
    assert plans.runner.plans


@pytest.mark.parametrize("shape", [(0, 3, 4), (3, 0, 4), (3, 4, 0), (1, 512, 512), (512, 512, 512)])
def test_empty_thin_and_large_products_are_left_to_blas(shape):
    check_small(*shape, "plain", "transposed", True)
    assert not plans.runner.plans


@pytest.mark.sanitize
@given(st.integers(1, 32), st.one_of(SIZES, st.just(2600)), SIZES, st.sampled_from(list(LAYOUTS)))
@example(20, 650, 1300, "transposed")
@example(4, 2600, 9, "plain")
def test_products_by_steps(where, rows, depth, columns, layout):
    sequence = torch.randn(4, rows, depth + 3, device=where)[..., 1:-2]
    weights = LAYOUTS[layout](torch.randn(depth, columns, device=where))
    wider = torch.zeros(rows, columns + 5, device=where)
    before, stage = products.product_by_steps(sequence, weights, wider[:, 2:-3])
    for step in before:
        step()
    stage(2)
    expected = torch.nn.functional.pad(sequence[2].double() @ weights.double(), (2, 3))
    torch.testing.assert_close(wider.double(), expected, rtol=1e-4, atol=1e-3)
    assert plans.runner.plans


def test_the_number_of_threads_changes_no_bit():
    left, right, results, usual = torch.randn(150, 140), torch.randn(140, 100), [], torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(torch.empty(150, 100))
            products.product(left, right, results[-1])()
    finally:
        torch.set_num_threads(usual)
    assert plans.runner.plans and all(torch.equal(each, results[0]) for each in results)


def test_a_bound_call_follows_a_tensor_whose_storage_has_moved():
    left, right, result = torch.ones(4, 4), torch.ones(4, 4), torch.empty(4, 4)
    call = products.product(left, right, result)
    call()
    left.untyped_storage().resize_(0)
    with pytest.raises((ValueError, TypeError), match="the left"):
        call()
    left.untyped_storage().resize_(4096)
    left.fill_(2)
    call()
    assert (result == 8).all()
