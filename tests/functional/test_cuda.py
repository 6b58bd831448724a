"""The CUDA generator, graphs and streams."""

import functools

import pytest
import torch

import c2dropout
from c2dropout import Key, nn
from c2dropout import functional as F
from tests.functional.support import FORMS, SAVES, captured, leaf, seeded, with_gradient
from tests.support import assert_independent, kernel_names

pytestmark = pytest.mark.cuda
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.mark.parametrize("save", SAVES)
def test_the_key_is_the_generators_position(save):
    x = torch.ones(1000, device="cuda")
    torch.manual_seed(2**64 - 3)
    torch.rand(5, device="cuda")
    offset = torch.cuda.default_generators[0].get_offset()
    assert_equal(F.dropout(x, save=save).cpu(), F.dropout(x.cpu(), key=Key(2**64 - 3, offset)))
    assert torch.cuda.default_generators[0].get_offset() == offset + 8


@pytest.mark.parametrize("form", ["plain", "axes", "transposed", "alpha"])
def test_one_launch_each_way(form):
    x, dy = leaf(64, 8, 32, device="cuda"), torch.ones(64, 8, 32, device="cuda")
    names = kernel_names(lambda: torch.autograd.grad(FORMS[form](x), x, dy))
    assert [name.split("_")[0] for name in names] == ["c2dropout"] * 2


def ones_and_gradient(drop):
    x = torch.ones(40, 50, 16, device="cuda", requires_grad=True)
    y = drop(x)
    return y, torch.autograd.grad(y, x, torch.ones_like(y))[0]


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("form", FORMS)
def test_each_replay_draws_a_mask_that_follows_the_seed(form, save):
    replay = captured(lambda: ones_and_gradient(functools.partial(FORMS[form], save=save)))
    first, second = seeded(replay), replay()
    for y, dx in (first, second):
        assert torch.equal(y > 0, dx > 0)
    assert not torch.equal(first[0], second[0])
    assert_equal(seeded(replay), first)
    assert not torch.equal(seeded(replay, seed=2)[0], first[0])
    if form == "plain":
        assert_independent(first[0].cpu() == 0, second[0].cpu() == 0, 0.3)


def test_keys_and_generators_in_a_graph():
    keyed = functools.partial(F.dropout, key=Key(4))
    assert_equal(captured(lambda: ones_and_gradient(keyed))(), list(ones_and_gradient(keyed)))

    own = torch.Generator("cuda")
    replay = captured(lambda: ones_and_gradient(functools.partial(F.dropout, generator=own)), own)
    own.manual_seed(3)
    first, second = replay(), replay()
    own.manual_seed(3)
    assert_equal(replay(), first)
    assert not torch.equal(first[0], second[0])

    def refused():
        if torch.cuda.is_current_stream_capturing():
            with pytest.raises(RuntimeError, match="every replay"):
                F.dropout(first[0], generator=torch.Generator())
        return [first[0] + 1]

    captured(refused)


def test_accelerate_in_a_graph():
    x, handle = torch.ones(2**23, device="cuda", requires_grad=True), c2dropout.accelerate()
    try:
        replay = captured(lambda: (y := torch.dropout(x, 0.5, True), torch.autograd.grad(y.sum(), x)[0]))
    finally:
        handle.remove()
    first, second = replay(), replay()
    assert_equal(*second)
    assert not torch.equal(first[0], second[0])


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty", "ignore::DeprecationWarning")
@pytest.mark.parametrize("save", ["auto", "key"])
def test_reduce_overhead(monkeypatch, save):
    replays, real = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or real(graph))
    torch.compiler.reset()
    layer = nn.Dropout(0.3, axes=1)
    step = torch.compile(lambda x: layer(F.dropout(x * 1, 0.3, save=save)), mode="reduce-overhead", fullgraph=True)

    def run():
        torch.compiler.cudagraph_mark_step_begin()
        y, dx = (each.detach().clone() for each in ones_and_gradient(step))
        assert_equal(y, dx)
        return y

    results = [run() for _ in range(5)]
    assert len(replays) >= 6
    assert len(torch.stack(results).unique(dim=0)) == 5
    assert_equal(seeded(run), seeded(run))


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("form", FORMS)
def test_a_side_stream(form, save):
    drop, side = functools.partial(FORMS[form], save=save), torch.cuda.Stream()
    values = leaf(40, 50, 16, device="cuda")
    expected, x = with_gradient(drop, values), torch.zeros_like(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(20_000_000)
        actual = with_gradient(drop, x.copy_(values.detach()).requires_grad_())
    side.synchronize()
    assert_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(), (1,)])
def test_a_transposed_tensor_beyond_32_bits(axes):
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    rows, columns = 2**16 + 8, 2**16 + 3
    x = torch.ones(columns, rows, dtype=torch.bfloat16, device="cuda").t()
    F.dropout(x, inplace=True, axes=axes, key=Key(3))
    expected = F.keep_mask((rows, 1 if axes else columns), 0.5, Key(3), device="cuda")
    assert torch.equal(x.bool(), expected.expand_as(x))
