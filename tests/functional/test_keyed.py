"""keyed() with our own functions."""

import contextlib
import functools
import io
import itertools
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint as checkpoints
from torch.utils.checkpoint import checkpoint

from c2dropout import Key, keyed, nn
from c2dropout import functional as F
from tests.functional.support import FORMS, TRACER_WARNINGS, captured, leaf, no_draws, ours_in, seeded, traced
from tests.spec import mask_stream
from tests.support import run_python

pytestmark = [pytest.mark.filterwarnings(*TRACER_WARNINGS), pytest.mark.usefixtures("fresh_compiler")]
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
KEY = Key(7).fold_in(3)
CALLS = FORMS | {
    "path": lambda x: F.dropout(x, 0.3, axes=range(1, x.dim())),
    "whole batch": lambda x: F.dropout(x, 0.3, axes=0),
    "flattened": lambda x: F.dropout(x.flatten(0, 1), 0.3).view_as(x),
    "one axis": lambda x: F.dropout(x.flatten(), 0.3).view_as(x),
    "tensor ratio": lambda x: F.dropout(x, x.new_full((), 0.25), axes=1),
    "fused": lambda x: F.fused_dropout(x, 0.3, bias=x.new_ones(x.shape[-1]), activation="relu", residual=x),
    "norm": lambda x: F.dropout_add_norm(x, x, x.new_ones(x.shape[-1]), p=0.3)[0],
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3, is_causal=True),
    "attention in three axes": lambda x: F.scaled_dot_product_attention(*[x.flatten(0, 1)] * 3, None, 0.3).view_as(x),
}
del CALLS["transposed"]


def stepped(function, x, samples=None, key=KEY):
    """The result and the gradient, where backward runs after the block."""
    x = x.detach().requires_grad_()
    with keyed(key, samples):
        y = function(x)
    return y.detach(), torch.autograd.grad(y.square().sum(), x)[0]


def mask(shape, samples=None, key=KEY):
    with keyed(key, samples):
        return F.dropout(torch.ones(shape), 0.5) != 0


def agree_by_chance(first, second):
    size = min(first.numel(), second.numel())
    return abs((first.flatten()[:size] == second.flatten()[:size]).double().mean() - 0.5) < 2.5 / size**0.5


@pytest.mark.parametrize("call", CALLS)
def test_any_cut_of_a_batch_gets_its_masks_and_draws_nothing(device, call):
    def twice(x):
        return CALLS[call](CALLS[call](x) + 1)

    x = leaf(7, 3, 5, 6, device=device)
    with no_draws("cpu"), no_draws(device):
        whole = stepped(twice, x)
        parts = [stepped(twice, x[first:end], range(first, end)) for first, end in [(0, 2), (2, 3), (3, 7)]]
    torch.testing.assert_close([torch.cat(each) for each in zip(*parts, strict=True)], whole)
    torch.testing.assert_close(stepped(twice, x.cpu()), whole, check_device=False, rtol=1e-3, atol=1e-3)
    assert not torch.allclose(stepped(twice, x, key=Key(8))[0], whole[0])


@given(st.integers(0, 2**64 - 1), st.integers(0, 5), st.integers(0, 9), st.integers(1, 3), st.integers(1, 11))
def test_the_keys_are_those_that_the_docs_define(seed, position, first, rows, width):
    with keyed(Key(seed), range(first, first + 2)):
        for _ in range(position):
            F.dropout(torch.ones(0), 0.5)
        found = F.dropout(torch.ones(rows, width), 0.3) != 0
    expected = mask_stream.keyed_mask(seed, 0, position, range(first, first + 2), (rows, width), 0.3)
    assert found.flatten().tolist() == list(expected)


@pytest.mark.parametrize(
    "shapes",
    [[(32, 4, 64)] * 2, [(33, 4, 64)] * 2, [(1, 8192)] * 2, [(4, 32, 64), (4, 16, 64)], [(14, 2048), (4, 2048)]],
)
def test_other_layouts_and_lengths_are_independent(shapes):
    first, second = mask(shapes[0], range(4)), mask(shapes[1], range(4, 8))
    assert all(
        agree_by_chance(first.flatten()[start:], second)
        for start in (0, first.numel() // 2, second.numel())
        if start < first.numel()
    )


def test_no_mask_repeats_within_a_block_or_outside_it():
    with keyed(KEY):
        masks = [F.dropout(torch.ones(8192), 0.5) != 0 for _ in range(4)]
    masks += [F.keep_mask(8192, 0.5, key) for key in (KEY, KEY.fold_in(0), KEY.fold_in(1))]
    assert all(itertools.starmap(agree_by_chance, itertools.combinations(masks, 2)))


def test_what_takes_a_position():
    def mask_after(work):
        with keyed(KEY):
            work(torch.ones(4, 4))
            return F.dropout(torch.ones(64), 0.5)

    first, second = mask_after(lambda x: None), mask_after(F.dropout)
    for work in [
        torch.rand_like,
        lambda x: torch.manual_seed(3),
        lambda x: torch.set_rng_state(torch.get_rng_state()),
        lambda x: F.dropout(x, 0.0),
        lambda x: F.dropout(x, 0.5, False),
        lambda x: F.dropout(x, key=Key(1)),
        lambda x: F.dropout(x, generator=torch.Generator()),
        lambda x: mask(4),
    ]:
        assert_equal(mask_after(work), first)
    for work in [
        lambda x: F.dropout(x[:0]),
        lambda x: F.dropout(x, 1.0),
        lambda x: F.dropout(x, torch.tensor(0.0)),
        lambda x: F.fused_dropout(x, torch.tensor(0.0), activation="relu"),
        lambda x: F.fused_dropout(x[:0], activation="relu"),
        lambda x: F.scaled_dot_product_attention(x[:0], x, x, dropout_p=0.5),
        torch.no_grad()(F.dropout),
        torch.inference_mode()(F.dropout),
    ]:
        assert_equal(mask_after(work), second)


@pytest.mark.parametrize("reentrant", [False, True])
def test_other_draws_get_their_usual_numbers(device, reentrant):
    def noise(block, p):
        def layer(x):
            return F.dropout(x, p) * torch.rand_like(x)

        torch.manual_seed(1)
        with block:
            first = torch.randn(4, device=device)
            checkpoint(layer, leaf(8, device=device), use_reentrant=reentrant).sum().backward()
            assert torch.initial_seed() == 1
            return first, torch.randn(4, device=device), torch.get_rng_state()

    assert_equal(noise(keyed(KEY), 0.5), noise(contextlib.nullcontext(), 0.0))


def test_a_block_ends_with_an_error_and_belongs_to_its_thread():
    x, found = torch.ones(64), []
    outside = seeded(F.dropout, x)
    with pytest.raises(KeyError), keyed(KEY):
        thread = threading.Thread(target=lambda: found.append(seeded(F.dropout, x)))
        thread.start()
        thread.join()
        raise KeyError
    assert_equal([*found, seeded(F.dropout, x)], [outside] * 2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((1,), TypeError, "key must be a c2dropout.Key, got int"),
        ((KEY, (0, 8)), TypeError, "samples must be a range, got tuple"),
        *[
            ((KEY, each), ValueError, "consecutive")
            for each in (range(0, 8, 2), range(-1, 3), range(4, 2), range(2**70))
        ],
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        keyed(*arguments)


def test_samples_at_the_edges():
    assert mask((0, 4), range(3, 3)).shape == (0, 4)
    assert mask((), range(3, 5)).shape == ()
    assert_equal(mask((1, 99), range(2**40 + 1, 2**40 + 2)), mask((2, 99), range(2**40, 2**40 + 2))[1:])
    with pytest.raises(ValueError, match="fewer than 2\\*\\*63 elements"):
        mask((1, 8), range(2**62, 2**62 + 1))


def test_a_shard_is_a_part_of_these_samples():
    with keyed(KEY, range(2, 4)):
        part = F.dropout(torch.ones(1, 5), 0.5, shard=((2, 9), (1, 4))) != 0
    assert_equal(part, mask((4, 9))[3:, 4:])


# Checkpoints


def layer(x):
    return F.fused_dropout(F.dropout(x, 0.3).sin(), 0.3, activation="gelu")


def selective(function, x):
    def keeps_random(context, operator, *arguments, **options):
        return torch.Tag.nondeterministic_seeded in operator.tags

    contexts = functools.partial(checkpoints.create_selective_checkpoint_contexts, keeps_random)
    return checkpoint(function, x, use_reentrant=False, context_fn=contexts)


class _ByHand(torch.autograd.Function):
    """As other libraries' checkpoints do it."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.given = function, x, torch.get_rng_state()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        (function, x, state), now = ctx.given, torch.get_rng_state()
        torch.set_rng_state(state)
        with torch.enable_grad():
            y = function(x := x.detach().requires_grad_())
        torch.set_rng_state(now)
        return None, torch.autograd.grad(y, x, grad)[0]


REENTRANT, NOT_REENTRANT = (functools.partial(checkpoint, use_reentrant=each) for each in (True, False))
CHECKPOINTS = {
    "reentrant": REENTRANT,
    "not reentrant": NOT_REENTRANT,
    "nested": lambda function, x: REENTRANT(functools.partial(NOT_REENTRANT, function), x),
    "selective": selective,
    "by hand": _ByHand.apply,
    "around compiled code": lambda function, x: NOT_REENTRANT(traced(function), x),
    "compiled": lambda function, x: traced(NOT_REENTRANT)(function, x),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("in_a_block", [False, True])
def test_a_checkpoint_gets_its_own_masks_again(device, kind, order, in_a_block):
    def gradients(run):
        inputs, losses = [each.detach().requires_grad_() for each in batch.split(2)], []
        for index, x in enumerate(inputs):
            with keyed(KEY, range(2 * index, 2 * index + 2)):
                losses.append(run(layer, F.dropout(run(layer, x), 0.2)).sum())
        with keyed(Key(9)) if in_a_block else contextlib.nullcontext():
            for index in order:
                losses[index].backward()
            return [x.grad for x in inputs], seeded(F.dropout, batch)

    batch = leaf(6, 40, device=device)
    torch.testing.assert_close(gradients(CHECKPOINTS[kind]), gradients(lambda function, x: function(x)))


@pytest.mark.parametrize("run", [REENTRANT, NOT_REENTRANT])
def test_a_checkpoint_from_outside_stays_outside_and_may_open_a_block(device, run):
    def mixed(x):
        with keyed(KEY):
            x = layer(x)
        return layer(x)

    def gradient(run):
        y = seeded(run, mixed, x := batch.detach().requires_grad_())
        with keyed(Key(9)):
            y.sum().backward()
        return x.grad

    batch = leaf(6, 40, device=device)
    assert_equal(gradient(lambda function, x: function(x)), gradient(run))


def test_a_checkpoint_from_before_the_first_block():
    code = """
import torch, c2dropout
from torch.utils.checkpoint import checkpoint
x = torch.ones(999, requires_grad=True)
y = checkpoint(lambda x: c2dropout.functional.dropout(x).square(), x, use_reentrant=True)
with c2dropout.keyed(c2dropout.Key(1)):
    y.sum().backward()
print(torch.equal(x.grad != 0, y != 0))"""
    assert run_python("-c", code).stdout.strip() == "True"


@pytest.mark.parametrize("run", [REENTRANT, NOT_REENTRANT])
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_checkpoint_that_restores_nothing_raises(device, run, is_compiled, is_inside):
    with contextlib.ExitStack() as block:
        block.enter_context(keyed(KEY))
        y = run(traced(layer) if is_compiled else layer, leaf(8, 8, device=device), preserve_rng_state=False)
        if not is_inside:
            block.close()
        with pytest.raises(RuntimeError, match="preserve_rng_state=True"):
            y.sum().backward()


def test_a_hook_of_backward_is_in_no_block(device):
    x = torch.ones(64, device=device, requires_grad=True)
    x.register_hook(F.dropout)
    with keyed(KEY):
        seeded((x * 1).sum().backward)
    assert_equal(x.grad, seeded(F.dropout, x.detach()))


def test_rewinding_the_generator_rewinds_its_own_block():
    x, before = torch.ones(64), torch.get_rng_state()
    with keyed(KEY):
        state, first, second = torch.get_rng_state(), F.dropout(x), F.dropout(x)
        torch.set_rng_state(state)
        assert_equal(F.dropout(x), first)
        torch.set_rng_state(before)
        assert_equal(F.dropout(x), second)
    torch.set_rng_state(state)
    assert not torch.equal(F.dropout(x), first)


def test_a_saved_state_is_a_plain_tensor():
    with keyed(KEY):
        torch.save(state := torch.get_rng_state(), file := io.BytesIO())
    assert b"c2dropout" not in file.getvalue()
    assert_equal(torch.load(io.BytesIO(file.getvalue())), state)


# Compilers, tracers and transforms


@pytest.mark.parametrize("call", CALLS)
def test_compiled_code_gets_eagers_masks_from_one_graph(device, call):
    def thrice(function, x):
        return F.dropout(function(function(x) + 1), 0.2)

    counter, x = CompileCounterWithBackend("aot_eager"), leaf(2, 3, 5, 6, device=device)
    compiled = traced(lambda x: CALLS[call](x), backend=counter)
    for step in range(4):
        options = dict(samples=range(2 * step, 2 * step + 2), key=Key(step))
        with no_draws(device):
            found = stepped(functools.partial(thrice, compiled), x, **options)
        torch.testing.assert_close(found, stepped(functools.partial(thrice, CALLS[call]), x, **options))
    assert counter.frame_count == 1
    torch.testing.assert_close(seeded(compiled, x), seeded(CALLS[call], x))


class _Inner(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: F.dropout(x, 0.3))
    backward = staticmethod(lambda ctx, grad: grad * 2)


def _with_a_break(x):
    x = layer(x)
    torch._dynamo.graph_break()
    return layer(x)


def _with_a_block(x):
    with keyed(Key(5)):
        x = layer(x)
    return layer(x)


@pytest.mark.parametrize(
    "function",
    [
        _with_a_break,
        _with_a_block,
        lambda x: (F.dropout(x), layer(x))[1],
        lambda x: layer(_Inner.apply(x)),
    ],
    ids=["graph break", "inner block", "unused result", "autograd function"],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_positions_are_eagers_whatever_the_compiler_does(function, dynamic):
    compiled = torch.compile(function, backend="aot_eager", dynamic=dynamic)
    for rows in (4, 6):
        x, samples = leaf(rows, rows + 1), range(rows, 2 * rows)
        torch.testing.assert_close(*(stepped(lambda x: layer(each(x)), x, samples) for each in (compiled, function)))  # noqa: B023


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cond(x.sum() > 0, lambda x: F.dropout(x), lambda x: x + 1, (x,)),
        torch.compiler.nested_compile_region(lambda x: F.dropout(x)),
    ],
)
def test_code_that_is_traced_once_for_any_number_of_runs_raises(function):
    with keyed(KEY), pytest.raises(Exception, match="cannot number the dropouts that are compiled by"):
        traced(lambda x: function(x))(torch.ones(4))


def test_so_does_a_graph_that_is_compiled_ahead_of_time():
    allowed = torch._dynamo.config.patch(enable_aot_compile=True)
    with allowed, keyed(KEY), pytest.raises(Exception, match="compiled by aot_compile"):
        torch.compile(layer, fullgraph=True).aot_compile(((torch.ones(4),), {}))


def test_torchscript_gets_the_same_masks():
    model, x = nn.Sequential(nn.Dropout(0.3), nn.Dropout1d(0.3), nn.FusedDropout(0.3, activation="relu")), leaf(2, 9, 9)
    assert_equal(stepped(torch.jit.script(model), x, range(4, 6)), stepped(model, x, range(4, 6)))


def test_a_recorded_program_holds_no_key():
    x = torch.ones(999)
    with keyed(KEY):
        recorded = make_fx(lambda x: F.dropout(x))(x)
        assert not any(ours_in(torch.export.export(nn.Dropout(), (x,), strict=each)) for each in (False, True))
    with keyed(KEY):
        assert_equal(recorded(x) != 0, mask(999))
    assert not torch.equal(recorded(x), recorded(x))


def test_torch_func():
    x = leaf(2, 64)
    with keyed(KEY, range(2, 4)):
        gradient = torch.func.grad(lambda x: F.dropout(x, 0.3).square().sum())(x)
    assert_equal(gradient, stepped(lambda x: F.dropout(x, 0.3), x, range(2, 4))[1])

    def mapped(randomness, samples=None):
        with keyed(KEY, samples), no_draws("cpu"):
            return torch.vmap(lambda _: F.dropout(torch.ones(4, 2048)), randomness=randomness)(torch.ones(2)) != 0

    assert_equal(*mapped("same"))
    masks = [*mapped("different", range(2)), *mapped("different", range(2, 4))]
    assert all(itertools.starmap(agree_by_chance, itertools.combinations(masks, 2)))
    with pytest.raises(RuntimeError, match="randomness"):
        mapped("error")


@pytest.mark.cuda
def test_a_graph_captured_by_hand_keeps_its_key():
    x = leaf(4, 256, device="cuda")
    for function in (layer, torch.compile(layer)):
        replay, expected = captured(functools.partial(stepped, function, x)), list(stepped(layer, x))
        torch.testing.assert_close([replay(), replay()], [expected] * 2)
