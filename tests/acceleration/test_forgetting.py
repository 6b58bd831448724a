"""Under accelerate(model), ReLU, dropout and a linear layer keep one tensor between them."""

import contextlib
import functools
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import c2dropout
from c2dropout.acceleration import forgetting
from tests.acceleration import models
from tests.acceleration.support import KEY, accelerated, gradients, large
from tests.functional.support import leaf, seeded


@pytest.fixture
def dropped(monkeypatch):
    """The input and the result of each dropout, as weak references to their memory. Hooks would change the outcome."""

    def notice(x, y):
        original(x, y)
        seen.append([weakref.ref(each.untyped_storage()) for each in (x, y)])

    seen, original = [], forgetting.notice
    monkeypatch.setattr(forgetting, "notice", notice)
    return seen


def feed_forward(*between, activation=nn.ReLU, linear=nn.Linear, bias=True):
    return nn.Sequential(activation(), nn.Dropout(0.3), *between, linear(64, 64, bias), nn.Dropout(0.3))


def is_forgotten(dropped, model, x, run=None, context=contextlib.nullcontext, which=0):
    """Checks the gradients against those without the model, where nothing is forgotten."""
    found = []
    for served in (None, model):
        dropped.clear()
        with accelerated(served):
            with context():
                loss = seeded(run or model, x).square().sum()
            is_gone = dropped[which][1]() is None
            loss.backward(retain_graph=True)
            loss.backward()
        found.append((gradients(model), x.grad))
        x.grad = None
    torch.testing.assert_close(*found, rtol=0, atol=0)
    return is_gone


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("leading", [(), (2,)])
@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: c2dropout.keyed(KEY, range(2, 4))])
def test_the_dropped_copy_is_freed_and_the_gradients_are_the_same(dropped, device, bias, leading, context):
    x = torch.randn(*leading, large(device) // 64, 64, device=device, requires_grad=True)
    assert is_forgotten(dropped, feed_forward(bias=bias).to(device), x, context=context)


def test_in_torchs_layer_under_autocast_and_in_t5(dropped):
    layer, autocast = nn.TransformerEncoderLayer(64, 2, 128), functools.partial(torch.autocast, "cpu", torch.bfloat16)
    assert is_forgotten(dropped, layer, leaf(16, 8, 64), context=autocast, which=1)
    t5 = models.built("t5").encoder.block[0].layer[1]
    assert is_forgotten(dropped, t5, leaf(16, 8, 64))


def clamped(x):
    x.data.clamp_(max=1)
    return x


class Clamp(nn.Module):
    forward = staticmethod(clamped)


class ClampingLinear(nn.Linear):
    def forward(self, x):
        return super().forward(clamped(x))


class ClampingLayers(nn.Sequential):
    def forward(self, x):
        return self[3](self[2](clamped(self[1](self[0](x)))))


def with_hook(index):
    model = feed_forward()
    model[index].register_forward_hook(lambda _, x, y: (clamped(x[0] if index == 2 else y), None)[1])
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: feed_forward(activation=nn.GELU),
        lambda: feed_forward(Clamp()),
        lambda: feed_forward(nn.ReLU(inplace=True)),
        lambda: feed_forward(linear=ClampingLinear),
        lambda: ClampingLayers(*feed_forward()),
        functools.partial(with_hook, 1),
        functools.partial(with_hook, 2),
    ],
)
def test_it_stays_if_that_costs_no_more_or_anything_could_change_it(dropped, make):
    assert not is_forgotten(dropped, make(), leaf(64, 64))


@pytest.mark.parametrize("name", ["linear1", "linear2"])
def test_a_layer_may_have_its_weight_only_while_it_runs(name):
    model, x = nn.TransformerEncoderLayer(64, 2, 128), leaf(16, 8, 64)
    layer = getattr(model, name)
    weight, found = layer.weight, []
    with accelerated(model):
        found.append(torch.autograd.grad(seeded(model, x).square().sum(), weight))
        del layer.weight
        layer.register_forward_pre_hook(lambda *_: setattr(layer, "weight", weight))
        layer.register_forward_hook(lambda *_: delattr(layer, "weight"))
        found.append(torch.autograd.grad(seeded(model, x).square().sum(), weight))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_saved_tensor_hooks_keep_their_say(dropped):
    model = feed_forward()
    assert not is_forgotten(dropped, model, leaf(64, 64), context=torch.autograd.graph.save_on_cpu)
    assert is_forgotten(dropped, model, leaf(64, 64), lambda x: checkpoint(model, x, use_reentrant=False))


def test_it_is_reported_and_backward_frees_the_rest(dropped):
    model, x = feed_forward(), leaf(256, 64)
    with accelerated(model) as handle:
        y = model(x)
    assert handle.report()["bytes_not_saved"] == 3 * x.nbytes - 2 * x.numel() // 8
    assert dropped[0][0]() is not None
    y.sum().backward()
    assert dropped[0][0]() is None


def test_a_change_to_the_relus_result_raises():
    model, x = feed_forward(activation=nn.Identity), leaf(64, 64).relu()
    with accelerated(model):
        y = model(x)
    x.detach().zero_()
    with pytest.raises(RuntimeError, match=r"result of a ReLU .* modified by an inplace operation"):
        torch.autograd.grad(y.sum(), model[2].weight)


def test_a_second_derivative():
    def penalty(served):
        with accelerated(served):
            (of_weight,) = torch.autograd.grad(seeded(model, x).square().sum(), model[2].weight, create_graph=True)
        return torch.autograd.grad(of_weight.square().sum(), x)

    model, x = feed_forward(), leaf(64, 64)
    torch.testing.assert_close(penalty(model), penalty(None))
