"""Torch's profiler has a range for each of our kernels, on every path."""

import pytest
import torch

from c2dropout import core, workspace
from c2dropout import functional as F
from tests.functional.support import FORMS, leaf

CALLS = {
    **FORMS,
    "bits": lambda x: F.dropout(x, save="bits"),
    "fused": lambda x: F.fused_dropout(x, activation="gelu", residual=x.detach() + 1),
    "norm": lambda x: F.dropout_add_norm(x, None, torch.ones_like(x[0, 0]))[0],
    "torch.func": torch.vmap(F.dropout, randomness="same"),
}


def our_ranges(work, device):
    activities = [torch.profiler.ProfilerActivity.CPU, *[torch.profiler.ProfilerActivity.CUDA] * (device == "cuda")]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        work()
    on_host = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CPU]
    return [each for each in on_host if each.name.startswith("c2dropout_")]


@pytest.mark.parametrize("name", CALLS)
def test_every_call_of_every_form(device, name):
    x = leaf(4, 6, 8, device=device)
    counts = [len(our_ranges(lambda: CALLS[name](x), device)) for _ in range(5)]  # Later calls take a shorter path.
    assert min(counts) == max(counts) > 0


def test_a_nets_dropout(device):
    workspace.feed_tensor("x", torch.ones(100, device=device))
    operator = core.CreateOperator("Dropout", "x", ["y", "mask"], is_test=0)
    assert len(our_ranges(lambda: workspace.RunOperatorOnce(operator), device)) == 1


@pytest.mark.cuda
def test_a_gpu_kernel_is_credited_to_its_range():
    x = torch.ones(1000, device="cuda")
    (found,) = our_ranges(lambda: F.dropout(x), "cuda")
    assert [kernel.name.startswith("c2dropout_") for kernel in found.kernels] == [True]
