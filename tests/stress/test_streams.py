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
