"""PEFT's LoRA layers under accelerate(model)."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import c2dropout
from tests.acceleration.support import KEY, accelerated, gradients, large, saved_storages
from tests.functional.support import TRACER_WARNINGS, leaf, seeded, traced

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings(*TRACER_WARNINGS)


class Block(torch.nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.gate, self.up, self.down = (torch.nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        return self.down(self.gate(x).tanh() * self.up(x))


def config(**options):
    return peft.LoraConfig(**dict(r=4, lora_dropout=0.3, target_modules=["gate", "up", "down"]) | options)


def adapted(device="cpu", dtype=torch.float32, is_wide=True, base=None, **options):
    model = peft.get_peft_model((base or Block()).to(device, dtype), config(**options), autocast_adapter_dtype=is_wide)
    for name, each in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(each, std=0.3)
    return model.train()


def stepped(model, x, is_fused, run=None, context=contextlib.nullcontext, samples=None):
    """The result and every gradient, and then the number of calls that were fused."""
    x = x.detach().requires_grad_() if x.requires_grad else x
    with accelerated(model if is_fused else None) as handle:
        with c2dropout.keyed(KEY, samples), context():
            y = (run or model)(x)
        taken = handle.report()["taken"].get("lora_dropout", 0)
        y.float().square().sum().backward()
    return (y, x.grad, gradients(model)), taken


def assert_as_unfused(model, x, calls=3, tolerance=1e-4, **options):
    found, taken = stepped(model, x, True, **options)
    options.pop("run", None)
    expected, _ = stepped(model, x, False, **options)
    assert taken == calls
    for ours, theirs in zip(*map(torch.utils._pytree.tree_leaves, (found, expected)), strict=True):
        if theirs is not None:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


@pytest.mark.parametrize("has_autocast", [False, True])
@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    ("dtype", "is_wide"),
    [(torch.float32, True), (torch.bfloat16, True), (torch.bfloat16, False), (torch.float64, True)],
)
def test_it_equals_the_unfused_layer(device, dtype, is_wide, needs_gradient, has_autocast):
    x = leaf(4, 5, 32, device=device, dtype=dtype).detach().requires_grad_(needs_gradient)
    assert_as_unfused(
        adapted(device, dtype, is_wide),
        x,
        tolerance=0.04 if has_autocast or dtype is torch.bfloat16 else 1e-5,
        context=lambda: torch.autocast(device, torch.bfloat16, enabled=has_autocast),
        samples=range(4, 8),
    )


@pytest.mark.parametrize("options", [dict(use_rslora=True, lora_alpha=3), dict(lora_bias=True)])
@pytest.mark.parametrize("layout", [lambda x: x[0, 0], lambda x: x.transpose(0, 1), lambda x: x[:1].expand(3, 5, 32)])
def test_options_and_layouts(device, options, layout):
    assert_as_unfused(adapted(device, **options), layout(leaf(4, 5, 32, device=device)))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiles", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_checkpoints_and_compilers(device, compiles, reentrant):
    def run(x):
        return model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)

    model, x = adapted(device), leaf(4, 5, 32, device=device)
    assert_as_unfused(model, x, run=traced(run, backend=compiles) if compiles else run, samples=range(4, 8))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_outside_a_block_it_has_the_masks_of_plain_dropout(device, is_compiled):
    model, x = adapted(device), leaf(large(device) // 32, 32, device=device)
    results = []
    for run, served in [(traced(model) if is_compiled else model, model), (model, None)]:
        with accelerated(served):
            y = seeded(run, x)
            results.append((y, torch.autograd.grad(y.square().sum(), x)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_a_hook_that_only_the_forward_pass_of_a_checkpoint_has():
    model, x = adapted(), leaf(3, 32)
    with accelerated(model):
        expected = torch.autograd.grad(seeded(model, x).square().sum(), x)[0]
        with FlopCounterMode(display=False):
            y = seeded(checkpoint, model, x, use_reentrant=True)
        y.square().sum().backward()
    torch.testing.assert_close(x.grad, expected)


@pytest.mark.parametrize(("owner", "name"), [(torch.nn.Dropout, "forward"), (torch.nn.functional, "dropout")])
def test_a_dropout_that_a_program_has_patched_runs(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, (lambda _, x: -x) if name == "forward" else lambda x, *_: -x)
    assert_as_unfused(adapted(), leaf(4, 32), calls=0)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_hooked_layer_has_one_mask_whether_it_is_compiled_or_not():
    model, x = adapted(), leaf(3, 32)
    model.base_model.model.up.lora_A["default"].register_forward_hook(lambda *_: None)
    with accelerated(model):
        torch.testing.assert_close(seeded(traced(model), x), seeded(model, x))


def test_an_input_that_backward_cannot_keep():
    layer = adapted().base_model.model.up
    with torch.inference_mode():
        features = torch.randn(4, 32)
    assert_as_unfused(layer, features, calls=1)
    with accelerated(layer):
        x = leaf(4, 32) * 1
        x += layer(x)
    with pytest.raises(RuntimeError, match=r"accelerate\(model\) keeps the input .* without the model"):
        x.sum().backward()


def test_a_second_derivative():
    model, x = adapted(dtype=torch.float64), leaf(3, 32, dtype=torch.float64)
    with accelerated(model):
        assert torch.autograd.gradgradcheck(lambda x: seeded(model, x), x)


class Quantized(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.linear(x, self.codes.to(x.dtype) / 64, self.bias)


def quantized():
    block = Block()
    for name in ("gate", "up", "down"):
        setattr(block, name, layer := Quantized(32, 32))
        layer.register_buffer("codes", (layer.weight * 64).to(torch.int8))
    return block


def with_torchao():
    quantization = pytest.importorskip("torchao.quantization")
    model = adapted()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), lambda _, name: name.endswith("base_layer"))
    return model


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.filterwarnings("ignore:Config Deprecation")
@pytest.mark.parametrize("make", [adapted, lambda: adapted(base=quantized()), with_torchao])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_backward_keeps_no_more_than_without_dropout(make, is_compiled):
    def saved(served):
        with accelerated(served), saved_storages() as sizes:
            _ = run(x)
        return sum(sizes.values())

    model, x = make(), leaf(4096, 32)
    assert_as_unfused(model, x)
    run = traced(model, backend="aot_eager_decomp_partition") if is_compiled else model
    unfused, fused = saved(None), saved(model)
    assert saved(None) == unfused
    model.eval()
    assert fused <= saved(None) + 100 < unfused - x.nbytes


def test_the_model_is_untouched_and_remove_undoes_it(tmp_path):
    model, other, x = adapted(), adapted(), leaf(4, 32)
    layer = model.base_model.model.up
    before = copy.deepcopy(model.state_dict()), dict(vars(layer)), type(layer).forward, list(model.modules())
    with accelerated(model) as handle, accelerated(model):
        other(x), copy.deepcopy(model)(x)
        assert "lora_dropout" not in handle.report()["taken"]
        model(x)
        assert b"c2dropout" not in pickle.dumps(model)
        torch.testing.assert_close(seeded(copy.deepcopy(model).eval(), x), model.eval()(x))
        model.train().save_pretrained(tmp_path)
        with model.disable_adapter():
            torch.testing.assert_close(layer(x), layer.base_layer(x))
        model.merge_adapter()
        merged = model(x)
        model.unmerge_adapter()
        torch.testing.assert_close(merged, model.eval()(x))
        assert handle.report()["taken"] == {"lora_dropout": 3}
    torch.testing.assert_close(model.state_dict(), before[0])
    assert (vars(layer) | {"training": True}, type(layer).forward, list(model.modules())) == before[1:]


def test_a_handle_does_not_keep_its_model():
    handle = c2dropout.accelerate(model := adapted())
    forward, layer = type(model.base_model.model.up).forward, weakref.ref(model.base_model.model.up)
    del model
    gc.collect()
    assert layer() is None and handle.report()["layers_left"] == {}
    handle.remove()
    assert peft.tuners.lora.Linear.forward is not forward


@pytest.mark.parametrize("part", ["", "base_layer", "lora_A.default", "lora_B.default", "lora_dropout.default"])
def test_hooks_see_what_they_always_did(part):
    model, seen = adapted(), []
    model.base_model.model.up.get_submodule(part).register_forward_hook(lambda _, x, y: seen.append((x[0], y)))
    assert_as_unfused(model, leaf(4, 32), calls=2 if "lora" in part else 3)
    torch.testing.assert_close(*seen)


def with_two_adapters(_):
    model = adapted()
    model.add_adapter("second", config(init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    return model


def of_another_version(monkeypatch):
    monkeypatch.setattr(peft, "__version__", "1.0.0.dev0")
    return adapted()


def with_its_own_forward(_):
    model = adapted()
    for layer in model.base_model.model.children():
        layer.forward = layer.forward
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda _: adapted(use_dora=True), "it uses DoRA"),
        (with_two_adapters, "it has several active adapters"),
        (of_another_version, "PEFT is at version 1.0.0.dev0"),
        (with_its_own_forward, "something else has replaced its forward"),
    ],
)
def test_a_layer_that_we_cannot_serve_stays_and_is_reported(make, reason, monkeypatch, capsys):
    assert_as_unfused(model := make(monkeypatch), leaf(4, 32), calls=0, tolerance=0)
    with accelerated(model) as handle:
        left = handle.report()["layers_left"]
    assert len(left) == 3 and reason in left["base_model.model.up"]
    assert f"3  such as base_model.model.gate: {reason}" in capsys.readouterr().out


def test_other_kinds_of_layer_are_reported():
    model = adapted(base=torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1)), target_modules=["0"])
    with accelerated(model) as handle:
        assert handle.report()["layers_left"] == {"base_model.model.0": "it is a Conv2d"}


def test_serving_a_model_between_a_checkpoints_two_passes_raises():
    model = adapted()
    with accelerated():
        y = checkpoint(model, leaf(4, 32), use_reentrant=True)
        with accelerated(model), pytest.raises(RuntimeError, match=r"accelerate\(\)"):
            y.sum().backward()
