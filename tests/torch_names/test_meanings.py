"""Each private name of torch still means what we take it to."""

import functools

import pytest
import torch
from torch._functorch.aot_autograd import aot_function
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from c2dropout import _torch as private
from c2dropout.functional import eager
from tests.support import run_python

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
close = torch.testing.assert_close


def within(context):
    def run(function, x):
        with context():
            return function(x)

    return run


@pytest.mark.parametrize(
    ("run", "unobserved", "transforming", "recorded", "fake"),
    [
        (lambda function, x: function(x), True, False, False, False),
        (within(torch.inference_mode), True, False, False, False),
        (within(lambda: torch.device("cpu")), True, False, False, False),
        (within(lambda: FlopCounterMode(display=False)), False, False, False, False),
        (within(forward_ad.dual_level), False, False, False, False),
        (within(lambda: FakeTensorMode(allow_non_fake_inputs=True)), False, False, False, False),
        (lambda function, x: torch.func.vmap(function)(x), False, True, False, False),
        (lambda function, x: make_fx(function, tracing_mode="symbolic")(x), False, False, True, True),
        (lambda function, x: make_fx(function, pre_dispatch=True)(x), False, False, True, False),
        (lambda function, x: torch.jit.trace(function, x, check_trace=False), False, False, False, False),
    ],
)
def test_who_is_watching(run, unobserved, transforming, recorded, fake):
    def look(x):
        looked.append((not eager.is_watched(), private.is_transforming(), private.is_recorded(), private.is_fake(x)))
        return x + 1

    looked = []
    run(look, torch.ones(3))
    assert looked == [(unobserved, transforming, recorded, fake)]


def test_in_backward():
    seen, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(private.is_in_backward()))
    x.backward()
    assert (seen, private.is_in_backward()) == ([True], False)


def test_what_autograd_lets_be_written():
    x = torch.ones(4, requires_grad=True)
    assert all(map(private.autograd_allows_writing, [x * 1, (x * 1)[1:], x.detach()]))
    assert not any(map(private.autograd_allows_writing, [x, x[1:], (x * 1).unbind()[0]]))


def test_a_bare_function_records_for_one_level():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: 3 * grad)

    def function(x):
        with private.as_autograd_kernel():
            return private.bare_apply(Triple)(x)

    assert torch.func.grad(function)(torch.ones(())) == 3
    with private.below_autograd():
        assert not (torch.ones((), requires_grad=True) * 2).requires_grad


def test_a_function_is_inlined_but_never_compiled_alone():
    @private.never_compiled_alone
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    assert torch.compile(inner, backend="eager")(torch.zeros(())) == 0
    assert torch.compile(lambda x: inner(x) * 1, backend="eager", fullgraph=True)(torch.zeros(())) == 1


def test_the_result_of_a_collective_is_in_flight_until_an_operator_takes_it():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    x = AsyncCollectiveTensor(torch.ones(2))
    assert [private.is_in_flight(each) for each in (x, x.view(1, 2), x + 1)] == [True, True, False]


def test_a_kernel_knows_when_it_has_nothing_to_record():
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


def test_the_tensors_that_tracers_pass():
    seen = []
    aot_function(lambda x: seen.append(private.is_fake(x)) or x + 1, lambda graph, _: graph)(torch.ones(1))
    make_fx(lambda x: seen.append(private.is_fake(x)) or x + 1, tracing_mode="fake")(torch.ones(1))
    assert seen and all(seen)


def test_many_copies_at_once():
    sources = [torch.randn(3, 2).t(), torch.arange(4), torch.tensor(True), torch.randn(2).double()]
    targets = [torch.empty(2, 3), torch.empty(4, dtype=torch.int64), torch.tensor(False), torch.empty(2)]
    private.copy_all(targets, sources)
    private.copy_all([], [])
    assert all(torch.equal(target, source.to(target.dtype)) for target, source in zip(targets, sources, strict=True))


def test_versions_count_writes():
    x = torch.ones(2)
    assert [private.version_of(x), private.version_of(x[1:].zero_()), private.version_of(x)] == [0, 1, 1]
    with torch.inference_mode():
        assert private.version_of(x + 1) is None


def test_forward_mode_can_be_seen_and_turned_on_in_a_jvp():
    seen, x = [], torch.ones(())

    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def jvp(ctx, tangent):
            seen.append(forward_ad.unpack_dual(dual * 2).tangent)
            with private.with_forward_mode():
                seen.append(forward_ad.unpack_dual(dual * 2).tangent)
            return tangent

    with forward_ad.dual_level():
        assert private.has_forward_mode()
        Probe.apply(dual := forward_ad.make_dual(x, x))
    assert (seen, private.has_forward_mode()) == ([None, 2], False)


def test_compiled_autograd_takes_a_bare_function():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: 3 * grad)

    x, graphs = torch.ones((), requires_grad=True), []
    with torch._dynamo.compiled_autograd._enable(lambda graph: graphs.append(graph) or graph):
        private.bare_apply(Triple)(x).backward()
    assert (x.grad, len(graphs)) == (3, 1)


def into(operator, x, *arguments, to="out", **options):
    operator(x, *arguments, **options, **{to: (result := torch.empty_like(x))})
    return result


def backward(function, call):
    """The gradient by autograd, and by `call(dy, x, y)`."""

    def both(x):
        dy = torch.randn_like(y := function(x.requires_grad_()))
        return call(dy, x.detach(), y.detach()), torch.autograd.grad(y, x, dy)[0]

    return both


def batch_norm_backward(dy, x, y):
    _, *saved = torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-3)
    return aten.native_batch_norm_backward.default(dy, x, None, None, None, *saved, True, 1e-3, [True, False, False])[0]


def layer_norm_backward(dy, x, y):
    _, *saved = torch.native_layer_norm(x, [4], None, None, 1e-3)
    return aten.native_layer_norm_backward(dy, x, [4], *saved, None, None, [True, False, False])[0]


def pooling_backward(function, operator, rank):
    settings = [2] * rank, [1] * rank, [0] * rank, False, True, None
    return backward(lambda x: function(x, 2, 1), lambda dy, x, y: operator.default(dy, x, *settings))


aten = private.aten
FILTERS = torch.linspace(-1, 1, 60).view(5, 3, 2, 2)
SETTINGS = [2, 1], [1, 0], [1, 2], False, [0, 0], 1
convolve = functools.partial(F.conv2d, weight=FILTERS, stride=(2, 1), padding=(1, 0), dilation=(1, 2))
# Each gives what the name does to a tensor, and what documented functions do.
PAIRS = {
    "torch.layer_norm": lambda x: (
        torch.layer_norm(x, (4,), x[0, 0, 0], eps=0.1),
        F.layer_norm(x, (4,), x[0, 0, 0], eps=0.1),
    ),
    "torch.rms_norm": lambda x: (torch.rms_norm(x, (4,), x[0, 0, 0], 0.1), F.rms_norm(x, (4,), x[0, 0, 0], 0.1)),
    "Tensor.grad_fn": lambda x: (x.requires_grad_().relu().grad_fn(x), x * (x > 0)),
    "aten.avg_pool2d": lambda x: (aten.avg_pool2d.default(x, [2, 2], [1, 1]), F.avg_pool2d(x, 2, 1)),
    "aten.avg_pool3d": lambda x: (aten.avg_pool3d.default(x, [2] * 3, [1] * 3), F.avg_pool3d(x, 2, 1)),
    "aten.elu": lambda x: (into(aten.elu.out, x, 0.3), F.elu(x, 0.3)),
    "aten.gelu": lambda x: (into(aten.gelu.out, x, approximate="tanh"), F.gelu(x, approximate="tanh")),
    "aten.leaky_relu": lambda x: (into(aten.leaky_relu.out, x, 0.3), F.leaky_relu(x, 0.3)),
    "aten.silu": lambda x: (into(aten.silu.out, x), F.silu(x)),
    "aten.avg_pool2d_backward": pooling_backward(F.avg_pool2d, aten.avg_pool2d_backward, 2),
    "aten.avg_pool3d_backward": pooling_backward(F.avg_pool3d, aten.avg_pool3d_backward, 3),
    "aten.convolution_backward": backward(
        convolve, lambda dy, x, y: aten.convolution_backward.default(dy, x, FILTERS, [5], *SETTINGS, [True] * 3)[0]
    ),
    "aten.gelu_backward": backward(F.gelu, lambda dy, x, y: aten.gelu_backward(dy, x, approximate="none")),
    "aten.native_batch_norm_backward": backward(
        lambda x: F.batch_norm(x, None, None, training=True, eps=1e-3), batch_norm_backward
    ),
    "aten.native_layer_norm_backward": backward(lambda x: F.layer_norm(x, [4], eps=1e-3), layer_norm_backward),
    "aten.sigmoid_backward": backward(
        torch.sigmoid, lambda dy, x, y: into(aten.sigmoid_backward.grad_input, dy, y, to="grad_input")
    ),
    "aten.tanh_backward": backward(
        torch.tanh, lambda dy, x, y: into(aten.tanh_backward.grad_input, dy, y, to="grad_input")
    ),
    "aten.threshold_backward": backward(
        F.relu, lambda dy, x, y: into(aten.threshold_backward.grad_input, dy, y, 0, to="grad_input")
    ),
    "torch.clamp_min": lambda x: (into(torch.clamp_min, x, 0), x.clamp(min=0)),
    "torch.constant_pad_nd": lambda x: (torch.constant_pad_nd(x, [1, 2], 7), F.pad(x, [1, 2], value=7)),
    "torch.convolution": lambda x: (torch.convolution(x, FILTERS, None, *SETTINGS), convolve(x)),
    "torch.log_softmax": lambda x: (torch.log_softmax(x, 1), F.log_softmax(x, 1)),
    "torch.max_pool2d": lambda x: (torch.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, 3, 2, 1, 1, True)),
    "torch.max_pool3d": lambda x: (torch.max_pool3d(x, 2, 2, 1, ceil_mode=True), F.max_pool3d(x, 2, 2, 1, 1, True)),
    "torch.native_batch_norm": lambda x: (
        torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-3)[1:],
        (x.mean((0, 2, 3)), (x.var((0, 2, 3), correction=0) + 1e-3).rsqrt()),
    ),
    "torch.native_layer_norm": lambda x: (
        [each.squeeze(-1) for each in torch.native_layer_norm(x, [4], None, None, 1e-3)[1:]],
        (x.mean(-1), (x.var(-1, correction=0) + 1e-3).rsqrt()),
    ),
    "torch.relu": lambda x: (torch.relu(x), F.relu(x)),
    "Placement.is_partial": lambda _: ([each.is_partial() for each in PLACEMENTS], [True, False, False]),
    "Placement.is_replicate": lambda _: ([each.is_replicate() for each in PLACEMENTS], [False, True, False]),
    "Tensor.clamp_min": lambda x: (x.clamp_min(0.1), x.clamp(min=0.1)),
    "Tensor.clamp_min_": lambda x: (x.clone().clamp_min_(0.1), x.clamp(min=0.1)),
    "Tensor.is_nested": lambda x: (
        (x.is_nested, torch.nested.as_nested_tensor([x, x[1:]], layout=torch.jagged).is_nested),
        (False, True),
    ),
    "Tensor.log_softmax": lambda x: (x.log_softmax(1), F.log_softmax(x, 1)),
    "Tensor.relu": lambda x: (x.relu(), F.relu(x)),
    "Tensor.split_with_sizes": lambda x: (x.split_with_sizes([1, 2], 1), x.split([1, 2], 1)),
}
UNDOCUMENTED = (
    *PAIRS,
    *("torch.cuda.default_generators", "Generator.get_offset", "Generator.set_offset", "ProcessGroup.group_name"),
    *("SafeKernelFunction.call_boxed", "Tensor.__dlpack_c_exchange_api__", "UntypedStorage.resizable"),
    *("torch.is_autocast_enabled", "torch.get_autocast_dtype", "torch.utils.flop_counter.register_flop_formula"),
)
"""Spelled as public names, but without a docstring. Any module may use these, since each is tested here."""
PLACEMENTS = Partial(), Replicate(), Shard(0)


@pytest.mark.parametrize("name", PAIRS)
def test_an_undocumented_name_does_what_a_documented_one_does(name):
    close(*PAIRS[name](torch.randn(2, 3, 4, 4)))


def test_the_state_of_autocast():
    assert not torch.is_autocast_enabled("cpu")
    with torch.autocast("cpu", torch.float16):
        assert (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")) == (True, False)
        assert torch.get_autocast_dtype("cpu") is (torch.ones(1, 1) @ torch.ones(1, 1)).dtype


def test_a_flop_formula_gets_the_shapes():
    library = torch.library.Library("c2dropout_flops", "DEF")
    library.define("probe(Tensor x) -> Tensor")
    library.impl("probe", lambda x: x + 1, "CPU")
    register_flop_formula(torch.ops.c2dropout_flops.probe)(lambda shape, **_: 10 * shape[0])
    with FlopCounterMode(display=False) as counter:
        torch.ops.c2dropout_flops.probe(torch.ones(7))
    assert counter.get_total_flops() == 70


def test_only_memory_that_torch_allocated_is_resizable():
    assert torch.ones(3).untyped_storage().resizable()
    for borrowed in (torch.from_numpy(torch.ones(3).numpy()), torch.from_dlpack(torch.ones(3))):
        assert not borrowed.untyped_storage().resizable()


@pytest.mark.cuda
def test_the_offset_of_a_gpus_generator():
    torch.cuda.init()
    generator = torch.cuda.default_generators[0]
    torch.cuda.manual_seed(5)
    first, offset = torch.rand(9, device="cuda"), generator.get_offset()
    second = torch.rand(9, device="cuda")
    assert (generator.initial_seed(), offset % 4, generator.get_offset()) == (5, 0, 2 * offset)
    for position, expected in [(offset, second), (0, first)]:
        generator.graphsafe_get_state().set_offset(position)
        assert torch.equal(torch.rand(9, device="cuda"), expected)


def test_a_kernel_that_was_replaced_can_still_be_called():
    library = torch.library.Library("c2dropout_boxed", "DEF")
    library.define("probe(Tensor x) -> Tensor")
    library.impl("probe", lambda x: x + 1, "CompositeExplicitAutograd")
    original = torch.library.get_kernel("c2dropout_boxed::probe", "CPU")
    library.impl("probe", lambda keys, x: 10 * original.call_boxed(keys, x), "CPU", with_keyset=True)
    assert torch.ops.c2dropout_boxed.probe(torch.ones(())) == 20


def test_a_kernel_that_selects_the_back_end_can_go_on_to_the_devices():
    library, seen = torch.library.Library("aten", "IMPL"), []
    onward = private.device_kernel("square")
    library.impl("square", lambda keys, x: seen.append(x) or onward(keys, x), "BackendSelect", with_keyset=True)
    with torch.inference_mode():
        result = torch.tensor(3.0).square()
    del library
    assert (result, seen) == (9, [3])


def test_groups_have_names_of_their_own():
    code = (
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "print(len({group.group_name for group in (dist.group.WORLD, dist.group.WORLD, dist.new_group([0]))}))\n"
        "dist.destroy_process_group()"
    )
    assert run_python("-c", code).stdout.split()[-1] == "2"


def test_a_node_calls_the_backward_that_it_was_given():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: 3 * grad)

    private.call_in_backward(apply := private.bare_apply(Triple), lambda ctx, grad: 5 * grad)
    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(apply(x), x) == (5,)
