"""What Inductor makes of our operators."""

import contextlib
import itertools

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from c2dropout import Key, keyed, nn
from c2dropout import functional as F
from tests.functional.support import TRACER_WARNINGS, leaf, seeded, with_gradient

pytestmark = [pytest.mark.filterwarnings(*TRACER_WARNINGS), pytest.mark.usefixtures("fresh_compiler")]
FUSED = {
    "plain": lambda x: F.dropout(x, 0.3),
    "all": lambda x: F.dropout(x, 1.0),
    "alpha": lambda x: F.alpha_dropout(x, 0.3, True),
    "channels": lambda x: F.dropout1d(x, 0.3),
    "one draw": lambda x: F.dropout(x, 0.01, axes=(0, 1, 2)),
    "shard": lambda x: F.dropout(x, 0.3, key=Key(3), shard=((9, 9, 99), (1, 2, 3))),
}
"""One graph has them all, since each takes seconds to compile."""


def generated(function, x):
    """The result and the gradient, and the code for both."""
    results, code = run_and_get_code(with_gradient, torch.compile(function, fullgraph=True), x)
    return results, "\n".join(line for each in code for line in each.splitlines() if not line.lstrip().startswith("#"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_dropout_shares_its_neighbours_pass(device, dtype):
    def function(x):
        return torch.stack([each(x) * 2 for each in FUSED.values()])

    x = leaf(3, 5, 64, device=device, dtype=dtype)
    found, code = generated(function, x)
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, with_gradient(function, x), rtol=tolerance, atol=4 * tolerance)
    assert code.count("c2dropout.draw_bits.default(") == len(FUSED)
    assert "c2dropout.dropout_" not in code


def test_one_with_no_such_neighbour_or_an_odd_size_keeps_our_kernel(device):
    def function(x):
        return (F.dropout(x @ x, 0.3) @ x)[:3, :5] + F.dropout(x[:3, :5] * 2, 0.3)

    found, code = generated(function, x := leaf(32, 32, device=device))
    torch.testing.assert_close(found, with_gradient(function, x))
    assert code.count("c2dropout.dropout_forward.default(") == 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_draws_keep_their_order_at_any_size(device, mode):
    def function(x):
        for _ in range(2):
            x = F.dropout(x.sin(), 0.3) + F.dropout(x, 0.2, axes=(2, 3))
            x = F.scaled_dot_product_attention(x, x, x, dropout_p=0.2)
        return F.dropout(x, 0.1) + 1

    compiled = torch.compile(function, fullgraph=True)
    for rows in (2, 3, 5):
        with mode():
            x = leaf(rows, 2, rows + 4, 32, device=device)
            torch.testing.assert_close(seeded(compiled, x), seeded(function, x), rtol=1e-3, atol=1e-3)


def _written_to(x, weight):
    total = x + F.dropout(x, 0.3)
    return F.layer_norm(total.mul_(x), (64,), weight)


def _used_twice(x, weight):
    dropped = F.dropout(x, 0.3)
    return F.layer_norm(x + dropped, (64,), weight) * dropped


def _both_results(x, weight):
    total = torch.add(F.dropout(x.sin(), 0.3), x)
    return torch.layer_norm(total, (64,), weight=weight, eps=0.1) * total


NORMS = [
    _both_results,
    lambda x, weight: F.layer_norm(x + F.dropout(x, 0.3), (64,), weight, weight),
    lambda x, weight: F.rms_norm(F.dropout(x, 0.3, key=Key(1)).add(x), (64,), weight),
]
NEAR_MISSES = [
    _written_to,
    _used_twice,
    lambda x, weight: F.layer_norm(x + F.dropout(x, 0.3), (64,)),
    lambda x, weight: F.layer_norm(x[0] + F.dropout(x, 0.3), (64,), weight),
    lambda x, weight: F.layer_norm(torch.add(x, F.dropout(x, 0.3), alpha=2), (64,), weight),
    lambda x, weight: F.layer_norm(x + F.dropout(x, 0.3, axes=1), (64,), weight),
    lambda x, weight: F.layer_norm(x + F.dropout(x, 0.3, key=Key(1), shard=((4, 5, 99), (0, 0, 7))), (64,), weight),
]


@pytest.mark.parametrize("is_keyed", [False, True])
def test_dropout_a_sum_and_a_norm_become_our_kernel(device, is_keyed):
    def function(both):
        x, weight = both[1:], both[0, 0]
        return torch.stack([each(x, weight) for each in (*NORMS, *NEAR_MISSES)])

    def block():
        return keyed(Key(1), range(4, 8)) if is_keyed else contextlib.nullcontext()

    x = leaf(5, 5, 64, device=device)
    with block():
        found, code = generated(function, x)
    with block():
        torch.testing.assert_close(found, with_gradient(function, x), rtol=1e-3, atol=1e-3)
    assert code.count("c2dropout.norm_forward.default(") == len(NORMS)


# Keys that change at every step

global_key = Key(0)


class Keyed(nn.Module):
    key = Key(0)

    def forward(self, x, key, number):
        keys = key, self.key, global_key, self.key.fold_in(2), Key(1).fold_in(number)
        y = sum(F.dropout(x, 0.2, key=each) for each in keys) + F.fused_dropout(x, 0.2, activation="silu", key=key)
        y = checkpoint(lambda y: F.dropout(y, 0.2, key=key.fold_in(1)).sin(), y, use_reentrant=False)
        return F.scaled_dot_product_attention(y, y, y, dropout_p=0.2, dropout_key=key) + F.dropout(x, 0.2)


def check_steps(module, compiled, x, steps):
    seeds = itertools.cycle([0, 1, 2**63, 2**64 - 1, 5])
    with pytest.MonkeyPatch.context() as patch:
        for step in range(2, steps + 2):
            torch.compiler.cudagraph_mark_step_begin()
            key, module.key = Key(next(seeds), 8 * step), Key(next(seeds))
            patch.setitem(globals(), "global_key", Key(next(seeds)).fold_in(step))
            results = []
            for each in (compiled, module):
                with keyed(Key(step)):
                    y = each(x, key, step)
                results.append((y.clone(), torch.autograd.grad(y.sum(), x)[0].clone()))
            torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_no_key_is_compiled_in():
    module, counter = Keyed(), CompileCounter()
    check_steps(module, torch.compile(module, backend=counter, fullgraph=True), leaf(2, 2, 4, 32), 6)
    assert counter.frame_count == 2  # The second is for the int.


def test_for_cuda_graphs_they_all_come_from_one_tensor():
    module, x = Keyed(), leaf(2, 2, 4, 32)
    with config.patch({"triton.cudagraphs": True}):
        _, code = run_and_get_code(check_steps, module, torch.compile(module, fullgraph=True, dynamic=True), x, 3)
    assert [each.count("c2dropout.key_table.default(") for each in code] == [1, 1]


@pytest.mark.cuda
def test_and_need_no_new_cuda_graph():
    module, x = Keyed(), leaf(2, 2, 4, 32, device="cuda")
    compiled = torch.compile(module, fullgraph=True, mode="reduce-overhead")
    check_steps(module, compiled, x, 5)
    manager = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    before = manager.new_graph_id().id
    check_steps(module, compiled, x, 12)
    assert manager.new_graph_id().id == before + 1 > 1
