"""Attention under autocast, checkpoints, transforms, the compiler, CUDA graphs and the exporters."""

import contextlib
import functools
import io

import pytest
import torch
from torch._functorch import config
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from c2dropout import Key, PerformanceWarning
from c2dropout import functional as F
from c2dropout.functional.attention import fused
from tests.functional.attention_reference import (
    KEY,
    P,
    assert_equal,
    assert_near,
    attend,
    check,
    fusing,
    operands,
    outcome,
    reference,
    torchs,
)
from tests.functional.support import TRACER_WARNINGS, captured, generator_state, ours_in, saved_bytes, seeded, traced

pytestmark = pytest.mark.filterwarnings(*TRACER_WARNINGS, "error::torch.jit.TracerWarning")
each_save = pytest.mark.parametrize("save", ["bits", "key"])
watching = functools.partial(FlopCounterMode, display=False)
dropping = functools.partial(attend, dropout_p=P)
keyed = functools.partial(attend, dropout_p=P, dropout_key=KEY)
expected_of = functools.partial(reference, dropout_p=P)


def with_bias(device, dtype=torch.float32):
    return [*operands(device, dtype), torch.randn(1, 4, 24, 40).to(device, dtype).requires_grad_()]


def block(query, key, value, save="auto"):
    hidden = attend(query.sin(), key, value, dropout_p=P, save=save)
    return F.dropout(attend(hidden, key, value, dropout_p=P, save=save).square(), P)


@each_save
def test_both_routes_give_the_same(device, save):
    tensors = with_bias(device)
    expected = outcome(dropping, tensors, save=save)
    with watching(), fusing():
        assert_equal(outcome(dropping, tensors, save=save), expected)


def test_flops_are_counted_like_torchs():
    query, key, value = operands("cpu")
    with watching() as theirs, sdpa_kernel(SDPBackend.MATH):
        torchs(query, key, value[..., :8])
    with watching() as forward:
        output = dropping(query, key, value[..., :8])
    with watching() as backward:
        output.sum().backward()
    assert forward.get_total_flops() == theirs.get_total_flops()
    assert backward.get_total_flops() == 2 * 2 * 4 * 24 * 40 * (3 * 16 + 2 * 8)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("wrap", [lambda function: function, traced], ids=["eager", "compiled"])
def test_autocast_converts_as_torchs_does(device, wrap):
    def converted(*tensors):
        return keyed(*(each.bfloat16() for each in tensors))

    def under_autocast(*tensors):
        with torch.autocast(device, torch.bfloat16):
            return attend(*tensors, P, dropout_key=KEY)

    query, key, value, bias = with_bias(device)
    for tensors in ([query, key.half(), value.bfloat16(), bias], [*operands(device, torch.bfloat16), bias]):
        with fusing():
            assert_equal(outcome(wrap(under_autocast), tensors), outcome(converted, tensors))


def test_autocast_leaves_float64_and_does_not_reach_the_separate_operators(device):
    wide = operands(device, torch.bfloat16, size=130)
    with pytest.warns(PerformanceWarning):
        expected = keyed(*wide)
        with torch.autocast(device, torch.bfloat16):
            assert_equal(keyed(*wide), expected)
            assert keyed(*operands(device, torch.float64)).dtype is torch.float64


def selective(*saved):
    return dict(
        use_reentrant=False, context_fn=functools.partial(checkpoint.create_selective_checkpoint_contexts, [*saved])
    )


CHECKPOINTS = {
    "reentrant": dict(use_reentrant=True),
    "not reentrant": dict(use_reentrant=False),
    "selective": selective(torch.ops.aten.sin.default),
}


def gradients_of(function, tensors, forward=contextlib.nullcontext, backward=contextlib.nullcontext):
    """By `backward`, which a reentrant checkpoint needs."""
    leaves = [each.detach().requires_grad_() for each in tensors]
    with forward():
        loss = seeded(function, *leaves).sum()
    with backward():
        loss.backward()
    return [each.grad for each in leaves]


@each_save
@pytest.mark.parametrize("watched", [None, "forward", "backward"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_recomputes_the_same_mask(device, kind, watched, save):
    tensors, function = operands(device), functools.partial(block, save=save)
    checkpointed = functools.partial(checkpoint.checkpoint, function, **CHECKPOINTS[kind])
    with fusing():
        actual = gradients_of(checkpointed, tensors, **({watched: watching} if watched else {}))
    assert_equal(actual, gradients_of(function, tensors))


@each_save
def test_a_selective_checkpoint_may_keep_the_attention(device, save):
    def function(query, key, value):
        return attend(query.sin(), key, value, dropout_p=P, save=save).square()

    tensors, options = operands(device), selective(torch.ops.c2dropout.attention_forward.default)
    actual = gradients_of(functools.partial(checkpoint.checkpoint, function, **options), tensors)
    assert_equal(actual, gradients_of(function, tensors))


def test_a_generator_in_a_checkpoint_raises():
    function = functools.partial(dropping, generator=torch.Generator())
    with pytest.raises(RuntimeError, match="during a backward pass"):
        checkpoint.checkpoint(function, *operands("cpu"), use_reentrant=False).sum().backward()


def test_saved_tensors_may_be_moved(device):
    with torch.autograd.graph.save_on_cpu(), fusing():
        check(with_bias(device))


@pytest.mark.parametrize("watcher", [contextlib.nullcontext, watching])
@each_save
def test_double_backward(device, save, watcher):
    def penalised(function, *tensors, **options):
        output = function(*tensors, is_causal=True, enable_gqa=True, **options)
        gradients = torch.autograd.grad(output.square().sum(), tensors, create_graph=True)
        return torch.cat([each.flatten() for each in gradients])

    tensors = [*operands(device, groups=2), with_bias(device)[3]]
    with pytest.warns(PerformanceWarning, match="being differentiated"), fusing(), watcher():
        actual = outcome(functools.partial(penalised, keyed, save=save), tensors)
    assert_near(actual, outcome(functools.partial(penalised, expected_of), tensors))


@pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning", "ignore:There is a performance drop")
def test_batched_gradients(device):
    tensors, grads = operands(device), torch.randn(3, 2, 4, 24, 16, device=device)
    output = keyed(*tensors)
    one_by_one = [torch.autograd.grad(output, tensors, grad, retain_graph=True) for grad in grads]
    expected = [torch.stack(each) for each in zip(*one_by_one, strict=True)]
    assert_near(torch.vmap(lambda grad: torch.autograd.grad(output, tensors, grad, True))(grads), expected)
    assert_near(torch.autograd.grad(output, tensors, grads, is_grads_batched=True), expected)


def test_torch_func_and_forward_mode(device):
    query, key, value = (each.detach() for each in operands(device))
    tangent, found = torch.randn_like(query), []
    with pytest.warns(PerformanceWarning, match="torch.func or forward-mode"):
        for function in (keyed, expected_of):
            of_query = functools.partial(function, key=key, value=value, is_causal=True)
            with forward_ad.dual_level():
                dual = forward_ad.unpack_dual(of_query(forward_ad.make_dual(query, tangent)))
            gradient = torch.func.grad(lambda query, f=of_query: f(query).square().sum())(query)
            found.append([*dual, *torch.func.jvp(of_query, (query,), (tangent,)), gradient])
    assert_near(*found)


@pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning")
@pytest.mark.parametrize("is_batched", [False, True])
def test_vmap_follows_its_randomness(device, is_batched):
    def mapped(randomness, **options):
        def function(each):
            return dropping(each if is_batched else query, key, value, **options)

        return torch.vmap(function, randomness=randomness)(query.expand(2, *query.shape))

    query, key, value = operands(device)
    assert_near(mapped("error", dropout_key=KEY), [expected_of(query, key, value)] * 2)
    assert torch.equal(*mapped("same"))
    assert not torch.equal(*mapped("different"))
    with pytest.raises(RuntimeError, match="random"):
        mapped("error")


@pytest.mark.usefixtures("fresh_compiler")
class TestCompiled:
    @pytest.mark.parametrize("budget", [1.0, 0.0])
    @pytest.mark.parametrize("save", ["auto", "key"])
    def test_it_equals_eager_mode(self, device, save, budget):
        tensors = operands(device)
        expected, state = outcome(block, tensors, save), generator_state(device)
        with config.patch(activation_memory_budget=budget), fusing():
            assert_near(outcome(traced(block, backend="aot_eager_decomp_partition"), tensors, save), expected)
        assert torch.equal(generator_state(device), state)

    def test_two_calls_have_two_masks(self, device):
        compiled = traced(lambda *given: dropping(*given) - dropping(*given), backend="aot_eager_decomp_partition")
        assert compiled(*operands(device)).any()

    def test_a_checkpoint_inside(self, device):
        """The output is linear in the values, so its sum is their product with their gradient."""
        query, key, value = operands(device)
        compiled = traced(lambda *given: checkpoint.checkpoint(dropping, *given, use_reentrant=False))
        with saved_bytes() as sizes:
            total = compiled(query, key, value).sum()
        assert 2 * 4 * 32 * 64 // 8 not in sizes
        torch.testing.assert_close((torch.autograd.grad(total, value)[0] * value).sum(), total, rtol=1e-3, atol=1e-3)

    def test_one_graph_serves_all_lengths_and_keys_in_linear_memory(self, device):
        compiled = traced(lambda *given: attend(*given[:3], None, P, dropout_key=given[3]), dynamic=True)
        for step, length in enumerate([40, 72, 1600], 5):
            tensors, key = operands(device, heads=3, queries=length, keys=length + 8), Key(step, 100 * step)
            with saved_bytes() as sizes, torch._dynamo.config.patch(error_on_recompile=True):
                actual = outcome(compiled, tensors, key)
            assert_equal(actual, outcome(dropping, tensors, dropout_key=key))
            assert (6 * -(-length // 32) * -(-(length + 8) // 32) * 128 in sizes) == (length < 1600)

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_arguments_of_every_kind(self, device, dynamic):
        def function(query, key, value, bias, causal_bias):
            options = dict(dropout_p=P, dropout_key=KEY)
            grouped = attend(query, key[:, :2], value[:, :2], bias[0], scale=0.3, enable_gqa=True, **options)
            part = attend(query[0], key[0], value[0], is_causal=True, shard=((9, 50, 40), (3, 5, 0)), **options)
            return grouped + part + attend(query, key, value, causal_bias, **options) + attend(query, key, value)

        tensors, causal_bias = with_bias(device), causal_lower_right(24, 40)
        with fusing():
            actual = outcome(traced(function, dynamic=dynamic), tensors, causal_bias)
        assert_near(actual, outcome(function, tensors, causal_bias))

    @pytest.mark.parametrize("axis", [0, 1], ids=["batch", "length"])
    @pytest.mark.parametrize("copies", [False, True], ids=["as on a GPU", "as on the CPU"])
    def test_a_size_that_depends_on_data(self, axis, copies, monkeypatch):
        monkeypatch.setattr(fused, "copies_output", lambda like: copies)

        def function(x, chosen):
            rows = x.index_select(axis, chosen.nonzero()[:, 0]).transpose(1, 2)
            output = attend(rows, rows, rows, None, P, dropout_key=KEY)
            return output.view(-1) if copies else output.transpose(1, 2).view(rows.shape[0], rows.shape[2], 64)

        tensors = torch.randn(5, 5, 4, 16, requires_grad=True), torch.tensor([True, False, True, True, False])
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), fusing():
            actual = outcome(traced(function), tensors)
        assert_near(actual, outcome(function, tensors))

    def test_separate_operators_warn_here_too(self):
        with pytest.warns(PerformanceWarning, match="float64"):
            check(operands("cpu", torch.float64), function=traced(attend), is_causal=True)

    def test_compiled_autograd(self, device):
        tensors = with_bias(device)
        compiling = functools.partial(torch._dynamo.compiled_autograd._enable, traced)
        assert_near(gradients_of(dropping, tensors, backward=compiling), gradients_of(dropping, tensors))

    @pytest.mark.slow
    @pytest.mark.parametrize("dynamic", [False, True])
    def test_inductor_keeps_the_strides(self, device, dynamic):
        def layer(x, bias):
            query, key, value = x.sin().unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
            mask = bias.cos().expand(len(x), 4, -1, -1)
            return attend(query * 2, key, value, mask, P).transpose(1, 2).flatten(2).square()

        compiled = traced(layer, backend="inductor", dynamic=dynamic)
        for length in (24, 1600)[: 1 + dynamic]:
            shapes = (2, length, 192), (length, length)
            tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
            with fusing():
                actual = outcome(compiled, tensors)
            assert_near(actual, outcome(layer, tensors))


@each_save
def test_the_fake_operators_describe_the_real_ones(device, save):
    tensors = [each.detach() for each in with_bias(device)]
    forward, backward = torch.ops.c2dropout.attention_forward, torch.ops.c2dropout.attention_backward
    given = *tensors, None, None, save, P, [1, 0], None
    torch.library.opcheck(forward, given, test_utils=("test_schema", "test_faketensor"))
    results = forward(*given)
    given = results[0].sin(), *tensors, *results, None, None, True, P
    torch.library.opcheck(backward, given, test_utils=("test_schema", "test_faketensor"))


def assert_replays_are_sound(replay, value):
    """Each gives the output and the gradient of its sum for the values. That sum is linear in them."""
    first, second, again = seeded(replay), replay(), seeded(replay)
    assert not torch.equal(first[0], second[0])
    assert_equal(again, first)
    for output, gradient in (first, second):
        torch.testing.assert_close((gradient * value).sum((2, 3)), output.sum((2, 3)), rtol=1e-3, atol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("watcher", [contextlib.nullcontext, watching])
@each_save
def test_a_cuda_graph_draws_a_mask_for_each_replay(save, watcher):
    def work():
        leaf = value.detach().requires_grad_()
        with watcher():
            output = dropping(query, key, leaf, save=save)
        return output, *torch.autograd.grad(output.sum(), leaf)

    query, key, value = (each.detach() for each in operands("cuda"))
    with fusing():
        assert_replays_are_sound(captured(work), value)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_the_compilers_cuda_graphs():
    def step():
        torch.compiler.cudagraph_mark_step_begin()
        output = compiled(query.detach(), key.detach(), value)
        return [output.detach().clone(), torch.autograd.grad(output.sum(), value)[0].clone()]

    query, key, value = operands("cuda")
    compiled = traced(lambda *given: attend(*given, None, P), backend="inductor", mode="reduce-overhead")
    for _ in range(3):
        step()
    assert_replays_are_sound(step, value.detach())


class Layer(torch.nn.Module):
    def __init__(self, function=attend, **options):
        super().__init__()
        self.function, self.options = function, options

    def forward(self, query, key, value):
        return self.function(query, key, value, None, P, True, **self.options)


def exported(layer, tensors, strict=False):
    sizes = [{0: torch.export.Dim("batch"), 2: torch.export.Dim(name)} for name in ("queries", "keys", "keys")]
    program = torch.export.export(layer, tuple(tensors), dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file).module(), bool(ours_in(program))


def jit_traced(layer, tensors):
    trace = torch.jit.trace(layer, tuple(tensors), check_trace=False)
    return trace, "c2dropout::" in str(trace.inlined_graph)


RECORDERS = {"export": exported, "strict": functools.partial(exported, strict=True), "trace": jit_traced}


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("record", RECORDERS.values(), ids=RECORDERS)
@pytest.mark.parametrize("has_key", [False, True])
def test_a_recording_has_torchs_operator_unless_there_is_a_key(record, has_key):
    layer = Layer(dropout_key=KEY) if has_key else Layer()
    module, has_ours = record(layer, [each.detach().contiguous() for each in operands("cpu")])
    tensors = operands("cpu", batch=3, queries=50, keys=9)
    assert has_ours == has_key
    assert_equal(outcome(module, tensors), outcome(layer if has_key else Layer(torchs), tensors))


def test_a_jit_trace_keeps_a_shard():
    tensors, layer = operands("cpu"), Layer(dropout_key=KEY, save="key", shard=((3, 4, 30, 40), (1, 0, 6, 0)))
    assert_equal(outcome(jit_traced(layer, tensors)[0], tensors), outcome(layer, tensors))


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_onnx_gets_what_torchs_function_gives():
    pytest.importorskip("onnxscript")
    tensors = tuple(each.detach() for each in operands("cpu"))
    programs = [torch.onnx.export(Layer(each).eval(), tensors, verbose=False) for each in (attend, torchs)]
    ours, theirs = ([node.op_type for node in each.model.graph] for each in programs)
    assert ours == theirs


def with_torchs_keywords(query, key, value, mask: torch.Tensor | None, p: float):
    return F.scaled_dot_product_attention(
        query=query, key=key, value=value, attn_mask=mask, dropout_p=p, is_causal=False, scale=0.3, enable_gqa=True
    ) + F.scaled_dot_product_attention(query, query, query)


@pytest.mark.parametrize("p", [0.0, P])
def test_torchscript(device, p):
    torch.jit.save(torch.jit.script(with_torchs_keywords), file := io.BytesIO())
    file.seek(0)
    scripted, tensors = torch.jit.load(file), [*operands(device, groups=2), with_bias(device)[3]]
    expected = outcome(with_torchs_keywords, tensors, p)
    for _ in range(3):  # It optimises after a few runs.
        with fusing(p > 0):
            assert_near(outcome(scripted, tensors, p), expected)


def test_fx_keeps_the_call():
    module, tensors = torch.fx.symbolic_trace(with_torchs_keywords), [*operands("cpu"), None]
    assert [node.target for node in module.graph.nodes].count(attend) == 2
    assert_equal(outcome(module, tensors, P), outcome(with_torchs_keywords, tensors, P))
