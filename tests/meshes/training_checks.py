"""What each rank checks of DDP, FSDP2 and tensor parallelism."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from c2dropout import nn
from tests.functional.support import seeded


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 24), nn.Linear(24, 6)
        self.drop = nn.Sequential(nn.FusedDropout(0.2, activation="gelu"), nn.Dropout(0.2))
        self.norm = nn.DropoutAddNorm(6, 0.2)

    def forward(self, x):
        return self.norm(self.down(self.drop(self.up(x))), x)[0]


def trained(model, ranks, device):
    """The parameters after three steps, each on the batches and with the seeds of these ranks."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)  # Only some parameters are DTensors.
    for step in range(3):
        optimizer.zero_grad()
        for rank in ranks:
            x = seeded(torch.randn, 5, 6, dtype=torch.float64, device=device, seed=10 * step + rank)
            ((model(x) - x).square().mean() / len(ranks)).backward()
        optimizer.step()
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]


def compare(wrap, device, shares_batches=False):
    model = seeded(Block).to(device, torch.float64)
    own, every = ([0], [0]) if shares_batches else ([dist.get_rank()], range(dist.get_world_size()))
    expected = trained(copy.deepcopy(model), every, device)
    torch.testing.assert_close(trained(wrap(model), own, device), expected)


def check_ddp(device):
    compare(DistributedDataParallel, device)


def check_fsdp2(device):
    def wrap(model):
        fully_shard(model.norm, mesh=mesh, reshard_after_forward=True)
        return fully_shard(model, mesh=mesh)

    mesh = init_device_mesh(device, (dist.get_world_size(),))
    compare(wrap, device)


def check_tensor_parallelism(device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
    compare(lambda model: parallelize_module(model, mesh, plan), device, shares_batches=True)


def check_sequence_parallelism(device):
    """However the residual is passed, and whether it is a DTensor or this rank's part."""
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    x, residual = seeded(torch.randn, 2, 3, 12, 6, device=device)
    own, own_residual = (each.chunk(mesh.size(), 1)[dist.get_rank()] for each in (x, residual))
    for module in (nn.DropoutAddNorm(6, 0.2, device=device), nn.FusedDropout(0.2, activation="gelu")):
        expected = tree_leaves(seeded(module, x, residual))
        parallelize_module(module, mesh, SequenceParallel())
        for part in (own_residual, distribute_tensor(residual, mesh, [Shard(1)])):
            for actual in (seeded(module, own, part), seeded(module, own, residual=part)):
                torch.testing.assert_close([each.full_tensor() for each in tree_leaves(actual)], expected)


CHECKS = [check_ddp, check_fsdp2, check_tensor_parallelism, check_sequence_parallelism]
