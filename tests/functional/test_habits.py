"""The edges at which a drop-in must behave as torch's dropout does, and bad arguments."""

import contextlib

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from c2dropout import Key, PerformanceWarning
from c2dropout import functional as F
from tests.functional.support import leaf, no_draws, seeded, with_gradient

NAMES = ["dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"]
ignoring_ranks = pytest.mark.filterwarnings("ignore:dropout[23]d")


@ignoring_ranks
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("inplace", [False, True])
def test_the_same_object_and_no_draw(device, name, inplace):
    function, x, empty = getattr(F, name), leaf(2, 3, 4, device=device), leaf(3, 0, 5, device=device)
    with no_draws(device):
        assert function(x, 0.5, False, inplace) is x
        assert function(x, 0, True, inplace) is x
        assert function(x, 0.0, True, inplace) is x
        assert function(empty, 0.5, True, inplace) is empty


@ignoring_ranks
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("p", [-0.1, 1.5, float("nan")])
def test_a_bad_ratio_is_an_error_in_eval_too(name, training, p):
    with pytest.raises(ValueError, match=f"{name}: p must be between 0 and 1"):
        getattr(F, name)(torch.ones(2, 3, 4), p, training)


@pytest.mark.parametrize("p", [np.float32(0.25), np.float64(0.25), torch.tensor(0.25)])
def test_other_kinds_of_number(p):
    x = torch.ones(100)
    assert torch.equal(seeded(F.dropout, x, p), seeded(F.dropout, x, 0.25))


@ignoring_ranks
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rank", range(7))
@pytest.mark.parametrize("training", [False, True])
def test_each_rank_is_read_as_torch_reads_it(name, rank, training):
    def varying_axes(module):
        try:
            ys = torch.stack([getattr(module, name)(torch.ones([3] * rank), 0.5, training) for _ in range(30)])
        except RuntimeError:
            return "error"
        return [axis for axis in range(rank) if ys.diff(dim=axis + 1).any()]

    assert varying_axes(F) == varying_axes(torch.nn.functional)


def test_a_doubtful_rank_warns():
    with pytest.warns(UserWarning, match=r"a 3-D input is read as \(N, C"):
        F.dropout2d(torch.ones(2, 3, 4))


def test_an_inference_tensor_is_not_overwritten_outside_that_mode(device):
    with torch.inference_mode():
        x = torch.ones(50, device=device)
    with pytest.raises(RuntimeError, match="from inference mode"):
        F.dropout(x, inplace=True)
    assert x.all()


def viewed_without_grad(x):
    base = x * 1
    with torch.no_grad():
        return base[:2]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[1:],
        lambda x: x.detach()[:1].expand(4, -1),
        lambda x: (x * 1).unbind()[0],
        viewed_without_grad,
    ],
    ids=["leaf", "view of a leaf", "expanded", "one of several views", "viewed without grad"],
)
def test_what_cannot_be_overwritten_raises_as_in_torch(device, view):
    with pytest.raises(RuntimeError) as theirs:
        torch.nn.functional.dropout(view(leaf(4, 50, device=device)), inplace=True)
    x = view(leaf(4, 50, device=device))
    before = x.detach().clone()
    with pytest.raises(RuntimeError) as ours:
        F.dropout(x, inplace=True)
    assert str(ours.value) == str(theirs.value)
    assert torch.equal(x.detach(), before)


@pytest.mark.parametrize("grad", [False, True])
def test_in_place_spoils_what_an_earlier_operator_saved(device, grad):
    y = leaf(100, device=device).sigmoid()
    with torch.set_grad_enabled(grad):
        F.dropout(y, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_in_place_on_a_view_reaches_its_base(device):
    def through_view(x):
        base = x * 1
        F.dropout(base[:, 1::2], inplace=True, key=Key(1))
        return base

    def by_hand(x):
        factors = torch.ones_like(x)
        factors[:, 1::2] = F.keep_mask((6, 4), 0.5, Key(1), device=device) * 2
        return x * factors

    x = leaf(6, 8, device=device)
    torch.testing.assert_close(with_gradient(through_view, x), with_gradient(by_hand, x))


def test_the_result_may_be_changed_in_place(device):
    y, dx = with_gradient(lambda x: F.dropout(x).mul_(3), leaf(100, device=device))
    assert torch.equal(y == 0, dx == 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_leaves_the_type_alone(device, dtype):
    x = leaf(100, device=device, dtype=dtype)
    with torch.autocast(device, torch.bfloat16):
        inside = with_gradient(F.dropout, x)
    torch.testing.assert_close(inside, with_gradient(F.dropout, x), rtol=0, atol=0)


def test_defaults_of_torch_change_nothing(device):
    x = leaf(100, device=device)
    expected = seeded(F.dropout, x, save="bits")
    with torch.device("meta"):
        assert torch.equal(seeded(F.dropout, x), expected)
        assert torch.equal(seeded(F.dropout, x, save="bits"), expected)


def test_a_lazily_negated_input(device):
    x = torch.randn(100, dtype=torch.complex64, device=device).conj().imag
    assert torch.equal(seeded(F.alpha_dropout, x, 0.5, True), seeded(F.alpha_dropout, x.clone(), 0.5, True))


def test_a_subclass_that_only_labels_a_tensor_stays_one(device):
    class Image(torch.Tensor):
        pass

    x = leaf(100, device=device)
    assert type(F.dropout(x.as_subclass(Image))) is Image
    expected = with_gradient(F.dropout, x)
    actual = with_gradient(lambda x: F.dropout(x.as_subclass(Image)).as_subclass(torch.Tensor), x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def nested(layout):
    return torch.nested.nested_tensor([torch.ones(30, 4), torch.ones(20, 4)], layout=layout)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nested(torch.strided),
        lambda: nested(torch.jagged),
        lambda: TwoTensor(torch.ones(50), torch.ones(50)),
        lambda: torch.ones(50).to_sparse(),
        lambda: torch.ones(50, dtype=torch.complex64),
        lambda: torch.ones(50, dtype=torch.int64),
    ],
    ids=["nested", "jagged", "subclass", "sparse", "complex", "integer"],
)
def test_other_tensors_go_to_torch_with_a_warning(make):
    try:
        expected, outcome = str(seeded(torch.nn.functional.dropout, make()).unbind()), pytest.warns(PerformanceWarning)
    except (RuntimeError, NotImplementedError) as error:
        expected, outcome = None, pytest.raises(type(error))
    with outcome:
        assert str(seeded(F.dropout, make()).unbind()) == expected
    with pytest.raises(TypeError, match="need a dense floating-point tensor"):
        F.dropout(make(), key=Key(0))


def without_storage(x):
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.dropout(x.numpy()), TypeError, "input must be a torch.Tensor, got ndarray"),
        (lambda x: F.dropout(None, 0.5, False), TypeError, "input must be a torch.Tensor, got NoneType"),
        (lambda x: F.dropout(x, "0.5"), TypeError, "p must be a number, got str"),
        (lambda x: F.dropout(x, [0.5]), TypeError, "p must be a number, got list"),
        (lambda x: F.dropout(x, x), TypeError, "p must be a number, got Tensor"),
        (lambda x: F.dropout(x, axes=2), ValueError, "axes has 2, which is out of range for 2 dimensions"),
        (lambda x: F.dropout(x, axes=(1, -1)), ValueError, "names an axis twice"),
        (lambda x: F.dropout(x, axes=[0.0]), TypeError, "axes must be an int or a sequence of ints"),
        (lambda x: F.dropout(x, axes=None), TypeError, "axes must be an int or a sequence of ints"),
        (lambda x: F.dropout(x, key=3), TypeError, "key must be a c2dropout.Key, got int"),
        (lambda x: F.dropout(x, generator=3), TypeError, "generator must be a torch.Generator"),
        (lambda x: F.dropout(x, key=Key(0), generator=torch.Generator()), ValueError, "both were given"),
        (lambda x: F.dropout(x, 0.5, False, save="mask"), ValueError, 'save must be "auto", "bits" or "key"'),
        (lambda x: F.dropout(without_storage(x)), ValueError, "needs 256 bytes of storage, but has 0"),
        (lambda x: F.dropout(without_storage(x.t())), ValueError, "needs 256 bytes of storage, but has 0"),
        (lambda x: F.dropout1d(x[0]), RuntimeError, r"must be \(N, C, L\) or \(C, L\)"),
        (lambda x: F.keep_mask(3, 0.5, None), TypeError, "key must be a c2dropout.Key"),
        (lambda x: F.keep_mask((3, -1), 0.5, Key(0)), RuntimeError, "negative"),
        (lambda x: F.keep_mask(3, 2, Key(0)), ValueError, "keep_mask: p must be between 0 and 1"),
        (lambda x: torch.ops.c2dropout.dropout_backward(x, x, 0.5, [], False), ValueError, "mask or two int64s"),
        (lambda x: torch.ops.c2dropout.dropout_backward(x, x.byte(), 0.5, [], False), ValueError, r"uint8 \[8\]"),
        (lambda x: torch.ops.c2dropout.dropout_forward(x, 0.5, [7], False, True, [], None), ValueError, "axes has 7"),
        (lambda x: torch.ops.c2dropout.dropout_forward(x, 0.5, [], False, True, [1], None), ValueError, "a key is"),
        (lambda x: torch.ops.c2dropout.dropout_forward(x, 7.0, [], False, True, [], None), ValueError, "p must be"),
    ],
)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_bad_arguments_name_their_cause(call, error, message, mode):
    with mode(), pytest.raises(error, match=message):
        call(torch.ones(4, 16))


def test_other_names_are_torchs():
    assert F.relu is torch.nn.functional.relu
    with pytest.raises(AttributeError, match="has an attribute 'dropuot'"):
        F.dropuot  # noqa: B018
