"""shard= gives each part of a tensor what the whole would get."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from c2dropout import Key
from c2dropout import functional as F
from tests.functional.support import TRACER_WARNINGS, generator_state, leaf, seeded, traced

pytestmark = pytest.mark.filterwarnings(*TRACER_WARNINGS)
SHAPE = (5, 7, 12)
CUTS = {
    "rows": [(0, 2, 5), (0, 7), (0, 12)],
    "uneven and empty": [(0, 5), (0, 3, 3, 7), (0, 12)],
    "two axes": [(0, 1, 5), (0, 4, 7), (0, 12)],
    "columns": [(0, 5), (0, 7), (0, 5, 12)],
}


def with_norm(x, columns, **options):
    return sum(F.dropout_add_norm(x, x * 0.5, columns, None, 0.3, **options))


FORMS = {
    "bits": lambda x, _, **options: F.dropout(x, 0.3, save="bits", **options),
    "key": lambda x, _, **options: F.dropout(x, 0.3, save="key", **options),
    "axes": lambda x, _, **options: F.dropout(x, 0.3, axes=1, save="key", **options),
    "in place": lambda x, _, **options: F.dropout(x * 1, 0.3, inplace=True, **options),
    "gelu": lambda x, bias, **options: F.fused_dropout(x, 0.3, bias=bias, activation="gelu", save="key", **options),
    "relu": lambda x, bias, **options: F.fused_dropout(x, 0.3, bias=bias - 3, activation="relu", **options),
    "residual": lambda x, _, **options: F.fused_dropout(x, torch.tensor(0.3), residual=x * 2, save="key", **options),
    "norm": with_norm,
}


def parts(cuts):
    """The slices of each part, and its `shard`."""
    for bounds in itertools.product(*map(itertools.pairwise, cuts)):
        yield tuple(itertools.starmap(slice, bounds)), (SHAPE, tuple(first for first, _ in bounds))


def with_gradients(function, x, columns, **options):
    x, columns = (each.detach().contiguous().requires_grad_() for each in (x, columns))
    y = seeded(function, x, columns, **options)
    state = generator_state(x.device.type)
    return y, *torch.autograd.grad(y, (x, columns), x.detach(), materialize_grads=True), state


def check_parts(function, reference, cuts, device, **options):
    x, columns = leaf(*SHAPE, device=device, dtype=torch.float64), leaf(12, device=device, dtype=torch.float64)
    y, dx, dcolumns, state = with_gradients(reference, x, columns, **options)
    total = torch.zeros_like(dcolumns)
    for part, shard in parts(cuts):
        found = with_gradients(function, x[part], columns[part[-1]], shard=shard, **options)
        torch.testing.assert_close(found[:2], (y[part], dx[part]))
        total[part[-1]] += found[2]
        assert torch.equal(found[3], state), "even an empty part takes a key"
    torch.testing.assert_close(total, dcolumns)


@pytest.mark.parametrize(
    ("form", "cuts"), [each for each in itertools.product(FORMS, CUTS) if each != ("norm", "columns")]
)
def test_values_gradients_and_generators(device, form, cuts):
    check_parts(FORMS[form], FORMS[form], CUTS[cuts], device)
    check_parts(FORMS[form], FORMS[form], CUTS[cuts], device, key=Key(3))


@pytest.mark.parametrize("form", ["key", "gelu", "norm"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(device, fresh_compiler, form, dynamic):
    check_parts(traced(FORMS[form], dynamic=dynamic), FORMS[form], CUTS["uneven and empty"], device)


@pytest.mark.parametrize("form", ["key", "gelu", "norm"])
def test_checkpointed(device, form):
    def function(*tensors, **options):
        return checkpoint(FORMS[form], *tensors, use_reentrant=False, **options)

    check_parts(function, FORMS[form], CUTS["uneven and empty"], device)


@pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning")
@pytest.mark.parametrize("form", ["key", "gelu", "norm"])
def test_differentiated_twice(device, form):
    def slope(x, columns, **options):
        return torch.autograd.grad(FORMS[form](x, columns, **options).square().sum(), x, create_graph=True)[0]

    check_parts(slope, slope, CUTS["two axes"], device)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_under_vmap(device, randomness):
    def slopes(x, **options):
        one = torch.func.grad(lambda x: F.dropout(x, save="key", **options).square().sum())
        return seeded(torch.vmap(one, randomness=randomness), x)

    x = torch.rand(3, *SHAPE, device=device)
    for part, shard in parts(CUTS["two axes"]):
        assert torch.equal(slopes(x[(..., *part)], shard=shard), slopes(x)[(..., *part)])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("shard", "error", "message"),
    [
        ((4, 4), TypeError, r"must be \(global_shape, start\)"),
        ("ab", TypeError, r"must be \(global_shape, start\)"),
        (((4, 4, 4), (0,)), ValueError, "a size and a start for each of 2 axes"),
        (((4, 4), (0.0, 0)), TypeError, "each number in shard must be an int, got float"),
        (((4, 4), (3, 0)), ValueError, r"shape \[2, 4\] at \[3, 0\] does not lie within \[4, 4\]"),
        (((4, 4), (-1, 0)), ValueError, "does not lie within"),
        (((2**61, 4), (0, 0)), ValueError, r"fewer than 2\*\*63 elements"),
    ],
)
def test_a_bad_shard(form, shard, error, message):
    with pytest.raises(error, match=message):
        FORMS[form](torch.ones(2, 4), torch.ones(4), shard=shard)


def test_shards_that_cannot_be_served():
    x, shard = torch.ones(2, 4), ((2, 8), (0, 4))
    with pytest.raises(ValueError, match="a norm needs whole rows"):
        with_norm(x, torch.ones(4), shard=shard)
    with pytest.raises(ValueError, match="must not be larger than the input"):
        F.fused_dropout(x, bias=torch.ones(3, 2, 4), shard=shard)
    with pytest.raises(TypeError, match="shard need a dense floating-point tensor"):
        F.dropout(x.to_sparse(), shard=shard)
    with pytest.raises(ValueError, match="needs 2 sizes and 2 starts"):
        torch.ops.c2dropout.dropout_forward(x, 0.5, [], False, True, [1, 0], None, None, [2, 8, 0])
