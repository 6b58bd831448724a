"""More elements than 32 bits can count. Inputs are expanded, overwritten or mostly zeros, to save memory."""

import os

import numpy as np
import pytest
import torch

from c2dropout import core, functional, kernels, workspace
from c2dropout.kernels import Key, norm
from tests.fused_reference import assert_near, exact_fused, exact_norm, gradients_of
from tests.kernels.calls import Masking, norm_backward, norm_forward
from tests.support import DEVICES, assert_same_bits, option_for, reference_mask, reference_values, shard_mask

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("where", DEVICES)]

SIZE = 2**32 + 77
ROWS, WIDTH = 2**20 + 8, 4104
"""Their product is a little above SIZE."""
SEEN = [0, 2**31 // WIDTH, 2**32 // WIDTH, 2**32 // WIDTH + 1, ROWS - 1]
KEY = Key(3)


def free_bytes(device):
    if device == "cuda":
        return torch.cuda.mem_get_info()[0]
    try:
        with open("/proc/meminfo") as lines:
            return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable"))
    except OSError:
        return 0


def need(where, tensors, inputs=0):
    """Skips unless there is room for so many large tensors, `inputs` from mostly_zeros, a mask and a margin."""
    if where == "cuda":
        tensors += inputs
        torch.cuda.empty_cache()
    elif tensors > 1 and not os.environ.get("LARGEST_TESTS"):
        pytest.skip("takes 19 GiB of the host's memory; set LARGEST_TESTS=1")
    if free_bytes(where) < (wanted := int((2 * tensors + 0.75) * SIZE)):
        pytest.skip(f"needs {wanted >> 30} GiB of free memory")


def filled(shape, where):
    x = torch.empty(shape, dtype=torch.bfloat16, device=where)
    kernels._native.advise_huge_pages(x)
    return x.fill_(1)


def small(shape, where):
    return (torch.rand(shape) + 1).to(where, torch.bfloat16)


def mostly_zeros(where):
    """Only the rows in SEEN have values. On the CPU, the pages that are never written take no memory."""
    shape = ROWS, WIDTH
    zeros = (
        torch.from_numpy(np.zeros(shape, np.int16))
        if where == "cpu"
        else torch.zeros(shape, dtype=torch.int16, device=where)
    )
    x = zeros.view(torch.bfloat16)
    for row in SEEN:
        x[row] = small(WIDTH, where)
    return x


def seen_masks(seed=KEY.seed):
    return torch.stack([reference_mask([WIDTH], 0.5, seed, start=row * WIDTH) for row in SEEN])


def seen(tensor):
    return torch.stack([tensor.detach()[row].cpu() for row in SEEN])


@pytest.fixture(autouse=True)
def free_the_blobs():
    yield
    workspace.ResetWorkspace()


def test_drawing_and_applying_with_a_ragged_end(where):
    need(where, 1)
    x = filled(SIZE, where)
    bits = kernels.empty_bits(SIZE, x.device)
    kernels.draw(x, 0.5, KEY, out=x, bits=bits)
    for applied in (False, True):
        if applied:
            kernels.apply(x.fill_(1), 0.5, bits, out=x)
        for start in (0, 2**31 - 2048, SIZE - 4173):
            window = x[start : start + 4173]
            kept = reference_mask(window.shape, 0.5, KEY.seed, start=start)
            assert_same_bits(window, reference_values(torch.ones_like(window), kept, 0.5))


@pytest.mark.parametrize("save", ["bits", "key"])
def test_dropout_and_its_gradient(where, save):
    need(where, 1)
    x, dy = small(WIDTH, where).requires_grad_().expand(ROWS, -1), small((ROWS, 1), where).expand(-1, WIDTH)
    y = functional.dropout(x, 0.5, key=KEY, save=save)
    assert_same_bits(seen(y), reference_values(seen(x), seen_masks(), 0.5))
    y.untyped_storage().resize_(0)  # The backward pass needs only the graph.
    (dx,) = torch.autograd.grad(y, x, dy)
    assert_same_bits(seen(dx), reference_values(seen(dy), seen_masks(), 0.5))


def test_a_transposed_tensor(where):
    need(where, 1)
    x = functional.dropout(filled((WIDTH, ROWS), where).t(), 0.5, inplace=True, key=KEY)
    assert_same_bits(seen(x), seen_masks().bfloat16() * 2)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_shared_mask(where, axis):
    need(where, 1)
    x = functional.dropout(filled((ROWS, WIDTH), where), 0.5, inplace=True, axes=axis, key=KEY)
    kept = reference_mask([ROWS, 1] if axis else [1, WIDTH], 0.5, KEY.seed).expand(x.shape)
    for part in (seen, lambda each: each[-3000:, -1].cpu()):
        assert_same_bits(part(x), part(kept).bfloat16() * 2)


@pytest.mark.parametrize("gap", [8, 3], ids=["whole blocks", "ragged"])
def test_a_shard_that_starts_beyond_32_bits(where, gap):
    need(where, 1)
    whole = 3 * ROWS, WIDTH + gap
    x = functional.dropout(filled((ROWS, WIDTH), where), 0.5, inplace=True, key=KEY, shard=(whole, (2 * ROWS, gap)))
    kept = torch.cat([shard_mask((1, WIDTH), whole, (2 * ROWS + row, gap), 0.5, KEY) for row in SEEN])
    assert_same_bits(seen(x), kept.bfloat16() * 2)


def test_the_fused_form_in_place(where):
    need(where, 1)
    x, bias = filled((ROWS, WIDTH), where), small(WIDTH, where) - 2.5
    before = seen(x)
    functional.fused_dropout(x, 0.5, inplace=True, bias=bias, activation="relu", residual=x, key=KEY)
    assert_near(seen(x), exact_fused(before, bias, before, "relu", seen_masks() * 2), x.dtype)


def test_the_fused_form_and_its_gradients(where):
    need(where, 1, inputs=2)
    x, dy = mostly_zeros(where).requires_grad_(), mostly_zeros(where)
    bias = (small(WIDTH, where) - 3).requires_grad_()
    expected, slopes = gradients_of(
        lambda *each: exact_fused(*each, None, "relu", seen_masks() * 2), [seen(x), bias], seen(dy)
    )
    y = functional.fused_dropout(x, 0.5, bias=bias, activation="relu", key=KEY)
    assert_near(seen(y), expected, x.dtype)
    y.untyped_storage().resize_(0)
    dx, dbias = torch.autograd.grad(y, [x, bias], dy)
    assert_near(seen(dx), slopes[0], x.dtype)
    assert_near(dbias, slopes[1], x.dtype)


def test_the_norm(where):
    need(where, 2, inputs=2)
    x, residual, weight = mostly_zeros(where), mostly_zeros(where), small(WIDTH, where)
    y, total = functional.dropout_add_norm(x, residual, weight, None, 0.5, key=KEY)
    assert_near(seen(total), exact_fused(seen(x), None, seen(residual), None, seen_masks() * 2), x.dtype)
    assert_near(seen(y), exact_norm(seen(total), weight, None, "layer", 1e-5), x.dtype, terms=4)


def test_the_norms_gradients(where):
    """The forward pass sees only the rows that are not zero, since its results would not fit beside these."""
    need(where, 2, inputs=2)
    total, dy, weight = mostly_zeros(where), mostly_zeros(where), small(WIDTH, where)
    statistics = total.new_zeros(norm.statistics_shape(total, weight), dtype=torch.float32)
    statistics[SEEN] = norm_forward(seen(total).to(where), Masking(), None, weight, None, "layer", 1e-5)[2]
    found = norm_backward(dy, Masking(0.5, KEY), None, total, statistics, weight, "layer", total.dtype)
    _, (dtotal, dweight) = gradients_of(
        lambda *each: exact_norm(*each, None, "layer", 1e-5), [seen(total), weight], seen(dy)
    )
    assert_near(seen(found.residual), dtotal, total.dtype, terms=16)
    assert_near(seen(found.x), dtotal * seen_masks() * 2, total.dtype, terms=64, roundings=2)
    assert_near(found.parameters[0], dweight, torch.float32, terms=64)


def test_the_operator_and_its_gradient(where):
    """They ask for cuDNN, which cannot serve so many elements."""
    need(where, 1)
    net, dtype = core.Net("large"), np.float16
    with core.DeviceScope(option_for(where, 7)):
        net.ConstantFill([], "x", shape=[ROWS, WIDTH], value=1.0, dtype=core.DataType.FLOAT16)
        net.Dropout("x", ["x", "mask"], ratio=0.5, is_test=0, engine="CUDNN")
        net.DropoutGrad(["x", "mask"], "x", ratio=0.5, is_test=0, engine="CUDNN")
    workspace.CreateNet(net)
    workspace.RunNet(net)
    (stream,) = workspace.get_dropout_state(net)["streams"]
    assert [use.engine for use in workspace.engines_used(net)][1:] == ["DEFAULT"] * 2
    np.testing.assert_array_equal(
        seen(workspace.fetch_tensor("x")), seen_masks(stream["seed"]).numpy().astype(dtype) * 4
    )
