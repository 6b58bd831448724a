"""Under accelerate(model), an activation and the dropout after it are one pass."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import c2dropout
from c2dropout.acceleration.activation import SMALLEST_ON_CPU, SMALLEST_ON_CUDA
from tests.acceleration import models
from tests.acceleration.support import KEY, accelerated, gradients
from tests.functional.support import leaf, seeded
from tests.support import run_python

assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
GATED = [nn.GELU, functools.partial(nn.GELU, "tanh"), nn.SiLU, functools.partial(nn.SiLU, inplace=True)]


def feed_forward(activation=nn.ReLU, *between, dropout=nn.Dropout, kind=nn.Sequential):
    return kind(nn.Linear(64, 64), activation(), *between, dropout(0.3), nn.Linear(64, 64))


def large(device):
    return SMALLEST_ON_CUDA if device == "cuda" else SMALLEST_ON_CPU


def rows(device):
    return leaf(large(device) // 64, 64, device=device)


def fused_in(model, x, run=None, context=contextlib.nullcontext, compare=assert_equal):
    """How many activations are taken, or else why not. Checks all that the step gives against one without the model."""
    found = []
    for served in (None, model):
        with accelerated(served) as handle:
            with context():
                y = seeded(run or model, x)
            y.square().mean().backward()
        found.append((y, gradients(model), x.grad, torch.rand(1, device=x.device)))
        x.grad = None
    compare(*found)
    report = handle.report()
    return report["taken"].get("activation") or " ".join(report["left"].get("activation", ())) or 0


@pytest.mark.parametrize("activation", [nn.ReLU, functools.partial(nn.ReLU, inplace=True)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: c2dropout.keyed(KEY, range(2, 4))])
def test_with_relu_no_number_changes(device, activation, dtype, context):
    model, x = feed_forward(activation).to(device, dtype), rows(device).detach().to(dtype).requires_grad_()
    assert fused_in(model, x, context=context) == 1


@pytest.mark.filterwarnings("ignore:the gradient of a fused dropout is being differentiated")
@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
@pytest.mark.parametrize("create_graph", [False, True])
def test_relu_still_stops_a_nan(device, context, create_graph):
    def gradient():
        y = seeded(model, x).square().sum(-1).sqrt().mean()
        with context():
            return torch.autograd.grad(y, x, create_graph=create_graph)[0]

    model, x = nn.Sequential(nn.ReLU(), nn.Dropout(0.1)), rows(device)
    x.data[::3] = 0  # Padding, at which the root has no finite slope.
    with accelerated():
        expected = gradient()
    with accelerated(model) as handle:
        assert_equal(gradient(), expected)
    assert expected.isfinite().all() and handle.report()["taken"]["activation"] == 1


@pytest.mark.parametrize("activation", GATED)
def test_the_others_are_taken_on_a_gpu(device, activation):
    taken = fused_in(feed_forward(activation).to(device), rows(device), compare=torch.testing.assert_close)
    assert taken == (device == "cuda")


def test_a_smaller_one_is_not(device):
    assert fused_in(feed_forward().to(device), leaf(large(device) // 64 - 1, 64, device=device)) == 0


@pytest.mark.parametrize("activation", ["relu", nn.ReLU()])
def test_in_torchs_layers_under_autocast(device, activation):
    model = nn.Transformer(16, 2, 1, 1, 1024, activation=activation, batch_first=True, device=device)
    x, autocast = leaf(large(device) // 1024 // 16, 16, 16, device=device), functools.partial(torch.autocast, device)
    assert fused_in(model, x, lambda x: model(x, x), autocast) == 2


@pytest.mark.parametrize("family", ["T5", "MT5", "UMT5", "LongT5", "SwitchTransformers", "Pop2Piano", "Udop"])
def test_in_t5_and_its_kin(family):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(d_model=64, d_ff=64, feed_forward_proj="relu")
    home = config.__module__.replace("configuration_", "modeling_")
    block = getattr(pytest.importorskip(home), f"{family}DenseActDense")(config)
    assert fused_in(block, rows("cpu"), lambda x: block(hidden_states=x)) == 1


def test_in_a_t5_with_lora(monkeypatch):
    monkeypatch.setattr("c2dropout.acceleration.activation.SMALLEST_ON_CPU", 1)
    model = models.built("t5", has_lora=True)
    with accelerated(model) as handle, c2dropout.keyed(KEY):
        models.loss_of(model, range(models.BATCH)).backward()
    assert handle.report()["taken"]["activation"] == 2


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU])
def test_the_report_has_the_bytes_that_backward_is_spared(device, activation):
    def saved(y):
        found, node = 0, y.grad_fn
        while node is not None:
            kept = [getattr(node, f"_saved_{name}", None) for name in ("self", "result", "result1", "other")]
            found += sum(each.nbytes for each in (*kept, *getattr(node, "saved_tensors", ())) if each is not None)
            node = node.next_functions[0][0] if node.next_functions else None
        return found

    model, x = nn.Sequential(activation(), nn.Dropout(0.3)), leaf(large(device), device=device)
    theirs = saved(model(x))
    with accelerated(model) as handle:
        ours = saved(model(x))
    assert handle.report()["bytes_not_saved"] == theirs - ours
    assert activation is nn.GELU or ours == x.numel() // 8


class Summing(nn.Sequential):
    def forward(self, x):
        results = []
        for layer in self:
            results.append(x := layer(x))
        return sum(results)


class OtherReLU(nn.ReLU):
    def forward(self, x):
        return super().forward(x - 1)


class OtherLayer(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return self.linear2(self.dropout(hidden := self.activation(self.linear1(x))) + hidden)


@pytest.mark.parametrize(
    "make",
    [
        lambda: feed_forward(nn.Tanh),
        lambda: feed_forward(OtherReLU),
        lambda: feed_forward(nn.ReLU, nn.Softplus()),
        lambda: feed_forward(dropout=nn.AlphaDropout),
        lambda: feed_forward(dropout=lambda _: nn.Dropout(0.0)),
        lambda: feed_forward(dropout=lambda _: nn.Dropout(1.0)),
        lambda: feed_forward(kind=Summing),
        lambda: feed_forward().eval(),
        lambda: OtherLayer(64, 2, 64),
    ],
)
def test_any_other_code_runs_as_it_is(make):
    assert fused_in(make(), rows("cpu")) == 0


@pytest.mark.parametrize("before", [[], [nn.Identity()], [nn.Flatten(0)]])
def test_a_write_that_can_be_seen_is_made(before):
    model, x = nn.Sequential(*before, nn.ReLU(inplace=True), nn.Dropout()), torch.randn(large("cpu"))
    with accelerated(model):
        model(x)
    assert x.min() == 0


def test_so_is_the_dropouts():
    model, x = nn.Sequential(nn.ReLU(), nn.Dropout(inplace=True)), torch.randn(large("cpu"))
    with accelerated(model) as handle:
        model(x)
    assert "in place" in " ".join(handle.report()["left"]["activation"])


def test_so_is_one_that_a_hook_can_see():
    model, seen = feed_forward(functools.partial(nn.ReLU, inplace=True)), []
    model[0].register_forward_hook(lambda _, __, y: seen.append(y))
    assert "in place" in fused_in(model, rows("cpu"))
    assert seen[1].min() == 0


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm1d(64), lambda: nn.LayerNorm(64), lambda: nn.LazyLinear(64)])
def test_one_that_nobody_can_see_is_not(make):
    model = nn.Sequential(make(), nn.ReLU(inplace=True), nn.Dropout())
    model(rows("cpu"))
    assert fused_in(model, rows("cpu")) == 1


@pytest.mark.parametrize(
    ("owner", "name"), [(nn.Dropout, "forward"), (F, "dropout"), (nn.ReLU, "forward"), (F, "relu")]
)
def test_code_that_a_program_has_put_in_torchs_place_runs(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, (lambda _, x: -x) if name == "forward" else lambda x, *_, **__: -x)
    assert "patched" in fused_in(feed_forward(), rows("cpu"))


PATCHED_FIRST = """
import functools, torch
from torch import nn
from torch.nn import functional as F
{0} = functools.wraps({0})(lambda *given, **_: -next(filter(torch.is_tensor, given)))
import c2dropout
for model in nn.Sequential(nn.ReLU(), nn.Dropout()), nn.TransformerEncoderLayer(64, 2, 64, activation={1}):
    handle = c2dropout.accelerate(model)
    model(torch.ones(1024, 64))
    print("fused" if "activation" in handle.report()["taken"] else "apart")
"""


@pytest.mark.parametrize(
    ("patched", "activation"),
    [("nn.Dropout.forward", "F.relu"), ("F.dropout", "F.relu"), ("nn.ReLU.forward", "nn.ReLU()"), ("F.relu", "F.relu")],
)
def test_even_if_that_came_before_our_import(patched, activation):
    assert run_python("-c", PATCHED_FIRST.format(patched, activation)).stdout.splitlines().count("apart") == 2


def test_layers_may_change_afterwards():
    model, x = feed_forward(), rows("cpu")
    with accelerated(model):
        model[1] = nn.Tanh()
        y = seeded(model, x)
        assert list(model) == [*model.children()]
    with accelerated():
        assert_equal(y, seeded(model, x))


@pytest.mark.parametrize("index", [1, 2])
def test_a_hook_is_called(index):
    model, calls = feed_forward(), []
    model[index].register_forward_hook(lambda *_: calls.append(index))
    assert "has a hook" in fused_in(model, rows("cpu"))
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("context", "reason"),
    [
        (BaseTorchFunctionMode, "a mode"),
        (torch.autograd.forward_ad.dual_level, "a mode"),
        (torch.autograd.graph.save_on_cpu, "takes what ReLU saves"),
    ],
)
def test_so_is_whoever_else_watches(context, reason):
    assert reason in fused_in(feed_forward(), rows("cpu"), context=context)


def test_a_layout_is_kept():
    model, x = nn.Sequential(nn.ReLU(), nn.Dropout(), nn.Linear(len(rows("cpu")), 1)), rows("cpu")
    assert "not contiguous" in fused_in(model, x, lambda x: model(x.t()))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("watched", [None, "forward", "backward"])
def test_a_checkpoint_may_be_watched_in_one_pass(device, activation, reentrant, watched):
    def context(when):
        return FlopCounterMode(display=False) if when == watched else contextlib.nullcontext()

    model, x = feed_forward(activation).to(device), rows(device)
    with accelerated(model):
        seeded(model, x).square().mean().backward()
        expected = gradients(model)
        with context("forward"):
            y = seeded(checkpoint, model, x, use_reentrant=reentrant)
        with context("backward"):
            y.square().mean().backward()
    (torch.testing.assert_close if watched else assert_equal)(gradients(model), expected)


@pytest.mark.filterwarnings("ignore:the gradient of a fused dropout is being differentiated")
def test_a_second_derivative():
    def penalty(served):
        with accelerated(served):
            (of_x,) = torch.autograd.grad(seeded(model, x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(of_x.square().sum(), model[0].weight)

    model, x = feed_forward(), rows("cpu")
    torch.testing.assert_close(penalty(model), penalty(None))


MAKERS = [feed_forward, lambda: nn.TransformerEncoderLayer(64, 2, 64)]


@pytest.mark.parametrize("make", MAKERS)
def test_only_that_model_is_served_and_only_until_it_is_undone(make):
    model, x, methods = make(), rows("cpu"), (nn.Sequential.__iter__, nn.TransformerEncoderLayer._ff_block)
    with accelerated(model) as handle:
        with accelerated(model):
            pickled = pickle.dumps(model)
        for each in (model, make(), copy.deepcopy(model), pickle.loads(pickled)):
            each(x)
    assert handle.report()["taken"]["activation"] == 1
    assert b"c2dropout" not in pickled
    assert methods == (nn.Sequential.__iter__, nn.TransformerEncoderLayer._ff_block)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning:torch")
@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize(
    "record",
    [
        lambda model, x: torch.jit.script(model).inlined_graph,
        lambda model, x: torch.jit.trace(model, x, check_trace=False).inlined_graph,
        lambda model, x: torch.export.export(model, (x,), strict=False).graph,
        lambda model, x: torch.export.export(model, (x,), strict=True).graph,
        lambda model, x: make_fx(model, pre_dispatch=True)(x).graph,
    ],
)
def test_a_recorded_program_has_torchs_operators(make, record):
    model = make()
    with accelerated(model):
        text = str(record(model, rows("cpu")))
    assert "relu" in text and "dropout" in text
    assert "c2dropout::" not in text and "ops.c2dropout" not in text


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_is_one_graph_with_the_same_masks(make):
    def backend(module, _):
        graphs.append(module)
        return module

    model, x, graphs = make(), rows("cpu"), []
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for _ in range(3):
        with accelerated(model):
            with c2dropout.keyed(KEY):
                y = compiled(x)
            with c2dropout.keyed(KEY):
                torch.testing.assert_close(y, model(x))
    assert len(graphs) == 1


class Breaking(nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x.sin()


@pytest.mark.usefixtures("fresh_compiler")
def test_the_layers_around_a_graph_break_are_still_compiled():
    def backend(module, _):
        codes.append(module.code)
        return module

    def run(x):
        try:
            return torch.compile(model, backend=backend)(x)
        finally:
            torch.compiler.reset()  # After a break in a loop, torch would compile no Sequential again.

    model, codes = nn.Sequential(Breaking(), nn.ReLU(), nn.Dropout(), nn.Linear(64, 64)), []
    assert fused_in(model, rows("cpu"), run) == 1
    assert len(codes) == 2 and codes[0] == codes[1]
