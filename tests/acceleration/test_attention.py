"""Torch's attention in unchanged models, under accelerate()."""

import contextlib
import functools
import types

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_upper_left
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import c2dropout
from c2dropout.acceleration import attention as override
from tests.acceleration.support import accelerated
from tests.functional.attention_reference import (
    P,
    assert_equal,
    assert_near,
    attend,
    fusing,
    operands,
    outcome,
    torchs,
)
from tests.functional.support import TRACER_WARNINGS, no_draws, seeded

pytestmark = pytest.mark.filterwarnings(*TRACER_WARNINGS)
watching = functools.partial(FlopCounterMode, display=False)


CAUSAL = causal_upper_left(24, 40)
CALLS = {
    "usual": lambda f, q, k, v: f(q, k, v, dropout_p=P),
    "causal": lambda f, q, k, v: f(q, k, v, None, P, True, scale=0.3),
    "causal bias": lambda f, q, k, v: f(q, k, v, CAUSAL, P),
    "grouped": lambda f, q, k, v: f(q, k[:, :2], v[:, :2], dropout_p=P, enable_gqa=True),
    "short mask": lambda f, q, k, v: f(q, k, v, k[0, :1, :, 0] > 0, P),
    "three axes": lambda f, q, k, v: f(q[0], k[0], v[0], dropout_p=P),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, watching])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_it_is_ours_until_it_is_undone(device, call, mode):
    def result(function):
        with mode():
            run = functools.partial(call, function)
            return outcome(run, tensors) if torch.is_grad_enabled() else seeded(run, *tensors)

    tensors = operands(device)
    with accelerated(), fusing():
        actual = result(torchs)
    assert_equal(actual, result(attend))
    with fusing(False):
        result(torchs)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, watching])
@pytest.mark.parametrize("function", [attend, torchs], ids=["called", "overridden"])
@pytest.mark.parametrize("rank", [3, 4, 5])
def test_a_result_may_be_viewed_and_overwritten_wherever_torchs_may(device, rank, function, mode):
    def program(function, *tensors):
        return function(*tensors, dropout_p=P).view(-1).mul_(3)

    def result(run):
        with mode():
            return outcome(run, tensors) if torch.is_grad_enabled() else [seeded(run, *tensors)]

    tensors = [{3: each[0], 4: each, 5: each[None]}[rank] for each in operands("cpu" if rank == 4 else device)]
    result(functools.partial(program, torchs))
    with accelerated(), fusing():
        actual = result(functools.partial(program, function))
    assert_equal(actual, result(lambda *given: attend(*given, dropout_p=P).flatten() * 3))


def test_autocast(device, monkeypatch):
    monkeypatch.setattr(override, "is_faster", lambda *tensors: True)
    tensors = operands(device)
    with torch.autocast(device, torch.bfloat16):
        with accelerated(), fusing():
            actual = outcome(torchs, tensors, dropout_p=P)
        assert_equal(actual, outcome(attend, tensors, dropout_p=P))
    assert actual[0].dtype is torch.bfloat16


@pytest.mark.parametrize("mode", [contextlib.nullcontext, watching])
def test_calls_that_torch_does_faster_stay_with_it(device, mode, monkeypatch):
    monkeypatch.setattr(override, "is_faster", lambda *tensors: False)
    with accelerated(), fusing(False), mode():
        torchs(*operands(device), dropout_p=P)


@pytest.mark.parametrize(
    ("capability", "dtype", "length", "has_mask", "expected"),
    [
        ((9, 0), torch.bfloat16, 3072, False, True),
        ((9, 0), torch.bfloat16, 3104, False, False),
        ((9, 0), torch.bfloat16, 3104, True, True),
        ((8, 0), torch.float16, 512, False, False),
        ((8, 0), torch.float16, 512, True, True),
        ((12, 0), torch.float32, 9000, False, True),
    ],
)
def test_where_a_gpu_is_faster_with_our_kernels(monkeypatch, capability, dtype, length, has_mask, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    x = types.SimpleNamespace(shape=(2, 4, length, 64), dtype=dtype, device=torch.device("cuda", 0))
    assert override.is_faster(x, x, x, x if has_mask else None, None) == expected


def drop(query, key, value):
    return torchs(query, key, value, dropout_p=P)


def with_forward_mode(query, key, value):
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        return forward_ad.unpack_dual(drop(forward_ad.make_dual(query, query), key, value)).tangent


def exported(*tensors):
    program = torch.export.export(type("Layer", (torch.nn.Module,), {"forward": staticmethod(drop)})(), tensors)
    return program.graph_module.code, program.run_decompositions().graph_module.code


def nested(query, layout):
    rows = torch.nested.nested_tensor([query[0].transpose(0, 1), query[1, :, 1:].transpose(0, 1)], layout=layout)
    return drop(*[rows.transpose(1, 2).contiguous() if layout is torch.strided else rows.transpose(1, 2)] * 3).unbind()


NOT_OURS = {
    "no dropout": torchs,
    "all dropped": lambda *given: torchs(*(each.cpu() for each in given), dropout_p=1.0),
    "float64": lambda *given: drop(*(each.double() for each in given)),
    "large heads": lambda *given: drop(*(each.repeat(1, 1, 1, 10) for each in given)),
    "negative scale": lambda *given: torchs(*given, dropout_p=P, scale=-1.0),
    "empty": lambda query, key, value: drop(query[:, :, :0], key, value),
    "meta": lambda *given: drop(*(each.to("meta") for each in given)),
    "nested": lambda query, *_: nested(query.cpu(), torch.strided),
    "jagged": lambda query, *_: nested(query.cpu(), torch.jagged),
    "grad": torch.func.grad(lambda *given: drop(*given).sum()),
    "forward mode": with_forward_mode,
    "export": exported,
    "make_fx": lambda *given: make_fx(drop)(*given).code,
    "jit trace": lambda *given: torch.jit.trace(drop, given, check_trace=False).code,
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("case", NOT_OURS)
def test_the_rest_stays_with_torch_without_a_warning(device, case):
    # They are too small for the override of dropout, which torch's own attention may call.
    tensors = [each.detach() for each in operands(device, queries=8, keys=8)]
    # The tracer runs what it has recorded, like any eager code.
    with accelerated(), fusing(case == "jit trace"):
        ours = str(seeded(NOT_OURS[case], *tensors))
    assert ours == str(seeded(NOT_OURS[case], *tensors))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("case", ["no dropout", "float64", "meta", "nested"])
def test_it_stays_in_inference_mode_too(device, case):
    with torch.inference_mode():
        test_the_rest_stays_with_torch_without_a_warning(device, case)


def test_torchs_errors_stay(device):
    query, key, value = operands(device)
    with accelerated(), no_draws(device):
        with pytest.raises(RuntimeError, match="same dtype"):
            drop(query, key.half(), value)
        with pytest.raises(RuntimeError, match="must match"):
            drop(query, key[:, :2], value[:, :2])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("context", [contextlib.nullcontext, watching, lambda: sdpa_kernel(SDPBackend.MATH)])
def test_a_checkpoint_whose_context_ends_before_its_backward_pass(device, reentrant, context):
    query, key, value = operands(device)
    with accelerated(), fusing():
        with context():
            output = seeded(checkpoint.checkpoint, drop, query, key, value, use_reentrant=reentrant)
        output.sum().backward()
    assert_equal(value.grad, torch.autograd.grad(seeded(attend, query, key, value, dropout_p=P).sum(), value)[0])


def test_multihead_attention(device):
    """With the weights, it calls torch's dropout on them. That is ours too at this size, with the same mask."""
    length = 64 if device == "cpu" else 1024
    layer, x = torch.nn.MultiheadAttention(64, 4, P, device=device), torch.randn(length, 2, 64, device=device)
    padding = torch.arange(length, device=device) >= torch.tensor([[length], [50]], device=device)
    found = []
    for need_weights in (False, True):
        with accelerated(), fusing(not need_weights):
            found.append(outcome(lambda x, n=need_weights: layer(x, x, x, padding, n)[0], [x.requires_grad_()]))
    assert_near(*found)


MODELS = {
    "bert": dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=4, intermediate_size=32),
    "gpt2": dict(n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0),
    "llama": dict(
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=32,
        attention_dropout=0.1,
    ),
    "t5": dict(d_model=64, d_kv=16, num_layers=1, num_heads=4, d_ff=32),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_hugging_face_model_equals_its_eager_attention(device, name, monkeypatch):
    """That calls dropout on the weights, which under accelerate() has the mask that the kernels use."""
    transformers = pytest.importorskip("transformers")
    forms = c2dropout.acceleration.dropout.FORMS
    monkeypatch.setitem(forms, "dropout", forms["dropout"]._replace(smallest_on_cpu=1, smallest_on_cuda=1))
    tokens, padding = torch.randint(50, (2, 24), device=device), torch.ones(2, 24, dtype=torch.long, device=device)
    padding[1, 17:] = 0
    extra = dict(decoder_input_ids=tokens) if name == "t5" else {}

    def results(implementation, mask, checkpoints=False):
        config = transformers.AutoConfig.for_model(name, vocab_size=50, use_cache=False, **MODELS[name])
        try:
            model = seeded(transformers.AutoModel.from_config, config, attn_implementation=implementation).to(device)
        except ValueError as error:
            pytest.skip(f"this release of transformers has no {implementation} for {name}: {error}")
        if checkpoints:
            model.gradient_checkpointing_enable()
        with accelerated(), fusing(implementation == "sdpa"):
            hidden = seeded(model.train(), tokens, attention_mask=mask, **extra).last_hidden_state
            hidden.sin().mean().backward()
        return [hidden.detach(), *(each.grad for each in model.parameters() if each.grad is not None)]

    for mask in (None, padding):
        assert_near(results("sdpa", mask, checkpoints=mask is padding), results("eager", mask))
