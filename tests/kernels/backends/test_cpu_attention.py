"""The CPU's attention kernels, through their planners, against float64."""

import math
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout.kernels import Key, attention, plans, rule_for
from c2dropout.kernels.backends import cpu
from tests.support import assert_same_bits, shard_mask

KEY = Key(2**63 + 11, 2**40)
NAMES = ("output", "query", "key", "value", "mask")
LAYOUTS = {
    "dense": lambda x: x,
    "projected": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "columns": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.nn.functional.pad(x, (1, 2, 1, 0))[..., 1:, 1:-2],
    "one batch": lambda x: x[:1].expand_as(x),
    "one column": lambda x: x[..., :1].expand_as(x),
}


class Case(NamedTuple):
    batch: int = 2
    key_heads: int = 2
    group: int = 1
    queries: int = 70
    keys: int = 300
    key_size: int = 24
    value_size: int = 20
    dtype: torch.dtype = torch.float32
    p: float = 0.2
    causal: bool = False
    mask: str | None = None
    broadcast: tuple[int, ...] = ()
    layouts: tuple[str, ...] = ("dense",) * 5
    start: tuple[int, int, int] = (0, 0, 0)
    """Of this shard of the dropout mask."""
    keeps_bits: bool = True

    @property
    def shape(self):
        return self.batch, self.key_heads * self.group, self.queries, self.keys

    @property
    def shard(self):
        start = (*self.start, 0)
        return tuple(first + size for first, size in zip(start, self.shape, strict=True)), start

    def tensors(self):
        """The output's gradient, the query, the key, the value and the mask."""
        torch.manual_seed(0)
        by_query, by_key = self.shape[:3], (self.batch, self.key_heads, self.keys)
        shapes = zip((by_query, by_query, by_key, by_key), (1, 0, 0, 1), strict=True)
        made = [torch.randn(*rows, (self.key_size, self.value_size)[which]).to(self.dtype) for rows, which in shapes]
        made.append(self._mask([1 if axis in self.broadcast else size for axis, size in enumerate(self.shape)]))
        return [None if x is None else LAYOUTS[layout](x) for x, layout in zip(made, self.layouts, strict=True)]

    def _mask(self, shape):
        if self.mask is None:
            return None
        if self.mask == "padding":
            return torch.arange(shape[3]) < torch.randint(shape[3] + 1, (*shape[:3], 1))
        if self.mask == "window":
            return ((torch.arange(shape[2])[:, None] - torch.arange(shape[3])).abs() < 20).repeat(*shape[:2], 1, 1)
        seen = (torch.rand(shape) < 0.8) & (torch.rand(*shape[:3], 1) < 0.9)
        if self.mask == "bool":
            return seen
        seen[..., shape[3] - shape[3] // 4 :] = False
        return torch.randn(shape).masked_fill(~seen, -math.inf).to(self.dtype if self.mask == "bias" else torch.float32)


def run(backend, case, tensors):
    """The output, and the gradients of the inputs."""
    gradient, *inputs = tensors
    options = attention.Options(case.key_size**-0.5, case.causal, sum(case.shard, ()))
    rest = rule_for(case.p), KEY, backend
    saved = plans.run(attention.plan_forward, (options, case.keeps_bits), tuple(inputs), *rest)
    wanted = inputs[3] is not None and inputs[3].is_floating_point()
    return saved[0], *plans.run(attention.plan_backward, (options, wanted), (gradient, *inputs, *saved), *rest)


def differentiated(function, tensors, dtype):
    gradient, *inputs = (x if x is None or x.dtype is torch.bool else x.to(dtype, copy=True) for x in tensors)
    leaves = [x.requires_grad_() for x in inputs if x is not None and x.is_floating_point()]
    output = function(*inputs)
    return [output.detach(), *torch.autograd.grad(output, leaves, gradient), None][:5]


def reference(case, tensors, dtype=torch.float64):
    factors = shard_mask(case.shape, *case.shard, case.p, KEY).to(dtype) * rule_for(case.p).scale

    def attend(query, key, value, mask):
        key, value = (x.repeat_interleave(case.group, 1) for x in (key, value))
        scores = query @ key.mT * case.key_size**-0.5
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask
        if case.causal:
            ahead = torch.arange(case.keys) > torch.arange(case.queries)[:, None] + case.start[2]
            scores = scores.masked_fill(ahead, -math.inf)
        blind = scores.isneginf().all(-1, keepdim=True)
        return (scores.masked_fill(blind, 0).softmax(-1) * ~blind * factors) @ value

    return differentiated(attend, tensors, dtype)


def check(backend, case, tensors=None, dtype=torch.float64):
    tensors = tensors or case.tensors()
    results = run(backend, case, tensors)
    for name, actual, expected in zip(NAMES, results, reference(case, tensors, dtype), strict=True):
        assert (actual is None) == (expected is None)
        if actual is not None:
            eps, largest = torch.finfo(case.dtype).eps, max(1, expected.abs().max())
            tolerances = dict(rtol=eps, atol=1e-5 * largest)
            if name not in ("output", "value"):
                # A score's gradient is a difference of terms that may be far larger, and one has the rounded output.
                terms = case.value_size * max(1, case.group * case.queries / case.keys)
                tolerances["atol"] += (2e-6 + eps) * (largest + math.sqrt(terms))
            torch.testing.assert_close(actual.to(dtype), expected, **tolerances, msg=f"{name}: {{}}".format)
    return results


@pytest.fixture(params=cpu.instruction_sets())
def backend(request):
    return cpu.CpuBackend(request.param)


LENGTHS = st.integers(1, 40) | st.sampled_from([63, 64, 65, 128, 129, 256, 257, 300])
SIZES = st.integers(1, 128) | st.sampled_from([16, 40, 64, 128])
CASES = st.builds(
    Case,
    batch=st.integers(1, 2),
    key_heads=st.integers(1, 2),
    group=st.integers(1, 3),
    queries=LENGTHS,
    keys=LENGTHS,
    key_size=SIZES,
    value_size=SIZES,
    dtype=st.sampled_from(attention.DTYPES[::-1]),
    p=st.sampled_from([0.2, 0.001, 0.6]),
    causal=st.booleans(),
    mask=st.sampled_from([None, "bool", "padding", "window", "bias", "float32 bias"]),
    broadcast=st.sets(st.integers(0, 3)).map(tuple),
    # If neither the query nor the key varied along a row, the scores would be too large for the tolerances.
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 5).filter(lambda each: set(each[1:3]) != {"one column"}),
    start=st.tuples(st.integers(0, 1), st.integers(0, 1), st.sampled_from([0, 5, 100])),
    keeps_bits=st.booleans(),
)
# Every gradient is a sum over several tiles.
TILED = [
    Case(1, 1, 3, 530, 530, causal=True),
    Case(1, 3, 1, 300, 600, causal=True, mask="bias", broadcast=(1,), dtype=torch.bfloat16, keeps_bits=False),
    Case(3, 1, 2, 260, 270, 128, 80, mask="bias", broadcast=(0,)),
    Case(2, 2, 1, 300, 520, mask="float32 bias", broadcast=(0, 1, 2), dtype=torch.float16),
    Case(1, 1, 2, 600, 600, 40, 40, mask="window", broadcast=(0, 1)),
    Case(3, 1, 1, 270, 600, mask="padding", broadcast=(1, 2)),
]


@given(CASES)
def test_values_and_gradients(backend, case):
    check(backend, case)


@pytest.mark.parametrize("case", TILED)
def test_many_tiles(backend, case):
    check(backend, case)


@pytest.mark.parametrize("case", TILED)
def test_any_number_of_threads_gives_the_same_bits(backend, case, restore_threads):
    tensors, results = case.tensors(), []
    for threads in (1, 2, 3, 7):
        torch.set_num_threads(threads)
        results.append([each for each in run(backend, case, tensors) if each is not None])
        for actual, expected in zip(results[-1], results[0], strict=True):
            assert_same_bits(actual, expected)
