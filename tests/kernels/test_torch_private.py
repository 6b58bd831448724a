"""Each private name of torch still means what we take it to. Those for CUDA and MKL are tested with their users."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from c2dropout.kernels import torch_private as private

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def within(context):
    def run(function, x):
        with context():
            return function(x)

    return run


@pytest.mark.parametrize(
    ("run", "unobserved", "transforming", "tracing", "symbolic"),
    [
        (lambda function, x: function(x), True, False, False, False),
        (within(torch.inference_mode), True, False, False, False),
        (within(lambda: torch.device("cpu")), True, False, False, False),
        (within(lambda: FlopCounterMode(display=False)), False, False, False, False),
        (within(forward_ad.dual_level), False, False, False, False),
        (within(lambda: FakeTensorMode(allow_non_fake_inputs=True)), False, False, True, False),
        (lambda function, x: torch.func.vmap(function)(x), False, True, False, False),
        (lambda function, x: make_fx(function, tracing_mode="symbolic")(x), False, False, True, True),
        (lambda function, x: make_fx(function, pre_dispatch=True)(x), False, False, None, False),
        (lambda function, x: torch.jit.trace(function, x, check_trace=False), False, False, False, True),
    ],
)
def test_who_is_watching(run, unobserved, transforming, tracing, symbolic):
    def look(x):
        assert private.is_unobserved() == unobserved == (not any(observer() for observer in private.OBSERVERS))
        assert (private.is_transforming(), private.has_symbolic_sizes(x)) == (transforming, symbolic)
        assert tracing is None or private.is_tracing() == tracing
        looked.append(True)
        return x + 1

    looked = []
    run(look, torch.ones(3))
    assert looked


def test_ordinary_tensors(device):
    x = torch.ones(3, device=device)
    with torch.inference_mode():
        assert private.is_ordinary(x + 1)
    assert private.is_ordinary(torch.nn.Parameter(x))
    assert not any(map(private.is_ordinary, [x.to("meta"), x.to_sparse(), torch._neg_view(x)]))


def test_in_backward():
    seen, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(private.is_in_backward()))
    x.backward()
    assert (seen, private.is_in_backward()) == ([True], False)


def test_what_autograd_lets_be_written():
    x = torch.ones(4, requires_grad=True)
    assert all(map(private.autograd_allows_writing, [x * 1, (x * 1)[1:], x.detach()]))
    assert not any(map(private.autograd_allows_writing, [x, x[1:], (x * 1).unbind()[0]]))


def test_the_memory_budget():
    with FakeTensorMode():
        assert not private.compiler_may_recompute()
        with torch._functorch.config.patch(activation_memory_budget=0.5):
            assert private.compiler_may_recompute()


def test_a_bare_function_records_for_one_level():
    class Triple(private.BareFunction):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: 3 * grad)

    def function(x):
        with private.as_autograd_kernel():
            return Triple.apply(x)

    assert torch.func.grad(function)(torch.ones(())) == 3
    with private.below_autograd():
        assert not (torch.ones((), requires_grad=True) * 2).requires_grad


def test_a_function_is_inlined_but_never_compiled_alone():
    @private.never_compiled_alone
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    assert torch.compile(inner, backend="eager")(torch.zeros(())) == 0
    assert torch.compile(lambda x: inner(x) * 1, backend="eager", fullgraph=True)(torch.zeros(())) == 1


def test_a_function_runs_once_while_compiling():
    calls = []

    @private.runs_while_compiling
    def note():
        calls.append(torch.ones(()).item())

    compiled = torch.compile(lambda x: note() or x + 1, backend="eager", fullgraph=True)
    assert [compiled(torch.zeros(())) for _ in range(2)] == [1, 1]
    assert calls == [1]


def test_the_result_of_a_collective_is_in_flight_until_an_operator_takes_it():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    x = AsyncCollectiveTensor(torch.ones(2))
    assert [private.is_in_flight(each) for each in (x, x.view(1, 2), x + 1)] == [True, True, False]


def test_modes_can_be_left():
    with FlopCounterMode(display=False) as counter, private.outside_all_modes():
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 0


def test_kernels_can_be_watched_and_removed():
    def autograd_kernel(dispatch_keys, x):
        return x + private.goes_straight_to_kernel(dispatch_keys)

    library = torch.library.Library("c2dropout_test", "DEF")
    library.define("probe(Tensor x) -> Tensor")
    library.impl("probe", autograd_kernel, "Autograd", with_keyset=True)
    probe, x = torch.ops.c2dropout_test.probe.default, torch.zeros(())
    with torch.no_grad():
        assert probe(x) == 1
        with FlopCounterMode(display=False):
            assert probe(x) == 0
    assert probe(x) == 0

    with torch._dispatch.python.enable_python_dispatcher():
        probe(x)
    assert probe._dispatch_cache
    private.forget_kernels(probe)
    assert not probe._dispatch_cache
    private.unregister(library)
    assert not hasattr(torch.ops.c2dropout_test, "probe")
