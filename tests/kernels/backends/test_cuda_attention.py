"""The attention kernels against float64, with each kind of matrix instruction and each size of shared memory."""

import itertools
import math
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from c2dropout import functional as F
from c2dropout.kernels import Key, attention, backend_for, plans, rule_for
from c2dropout.kernels.backends.cuda import attention as launches
from c2dropout.kernels.mask.key import DeviceKey

pytestmark = pytest.mark.cuda
HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32
KEY = Key(2**64 - 3, 2**40)


class Case(NamedTuple):
    dtype: torch.dtype
    batches: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    key_size: int
    value_size: int
    causal: bool = False
    bias: tuple = ()
    """Its type, and the axes along which it varies."""
    saves: str = "bits"
    p: float = 0.2
    shard: tuple = ()
    window: int = 0
    """If not 0, the bias hides the keys that are so far from the query, but for one in a tile's corner."""


CASES = {
    "whole tiles": Case(BFLOAT, 2, 3, 3, 256, 640, 64, 64),
    "large heads": Case(BFLOAT, 1, 2, 2, 520, 520, 128, 128, True),
    "one of each": Case(HALF, 1, 1, 1, 1, 1, 1, 1),
    "odd": Case(HALF, 2, 4, 2, 197, 197, 80, 80, saves="key"),
    "more queries": Case(BFLOAT, 2, 4, 1, 333, 71, 20, 50, True, saves="device key"),
    "more keys": Case(HALF, 1, 2, 2, 70, 450, 96, 112, True, p=0.9),
    "many groups": Case(BFLOAT, 64, 8, 4, 40, 130, 32, 32, True),
    "padding": Case(BFLOAT, 3, 2, 2, 150, 272, 64, 64, bias=(torch.bool, "bk")),
    "any pattern": Case(HALF, 2, 2, 1, 200, 203, 128, 128, True, (torch.bool, "bhqk"), "key"),
    "whole rows": Case(BFLOAT, 2, 2, 2, 90, 600, 64, 64, bias=(BFLOAT, "bq")),
    "shared bias": Case(BFLOAT, 5, 2, 2, 200, 200, 64, 64, bias=(BFLOAT, "hqk")),
    "one bias": Case(HALF, 2, 4, 2, 260, 261, 128, 128, True, (FLOAT, "qk"), "key"),
    "bias by entry": Case(BFLOAT, 2, 3, 3, 70, 90, 40, 40, bias=(FLOAT, "bqk")),
    "whole bias": Case(HALF, 2, 2, 2, 260, 300, 64, 64, True, (HALF, "bhqk")),
    "bias by key": Case(BFLOAT, 2, 4, 2, 100, 170, 64, 64, bias=(BFLOAT, "hk")),
    "float": Case(FLOAT, 2, 2, 2, 300, 300, 64, 64, True),
    "float, odd": Case(FLOAT, 2, 4, 2, 77, 131, 7, 22, False, (torch.bool, "bk"), "key"),
    "float, large": Case(FLOAT, 2, 2, 2, 150, 161, 128, 128, True, (FLOAT, "hqk")),
    "shard": Case(BFLOAT, 1, 2, 2, 100, 520, 64, 64, True, shard=(9, 5, 2**30, 520, 8, 2, 300, 0)),
    # A row's Philox blocks pass 2**32 in the middle of a word.
    "carry": Case(BFLOAT, 1, 1, 1, 9, 520, 64, 64, saves="key", shard=(1, 1, 2**30, 520, 0, 0, 2**35 // 520 - 4, 0)),
    "short": Case(BFLOAT, 701, 3, 3, 49, 49, 32, 32, bias=(BFLOAT, "hqk")),
    "window": Case(BFLOAT, 2, 2, 2, 400, 400, 64, 64, bias=(torch.bool, "bqk"), window=70),
    "window, float": Case(FLOAT, 1, 2, 1, 330, 400, 128, 128, False, (torch.bool, "qk"), "key", window=40),
    "window in a shared bias": Case(HALF, 2, 2, 2, 330, 330, 64, 64, True, (HALF, "hqk"), window=50),
    "window in a whole bias": Case(BFLOAT, 1, 1, 1, 400, 330, 64, 64, False, (BFLOAT, "bhqk"), "key", window=50),
    "window in a float bias": Case(BFLOAT, 2, 1, 1, 330, 330, 32, 32, bias=(FLOAT, "qk"), window=50),
    "all dropped": Case(BFLOAT, 1, 2, 2, 130, 130, 64, 64, p=1.0),
}


def inputs_for(case):
    torch.manual_seed(0)
    sizes = [
        (case.queries, case.heads, case.key_size),
        (case.keys, case.key_heads, case.key_size),
        (case.keys, case.key_heads, case.value_size),
        (case.queries, case.heads, case.value_size),
    ]
    query, key, value, grad = (torch.randn(case.batches, *each, device="cuda").transpose(1, 2) for each in sizes)
    bias = None
    if case.bias:
        full = dict(b=case.batches, h=case.heads, q=case.queries, k=case.keys)
        bias = torch.randn([size if axis in case.bias[1] else 1 for axis, size in full.items()], device="cuda")
        bias = bias > -0.5 if case.bias[0] is torch.bool else bias.to(case.bias[0])
        if "qk" in case.bias[1]:
            bias[..., 3, :] = False if case.bias[0] is torch.bool else -math.inf
            bias[..., 5, :] = True if case.bias[0] is not FLOAT else torch.finfo(FLOAT).min
    if case.window:
        distances = (torch.arange(case.queries)[:, None] - torch.arange(case.keys)).abs().cuda()
        distances[256, 63] = distances[63, 319] = 0
        bias.masked_fill_(distances >= case.window, False if bias.dtype is torch.bool else -math.inf)
    key[:, :, 100::150] *= 8  # A row's largest score may come late, and be far above the earlier ones.
    return *(each.to(case.dtype) for each in (query, key.contiguous(), value, grad)), bias


def run(case, query, key, value, grad, bias):
    options = attention.Options(case.key_size**-0.5, case.causal, case.shard)
    rule, stored = rule_for(case.p), torch.empty(2, dtype=torch.int64, device="cuda")
    source = DeviceKey(torch.tensor([-3, KEY.offset - 8], device="cuda"), 8) if case.saves == "device key" else KEY
    forward = options, case.saves == "bits"
    kept = plans.run(attention.plan_forward, forward, (query, key, value, bias, stored), rule, source)
    assert stored.tolist() == [-3, KEY.offset]
    backward = options, bias is not None and bias.is_floating_point()
    gradients = plans.run(attention.plan_backward, backward, (grad, query, key, value, bias, *kept), rule, source)
    return [each for each in (kept[0], *gradients) if each is not None]


def expected(case, query, key, value, grad, bias):
    leaves = [
        each.double().requires_grad_() for each in (query, key, value, bias) if each is not None and each.itemsize > 1
    ]
    key, value = (each.repeat_interleave(case.heads // case.key_heads, 1) for each in leaves[1:3])
    scores = leaves[0] @ key.mT * case.key_size**-0.5
    if bias is not None:
        scores = scores + leaves[3] if bias.is_floating_point() else scores.masked_fill(~bias, -math.inf)
    if case.causal:
        later = torch.ones_like(scores, dtype=torch.bool).triu(1 + (case.shard[6] if case.shard else 0))
        scores = scores.masked_fill(later, -math.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    shard = (case.shard[:4], case.shard[4:]) if case.shard else None
    kept = F.dropout(torch.ones(scores.shape), case.p, key=KEY, shard=shard).bool().cuda()
    output = (scores.masked_fill(blind, 0).softmax(-1) * (kept & ~blind) * rule_for(case.p).scale) @ value
    return output, *torch.autograd.grad(output, leaves, grad.double())


@pytest.fixture(params=["this GPU", "smallest GPU"])
def gpu(request, monkeypatch):
    found = backend_for(torch.device("cuda", 0))
    if not found.has_attention:
        pytest.skip("the kernels need sm_80")
    if request.param == "smallest GPU":
        monkeypatch.setattr(found.launcher, "has_warpgroups", False)
        monkeypatch.setattr(found.launcher, "most_shared_bytes", 99 * 1024)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", CASES)
def test_attention_and_its_gradients(gpu, name):
    case = CASES[name]
    inputs = inputs_for(case)
    found = run(case, *inputs)
    precision = torch.finfo(case.dtype).eps * (24 if case.dtype is FLOAT else 1.5)
    for which, ours, right in zip(itertools.count(), found, expected(case, *inputs)):
        error = (ours - right).abs()
        assert error.max() <= 3 * precision * max(right.abs().max(), 1), which
        assert error.norm() <= 2 * precision * max(right.norm(), 2), which
    assert len(found) == 4 + bool(case.bias and case.bias[0].is_floating_point)
    assert all(map(torch.equal, found, run(case, *inputs)))


@pytest.mark.sanitize
@pytest.mark.parametrize(("fewest_rows", "turns"), [(1, 3), (2**30, 1)])
@pytest.mark.parametrize("key_heads", [6, 3])
def test_long_heads_take_turns_with_the_bits_or_draw_twice(gpu, monkeypatch, key_heads, fewest_rows, turns):
    case = Case(BFLOAT, 2, 6, key_heads, *((1500, 1303) if key_heads == 6 else (1000, 1003)), 8, 8, True)
    inputs = inputs_for(case)
    monkeypatch.setattr(launches, "_FEWEST_ROWS", fewest_rows)
    kept = run(case, *inputs)
    with mock.patch.object(launches._Launches, "add", autospec=True, side_effect=launches._Launches.add) as add:
        assert all(map(torch.equal, kept, run(case._replace(saves="key"), *inputs)))
    assert add.call_count == 1 + 2 * turns


@pytest.mark.parametrize("keys", [128, 125])
def test_every_bit_of_the_mask_is_the_streams(gpu, keys):
    """With equal scores and the identity for values, the output shows the mask. It is large enough to have ties."""
    case = Case(BFLOAT, 4, 8, 8, 512, keys, 128, 128, p=0.3)
    query, key, _, grad, _ = inputs_for(case)
    value = torch.eye(keys, 128, dtype=BFLOAT, device="cuda").expand(4, 8, -1, -1)
    found = run(case, torch.zeros_like(query), key, value, grad, None)
    assert torch.equal(found[0][..., :keys].cpu() != 0, F.keep_mask((4, 8, 512, keys), 0.3, KEY))
    drawn_again = run(case._replace(saves="key"), torch.zeros_like(query), key, value, grad, None)
    assert all(map(torch.equal, found, drawn_again))
