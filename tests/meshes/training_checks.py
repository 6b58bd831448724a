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

import c2dropout
from c2dropout import functional as F
from c2dropout import nn
from tests.acceleration import models
from tests.acceleration.support import KEY, accelerated, gradients
from tests.functional.support import no_draws, seeded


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


def compare_with_one_batch(wrap, name, device, **options):
    """The ranks' parts are uneven if there are four, and their generators differ."""

    def whole_gradients(model, run, samples, weight):
        with accelerated(model):
            with c2dropout.keyed(KEY, samples):
                loss = models.loss_of(run, samples, device) * weight
            loss.backward()
        found = gradients(model).values()
        return [each.full_tensor() if isinstance(each, DTensor) else each for each in found]

    rank, ranks = dist.get_rank(), dist.get_world_size()
    alone, shared = (models.built(name, device, **options) for _ in range(2))
    expected = whole_gradients(alone, alone, range(models.BATCH), 1)
    own = range(models.BATCH * rank // ranks, models.BATCH * (rank + 1) // ranks)
    found = seeded(whole_gradients, shared, wrap(shared), own, ranks, seed=rank)
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-5)


def check_keyed_ddp(device):
    compare_with_one_batch(DistributedDataParallel, "bert", device)
    compare_with_one_batch(DistributedDataParallel, "gpt2", device, has_lora=True, reentrant=False)


def check_keyed_fsdp2(device):
    def wrap(model):
        for each in model.modules():
            if type(each).__name__ in ("LlamaDecoderLayer", "T5Block"):
                fully_shard(each, mesh=mesh, reshard_after_forward=True)
        return fully_shard(model, mesh=mesh)

    mesh = init_device_mesh(device, (dist.get_world_size(),))
    compare_with_one_batch(wrap, "llama", device, has_lora=True)
    compare_with_one_batch(wrap, "t5", device, reentrant=False)


def check_keyed_dtensors(device):
    def layer(x):
        x = F.dropout_add_norm(torch.nn.functional.dropout(x, 0.2), x, weight if x is whole else spread, p=0.2)[0]
        return F.fused_dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.2), 0.2, activation="gelu")

    mesh = init_device_mesh(device, (dist.get_world_size(),))
    whole, weight = seeded(torch.randn, 4, 5, 6, 8, device=device), torch.ones(8, device=device)
    spread = distribute_tensor(weight, mesh)
    with accelerated(), no_draws(device):
        with c2dropout.keyed(KEY):
            expected = layer(whole)[1:]
        for axis, run in [(0, layer), (1, layer), (1, torch.compile(layer, backend="aot_eager", fullgraph=True))]:
            with c2dropout.keyed(KEY, range(1, 4)):
                found = run(distribute_tensor(whole[1:], mesh, [Shard(axis)]))
            torch.testing.assert_close(found.full_tensor(), expected, rtol=1e-3, atol=1e-3)


CHECKS = [check_ddp, check_fsdp2, check_tensor_parallelism, check_sequence_parallelism]
CHECKS += [check_keyed_ddp, check_keyed_fsdp2, check_keyed_dtensors]
