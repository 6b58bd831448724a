"""ReLU, dropout and a linear layer keep one tensor between them."""

import contextlib
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import c2dropout
from c2dropout import functional as F
from tests.acceleration.support import KEY, accelerated, gradients, large
from tests.functional.support import leaf, seeded

T = torch.nn.functional


class FeedForward(torch.nn.Module):
    def __init__(self, bias=True, activation=torch.relu, between=lambda x, y: y):
        super().__init__()
        self.down, self.activation, self.between = torch.nn.Linear(64, 64, bias=bias), activation, between

    def forward(self, x, dropout=T.dropout):
        y = dropout(x := self.activation(x), 0.3)
        self.storages = [weakref.ref(each.untyped_storage()) for each in (x, y)]
        return dropout(self.down(self.between(x, y)), 0.3)


def is_forgotten(model, x, run=None, context=contextlib.nullcontext):
    """Checks the gradients against those of our own function, which forgets nothing."""
    found = []
    for dropout in (F.dropout, T.dropout):
        with accelerated(), context():
            y = seeded(run or model, x, dropout)
            is_gone = model.storages[1]() is None
            found.append((torch.autograd.grad(y.square().sum(), x, retain_graph=True), y.square().sum().backward()))
        found[-1] += (gradients(model),)
    torch.testing.assert_close(*found, rtol=0, atol=0)
    return is_gone


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("leading", [(), (2,)])
@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: c2dropout.keyed(KEY, range(2, 4))])
def test_the_dropped_copy_is_freed_and_the_gradients_are_the_same(device, bias, leading, context):
    x = (leaf(*leading, large(device) // 64, 64, device=device) - 1.5).detach().requires_grad_()
    assert is_forgotten(FeedForward(bias).to(device), x, context=context)


def change_quietly(x, y):
    y.detach().add_(1)
    return y


@pytest.mark.parametrize(
    "options", [dict(activation=T.gelu), dict(between=change_quietly), dict(between=lambda x, y: y.mul_(2))]
)
def test_it_stays_if_it_would_cost_as_much_or_has_been_changed(options):
    assert not is_forgotten(FeedForward(**options), leaf(64, 64))


def test_saved_tensor_hooks_keep_their_say():
    model = FeedForward()
    assert not is_forgotten(model, leaf(64, 64), context=torch.autograd.graph.save_on_cpu)
    is_forgotten(model, leaf(64, 64), lambda *given: checkpoint(model, *given, use_reentrant=False))


def test_it_is_reported_and_backward_frees_the_rest():
    model, x = FeedForward(), leaf(256, 64)
    with accelerated() as handle:
        y = model(x)
    assert handle.report()["bytes_not_saved"] == 3 * x.nbytes - 2 * x.numel() // 8
    assert model.storages[0]() is not None
    y.sum().backward()
    assert model.storages[0]() is None


def test_a_change_to_the_relus_result_raises():
    kept = []
    model = FeedForward(between=lambda x, y: kept.append(x) or y)
    with accelerated():
        y = model(leaf(64, 64))
    kept[0].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), model.down.weight)


def test_a_second_derivative():
    def penalty(dropout):
        (of_weight,) = torch.autograd.grad(
            seeded(model, x, dropout).square().sum(), model.down.weight, create_graph=True
        )
        return torch.autograd.grad(of_weight.square().sum(), x)

    model, x = FeedForward(), leaf(64, 64)
    with accelerated():
        torch.testing.assert_close(penalty(T.dropout), penalty(F.dropout))
