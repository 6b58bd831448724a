"""Random nets against autograd: each is right, or is refused for an overwrite, and most are not refused."""

import collections
import os
import re

import pytest
import torch

from c2dropout import core, workspace
from tests.core.autodiff.random_nets import LEAVES, SHAPE, RandomNet
from tests.support import option_for

NETS = int(os.environ.get("C2DROPOUT_RANDOM_NETS", "80"))
REFUSAL = re.compile("overwrites|an Alias ties|which a gradient depends on")
PLAIN = ["unary", "unary", "binary", "binary", "bias", "layer", "gather", "dropout", "fused"]
FAMILIES = {
    "plain": PLAIN,
    "blocks": ["block", "block", "fused", "layer"],
    "aliases": [*PLAIN, "alias", "alias", "alias", "block"],
    "python": [*PLAIN, "alias", "python", "change", "block"],
}


def dense(gradient, shape):
    total = torch.zeros(shape)
    if isinstance(gradient, core.GradientSlice):
        return total.index_add_(0, *(workspace.fetch_tensor(part).cpu() for part in gradient))
    return total if gradient is None else workspace.fetch_tensor(gradient).cpu()


def check(seed, kinds, fuses, device):
    workspace.ResetWorkspace()
    made, generator = RandomNet(seed, kinds), torch.Generator().manual_seed(seed)
    if not made.targets:
        return "empty"
    shapes = {**LEAVES, **{f"d{name}": SHAPE for name in made.targets}}
    fed = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    fed["rows"] = torch.tensor([2, 0, 2])
    shared = {name: value.to(device, copy=True) for name, value in fed.items()}
    made.net.Proto().device_option.CopyFrom(option_for(device))
    made.net.Proto().device_option.random_seed = seed
    outcomes = core.fuse_dropout(made.net, keep=made.targets) if fuses else []
    try:
        gradients = made.net.AddGradientOperators({name: f"d{name}" for name in made.targets})
        workspace.CreateNet(made.net, input_blobs=fed)
        for _ in range(2):
            for name, value in shared.items():
                workspace.feed_tensor(name, value) if seed % 2 else workspace.FeedBlob(name, value, option_for(device))
            workspace.RunNet(made.net)
    except core.OperatorError as error:
        if not REFUSAL.search(str(error)):
            raise
        return "refused"

    values, slopes = made.expected(fed)
    found = {name: workspace.fetch_tensor(name).cpu() for name in values}
    torch.testing.assert_close(found, values, rtol=1e-3, atol=1e-3)
    found = {name: dense(gradients.get(name), shape) for name, shape in LEAVES.items()}
    torch.testing.assert_close(found, slopes, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(shared, fed, rtol=0, atol=0, check_device=False)
    return "fused" if any(outcome.action == "fused" for outcome in outcomes) else "right"


@pytest.mark.filterwarnings("ignore:.*the residual broadcasts")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_net_is_right_or_is_refused(device, family):
    counts = collections.Counter()
    for seed in range(NETS):
        try:
            written, fused = (check(seed, FAMILIES[family], fuses, device) for fuses in (False, True))
            assert fused != "refused" or written == "refused"
        except (AssertionError, core.OperatorError) as error:
            net = RandomNet(seed, FAMILIES[family]).net.Proto()
            listing = "\n".join(f"{op.type} {op.input} -> {op.output}" for op in net.op)
            raise AssertionError(f"seed {seed}:\n{listing}") from error
        counts.update([written, fused])
    assert counts["right"] + counts["fused"] > 1.3 * counts["refused"] > 0
    assert counts["fused"]
