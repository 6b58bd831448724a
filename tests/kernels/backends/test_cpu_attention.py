"""The CPU's attention kernels, through their planners, against float64."""

import math
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout.kernels import Key, attention, plans, rule_for
from c2dropout.kernels.backends import cpu
from c2dropout.kernels.mask.key import to_words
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

    @property
    def options(self):
        return attention.Options(self.key_size**-0.5, self.causal, sum(self.shard, ()))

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


def forward(backend, case, inputs, saved_key=None):
    options = case.options, case.keeps_bits
    return plans.run(attention.plan_forward, options, (*inputs, saved_key), rule_for(case.p), KEY, backend)


def run(backend, case, tensors):
    """The output, and the gradients of the inputs."""
    saved, mask = forward(backend, case, tensors[1:]), tensors[4]
    options, key = (case.options, mask is not None and mask.is_floating_point()), None if case.keeps_bits else KEY
    return saved[0], *plans.run(attention.plan_backward, options, (*tensors, *saved), rule_for(case.p), key, backend)


def differentiated(function, tensors, dtype):
    gradient, *inputs = (x if x is None or x.dtype is torch.bool else x.to(dtype, copy=True) for x in tensors)
    leaves = [x.requires_grad_() for x in inputs if x is not None and x.is_floating_point()]
    output = function(*inputs)
    return [output.detach(), *torch.autograd.grad(output, leaves, gradient), None][:5]


def reference(case, tensors):
    factors = shard_mask(case.shape, *case.shard, case.p, KEY).double() * rule_for(case.p).scale

    def attend(query, key, value, mask):
        key, value = (x.repeat_interleave(case.group, 1) for x in (key, value))
        scores = query @ key.mT * case.options.scale
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask
        if case.causal:
            ahead = torch.arange(case.keys) > torch.arange(case.queries)[:, None] + case.start[2]
            scores = scores.masked_fill(ahead, -math.inf)
        blind = scores.isneginf().all(-1, keepdim=True)
        return (scores.masked_fill(blind, 0).softmax(-1) * ~blind * factors) @ value

    return differentiated(attend, tensors, torch.float64)


def check(backend, case, tensors=None):
    tensors = tensors or case.tensors()
    results = run(backend, case, tensors)
    for name, actual, expected in zip(NAMES, results, reference(case, tensors), strict=True):
        assert (actual is None) == (expected is None)
        if actual is not None:
            eps, largest = torch.finfo(case.dtype).eps, max(1, expected.abs().max())
            tolerances = dict(rtol=eps, atol=1e-5 * largest)
            if name not in ("output", "value"):
                # A score's gradient is a difference of terms that may be far larger, and one has the rounded output.
                terms = case.value_size * max(1, case.group * case.queries / case.keys)
                tolerances["atol"] += (2e-6 + eps) * (largest + math.sqrt(terms))
            torch.testing.assert_close(actual.double(), expected, **tolerances, msg=f"{name}: {{}}".format)
    return results


@pytest.fixture(params=cpu.instruction_sets())
def backend(request, restore_threads):
    torch.set_num_threads(1)  # On a busy machine, the reference's threads would mostly wait for each other.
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
# Each type, each kind of mask and each shape of a product's registers, in little enough work for an emulator.
SAMPLES = [
    Case(1, 1, 2, 71, 270, 28, 20, causal=True, start=(1, 0, 200), keeps_bits=False),
    Case(2, 1, 1, 20, 45, 40, 128, torch.bfloat16, mask="bias", broadcast=(0,), layouts=("projected",) * 5),
    Case(1, 2, 1, 7, 75, 100, 3, torch.float16, mask="bool", layouts=("sliced",) * 5),
]


@given(CASES)
def test_values_and_gradients(backend, case):
    check(backend, case)


@pytest.mark.parametrize("case", TILED + SAMPLES)
def test_chosen_cases(backend, case):
    check(backend, case)


@pytest.mark.parametrize("case", TILED)
def test_any_number_of_threads_gives_the_same_bits(backend, case):
    tensors, results = case.tensors(), []
    for threads in (1, 2, 3, 7):
        torch.set_num_threads(threads)
        results.append([each for each in run(backend, case, tensors) if each is not None])
        for actual, expected in zip(results[-1], results[0], strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("p", [0.0, 1e-6, 0.2, 1 - 1e-9])
@pytest.mark.parametrize("index", [0, 2**32, 2**35, 2**60])
def test_the_mask_is_the_streams(backend, index, p):
    """Even weights and one-hot values show the mask in the output. Its elements lie on both sides of `index`."""
    case = Case(2, 1, 1, 67, 127, 1, 127, p=p, start=(index // (67 * 127), 0, 0))
    inputs = torch.zeros(2, 1, 67, 1), torch.zeros(2, 1, 127, 1), torch.eye(127).expand(2, 1, -1, -1), None
    assert torch.equal(forward(backend, case, inputs)[0] != 0, shard_mask(case.shape, *case.shard, p, KEY))
    check(backend, case._replace(keys=301, start=(index // (67 * 301), 0, 0), keeps_bits=False))


def test_what_is_saved_depends_only_on_the_call(backend):
    case, saved_key, results = Case(causal=True), torch.zeros(2, dtype=torch.int64), []
    for junk in (0, 255):
        inputs = case.tensors()[1:]
        torch.full(attention.bits_shape(*inputs[:2]), junk, dtype=torch.uint8)  # The bits may get this memory.
        results.append(forward(backend, case, inputs, saved_key))
    assert all(map(torch.equal, *results))
    assert saved_key.tolist() == list(to_words(KEY))


@pytest.mark.parametrize("keeps_bits", [False, True])
def test_dropping_everything_gives_zeros(backend, keeps_bits):
    case = Case(p=1.0, mask="bias", keeps_bits=keeps_bits)
    assert not any(each.any() for each in run(backend, case, case.tensors()))


@pytest.mark.parametrize("mask", ["bool", "bias"])
def test_rows_that_see_no_key_give_zeros(backend, mask):
    case = Case(mask=mask)
    tensors = case.tensors()
    tensors[4][0] = tensors[4][1, :, 5] = False if mask == "bool" else -math.inf
    results = check(backend, case, tensors)
    assert not any(each[0].any() for each in results if each is not None)
    assert not any(each[1, :, 5].any() for each in results[:2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_masked_with_the_lowest_number_have_even_weights(backend, dtype):
    case = Case(mask="bias", dtype=dtype)
    tensors = case.tensors()
    tensors[4][:, :, ::3] = tensors[4][0, ..., :260] = torch.finfo(dtype).min
    assert check(backend, case, tensors)[0][:, :, ::3].any(-1).all()


@pytest.mark.parametrize("dtype", attention.DTYPES)
@pytest.mark.parametrize("position", range(5))
def test_a_nan_spreads_as_in_the_reference(backend, position, dtype):
    case = Case(mask="float32 bias", dtype=dtype)
    tensors = case.tensors()
    tensors[4].normal_()
    # All its bits are set, so careless rounding would make it a zero.
    tensors[position].view(torch.int32 if tensors[position].itemsize == 4 else torch.int16)[1, 0, 3, 2] = -1
    for name, actual, expected in zip(NAMES, run(backend, case, tensors), reference(case, tensors), strict=True):
        # The reference multiplies a dropped weight by zero, where the kernels replace it.
        assert actual.isnan().any() == expected.isnan().any(), name
        assert not (actual.isnan() & ~expected.isnan()).any(), name


def test_tiny_weights_make_no_subnormal_numbers(backend):
    case = Case(mask="bias", broadcast=(0, 1, 2))
    tensors = case.tensors()
    tensors[4] = torch.linspace(-120, 0, case.keys).view(1, 1, 1, -1)
    for each in check(backend, case, tensors):
        assert each[each != 0].abs().min() >= torch.finfo().tiny


@pytest.mark.parametrize("dtype", attention.DTYPES)
@pytest.mark.parametrize("shape", [(2, 2, 1, 200, 300, 80, 80), (8, 4, 1, 1, 64, 128, 128), (2, 2, 1, 300, 5, 64, 64)])
def test_the_error_is_at_most_twice_torchs(backend, shape, dtype):
    case = Case(*shape, dtype, p=0.0)
    tensors = case.tensors()
    torchs = differentiated(torch.nn.functional.scaled_dot_product_attention, tensors, dtype)
    for name, ours, theirs, exact in zip(
        NAMES[:4], run(backend, case, tensors), torchs, reference(case, tensors), strict=False
    ):
        assert (ours - exact).norm() <= 2 * (theirs - exact).norm(), name
