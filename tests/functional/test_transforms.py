"""Higher derivatives, torch.func, checkpointing and dispatch modes."""

import contextlib
import functools

import pytest
import torch
from torch import func
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from c2dropout import Key
from c2dropout import functional as F
from tests.functional.support import FORMS, SAVES, leaf, saved_bytes, seeded, with_gradient
from tests.support import assert_independent

assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(params=[(form, save) for form in FORMS for save in SAVES[1:]] + [("plain", "auto")], ids=", ".join)
def drop(request):
    form, save = request.param
    return functools.partial(FORMS[form], save=save)


def test_first_and_second_derivatives_in_both_modes(device, drop):
    def function(x):
        return drop(x.sin(), key=Key(3)).square()

    x = leaf(2, 3, 2, device=device, dtype=torch.float64)
    options = dict(check_batched_grad=True, check_undefined_grad=True)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_forward_grad=True, **options)
    assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True, **options)


def test_grad_vjp_and_jvp_use_the_eager_mask(device, drop):
    x = leaf(4, 5, 6, device=device)
    y = seeded(drop, x)
    (slope,) = torch.autograd.grad(y.sum(), x)
    ones, x = torch.ones_like(x), x.detach()
    assert_equal(seeded(func.grad(lambda x: drop(x).sum()), x), slope)
    value, pull_back = seeded(func.vjp, drop, x)
    assert_equal((value, *pull_back(ones)), (y, slope))
    assert_equal(seeded(func.jvp, drop, (x,), (ones,)), (y, slope))
    assert_equal(seeded(func.functionalize(drop), x), y)
    assert_equal(seeded(func.functionalize(func.grad(lambda x: drop(x).sum())), x), slope)


def test_jacobians_have_one_mask(device, drop):
    x = leaf(2, 3, 4, device=device)
    (slope,) = torch.autograd.grad(seeded(drop, x).sum(), x)
    jacobian, x = slope.flatten().diag().view(2, 3, 4, 2, 3, 4), x.detach()
    assert_equal(seeded(func.jacrev(drop), x), jacobian)
    assert_equal(seeded(func.jacfwd(drop, randomness="same"), x), jacobian)
    assert_equal(seeded(torch.autograd.functional.jacobian, drop, x, vectorize=True), jacobian)


@pytest.mark.parametrize("outer", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("inner", [func.jacrev, func.jacfwd])
def test_second_derivatives_in_every_order(device, drop, outer, inner):
    def loss(x):
        return drop(x.sin(), key=Key(2)).tanh().sum()

    x = torch.randn(2, 3, 2, device=device)
    torch.testing.assert_close(outer(inner(loss))(x), torch.autograd.functional.hessian(loss, x))


@pytest.mark.parametrize("watcher", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_a_sparse_gradient_stays_sparse(device, drop, watcher):
    def gradient(sparse):
        def rows(x):
            return torch.gather(drop(x), 0, torch.ones(2, 5, 6, dtype=torch.long, device=device), sparse_grad=sparse)

        with watcher():
            return with_gradient(rows, x)[1]

    if drop.func is FORMS["in place"] and watcher is not contextlib.nullcontext:
        pytest.skip("under a mode this ends in torch's copy_, which takes no sparse gradient")
    x = leaf(4, 5, 6, device=device)
    assert gradient(True).is_sparse
    torch.testing.assert_close(gradient(True).to_dense(), gradient(False))


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("randomness", ["error", "same", "different"])
@pytest.mark.parametrize("form", [form for form in FORMS if form != "in place"])
def test_vmap_is_as_random_as_it_is_told(device, form, randomness, batched):
    x = torch.ones(40, 50, 2, 4, device=device)
    mapped = func.vmap(lambda sample: FORMS[form](sample if batched else x[:, :, 0]), 2, randomness=randomness)
    if randomness == "error":
        with pytest.raises(RuntimeError, match="randomness"):
            mapped(x)
        return
    first, second = seeded(mapped, x)
    assert_equal(first, seeded(FORMS[form], x[:, :, 0]))
    assert torch.equal(first, second) == (randomness == "same")
    if form == "plain" and randomness == "different":
        assert_independent(first.cpu() == 0, second.cpu() == 0, 0.3)


@pytest.mark.parametrize("randomness", ["error", "same", "different"])
def test_a_key_gives_every_sample_its_one_mask(device, drop, randomness):
    x = torch.randn(3, 4, 5, 6, device=device)
    mapped = func.vmap(lambda x: drop(x, key=Key(1)), randomness=randomness)(x)
    assert_equal(mapped, torch.stack([drop(each, key=Key(1)) for each in x]))


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("outer", ["same", "different"])
@pytest.mark.parametrize("inner", ["same", "different"])
def test_per_sample_gradients_use_each_samples_mask(device, save, outer, inner):
    def loss(weights, x):
        y = F.dropout(weights, save=save) * x
        return y.sum(), y

    per_sample = func.vmap(func.grad(loss, has_aux=True), (None, 0), randomness=inner)
    ones = torch.ones(2, 3, 200, device=device)
    gradients, ys = func.vmap(per_sample, (None, 0), randomness=outer)(ones[0, 0], ones)
    assert_equal(gradients, ys)
    assert torch.equal(ys[0], ys[1]) == (outer == "same")
    assert torch.equal(ys[:, 0], ys[:, 1]) == (inner == "same")


@pytest.mark.parametrize("size", [0, 3])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_backward_through_vmap(device, randomness, size):
    x = torch.ones(size, 50, device=device, requires_grad=True)
    y = func.vmap(F.dropout, randomness=randomness)(x)
    assert_equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert func.vmap(func.grad(lambda x: F.dropout(x).sum()), randomness=randomness)(x).shape == x.shape


def saving_products(_, operator, *__, **___):
    policy = checkpoint.CheckpointPolicy
    return policy.MUST_SAVE if operator is torch.ops.aten.sin.default else policy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": dict(use_reentrant=True),
    "not reentrant": dict(use_reentrant=False),
    "selective": dict(
        use_reentrant=False, context_fn=lambda: checkpoint.create_selective_checkpoint_contexts(saving_products)
    ),
}


def gradient_of(function, x):
    x.grad = None
    seeded(function, x).square().sum().backward()
    return x.grad


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_recomputes_the_same_mask(device, drop, kind):
    def block(x):
        return drop(drop(x.sin()).square())

    x = leaf(20, 30, 20, device=device)
    checkpointed = functools.partial(checkpoint.checkpoint, block, **CHECKPOINTS[kind])
    assert_equal(gradient_of(checkpointed, x), gradient_of(block, x))


@pytest.mark.parametrize("size", [100, 100_000])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_be_watched_in_one_pass_only(device, reentrant, size):
    def block(x):
        return F.dropout(x).square()

    def watched(x):
        with FlopCounterMode(display=False):
            return checkpoint.checkpoint(block, x, use_reentrant=reentrant)

    x = leaf(size, device=device)
    assert_equal(gradient_of(watched, x), gradient_of(block, x))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_generator_cannot_be_recomputed_but_a_key_can(device, kind):
    def run(**source):
        block = lambda x: F.dropout(x, **source).square()  # noqa: E731
        return gradient_of(functools.partial(checkpoint.checkpoint, block, **CHECKPOINTS[kind]), x)

    x = leaf(100, device=device)
    with pytest.raises(RuntimeError, match="Pass key= instead"):
        run(generator=torch.Generator(device))
    assert torch.equal(run(key=Key(2)) != 0, F.keep_mask(100, 0.5, Key(2), device=device))
    assert_equal(run(generator=torch.default_generator if device == "cpu" else torch.cuda.default_generators[0]), run())


@pytest.mark.parametrize("inplace", [False, True])
def test_a_dispatch_mode_sees_the_operators_and_changes_nothing(device, inplace):
    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            seen.append(operator.name())
            return operator(*arguments, **options or {})

    def drop(x):
        return F.dropout(x * 1, inplace=inplace, save="bits")

    x, seen = leaf(800, device=device), []
    with Recorder(), saved_bytes() as sizes:
        watched = with_gradient(drop, x)
    assert [name for name in seen if "c2dropout" in name] == [
        f"c2dropout::dropout_{w}" for w in ("forward", "backward")
    ]
    assert 100 in sizes
    assert max(sizes) == 100
    assert_equal(watched, with_gradient(drop, x))
