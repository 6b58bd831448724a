"""torch.compile, export, TorchScript, torch.fx, and tensors without data."""

import functools
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint

from c2dropout import Key, nn
from c2dropout import functional as F
from tests.functional.support import (
    FORMS,
    SAVES,
    TRACER_WARNINGS,
    leaf,
    no_draws,
    ours_in,
    saved_bytes,
    traced,
    with_gradient,
)
from tests.support import assert_independent

pytestmark = [pytest.mark.filterwarnings(*TRACER_WARNINGS), pytest.mark.usefixtures("fresh_compiler")]
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("form", FORMS)
def test_one_graph_serves_every_shape_and_draws_the_eager_mask(device, form, save):
    counter, drop = CompileCounterWithBackend("aot_eager"), functools.partial(FORMS[form], save=save)
    compiled = traced(drop, backend=counter, dynamic=True)
    for shape in [(4, 5, 6), (30, 21, 40)]:
        x = leaf(*shape, device=device)
        assert_equal(with_gradient(compiled, x), with_gradient(drop, x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor(device, dynamic):
    def chain(x):
        for drop in FORMS.values():
            x = drop(x.sin())
        return F.dropout2d(x.contiguous(memory_format=torch.channels_last), save="key") * 2

    x = leaf(4, 16, 6, 7, device=device)
    compiled = traced(chain, backend="inductor", dynamic=dynamic)
    torch.testing.assert_close(with_gradient(compiled, x), with_gradient(chain, x))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("grad", [False, True])
def test_equal_calls_are_not_merged(device, backend, grad):
    x = torch.ones(20_000, device=device, requires_grad=grad)
    first, second = traced(lambda x: (F.dropout(x, 0.3) * 2, F.dropout(x, 0.3) * 2), backend=backend)(x)
    assert_independent(first.cpu() == 0, second.cpu() == 0, 0.3)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("save", "size"), [("auto", 1000), ("key", 16)])
def test_compiled_code_saves_as_little(device, save, size, inplace):
    compiled = traced(lambda x: F.dropout(x + 1, inplace=inplace, save=save))
    x = leaf(8000, device=device)
    compiled(x)
    with saved_bytes() as sizes:
        compiled(x)
    assert sizes == [size]


def test_a_new_key_at_each_step_does_not_compile_again(device):
    def step(x, key, n):
        return (
            F.dropout(x, key=key.fold_in(n).fold_in(3)),
            F.keep_mask(x.shape, 0.5, key, device=x.device),
            key.fold_in(n),
        )

    counter, x = CompileCounterWithBackend("aot_eager"), leaf(100, device=device)
    compiled = traced(step, backend=counter)
    for n in range(2, 14):
        *tensors, key = compiled(x, Key(n).fold_in(n), n)
        *expected, expected_key = step(x, Key(n).fold_in(n), n)
        assert_equal(tensors, expected)
        assert key == expected_key
        assert_equal(F.dropout(x, key=key), F.dropout(x, key=expected_key))
    assert counter.frame_count <= 2


def test_a_key_made_in_compiled_code(device):
    x = leaf(100, device=device)
    compiled = traced(lambda x, seed: F.dropout(x, key=Key(seed, 8)))
    for seed in (*range(12), 2**63 - 1):
        assert_equal(compiled(x, seed), F.dropout(x, key=Key(seed, 8)))


def test_a_generator_breaks_the_graph_and_works(device):
    def drop(x):
        return F.dropout(x.sin(), generator=own).cos()

    x, own = leaf(100, device=device), torch.Generator(device).manual_seed(2)
    actual = with_gradient(torch.compile(drop, backend="aot_eager"), x)
    own.manual_seed(2)
    assert_equal(actual, with_gradient(drop, x))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("save", SAVES[1:])
def test_a_compiled_checkpoint_uses_one_mask(device, backend, save):
    def block(x):
        return F.dropout(x, save=save).square() / 2

    x = torch.ones(5000, device=device, requires_grad=True)
    compiled = traced(lambda x: checkpoint.checkpoint(block, x, use_reentrant=False), backend=backend)
    ys = [compiled(x) for _ in range(2)]
    for y in ys:
        assert_equal(torch.autograd.grad(y.sum(), x)[0], 2 * y)
    assert not torch.equal(*ys)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_compiled_code(device, reentrant):
    x = torch.ones(5000, device=device, requires_grad=True)
    y = checkpoint.checkpoint(traced(lambda x: F.dropout(x).square() / 2), x, use_reentrant=reentrant)
    y.sum().backward()
    assert_equal(x.grad, 2 * y)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_compiled_transforms(device, randomness):
    def loss(weights, x):
        y = F.dropout(weights) * x
        return y.sum(), y

    per_sample = torch.func.vmap(torch.func.grad(loss, has_aux=True), (None, 0), randomness=randomness)
    ones = torch.ones(2, 200, device=device)
    gradients, ys = traced(per_sample)(ones[0], ones)
    assert_equal(gradients, ys)
    assert torch.equal(*ys) == (randomness == "same")
    assert_equal(*traced(lambda x: torch.func.jvp(F.dropout, (x,), (x,)))(ones))


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.filterwarnings("ignore:Dynamo detected a call.*inspect.py")  # Its own call, on Python 3.14.
def test_compiled_autograd(device, save):
    x = torch.ones(500, device=device, requires_grad=True)
    y = F.dropout(x, save=save)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda y: y.sum().backward(), backend="aot_eager")(y)
    assert_equal(x.grad, y)


@pytest.mark.parametrize("save_bits", [False, True])
@pytest.mark.parametrize(("axes", "alpha", "transposed"), [([], False, False), ([-1], True, True)])
def test_opcheck(device, save_bits, axes, alpha, transposed):
    x, operators = leaf(6, 9, device=device), torch.ops.c2dropout
    x = x.detach().t().requires_grad_() if transposed else x
    torch.library.opcheck(operators.dropout_forward, (x, 0.3, axes, alpha, save_bits, [5, 8], None))
    fresh = x, 0.3, axes, alpha, save_bits, [], x.new_empty(0).detach()
    torch.library.opcheck(operators.dropout_forward, fresh, test_utils=["test_schema", "test_faketensor"])
    torch.library.opcheck(operators.dropout_backward, (x, operators.dropout_forward(*fresh)[1], 0.3, axes, alpha))


def every_module(**options):
    kinds = nn.Dropout, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout, nn.DropPath
    layers = [kind(0.2, **options) for kind in kinds]
    layers += [nn.Dropout(0.2, True, axes=(0, -1), **options), nn.Flatten(2), nn.Dropout1d(0.2, **options)]
    return nn.Sequential(nn.Tanh(), *layers)


class Keyed(nn.Module):
    def forward(self, x):
        x = F.dropout2d(F.dropout(x.tanh(), 0.2, key=Key(1)), 0.2, key=Key(2).fold_in(3))
        return F.dropout(F.alpha_dropout(x, 0.2, True, key=Key(4)), 0.2, inplace=True, axes=(0, -1), key=Key(5))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_keys(device, strict):
    x, shapes = leaf(8, 9, 4, 5, device=device), ({0: torch.export.Dim("batch", min=2)},)
    export = functools.partial(torch.export.export, args=(x.detach(),), dynamic_shapes=shapes, strict=strict)
    torch.export.save(export(keyed := Keyed()), file := io.BytesIO())
    program, x = torch.export.load(io.BytesIO(file.getvalue())), leaf(5, 9, 4, 5, device=device)
    assert len(ours_in(program)) == 4
    assert_equal(with_gradient(program.module(), x), with_gradient(keyed, x))
    assert_equal(program.run_decompositions().module()(x), keyed(x))


def test_torchscript(device):
    torch.jit.save(torch.jit.script(every_module()), file := io.BytesIO())
    scripted, x = torch.jit.load(io.BytesIO(file.getvalue())), leaf(8, 9, 4, 5, device=device)
    for seed in range(4):  # The optimizer sets in after the first runs.
        torch.testing.assert_close(with_gradient(scripted, x, seed), with_gradient(every_module(), x, seed))
    with no_draws(device):
        torch.testing.assert_close(scripted.eval()(x), x.tanh().flatten(2))


class Repeats(torch.nn.Module):
    """Pairs of calls that an optimizer could merge, or work out in advance."""

    def __init__(self, layer, device):
        super().__init__()
        self.layer, self.weights = layer, torch.nn.Parameter(torch.ones(100, device=device))

    def forward(self, x):
        return torch.stack([self.layer(x), self.layer(x), self.layer(self.weights), self.layer(self.weights)])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("script", [False, True])
@pytest.mark.parametrize("layer", [nn.Dropout(always=True), nn.FusedDropout(activation="relu", always=True)], ids=repr)
def test_torchscript_neither_merges_nor_freezes_a_draw(device, layer, script, freeze):
    model, x = Repeats(layer, device).eval(), torch.ones(100, device=device)
    model = torch.jit.script(model) if script else torch.jit.trace(model, x, check_trace=False)
    model = torch.jit.freeze(model) if freeze else model
    assert len(torch.cat([model(x) for _ in range(4)]).detach().unique(dim=0)) == 16


def test_a_scripted_function_checks_its_ratio():
    @torch.jit.script
    def drop(x: torch.Tensor, p: float):
        return F.dropout(x, p, False)

    with pytest.raises(torch.jit.Error, match="between 0 and 1"):
        drop(torch.ones(1), 2.0)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: make_fx(model)(x),
        lambda model, x: make_fx(model, tracing_mode="symbolic")(x),
        lambda model, x: make_fx(model, pre_dispatch=True)(x),
    ],
    ids=["fx", "make_fx", "symbolic", "pre-dispatch"],
)
def test_a_trace_draws_anew(device, trace):
    x = leaf(8, 9, 4, 5, device=device)
    recorded = trace(every_module(), x.detach())
    torch.testing.assert_close(with_gradient(recorded, x, 5), with_gradient(every_module(), x, 5))


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("form", FORMS)
def test_meta_and_fake_tensors(form, save):
    def layouts(device):
        x = torch.ones(4, 5, 6, dtype=torch.bfloat16, device=device, requires_grad=True)
        y = FORMS[form](x, save=save)
        return [(each.shape, each.stride(), each.dtype) for each in (y, *torch.autograd.grad(y, x, y))]

    expected = layouts("cpu")
    with no_draws("cpu"):
        assert layouts("meta") == expected
        with FakeTensorMode():
            assert layouts("cpu") == expected
