"""What each rank checks of DTensors. Every function compares with the same work on one device."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.checkpoint import checkpoint

import c2dropout
from c2dropout import Key, nn
from c2dropout import functional as F
from tests.functional.support import generator_state, seeded, traced

SHAPE = (5, 2, 12)  # On four ranks, the first two axes both leave empty shards.
FORMS = {
    "bits": lambda x, *_: F.dropout(x, 0.3, save="bits"),
    "key": lambda x, *_: F.dropout(x, 0.3, key=Key(7), save="key"),
    "in place": lambda x, *_: F.dropout(x * 1, 0.3, inplace=True),
    "transposed": lambda x, *_: F.dropout(x.transpose(0, 2), 0.3).transpose(0, 2).contiguous(),
    "fused": lambda x, other, row: F.fused_dropout(x, 0.3, bias=row, activation="gelu", residual=other),
    "scheduled": lambda x, _, row: F.fused_dropout(x, torch.tensor(0.3), bias=row, activation="relu"),
    "norm": lambda x, other, row: torch.mul(*F.dropout_add_norm(x, other, row, row, 0.3)),
    "modules": lambda x, other, _: nn.FusedDropout()(nn.Dropout1d()(x), nn.DropPath()(nn.AlphaDropout()(other))),
}


@functools.cache  # torch.compile confuses two equal meshes.
def meshes(device):
    count = dist.get_world_size()
    return [init_device_mesh(device, shape) for shape in [(count,), *([(2, 2)] if count == 4 else [])]]


def placements(mesh):
    return itertools.product([Shard(0), Shard(1), Shard(2), Replicate()], repeat=mesh.ndim)


def spread(tensor, mesh, placement):
    return distribute_tensor(tensor.detach(), mesh, placement, src_data_rank=None)


def operands(device):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=random, dtype=torch.float64).to(device) for shape in (SHAPE, SHAPE, (12,))]


def recomputed(function):
    return lambda *tensors: checkpoint(function, *tensors, use_reentrant=False)


def outcome(function, tensors, seed=1):
    y = seeded(function, *[each.requires_grad_() for each in tensors], seed=seed)
    state = generator_state(y.device.type)
    gradients = torch.autograd.grad(y, tensors, y.detach(), allow_unused=True)
    found = [each for each in (y, *gradients) if each is not None]
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in found], state


def compare(function, mesh, placement, reference=None):
    """The other operands are placed otherwise, and must be brought into line."""
    x, other, row = whole = operands(mesh.device_type)
    replicas = [Replicate()] * mesh.ndim
    parts = [spread(x, mesh, placement), spread(other, mesh, placement[::-1]), spread(row, mesh, replicas)]
    expected, actual = outcome(reference or function, whole), outcome(function, parts)
    torch.testing.assert_close(actual, expected, msg=lambda text: f"{placement}: {text}")


def check_every_placement(device):
    for mesh in meshes(device):
        for placement, function in itertools.product(placements(mesh), FORMS.values()):
            compare(function, mesh, placement)


def check_that_a_key_keeps_the_placements_without_a_collective(device):
    for mesh in meshes(device):
        x = operands(device)[0]
        for placement in placements(mesh):
            part = spread(x, mesh, placement).requires_grad_()
            with CommDebugMode() as traffic, mock.patch.object(dist, "broadcast", side_effect=AssertionError):
                y = F.fused_dropout(F.dropout(part, key=Key(1)), residual=part, key=Key(2))
                (gradient,) = torch.autograd.grad(y, part, part.detach())
            assert (y.placements, gradient.placements, traffic.get_total_counts()) == (placement, placement, 0)


def check_that_ranks_agree_on_the_layout(device):
    """Even those whose part is so small that any layout describes it."""
    x, _, row = operands(device)
    mesh = meshes(device)[0]
    part, row = spread(x, mesh, [Shard(0)]).transpose(0, 1), spread(row, mesh, [Replicate()])
    for y in (F.dropout(part, key=Key(1)), F.fused_dropout(part, bias=row, key=Key(1))):
        assert y.stride() == part.stride()
        assert y.to_local().transpose(0, 1).is_contiguous()
    for y in (F.dropout_add_norm(part, None, row, key=Key(1))[0], F.fused_dropout(part, torch.tensor(0.5), key=Key(1))):
        assert y.is_contiguous()
        assert y.to_local().is_contiguous()
    for each in (part.detach().requires_grad_(), part.contiguous().detach().requires_grad_()):
        (gradient,) = torch.autograd.grad(F.dropout(each, key=Key(1)), each, part)
        assert gradient.stride() == each.stride()
        assert torch.equal(gradient.full_tensor(), F.dropout(x.transpose(0, 1), key=Key(1)))


def check_that_overwriting_what_was_saved_is_noticed(device):
    for form, index in [("norm", 0), ("norm", 1), ("gelu", 0), ("gelu", 1)]:
        x, _, row = (spread(each, meshes(device)[0], [Replicate()]).requires_grad_() * 1 for each in operands(device))
        if form == "norm":
            y, x = F.dropout_add_norm(x, None, row, key=Key(1))
        else:
            y = F.fused_dropout(x, bias=row, activation=form, key=Key(1))
        y.add_(1).sum().backward(retain_graph=True)
        (x, row)[index].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def check_second_derivatives(device):
    def penalised(function, x, *others):
        y = function(x, *others)
        return y + torch.autograd.grad(y, x, y, create_graph=True)[0].square()

    for name in ("bits", "fused", "norm"):
        compare(functools.partial(penalised, FORMS[name]), meshes(device)[0], (Shard(0),))


def check_that_partial_sums_are_reduced_first(device):
    mesh, (x, other, row) = meshes(device)[0], operands(device)
    part = DTensor.from_local(x * (1 + dist.get_rank()), mesh, [Partial()])
    for function in FORMS.values():
        expected = seeded(function, x * sum(range(mesh.size() + 1)), other, row)
        actual = seeded(function, part, *(spread(each, mesh, [Replicate()]) for each in (other, row)))
        torch.testing.assert_close(actual.full_tensor(), expected)


def check_results_of_collectives_that_are_still_in_flight(device):
    mesh, whole = meshes(device)[0], operands(device)

    def gathered(tensor):
        result = spread(tensor, mesh, [Shard(0)]).redistribute(mesh, [Replicate()], async_op=True)
        dist.barrier()  # The result is still in flight. Several gathers at once make gloo corrupt the heap.
        return result

    for function, place in itertools.product(FORMS.values(), [gathered, lambda each: gathered(each).to_local()]):
        torch.testing.assert_close(outcome(function, [*map(place, whole)]), outcome(function, whole))
    large, handle = torch.ones(2**11, 2**11, device=device), c2dropout.accelerate()
    actual = seeded(torch.nn.functional.dropout, gathered(large).to_local())
    handle.remove()
    assert torch.equal(actual, seeded(F.dropout, large))


def check_checkpoints(device):
    for name, reentrant in itertools.product(["bits", "fused", "norm"], [False, True]):
        mesh, gradients = meshes(device)[-1], []
        for place in (lambda each: each, lambda each, mesh=mesh: spread(each, mesh, [Shard(0)] * mesh.ndim)):
            tensors = [place(each).requires_grad_() for each in operands(device)]
            y = seeded(checkpoint, FORMS[name], *tensors, use_reentrant=reentrant)
            y.backward(y.detach())
            gradients.append(tensors[0].grad)
        torch.testing.assert_close(gradients[1].full_tensor(), gradients[0])


def check_accelerate(device):
    def theirs(x, *_):
        return torch.nn.functional.dropout1d(torch.nn.Dropout(0.3, inplace=True)(torch.nn.Dropout(0.2)(x)))

    def ours(x, *_):
        return F.dropout1d(F.dropout(F.dropout(x, 0.2), 0.3))

    handle = c2dropout.accelerate()
    for mesh in meshes(device):
        for placement in placements(mesh):
            compare(theirs, mesh, placement, ours)
        with torch.inference_mode():
            x = operands(device)[0]
            assert torch.equal(seeded(theirs, spread(x, mesh, [Shard(0)] * mesh.ndim)).full_tensor(), seeded(ours, x))
    handle.remove()


def check_compiled(device):
    mesh = meshes(device)[-1]
    for name in ("bits", "fused", "norm"):
        compare(traced(FORMS[name]), mesh, (Shard(0), Shard(1))[: mesh.ndim], FORMS[name])


def check_that_all_ranks_take_the_first_ones_key(device):
    """Whatever else they have drawn. Each one's generator moves as it would on one device."""
    x, other, row = whole = operands(device)
    for mesh, placement in ((mesh, [each] * mesh.ndim) for mesh in meshes(device) for each in (Shard(0), Replicate())):
        parts = [
            spread(x, mesh, placement),
            spread(other, mesh, placement),
            spread(row, mesh, [Replicate()] * mesh.ndim),
        ]
        for name, wrap in itertools.product(("bits", "fused", "norm"), (lambda form: form, recomputed, traced)):
            function = wrap(FORMS[name])
            expected, _ = outcome(FORMS[name], whole, seed=0)
            _, state = outcome(FORMS[name], whole, seed=dist.get_rank())
            torch.testing.assert_close(outcome(function, parts, seed=dist.get_rank()), (expected, state))
        own, first = (torch.Generator().manual_seed(seed) for seed in (dist.get_rank(), 0))
        y = F.dropout(parts[0], generator=own)
        assert torch.equal(y.to_local(), spread(F.dropout(x, generator=first), mesh, placement).to_local())
        torch.compiler.reset()


def check_a_mesh_of_some_ranks(device):
    mesh, (x, _, _) = DeviceMesh(device, list(range(dist.get_world_size()))[:2]), operands(device)
    y = seeded(F.dropout, spread(x, mesh, [Shard(2)]))
    if dist.get_rank() < 2:
        assert torch.equal(y.full_tensor(), seeded(F.dropout, x))
    else:
        assert not y.to_local().numel()
    whole, row = (x, x, x[0, 0]), spread(x[0, 0], mesh, [Replicate()])
    for name in ("bits", "fused", "norm"):
        states = []
        for tensors in (whole, (spread(x, mesh, [Shard(0)]),) * 2 + (row,)):
            seeded(FORMS[name], *tensors)
            states.append(generator_state(device))
        assert torch.equal(*states), "ranks outside the mesh stay in step too"


def check_bad_input(device):
    mesh, (x, _, row) = meshes(device)[0], operands(device)
    part = spread(x, mesh, [Shard(2)])
    with pytest.raises(ValueError, match="takes no shard="):
        F.dropout(part, shard=(SHAPE, (0, 0, 0)))
    for role, tensors in {"residual": (part, x), "input": (x, part)}.items():
        with pytest.raises(TypeError, match=f"must all be DTensors on one mesh.*the {role} is not"):
            F.fused_dropout(tensors[0], residual=tensors[1], key=Key(1))
    with pytest.warns(c2dropout.PerformanceWarning, match="no kernel for a torch.int64 DTensor"):
        assert not F.dropout(part.long(), 1.0).full_tensor().any()
    with pytest.warns(c2dropout.PerformanceWarning, match=r"parts of Shard\(dim=2\) here, so it gathers them"):
        F.dropout_add_norm(part, None, spread(row, mesh, [Replicate()]), key=Key(1))


CHECKS = [
    check_that_all_ranks_take_the_first_ones_key,
    check_every_placement,
    check_that_a_key_keeps_the_placements_without_a_collective,
    check_that_ranks_agree_on_the_layout,
    check_that_partial_sums_are_reduced_first,
    check_results_of_collectives_that_are_still_in_flight,
    check_that_overwriting_what_was_saved_is_noticed,
    check_second_derivatives,
    check_checkpoints,
    check_accelerate,
    check_compiled,
    check_a_mesh_of_some_ranks,
    check_bad_input,
]
