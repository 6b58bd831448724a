"""A call that finds its plan in the cache is indistinguishable from the first, and from one that is watched."""

import gc
import weakref
from fractions import Fraction
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from c2dropout import Key
from c2dropout import functional as F
from c2dropout.kernels import _native, backends, plans
from tests.functional.support import FORMS, captured, leaf, no_draws
from tests.support import assert_same_bits, reference_mask

pytestmark = pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning")

OURS = torch.ops.c2dropout
SHARD = ((4, 9, 40), (1, 2, 11))
CALLS = {
    **{name: lambda x, r, b, w, form=form, **source: form(x, **source) for name, form in FORMS.items()},
    "bits": lambda x, r, b, w, **source: F.dropout(x, 0.3, save="bits", **source),
    "shared bits": lambda x, r, b, w, **source: F.dropout(x, 0.3, axes=(1, 2), save="bits", **source),
    "shard": lambda x, r, b, w, **source: F.dropout(x, 0.3, shard=SHARD, **source),
    "add": lambda x, r, b, w, **source: F.fused_dropout(x, 0.3, residual=r, **source),
    "add to itself": lambda x, r, b, w, **source: F.fused_dropout(x, 0.3, residual=x, **source),
    "relu": lambda x, r, b, w, **source: F.fused_dropout(x, 0.3, bias=b, activation="relu", **source),
    "gelu": lambda x, r, b, w, **source: F.fused_dropout(x, 0.3, bias=b, activation="gelu", residual=r, **source),
    "fused in place": lambda x, r, b, w, **source: F.fused_dropout(x * 1, 0.3, True, True, bias=b, **source),
    "fused shard": lambda x, r, b, w, **source: F.fused_dropout(x, 0.3, residual=r, shard=SHARD, **source),
    "fused in eval": lambda x, r, b, w, **source: F.fused_dropout(x, 0.3, False, bias=b, activation="silu", **source),
    "layer norm": lambda x, r, b, w, **source: torch.mul(*F.dropout_add_norm(x, r, w, b, 0.3, **source)),
    "rms norm": lambda x, r, b, w, **source: F.dropout_add_norm(x, None, w, p=0.3, norm="rms", **source)[0],
}
SOURCES = {
    "default": lambda turn, device: {},
    "key": lambda turn, device: {"key": Key(2**63 + turn, 4 * turn)},
    "generator": lambda turn, device: {"generator": torch.Generator(device).manual_seed(turn)},
}


def operands(device, dtype=torch.float32, rows=3):
    return [leaf(*shape, device=device, dtype=dtype) for shape in [(rows, 5, 24), (rows, 5, 24), (24,), (24,)]]


def outcome(call, tensors, seed, **source):
    """The result and the gradients, or else the error."""
    torch.manual_seed(seed)
    try:
        y = call(*tensors, **source)
    except (ValueError, TypeError, RuntimeError) as error:
        return [repr(error)]
    if not y.requires_grad:
        return [y]
    wanted = [each for each in tensors if each.requires_grad]
    return [y, *torch.autograd.grad(y, wanted, torch.rand_like(y), allow_unused=True)]


def in_full(work):
    """With plans of its own."""
    known = dict(plans.runner.plans)
    plans.runner.plans.clear()
    result = work()
    plans.runner.plans.update(known)
    return result


def assert_alike(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            assert (ours.stride(), ours.requires_grad) == (theirs.stride(), theirs.requires_grad)
            assert_same_bits(ours.detach(), theirs.detach())
        else:
            assert ours == theirs


def warm_up(call, device, **source):
    for turn in range(2):
        outcome(call, operands(device), turn, **source)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_call_uses_its_own_tensors_and_mask(device, dtype, name, source):
    results = []  # Kept, so that no two calls get the same memory.
    for turn in range(2):
        tensors = operands(device, dtype)

        def work(tensors=tensors, turn=turn):
            return outcome(CALLS[name], tensors, turn, **SOURCES[source](turn, device))

        results += [tensors, work()]
        assert isinstance(results[-1][0], torch.Tensor)
        assert_alike(results[-1], in_full(work))


@pytest.mark.parametrize("name", CALLS)
def test_both_routes_agree(device, name):
    tensors = operands(device)
    with FlopCounterMode(display=False):
        watched = outcome(CALLS[name], tensors, 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        torch.testing.assert_close(outcome(CALLS[name], tensors, 1), watched)
    assert not [event.name for event in profile.events() if event.name.startswith("c2dropout::")]


@pytest.mark.parametrize("name", CALLS)
def test_the_portable_back_end_agrees(device, name, monkeypatch):
    tensors = [(each - 1.5).detach().requires_grad_() for each in operands(device, torch.float64)]
    expected = outcome(CALLS[name], tensors, 1)
    monkeypatch.setattr(backends, "backend_for", choice := mock.Mock(return_value=backends.PortableBackend()))
    torch.testing.assert_close(in_full(lambda: outcome(CALLS[name], tensors, 1)), expected)
    assert choice.called


@pytest.mark.parametrize("name", CALLS)
def test_new_tensors_and_keys_need_no_new_plan(device, name):
    outcome(CALLS[name], operands(device), 0, key=Key(1))
    known = set(plans.runner.plans)
    outcome(CALLS[name], operands(device), 1, key=Key(2))
    assert known and set(plans.runner.plans) == known


def test_a_schedule_of_ratios_shares_one_plan(device):
    x = torch.ones(400, device=device)
    for p in (0.25, 0.5, 0.75):
        assert torch.equal(F.dropout(x, p, key=Key(1)).cpu(), reference_mask([400], p, 1) / (1 - p))
    assert len(plans.runner.plans) == 1


def test_the_cache_is_bounded():
    for size in range(1, plans.MOST_PLANS + 10):
        F.dropout(torch.ones(size))
    assert len(plans.runner.plans) == plans.MOST_PLANS


def test_a_call_that_is_refused_draws_nothing(device):
    x = leaf(4, 8, device=device)
    with no_draws(device), pytest.raises(ValueError, match="the weight must have the shape"):
        F.dropout_add_norm(x, x, x[0, :3])


def test_a_function_mode_cannot_slip_in_a_smaller_result(device):
    class Shrinking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})[:1].clone() if function is torch.empty_like else function(*args)

    x = torch.ones(1000, device=device)
    with Shrinking(), pytest.raises(TypeError, match="was given something else"):
        F.dropout(x, key=Key(1))


@pytest.mark.parametrize("words", [lambda turn: [], lambda turn: [5, 8]], ids=["drawn", "given"])
@pytest.mark.parametrize("save_bits", [False, True])
def test_the_operators_that_compiled_code_calls(device, save_bits, words):
    for turn in range(2):
        source = words(turn), torch.empty(0, device=device)

        def call(x, r, b, w, source=source):
            y = OURS.dropout_forward(x, 0.3, [1], False, save_bits, *source)[0]
            y = OURS.fused_forward(y, b, r, "gelu", save_bits, 0.3, None, *source)[0]
            return OURS.norm_forward(y, r, w, b, "layer", 1e-5, 0.3, None, *source)[0]

        tensors = operands(device)
        expected = in_full(lambda: outcome(call, tensors, turn))  # noqa: B023
        assert len(expected) == 5
        assert_alike(outcome(call, tensors, turn), expected)


def _shrunk(x):
    x = x.detach().clone().requires_grad_()
    x.untyped_storage().resize_(x.nbytes - 4)
    return x


def _moved(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x).detach().requires_grad_()


CHANGES = {
    "shape": lambda x: x[1:].detach().clone().requires_grad_(),
    "strides": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1).detach().requires_grad_(),
    "expanded": lambda x: x[:1].detach().expand_as(x).requires_grad_(),
    "type": lambda x: x.detach().double().requires_grad_(),
    "alignment": _moved,
    "negated": lambda x: torch._neg_view(x.detach()).requires_grad_(),
    "no gradient": torch.Tensor.detach,
}


@pytest.mark.sanitize
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["axes", "bits", "in place", "gelu", "layer norm"])
def test_a_tensor_that_differs_in_any_way_is_not_taken_for_the_planned_one(device, name, change):
    warm_up(CALLS[name], device)
    for position in range(4):
        tensors = operands(device)
        tensors[position] = CHANGES[change](tensors[position])
        assert_alike(outcome(CALLS[name], tensors, 1), in_full(lambda: outcome(CALLS[name], tensors, 1)))  # noqa: B023


@pytest.mark.parametrize("name", ["axes", "bits", "gelu", "layer norm"])
def test_storage_that_has_shrunk_is_still_refused(device, name):
    warm_up(CALLS[name], device)
    x, *rest = operands(device)
    with pytest.raises(ValueError, match="bytes of storage"):
        CALLS[name](_shrunk(x), *rest)


def _functional_view(x):
    kept = []
    torch.func.functionalize(lambda whole: kept.append(whole[len(x) :]) or whole)(torch.cat([x, x]).detach())
    return kept[0]


def _zero_view(x):
    return torch._efficientzerotensor(2 * len(x), *x.shape[1:], device=x.device)[len(x) :]


@pytest.mark.parametrize("view", [_zero_view, _functional_view])
@pytest.mark.parametrize("name", ["axes", "bits", "add", "gelu", "layer norm"])
def test_a_view_of_no_memory_is_not_read(device, name, view):
    with torch.no_grad():
        for position in range(4):
            for turn in range(2):
                tensors = [each.detach() for each in operands(device)]
                outcome(CALLS[name], tensors, turn)
            tensors[position] = view(tensors[position])
            expected = in_full(lambda: outcome(CALLS[name], tensors, 1))  # noqa: B023
            assert torch.equal(outcome(CALLS[name], tensors, 1)[0], expected[0])
            with pytest.raises(ValueError, match="no memory"):
                _native.check_plain(tensors[position], "it")


@pytest.mark.parametrize("name", CALLS)
def test_a_gradient_may_be_a_view_of_no_memory(device, name):
    warm_up(CALLS[name], device)
    x, *rest = operands(device)
    y = CALLS[name](x, *rest)
    torch.cat([torch.ones_like(y), y]).sgn().sum().backward()  # The gradient of sgn is a zero tensor.
    assert not x.grad.any()


def test_operands_that_were_one_tensor_may_be_two(device):
    for _ in range(2):
        x = leaf(40, device=device)
        F.fused_dropout(x, 0.3, residual=x)
    r = leaf(40, device=device)
    assert torch.equal(F.fused_dropout(x, 1.0, residual=r), r)
    dropped = F.fused_dropout(x, 0.3, residual=r) == r
    assert dropped.any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CALLS)
def test_the_grad_mode_counts(device, name, mode):
    with mode():
        warm_up(CALLS[name], device)
    warm_up(CALLS[name], device)
    tensors = operands(device)
    assert CALLS[name](*tensors).requires_grad
    with mode():
        assert_alike(outcome(CALLS[name], tensors, 1), in_full(lambda: outcome(CALLS[name], tensors, 1)))


@pytest.mark.parametrize("drop", [F.dropout, lambda *given, **options: F.fused_dropout(*given, activation="relu")])
def test_in_place_calls_still_ask_autograd_and_tell_it(device, drop):
    for _ in range(2):
        x = leaf(40, device=device) * 1
        before = x._version
        assert drop(x, 0.3, True, True) is x
        assert x._version > before
    x = leaf(40, device=device)
    with pytest.raises(RuntimeError, match="leaf"):
        drop(x, 0.3, True, True)
    assert (x >= 1).all()


def test_a_ratio_in_a_tensor_is_read_each_time(device):
    x, p = torch.ones(400, device=device), torch.zeros((), device=device)
    for ratio in [0.25, 0.25, 0.5, 0.75]:
        kept = F.fused_dropout(x, p.fill_(ratio), key=Key(1)) != 0
        assert torch.equal(kept.cpu(), reference_mask([400], ratio, 1))
    with pytest.raises(ValueError, match="between 0 and 1"):
        F.fused_dropout(x, p.fill_(2), key=Key(1))


@pytest.mark.cuda
def test_a_ratio_on_the_gpu_is_checked_once_after_each_change():
    x, table = torch.ones(8, device="cuda"), torch.tensor([0.5, 0.25], device="cuda")
    with mock.patch.object(torch.Tensor, "item", return_value=0.5) as reads:
        for ratio in (table[0], table[0].detach(), table[1], table[1]):
            F.fused_dropout(x, ratio)
        F.fused_dropout(x, table.fill_(0.75)[1])
    assert reads.call_count == 3


def test_options_that_are_equal_but_of_another_type_are_checked(device):
    x = leaf(4, 8, device=device)
    for _ in range(2):
        F.fused_dropout(x, 0.3, activation="relu", shard=((8, 8), (1, 0)))
    with pytest.raises(TypeError, match="must be an int"):
        F.fused_dropout(x, 0.3, activation="relu", shard=((8, 8), (True, 0)))


def test_a_generator_is_still_refused_in_a_backward_pass(device):
    x, generator = leaf(4, 8, device=device), torch.Generator(device)

    def drop(*_):
        with torch.enable_grad():
            F.dropout(x, 0.3, generator=generator)

    for _ in range(2):
        drop()
    x.register_hook(drop)
    with pytest.raises(RuntimeError, match="during a backward pass"):
        x.sum().backward()


@pytest.mark.parametrize("name", CALLS)
def test_a_plan_keeps_no_tensor(device, name):
    references = []
    for turn in range(2):
        tensors = operands(device)
        references += [weakref.ref(each) for each in tensors + outcome(CALLS[name], tensors, turn) if each is not None]
    del tensors
    gc.collect()
    assert all(each() is None for each in references)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["axes", "gelu", "layer norm"])
def test_a_planned_call_follows_the_stream_and_can_be_captured(name):
    warm_up(CALLS[name], "cuda", key=Key(1))
    warm_up(CALLS[name], "cuda")
    x, *rest = operands("cuda")
    expected, late = CALLS[name](x, *rest, key=Key(2)), torch.zeros_like(x).requires_grad_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late.detach().copy_(x)
        assert torch.equal(CALLS[name](late, *rest, key=Key(2)), expected)
    again = captured(lambda: [CALLS[name](x, *rest)])
    assert not torch.equal(*again(), *again())


@pytest.mark.parametrize("p", [None, ..., "0.5", 0.5j], ids=repr)
@pytest.mark.parametrize("shape", [(4, 8), (2, 2, 4, 8)])
def test_a_warm_cache_takes_no_p_that_is_not_a_number(device, shape, p):
    x, weight = torch.ones(shape, device=device), torch.ones(8, device=device)
    calls = [lambda p: F.fused_dropout(x, p, residual=x), lambda p: F.dropout_add_norm(x, x, weight, p=p)]
    calls += [lambda p: F.dropout(x, p), lambda p: F.dropout2d(x.view(-1, 2, 2, 8), p)]
    for call in calls:
        call(0.5)
        with pytest.raises(TypeError, match="p must be"):
            call(p)


def test_a_plan_is_not_shared_between_equal_numbers_of_different_types(device):
    x, weight = torch.randn(2, 8, device=device, requires_grad=True), torch.ones(8, device=device)
    for eps in (Fraction(1, 2), 0.5):
        y = F.dropout_add_norm(x, None, weight, eps=eps)[0]
        assert torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].requires_grad
    with pytest.raises(ValueError, match="eps must be"):
        F.dropout_add_norm(x, None, weight, eps=0.5 + 0j)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler looks at it.
@pytest.mark.usefixtures("fresh_compiler")
def test_the_compiler_leaves_a_plans_python_steps_alone(device):
    graphs = []
    step = torch.compile(lambda y: y.sum().backward(), backend=lambda graph, _: graphs.append(graph) or graph)
    step(F.fused_dropout(torch.randn(3, 7, device=device, requires_grad=True), activation="gelu"))
    assert graphs and not any("copy_" in graph.code for graph in graphs)
