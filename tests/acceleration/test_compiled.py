"""torch.compile under accelerate()."""

import json
import os

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import c2dropout
from c2dropout import Key
from tests.acceleration.support import KEY, accelerated, large
from tests.functional.support import TRACER_WARNINGS, leaf, no_draws, ours_in, seeded, traced, with_gradient
from tests.support import run_python

T = torch.nn.functional
pytestmark = [pytest.mark.filterwarnings(*TRACER_WARNINGS), pytest.mark.usefixtures("fresh_compiler")]
CALLS = {
    "dropout": lambda x: T.dropout(x, 0.3),
    "by name": lambda x: T.dropout(input=x, training=True),
    "in place": lambda x: T.dropout(x * 1, 0.3, inplace=True),
    "1d": lambda x: T.dropout1d(x[0], 0.3),
    "1d, one sample": lambda x: T.dropout1d(x.view(96, 32) * 1, 0.3, inplace=True),
    "2d": lambda x: T.dropout2d(x, 0.3),
    "3d": lambda x: T.dropout3d(x.view(2, 48, 2, 4, 4), 0.3),
    "3d, one sample": lambda x: T.dropout3d(x.view(96, 2, 4, 4), 0.3),
    "alpha": lambda x: T.alpha_dropout(x, 0.3, True),
    "feature alpha": lambda x: T.feature_alpha_dropout(x, 0.3, True),
    "builtin": lambda x: torch.dropout(x, 0.3, train=True),
    "builtin in place": lambda x: torch.feature_dropout_(x * 1, 0.3, True),
    "operator": lambda x: torch.ops.aten.dropout.default(torch.ops.aten.alpha_dropout(x, 0.3, True), 0.3, True),
    "attention": lambda x: T.scaled_dot_product_attention(x, x, x, dropout_p=0.3, is_causal=True, scale=0.2),
}


@pytest.mark.parametrize("call", CALLS)
def test_every_call_gets_eagers_masks_until_it_is_undone(device, call):
    x, counter = leaf(4, 6, 8, 16, device=device), CompileCounterWithBackend("aot_eager")
    compiled = traced(lambda x: CALLS[call](x), backend=counter)
    with accelerated(at_any_size=True):
        expected = with_gradient(CALLS[call], x)
        torch.testing.assert_close(with_gradient(compiled, x), expected)
    theirs = with_gradient(compiled, x)
    assert not torch.allclose(theirs[0], expected[0])
    assert [bool(ours_in(graph)) for graph in counter.graphs] == [True, False]
    with accelerated():
        with c2dropout.keyed(KEY), no_draws(device):
            found = compiled(x)
        with c2dropout.keyed(KEY):
            torch.testing.assert_close(found, CALLS[call](x))
    torch.testing.assert_close(with_gradient(compiled, x), theirs)
    assert counter.frame_count == 3


def test_what_does_not_drop_is_compiled_once():
    def function(x):
        return T.alpha_dropout(T.dropout(T.dropout(x, 0.0), 0.5, False)) + T.scaled_dot_product_attention(x, x, x)

    compiled = traced(function, backend=(counter := CompileCounterWithBackend("eager")))
    with accelerated():
        compiled(x := leaf(1, 2, 64, 64))
        with c2dropout.keyed(KEY):
            compiled(x)
    compiled(x)
    assert counter.frame_count == 1


def test_small_tensors_stay_with_torch_as_in_eager_code():
    compiled = traced(lambda x: T.dropout(x), dynamic=True)
    with accelerated() as handle:
        for size in (100, 5000, 200, 6000):
            torch.testing.assert_close(with_gradient(compiled, x := leaf(size)), with_gradient(T.dropout, x))
        assert handle.report()["taken"] == {"dropout": 4}


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("has_autocast", [False, True])
def test_torchs_layers(device, need_weights, has_autocast):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, device=device)

    def function(x):
        with torch.autocast(device, torch.bfloat16, enabled=has_autocast):
            return layer(x) + layer.self_attn(x, x, x, need_weights=need_weights)[0]

    def stepped(function):
        with accelerated() as handle, c2dropout.keyed(KEY, range(4, 8)):
            return with_gradient(function, x), handle.report()["taken"]

    x, tolerance = leaf(4, 8, 32, device=device), 0.1 if has_autocast else 1e-4
    found = stepped(traced(function))
    torch.testing.assert_close(found, stepped(function), rtol=tolerance, atol=tolerance)
    assert found[1] == {"scaled_dot_product_attention": 2 - need_weights, "dropout": 3 + need_weights}


@pytest.mark.parametrize("has_checkpoint", [False, True])
@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.cuda)])
def test_inductor(device, has_checkpoint, mode):
    def layer(x):
        x = T.layer_norm(x + T.dropout(x.sin(), 0.3), x.shape[-1:])
        return T.dropout2d(T.scaled_dot_product_attention(x, x, x, dropout_p=0.2), 0.2) * 2

    def model(x):
        return layer(checkpoint(layer, x, use_reentrant=False) if has_checkpoint else layer(x))

    x, compiled = leaf(2, 3, 16, 32, device=device), torch.compile(model, fullgraph=True, mode=mode)
    with accelerated():
        for step in range(8):
            torch.compiler.cudagraph_mark_step_begin()
            results, samples = [], range(step % 2 * 2, step % 2 * 2 + 2)
            for function in (compiled, model):
                with c2dropout.keyed(Key(step), samples), no_draws(device):
                    results.append([each.clone() for each in with_gradient(function, x, seed=None)])
            torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    if mode and device == "cuda":
        manager = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
        assert 0 < len(list(manager.get_roots())) <= 2


def test_a_strict_export_has_torchs_operators():
    with accelerated(), c2dropout.keyed(KEY):
        program = torch.export.export(torch.nn.Dropout(), (torch.ones(large("cpu")),), strict=True)
    assert "aten.dropout" in program.graph_module.code and not ours_in(program)


@pytest.mark.parametrize("ratio", [np.float64(0.3), torch.tensor(0.3)])
@pytest.mark.parametrize("call", [T.dropout, lambda x, p: T.scaled_dot_product_attention(x, x, x, dropout_p=p)])
def test_a_ratio_of_another_type(ratio, call):
    x, results = leaf(2, 2, 4, 8), []
    for function in (torch.compile(lambda x: call(x, ratio) * 2, backend="aot_eager"), lambda x: call(x, ratio) * 2):
        with accelerated(), c2dropout.keyed(KEY):
            results.append(function(x))
    torch.testing.assert_close(*results)


def settings_in_effect(folder, settings, whole_frames=False, compiles_first=True):
    """Whether compiled code has our masks under each of these settings in turn, in a new process, and its errors."""
    code = f"""
import json, torch._dynamo.precompile_context, c2dropout
function, x, found = lambda x: torch.nn.functional.dropout(x) * 1, torch.ones(8192), []
compiled = {compiles_first} and torch.compile(function)
for is_on in {settings}:
    handle = is_on and c2dropout.accelerate()
    compiled = compiled or torch.compile(function)
    found.append(torch.equal(*[torch.manual_seed(1) and each(x) for each in (compiled, c2dropout.functional.dropout)]))
    is_on and handle.remove()
torch._dynamo.precompile_context.PrecompileContext.save_to_dynamo_cache()
print(json.dumps(found))"""
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TORCH_CACHING_PRECOMPILE": str(int(whole_frames))}
    (folder / "program.py").write_text(code)
    done = run_python(folder / "program.py", env=os.environ | variables, timeout=600, check=False)
    return json.loads(done.stdout or "null"), done.stderr


@pytest.mark.slow
def test_no_cache_serves_the_other_setting(tmp_path):
    for settings in ([False, True, False], [True, False, True]):
        assert settings_in_effect(tmp_path, settings)[0] == settings
    assert settings_in_effect(tmp_path, [False], whole_frames=True)[0] == [False]
    found, said = settings_in_effect(tmp_path, [True, False], whole_frames=True, compiles_first=False)
    assert found == [True, False] and "has switched it off" in said
    assert "torch.compile was called while it was on" in settings_in_effect(tmp_path, [True], whole_frames=True)[1]
    assert settings_in_effect(tmp_path, [False], whole_frames=True)[0] == [False]


def test_two_equal_calls_get_two_masks():
    compiled, x = traced(lambda x: T.dropout(x) - T.dropout(x)), torch.ones(large("cpu"))
    with accelerated():
        assert seeded(compiled, x).any() and torch.equal(seeded(compiled, x), seeded(compiled, x))
