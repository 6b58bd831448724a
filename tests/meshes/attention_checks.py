"""What each rank checks of attention on DTensors, against the same call on one device."""

import functools
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.attention.bias import causal_lower_right

import c2dropout
from tests.functional.attention_reference import KEY, P, assert_near, attend, torchs
from tests.functional.support import generator_state, seeded, traced
from tests.meshes.dtensor_checks import meshes, outcome, placements, recomputed, spread


def operands(device, heads=6, groups=6, mask=(1, 6, 9, 16)):
    """On four ranks the batch, the heads and the queries all leave an empty shard."""
    random = torch.Generator().manual_seed(0)
    shapes = (3, 9, heads, 16), (3, 16, groups, 16), (3, 16, groups, 16)
    tensors = [torch.randn(shape, generator=random).transpose(1, 2) for shape in shapes]
    return [each.to(device) for each in (*tensors, *([torch.randn(mask, generator=random)] if mask else []))]


def causal(*tensors, p=P, function=attend):
    return function(*tensors, dropout_p=p, is_causal=True, enable_gqa=True)


def compare(function, whole, mesh, placement, of_others=None, reference=None):
    parts = [
        spread(each, mesh, placement if each is whole[0] else of_others or [Replicate()] * mesh.ndim) for each in whole
    ]
    (expected, state), (actual, own_state) = outcome(reference or function, whole), outcome(function, parts)
    assert_near(actual, expected)
    assert torch.equal(own_state, state)


def check_attention_in_every_placement(device):
    """Of heads that are not grouped, in groups that the ranks cut, in whole groups, and in one group."""
    cases = [operands(device), operands(device, 6, 3, (3, 1, 1, 16)), operands(device, 8, 4, (9, 16))]
    cases.append(operands(device, 6, 1, None))
    for mesh, whole in itertools.product(meshes(device), cases):
        for placement in placements(mesh):
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*separate operators")
                compare(causal, whole, mesh, placement)


def check_attention_whose_keys_are_placed_like_its_queries(device):
    for mesh, p in itertools.product(meshes(device), [0.0, P]):
        for placement in placements(mesh):
            compare(functools.partial(causal, p=p), operands(device, 6, 3, None), mesh, placement, placement)


def check_attention_of_other_shapes(device):
    (query, key, value), mesh = operands(device, mask=None), meshes(device)[0]
    bias = causal_lower_right(9, 16)
    for axis in range(3):
        compare(lambda *given: attend(*given, bias, P), [query, key, value[..., :8]], mesh, [Shard(axis)])
        compare(causal, [query, key[:1], value[0]], mesh, [Shard(axis)])
        compare(causal, [query, key[:, :, :9], value[:, :, :9]], mesh, [Shard(axis)])
        compare(causal, [query[0], key[0], value[0]], mesh, [Shard(axis)])
        compare(causal, [each.double() for each in (query, key, value)], mesh, [Shard(axis)])
    compare(causal, [query[:1], key, value], mesh, [Shard(2)])


def check_that_attention_keeps_its_placements_without_a_collective(device):
    mesh = meshes(device)[0]
    for placement in (Shard(0), Shard(1)):
        parts = [spread(each, mesh, [placement]).requires_grad_() for each in operands(device, 24, 12, None)]
        with CommDebugMode() as traffic:
            output = attend(*parts, dropout_p=P, enable_gqa=True, dropout_key=KEY)
            gradients = torch.autograd.grad(output, parts, output.detach())
        assert {each.placements for each in (output, *gradients)} == {(placement,)}
        assert traffic.get_total_counts() == 0


def check_attention_recomputed_and_compiled(device):
    mesh = meshes(device)[-1]
    for wrap in (recomputed, traced):
        compare(wrap(causal), operands(device, 6, 3), mesh, (Shard(2), Shard(1))[: mesh.ndim], reference=causal)


def check_that_overwriting_what_attention_saved_is_noticed(device):
    for index in range(4 if device == "cpu" else 5):
        parts = [spread(each, meshes(device)[0], [Replicate()]).requires_grad_() * 1 for each in operands(device)]
        output = attend(*parts, P, dropout_key=KEY)
        (*parts, output)[index].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


def check_that_attentions_result_may_be_overwritten_where_torchs_may(device):
    def overwriting(*tensors):
        output = causal(*tensors)
        assert output.is_contiguous()
        return output.mul_(3)

    whole = operands(device, mask=None)
    for tensors in ([each[0] for each in whole], whole)[: 2 if device == "cpu" else 1]:
        compare(overwriting, tensors, meshes(device)[0], [Shard(1)], reference=lambda *given: causal(*given) * 3)


def check_attention_under_accelerate(device):
    whole, theirs = operands(device, 6, 3, None), functools.partial(causal, function=torchs)
    handle, mesh = c2dropout.accelerate(), meshes(device)[0]
    with warnings.catch_warnings():
        warnings.simplefilter("error", c2dropout.PerformanceWarning)
        for axis in range(3):
            compare(theirs, whole, mesh, [Shard(axis)], reference=causal)
        with torch.inference_mode():
            found = seeded(theirs, *(spread(each, mesh, [Shard(0)]) for each in whole)).full_tensor()
    handle.remove()
    assert_near([found], [seeded(causal, *whole)])


def check_attention_on_a_mesh_of_some_ranks(device):
    mesh, whole = DeviceMesh(device, list(range(dist.get_world_size()))[:2]), operands(device, mask=None)
    whole[2] = whole[2][..., :8]
    expected, state = seeded(causal, *whole), generator_state(device)
    found = seeded(causal, *(spread(each, mesh, [Shard(0)]) for each in whole))
    assert found.shape == expected.shape
    assert torch.equal(generator_state(device), state)
    if dist.get_rank() < 2:
        assert_near([found.full_tensor()], [expected])


def check_bad_input_to_attention(device):
    whole = operands(device)
    parts = [spread(each, meshes(device)[0], [Replicate()]) for each in whole]
    with pytest.raises(ValueError, match="takes no shard="):
        attend(*parts, P, shard=((3, 6, 9, 16), (0, 0, 0, 0)))
    for index, role in enumerate(["query", "key", "value", "attn_mask"]):
        with pytest.raises(TypeError, match=f"must all be DTensors on one mesh.*the {role} is not"):
            attend(*parts[:index], whole[index], *parts[index + 1 :], P, dropout_key=KEY)


CHECKS = [
    check_attention_in_every_placement,
    check_attention_whose_keys_are_placed_like_its_queries,
    check_attention_of_other_shapes,
    check_that_attention_keeps_its_placements_without_a_collective,
    check_attention_recomputed_and_compiled,
    check_that_overwriting_what_attention_saved_is_noticed,
    check_that_attentions_result_may_be_overwritten_where_torchs_may,
    check_attention_under_accelerate,
    check_attention_on_a_mesh_of_some_ranks,
    check_bad_input_to_attention,
]
