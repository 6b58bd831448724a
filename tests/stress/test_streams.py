"""Two CUDA streams with work in flight at once. The CPU runs the same steps one after another."""

import contextlib

import pytest
import torch

from c2dropout import core, functional, workspace
from tests.stress.support import dropout_net

SIZE = 2**14


def interleaved(device, step, apart):
    """Calls `step(0)` and `step(1)` in turn, on a stream each if `apart`. The first stream lags behind the host."""
    streams = [torch.cuda.Stream(), torch.cuda.Stream()] if apart and device == "cuda" else []
    if streams:
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[0]):
            torch.cuda._sleep(50_000_000)
    results = []
    for side in (0, 1) * 4:
        with torch.cuda.stream(streams[side]) if streams else contextlib.nullcontext():
            results.append(torch.stack(step(side)))
    if streams:
        torch.cuda.synchronize()
    outputs, gradients = torch.stack(results, 1).cpu()
    assert torch.equal(outputs, gradients) and outputs.unique().tolist() == [0, 2]
    assert len({each.numpy().tobytes() for each in outputs}) == len(results)
    return outputs


@pytest.mark.parametrize("save", ["bits", "key"])
@pytest.mark.parametrize("fused", [False, True])
def test_functions(device, fused, save):
    def step(_):
        x = torch.ones(SIZE, device=device, requires_grad=True)
        if fused:
            y = functional.fused_dropout(x, residual=torch.zeros_like(x), save=save)
        else:
            y = functional.dropout(x, save=save)
        return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]

    results = []
    for apart in (False, True):
        torch.manual_seed(1)
        results.append(interleaved(device, step, apart))
    assert torch.equal(*results)


def test_nets(device, engine):
    def run(apart):
        nets = []
        for side in (0, 1):
            with core.NameScope(str(side)):
                nets.append(dropout_net(device, side, engine, SIZE))

        def step(side):
            workspace.RunNet(nets[side])
            return [workspace.fetch_tensor(f"{side}/{name}") for name in ("y", "x_grad")]

        return interleaved(device, step, apart)

    assert torch.equal(run(apart=False), run(apart=True))


def zeros_in_all_free_memory():
    """Takes every block that torch's allocator could give to the current stream."""
    sizes, stream = [], torch.cuda.current_stream().cuda_stream
    for segment in torch.cuda.memory_snapshot():
        for block in segment["blocks"]:
            if segment["stream"] == stream and block["state"] == "inactive":
                extra = max(block["size"] - 2**20, 0) if segment["segment_type"] == "small" else 0
                sizes += [block["size"] - extra, extra]
    return [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in sorted(sizes, reverse=True)]


@pytest.mark.cuda
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_net_may_be_dropped_while_another_stream_has_yet_to_run_it(engine, cuda_graph):
    def last_output(delay):
        torch.cuda.empty_cache()
        net = dropout_net("cuda", 1, engine, SIZE)
        workspace.CreateNet(net, overwrite=True, cuda_graph=cuda_graph)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            workspace.RunNet(net, 3)
            torch.cuda._sleep(delay)
            workspace.RunNet(net)
        del net.Proto().op[:]
        workspace.CreateNet(net, overwrite=True)
        bystanders = zeros_in_all_free_memory()
        torch.cuda.synchronize()
        assert bystanders and not any(each.any() for each in bystanders)
        return workspace.fetch_tensor("y").cpu()

    assert torch.equal(last_output(0), last_output(1_000_000_000))
