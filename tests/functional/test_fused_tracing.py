"""The fused forms when compiled, scripted, exported or captured, and how many kernels they launch."""

import functools
import io

import pytest
import torch

from c2dropout import Key, core, nn, workspace
from c2dropout import functional as F
from tests.functional.support import TRACER_WARNINGS, captured, ours_in, seeded, traced
from tests.functional.test_fused import normal, results
from tests.support import assert_rate, kernel_names, option_for

pytestmark = [pytest.mark.filterwarnings(*TRACER_WARNINGS), pytest.mark.usefixtures("fresh_compiler")]
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-4)


class Block(torch.nn.Module):
    def __init__(self, device, p=0.3):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.linspace(-1, 1, 24, device=device))
        self.gated, self.in_place = nn.FusedDropout(p, activation="gelu"), nn.FusedDropout(p, True, activation="relu")
        self.norm = nn.DropoutAddNorm(24, p, device=device)

    def forward(self, x):
        return self.norm(self.in_place(self.gated(x, x, self.bias) * 2), x)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_for_every_shape(device, backend, training):
    block = Block(device).train(training)
    compiled = traced(block, backend=backend, dynamic=True)
    for rows in (5, 400):
        x = normal(rows, 3, 24, device=device)
        found = [results(lambda x, *_, run=run: run(x), x, *block.parameters()) for run in (compiled, block)]
        assert_close(*found)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_a_schedule_of_100_ratios_compiles_once(device):
    def step(x, p, weight):
        y = F.fused_dropout(x, p)
        return y, F.dropout_add_norm(x, None, weight, p=p)[1]

    x = torch.ones(100, 200, device=device, requires_grad=True)
    compiled = traced(step, backend="inductor")
    for n in range(100):
        for y in compiled(x, torch.tensor(n / 100, dtype=torch.float64, device=device), x[0].detach()):
            assert_rate(y.detach().cpu() == 0, n / 100)
            assert torch.equal(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], y)


def test_equal_calls_are_not_merged(device):
    x = torch.ones(20, 50, device=device)
    assert not torch.equal(*traced(lambda x: [F.fused_dropout(x, residual=x) for _ in range(2)])(x))
    assert not torch.equal(*traced(lambda x: [F.dropout_add_norm(x, x, x[0])[1] for _ in range(2)])(x))


def test_a_compiled_checkpoint(device):
    def block(x):
        y = F.fused_dropout(F.fused_dropout(x, activation="relu"), residual=x)
        return F.dropout_add_norm(y, x, x[0].detach())[1].square() / 2

    x = torch.ones(90, 24, device=device, requires_grad=True)
    y = traced(lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False))(x)
    assert len(y.unique()) == 3
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def through_operators(x: torch.Tensor, weight: torch.Tensor, p: float, scheduled: torch.Tensor, training: bool):
    y = torch.ops.c2dropout.fused_dropout(x, p, training, weight, "silu", x)
    y = torch.ops.c2dropout.fused_dropout(y, scheduled, training, residual=x)
    y, total = torch.ops.c2dropout.dropout_add_norm(y, x, weight, None, p, training, "rms")
    return torch.ops.c2dropout.dropout_add_norm(y, total, weight, weight, scheduled, training)


def through_functions(x: torch.Tensor, weight: torch.Tensor, p: float, scheduled: torch.Tensor, training: bool):
    y = F.fused_dropout(x, p, training, bias=weight, activation="silu", residual=x)
    y = F.fused_dropout(y, scheduled, training, residual=x)
    y, total = F.dropout_add_norm(y, x, weight, None, p, training, norm="rms")
    return F.dropout_add_norm(y, total, weight, weight, scheduled, training)


@pytest.mark.parametrize("function", [through_operators, through_functions])
def test_torchscript_takes_the_mode_and_the_ratio_at_run_time(device, function):
    scripted, operands = torch.jit.script(function), (normal(9, 24, device=device), normal(24, device=device))
    for p, training in [(0.1, True), (0.6, True), (0.6, False), (0.0, True), (0.2, True)]:
        given = dict(p=p, scheduled=torch.tensor(p / 2, device=device), training=training)
        assert_close(*(results(functools.partial(each, **given), *operands) for each in (scripted, through_functions)))


@pytest.mark.parametrize("p", [0.3, torch.tensor(0.3)], ids=["number", "tensor"])
def test_scripted_modules(device, p):
    block, x = Block(device, p), normal(9, 24, device=device)
    torch.jit.save(torch.jit.script(block), file := io.BytesIO())
    scripted = torch.jit.load(io.BytesIO(file.getvalue()))
    for training in (True, False):
        assert_close(results(scripted.train(training), x), results(block.train(training), x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_keys(device, strict):
    class Keyed(nn.Module):
        def forward(self, x):
            y = F.fused_dropout(x, 0.2, bias=x[0], activation="gelu", key=Key(1))
            return F.dropout_add_norm(y, x, x[1], p=0.2, key=Key(2))

    shapes = ({0: torch.export.Dim("batch", min=3)},)
    program = torch.export.export(Keyed(), (torch.ones(4, 24, device=device),), dynamic_shapes=shapes, strict=strict)
    assert len(ours_in(program)) == 2
    x = normal(9, 24, device=device)
    assert_close(results(program.module(), x), results(Keyed(), x))


def test_a_scripted_module_refuses_to_overwrite_what_gelu_needs():
    with pytest.raises(torch.jit.Error, match="cannot work in place"):
        torch.jit.script(nn.FusedDropout(inplace=True, activation="gelu"))(normal(4) * 1)


def test_any_operand_may_be_the_one_that_is_traced():
    def block(residual):
        return F.dropout_add_norm(x, F.fused_dropout(x, residual=residual), x[0])

    x = torch.randn(9, 24)
    assert_close(seeded(torch.fx.symbolic_trace(block), x), seeded(block, x))


def test_symbolic_tracing_and_meta_tensors():
    block, x = Block("cpu"), normal(9, 24)
    assert_close(results(torch.fx.symbolic_trace(block), x), results(block, x))
    on_meta = Block("meta")(x := normal(9, 24, device="meta"))
    assert [each.shape for each in (*on_meta, *torch.autograd.grad(on_meta[0], x, x))] == [(9, 24)] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("activation", "save_bits"), [("relu", True), ("gelu", False), (None, False)])
def test_opcheck(device, dtype, activation, save_bits):
    x, residual, bias = normal(6, 8, device=device, dtype=dtype), normal(6, 8, device=device), normal(8, device=device)
    operators, source = torch.ops.c2dropout, (0.3, None, [5, 8], None)
    torch.library.opcheck(operators.fused_forward, forward := (x, bias, residual, activation, save_bits, *source))
    torch.library.opcheck(operators.norm_forward, normed := (x, residual, bias, bias, "layer", 1e-5, *source))
    with torch.no_grad():
        (y, saved), (_, total, statistics, key) = operators.fused_forward(*forward), operators.norm_forward(*normed)
    x, bias = x.detach(), bias.detach()
    torch.library.opcheck(operators.fused_backward, (y, saved, x, bias, activation, 0.3, None, dtype, 8))
    torch.library.opcheck(operators.norm_backward, (y, y, total, statistics, key, bias, "layer", 0.3, None, dtype))


def dropout_add(x: torch.Tensor, residual: torch.Tensor, p: float, training: bool):
    return F.fused_dropout(x, p, training, residual=residual)


def as_a_net(x, residual, p, training):
    if "one_kernel" not in workspace.Nets():
        net = core.Net("one_kernel")
        net.Proto().name = "one_kernel"
        with core.DeviceScope(option_for("cuda")):
            net.Add([net.Dropout(["x", "p", "is_test"], ["dropped", "mask"])[0], "residual"], "y")
        core.fuse_dropout(net)
        workspace.CreateNet(net, input_blobs=["x", "residual", "p", "is_test"])
    for name, value in dict(x=x, residual=residual, p=torch.tensor(p), is_test=torch.tensor(not training)).items():
        workspace.feed_tensor(name, value.detach())
    workspace.RunNet("one_kernel")


@pytest.mark.cuda
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("way", ["eager", "compiled", "scripted", "net"])
def test_dropout_and_add_are_one_kernel_whatever_the_flag(way, grad):
    makers = {"compiled": functools.partial(traced, backend="inductor"), "scripted": torch.jit.script}
    run = as_a_net if way == "net" else makers.get(way, lambda function: function)(dropout_add)
    x, residual = (torch.randn(64, 512, device="cuda", requires_grad=grad) for _ in range(2))
    for training in (True, False, True):
        for _ in range(3):
            run(x, residual, 0.1, training)
        (name,) = kernel_names(functools.partial(run, x, residual, 0.1, training))
        # In eval mode, some versions of the compiler are left to make the kernel.
        assert name == "c2dropout_float_fused_forward" or (way, training) == ("compiled", False)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_graph_follows_a_schedule(compiled):
    def forward(x, p):
        return F.fused_dropout(x, p, save="key"), F.dropout_add_norm(x, None, x[0].detach(), p=p)[1]

    def step():
        x = torch.ones(100, 200, device="cuda", requires_grad=True)
        ys = run(x, p)
        return *ys, torch.autograd.grad(ys, x, [torch.ones_like(x)] * 2)[0]

    p = torch.tensor(0.5, device="cuda")
    run = traced(forward, backend="inductor", mode="reduce-overhead") if compiled else forward
    replay = (
        (lambda: torch.compiler.cudagraph_mark_step_begin() or [y.detach().clone() for y in step()])
        if compiled
        else captured(step)
    )
    for value in (0.5, 0.5, 0.5, 0.25, 0.0, 0.75):
        p.fill_(value)
        first, second, gradient = replay()
        assert_rate(first.cpu() == 0, value)
        assert_rate(second.cpu() == 0, value)
        assert torch.equal(first + second, gradient)
    assert torch.equal(seeded(replay)[0], seeded(replay)[0])
    assert not torch.equal(replay()[0], replay()[0])
    p.fill_(1.5)
    assert replay()[0].isnan().all()


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_ratio_on_the_gpu_is_waited_for_once_after_each_change(compiled):
    def forward(x, p):
        return F.dropout_add_norm(F.fused_dropout(x, p), x, x[0], p=p)[0]

    def step(sync_debug_mode):
        torch.cuda.set_sync_debug_mode(sync_debug_mode)
        try:
            torch.autograd.grad(run(x, p), x, x)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    x, p, run = normal(9, 24, device="cuda"), torch.tensor(0.5, device="cuda"), traced(forward) if compiled else forward
    step("default")
    step("error")
    p.fill_(0.25)
    with pytest.raises(RuntimeError, match="synchronizing"):
        step("error")


@pytest.mark.cuda
def test_a_ratio_on_the_cpu_cannot_be_captured():
    def work():
        if torch.cuda.is_current_stream_capturing():
            with pytest.raises(RuntimeError, match="never see it change"):
                F.fused_dropout(x, torch.tensor(0.5))
        return [x + 1]

    x = torch.ones(8, device="cuda")
    captured(work)
