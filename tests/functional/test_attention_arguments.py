"""Whatever torch's attention accepts works, on the kernels or with a warning, and the rest gets a clear error."""

import math

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing._internal.two_tensor import TwoTensor

from c2dropout import PerformanceWarning, kernels
from c2dropout.kernels import backends
from c2dropout.kernels.backends.portable import PortableBackend
from tests.functional.attention_reference import (
    KEY,
    P,
    assert_equal,
    assert_near,
    attend,
    check,
    fusing,
    operands,
    outcome,
    reference,
    torchs,
)
from tests.functional.support import generator_state, no_draws, seeded


def with_leading(device, query, key, value, mask=None):
    """Operands with these axes before their last two, and perhaps a bias of the whole shape `mask`."""
    shapes = [(*query, 24, 16), (*key, 40, 16), (*value, 40, 16), *([] if mask is None else [mask])]
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    "shapes",
    [
        ((), (), ()),
        ((), (), (), (24, 40)),
        ((3,), (3,), (3,), (3, 1, 40)),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4), (4, 24, 40)),
        ((2, 3, 4), (3, 4), (2, 1, 4), (3, 1, 24, 40)),
        ((2, 1, 3, 2), (2, 2, 1, 2), (2,)),
        ((2, 4), (), ()),
        ((2, 4), (1, 4), (2, 1)),
        ((2, 4), (2, 1), (2, 1)),
        ((), (2, 4), (2, 4)),
        ((2, 1), (1, 4), (4,)),
        ((2, 4), (2, 4), (2, 4), ()),
        ((2, 4), (2, 4), (2, 4), (40,)),
        ((2, 4), (2, 4), (2, 4), (24, 1)),
    ],
    ids=str,
)
def test_other_ranks_and_broadcasts_are_fused(device, shapes):
    tensors = with_leading(device, *shapes)
    with fusing():
        output = check(tensors)[0]
    assert output.shape == torchs(*(each.cpu() for each in tensors), dropout_p=P).shape


@pytest.mark.parametrize(
    "shapes", [((6,), (2,), (2,)), ((2, 6), (3,), (1, 2)), ((2, 6), (2, 1), (2, 3)), ((2, 2, 6), (2, 6), (2, 1, 2))]
)
def test_keys_and_values_in_any_groups(device, shapes):
    with fusing():
        check(with_leading(device, *shapes), enable_gqa=True)


@pytest.mark.parametrize("rank", [2, 3, 5])
def test_a_shard_has_the_rank_of_the_scores(device, rank):
    leading = (3, 2, 4)[: rank - 2]
    query, key, value = with_leading(device, leading, leading, leading)
    part = (*[slice(1, None)] * min(rank - 2, 1), ...)
    shard = (*leading, 24, 40), (*(1, 0, 0)[: rank - 2], 5, 0)
    with fusing():
        found = attend(query[part][..., 5:, :], key[part], value[part], None, P, True, dropout_key=KEY, shard=shard)
    assert_near([found], [reference(query, key, value, None, P, True)[part][..., 5:, :]])


@pytest.mark.parametrize("p", [0.0, P])
@pytest.mark.parametrize("first", [None, 0, 7])
@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 16)])
def test_a_causal_bias(device, make, diagonal, first, p):
    """With a shard, it describes the whole."""

    def ours(query, key, value):
        shard = None if first is None else ((2, 4, 24, 40), (0, 0, first, 0))
        return attend(query[:, :, first:], key, value, make(24, 40), p, dropout_key=KEY, shard=shard)

    tensors, seen = operands(device), torch.ones(24, 40, dtype=torch.bool, device=device).tril(diagonal)
    with fusing(p > 0):
        actual = outcome(ours, tensors)
    assert_near(actual, outcome(lambda *given: reference(*given, seen, p)[:, :, first:], tensors))


@pytest.mark.parametrize("zero", [0, 0.0, torch.zeros(())])
@pytest.mark.parametrize("options", [{}, dict(dropout_key=KEY, save="key"), dict(is_causal=True, scale=0.1)])
def test_without_dropout_it_is_torchs_own_call(device, zero, options):
    tensors, theirs = operands(device), {name: options[name] for name in options.keys() - {"dropout_key", "save"}}
    with fusing(False), no_draws(device):
        ours, expected = attend(*tensors, dropout_p=zero, **options), torchs(*tensors, **theirs)
    assert_equal(ours, expected)
    assert ours.grad_fn.name() == expected.grad_fn.name()


@pytest.mark.parametrize("kind", [None, "bool", "bias"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_shard_without_dropout(device, kind, is_causal):
    def ours(query, key, value):
        shard = (2, 4, 24, 40), (0, 0, 9, 0)
        return attend(query[:, :, 9:], key, value, mask, 0.0, is_causal, enable_gqa=True, shard=shard)

    def theirs(*tensors):
        return reference(*tensors, mask, 0.0, is_causal, enable_gqa=True)[:, :, 9:]

    tensors, bias = operands(device, groups=2), torch.randn(40, device=device)
    mask = {None: None, "bool": bias > -1, "bias": bias}[kind]
    with no_draws(device):
        attend(*tensors, enable_gqa=True, shard=((9, 4, 24, 40), (7, 0, 0, 0)))
    assert_near(outcome(ours, tensors), outcome(theirs, tensors))


def test_numbers_of_other_types(device):
    tensors = operands(device)
    expected = attend(*tensors, None, 0.25, scale=2.0, dropout_key=KEY)
    for p, scale in [(torch.tensor(0.25), torch.tensor(2.0)), (np.float32(0.25), 2), (0.25, np.float64(2))]:
        with fusing():
            assert_equal(attend(*tensors, None, p, scale=scale, dropout_key=KEY), expected)


def test_parameters_and_subclasses(device):
    query, key, value = operands(device)
    image, bias = type("Image", (torch.Tensor,), {}), torch.nn.Parameter(torch.randn(24, 40, device=device))
    with fusing():
        check([torch.nn.Parameter(query), key, value, bias])
    with fusing():
        found = attend(query.as_subclass(image), key, value, dropout_p=P, dropout_key=KEY)
    assert_near([found.as_subclass(torch.Tensor)], [reference(query, key, value, dropout_p=P)])


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_a_choice_among_torchs_kernels_changes_nothing(device, backend):
    with sdpa_kernel(backend), fusing():
        check(operands(device))


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys"])
@pytest.mark.parametrize("enable_gqa", [False, True])
def test_empty_operands_draw_nothing(device, empty, enable_gqa):
    tensors = operands(device, **{empty: 0})
    with fusing(False), no_draws(device):
        output = attend(*tensors, None, P, True, enable_gqa=enable_gqa)
    assert_equal(output, torch.zeros_like(tensors[0]))
    assert_equal(torch.autograd.grad(output.sum(), tensors), [torch.zeros_like(each) for each in tensors])


def test_heads_of_size_zero(device):
    query, key, value = operands(device)
    check([query[..., :0], key[..., :0], value])
    check([query, key, value[..., :0]])


def hiding_a_row(tensors):
    mask = torch.randn(4, 24, 40).to(tensors[0])
    mask[1, 3] = -math.inf
    return [*tensors, mask.requires_grad_()]


@pytest.mark.parametrize(
    ("reason", "make", "options"),
    [
        ("float64", lambda device: operands(device, torch.float64, groups=2), dict(enable_gqa=True, is_causal=True)),
        ("above 128", lambda device: operands(device, size=129), {}),
        ("above 128", lambda device: operands(device, torch.bfloat16, size=256), {}),
        ("scale", operands, dict(scale=0.0)),
        ("scale", operands, dict(scale=-0.5)),
        ("larger batch", lambda device: with_leading(device, (4,), (4,), (2, 4)), {}),
    ],
)
def test_what_the_kernels_do_not_take_gets_the_same_mask(device, reason, make, options):
    tensors = hiding_a_row(make(device))
    with fusing(False), pytest.warns(PerformanceWarning, match=f"{reason}.*whole matrix of scores"):
        assert not check(tensors, **options)[0][:, 1, 3].any()


def test_separate_operators_draw_the_same_key(device):
    tensors = operands(device)
    expected, state = outcome(attend, tensors, dropout_p=P), generator_state(device)
    with pytest.warns(PerformanceWarning):
        assert_near(outcome(attend, [each.double() for each in tensors], dropout_p=P), expected)
    assert torch.equal(generator_state(device), state)


def test_separate_operators_take_a_shard():
    query, key, value = with_leading("cpu", *[(2, 3, 4)] * 3)
    shard = (2, 3, 4, 24, 40), (0, 1, 0, 5, 0)
    with pytest.warns(PerformanceWarning, match="several batch axes"):
        found = attend(query[:, 1:, :, 5:], key[:, 1:], value[:, 1:], None, P, True, dropout_key=KEY, shard=shard)
    assert_near([found], [reference(query, key, value, None, P, True)[:, 1:, :, 5:]])


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_a_lower_right_bias_with_more_queries_than_keys():
    tensors, seen = operands("cpu", queries=50), torch.ones(50, 40, dtype=torch.bool).tril(-10)
    with pytest.warns(PerformanceWarning, match="more queries than keys"):
        actual = outcome(attend, tensors, causal_lower_right(50, 40), P, dropout_key=KEY)
    assert_near(actual, outcome(reference, tensors, seen, P))


def test_a_back_end_without_attention(monkeypatch):
    for module in (backends, kernels.attention):
        monkeypatch.setattr(module, "backend_for", lambda _: PortableBackend())
    tensors = operands("cpu")
    with fusing(False), pytest.warns(PerformanceWarning, match="no kernel for cpu"):
        check(tensors)
    with pytest.raises(RuntimeError, match="no attention kernels for cpu"):
        torch.ops.c2dropout.attention_forward(*tensors, None, None, None, "auto", P, [1, 0], None)


class Window(torch.Tensor):
    """A mask that, like CausalBias, holds no values."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torchs:
            return torchs(*args[:3], torch.ones(24, 40, dtype=torch.bool).triu(), *args[4:], **kwargs)
        return super().__torch_function__(function, types, args, kwargs)


def nested(layout):
    rows = torch.nested.nested_tensor([torch.randn(5, 4, 16), torch.randn(3, 4, 16)], layout=layout).transpose(1, 2)
    return [rows.contiguous() if layout is torch.strided else rows] * 3


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nested(torch.jagged),
        lambda: nested(torch.strided),
        lambda: [TwoTensor(each, each) for each in (torch.randn(2, 4, 24, 16),) * 3],
        lambda: [*operands("cpu"), torch.zeros(1).as_subclass(Window)],
    ],
    ids=["jagged", "nested", "wrapper", "mask without values"],
)
def test_other_kinds_of_tensor_go_to_torch(make):
    tensors = make()
    with pytest.warns(PerformanceWarning, match="torch's own attention runs"):
        actual = seeded(attend, *tensors, dropout_p=P)
    expected = seeded(torchs, *tensors, dropout_p=P)
    assert [str(each) for each in actual.unbind()] == [str(each) for each in expected.unbind()]
    with pytest.raises(TypeError, match="need dense tensors"):
        attend(*tensors, dropout_p=P, dropout_key=KEY)


def test_meta_tensors():
    query, key, value = operands("meta")
    output = attend(query, key, value, dropout_p=P)
    assert (output.device.type, output.shape, output.stride()) == ("meta", query.shape, query.stride())
    assert torch.autograd.grad(output.sum(), key)[0].shape == key.shape


def test_more_scores_than_any_memory_holds():
    one = torch.ones(1, 1, 1, 1)
    with pytest.raises(ValueError, match=r"fewer than 2\*\*53 scores"):
        attend(one.expand(2**20, 2**20, 2**20, 1), one, one, dropout_p=P)


def freed(*shape):
    tensor = torch.ones(shape)
    tensor.untyped_storage().resize_(0)
    return tensor


WHOLE = (2, 4, 24, 40)
BAD = [
    (TypeError, "query must be a torch.Tensor", dict(query=None)),
    (TypeError, "key must be a torch.Tensor, got Key", dict(key=KEY)),
    (TypeError, "value must be a torch.Tensor", dict(value=None)),
    (TypeError, "attn_mask must be a torch.Tensor", dict(attn_mask=0.1)),
    (TypeError, "must all be float16", dict(key=torch.ones(2, 4, 40, 16).half())),
    (TypeError, "must all be float16", dict.fromkeys(["query", "key", "value"], torch.ones(3, 3).long())),
    (TypeError, "attn_mask must be bool, float32", dict(attn_mask=torch.ones(WHOLE).long())),
    (TypeError, "attn_mask must be bool, float32", dict(attn_mask=torch.ones(WHOLE).double())),
    (ValueError, "value is on meta", dict(value=torch.ones(2, 4, 40, 16, device="meta"))),
    (ValueError, r"must be \(..., length, head size\)", dict(query=torch.ones(16))),
    (ValueError, r"must be \(..., heads, length", dict(key=torch.ones(40, 16), enable_gqa=True)),
    (ValueError, "one head size", dict(key=torch.ones(2, 4, 40, 8))),
    (ValueError, "one length", dict(value=torch.ones(2, 4, 39, 16))),
    (ValueError, "need enable_gqa=True", dict.fromkeys(["key", "value"], torch.ones(2, 2, 40, 16))),
    (ValueError, "must broadcast", dict(value=torch.ones(3, 4, 40, 16))),
    (ValueError, "must divide", dict(key=torch.ones(2, 3, 40, 16), enable_gqa=True)),
    (ValueError, "must divide", dict(key=torch.ones(2, 0, 40, 16), enable_gqa=True)),
    (ValueError, "attn_mask must broadcast", dict(attn_mask=torch.ones(2, 4, 40, 24))),
    (ValueError, "attn_mask must broadcast", dict(attn_mask=torch.ones(1, *WHOLE))),
    (ValueError, "takes the place of is_causal", dict(attn_mask=causal_upper_left(24, 40), is_causal=True)),
    (ValueError, "is for 3 queries and 40 keys", dict(attn_mask=causal_lower_right(3, 40))),
    *((ValueError, "dropout_p must be between 0 and 1", dict(dropout_p=p)) for p in (-0.1, 1.5, math.nan)),
    (TypeError, "dropout_p must be a number", dict(dropout_p=None)),
    (ValueError, "requires a gradient", dict(dropout_p=torch.tensor(0.1, requires_grad=True))),
    (TypeError, "is_causal must be a bool", dict(is_causal=1)),
    (TypeError, "enable_gqa must be a bool", dict(enable_gqa=None)),
    (TypeError, "scale must be a number", dict(scale="1")),
    (TypeError, "can have no gradient", dict(scale=torch.tensor(1.0, requires_grad=True))),
    *((TypeError, "dropout_key must be a c2dropout.Key", dict(dropout_key=1, dropout_p=p)) for p in (0.0, P)),
    *((ValueError, "save must be", dict(save=save, dropout_p=p)) for p in (0.0, P) for save in ("mask", [])),
    (TypeError, "generator must be a torch.Generator", dict(generator=1)),
    (ValueError, "both were given", dict(dropout_key=KEY, generator=torch.Generator())),
    *((ValueError, "needs all 41 keys", dict(shard=((2, 4, 24, 41), (0,) * 4), dropout_p=p)) for p in (0.0, P)),
    (ValueError, "does not lie within", dict(shard=(WHOLE, (0, 0, 1, 0)))),
    (ValueError, "each of 4 axes", dict(shard=(WHOLE[:3], (0, 0, 0)))),
    (TypeError, r"must be \(global_shape, start\)", dict(shard=WHOLE)),
]


@pytest.mark.parametrize(("error", "message", "changes"), BAD, ids=[each[1] for each in BAD])
def test_bad_arguments_raise_and_draw_nothing(error, message, changes):
    usual = dict(zip(("query", "key", "value"), operands("cpu"), strict=True), dropout_p=P)
    with no_draws("cpu"), pytest.raises(error, match=f"scaled_dot_product_attention: .*{message}"):
        attend(**usual | changes)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("position", range(4))
def test_an_operand_whose_storage_was_freed(position, autocast):
    tensors = [*operands("cpu"), torch.ones(WHOLE)]
    tensors[position] = freed(*tensors[position].shape)
    with torch.autocast("cpu", enabled=autocast), pytest.raises((ValueError, RuntimeError), match="storage"):
        attend(*tensors, P)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning")
def test_an_operand_that_is_freed_before_the_backward_pass(create_graph):
    query, key, value = operands("cpu")
    output = attend(query, key, value, dropout_p=P)
    key.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match="storage"):
        torch.autograd.grad(output.sum(), query, create_graph=create_graph)


@pytest.mark.parametrize(
    "changes",
    [{0: torch.ones(3)}, {1: torch.ones(2, 4, 40, 8)}, {3: torch.ones(5, 5)}, {5: -1}, {6: "all"}, {7: 2.0}, {8: [1]}],
    ids=str,
)
def test_the_operator_checks_its_arguments(changes):
    usual = [*operands("cpu"), None, None, None, "auto", P, [1, 0], None]
    with pytest.raises(ValueError, match=r"must|cannot attend|a key is"):
        torch.ops.c2dropout.attention_forward(*(changes.get(index, each) for index, each in enumerate(usual)))


@pytest.mark.parametrize(("position", "offset"), [(1, 1), (2, 1), (2, 4), (2, 8)])
def test_the_backward_operator_refuses_what_a_gpu_could_not_load(device, position, offset):
    tensors = [*(each.detach() for each in operands(device)), None]
    kept = list(torch.ops.c2dropout.attention_forward(*tensors, None, None, "bits", P, [1, 0], None))
    flat = kept[position].flatten()
    kept[position] = torch.cat([flat[:offset], flat])[offset:].view_as(kept[position])
    with pytest.raises(ValueError, match="must start at a multiple of"):
        torch.ops.c2dropout.attention_backward(kept[0], *tensors, *kept, None, None, False, P)


@pytest.mark.parametrize("p", [0.0, 0, P])
def test_it_may_be_put_in_the_place_of_torchs(monkeypatch, p):
    tensors = operands("cpu")
    expected = outcome(attend, tensors, dropout_p=p)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    assert_equal(outcome(torch.nn.functional.scaled_dot_product_attention, tensors, dropout_p=p), expected)
