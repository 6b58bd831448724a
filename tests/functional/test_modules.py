import copy
import inspect
import pickle

import pytest
import torch

from c2dropout import functional as F
from c2dropout import nn
from tests.functional.support import leaf, no_draws, seeded
from tests.support import assert_rate

MODULES = {
    "Dropout": (F.dropout, 3),
    "Dropout1d": (F.dropout1d, 3),
    "Dropout2d": (F.dropout2d, 4),
    "Dropout3d": (F.dropout3d, 5),
    "AlphaDropout": (F.alpha_dropout, 3),
    "FeatureAlphaDropout": (F.feature_alpha_dropout, 3),
    "DropPath": (lambda x, *arguments: F.dropout(x, *arguments, axes=(1, 2)), 3),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("always", [False, True])
def test_a_module_is_its_function(device, name, always):
    function, rank = MODULES[name]
    module, x = getattr(nn, name)(0.3, always=always), leaf(20, *[4] * (rank - 1), device=device)
    expected = seeded(function, x, 0.3, True)
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(seeded(each, x), expected)
        assert torch.equal(seeded(each.eval(), x), expected if always else x)
    assert module.state_dict() == {}


@pytest.mark.parametrize("name", [name for name in MODULES if name != "DropPath"])
@pytest.mark.parametrize("inplace", [False, True])
def test_it_passes_for_torchs(name, inplace):
    (function, rank), ours, theirs = (
        MODULES[name],
        getattr(nn, name)(0.3, inplace),
        getattr(torch.nn, name)(0.3, inplace),
    )
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    x = torch.ones([4] * rank)
    assert (ours(x) is x) == (theirs(x).data_ptr() == x.data_ptr())

    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.default) for each in parameters if each.kind is not each.KEYWORD_ONLY]

    assert positional(type(ours)) == positional(type(theirs))
    assert positional(function) == positional(getattr(torch.nn.functional, function.__name__))


def test_axes_and_a_changed_ratio():
    module, x = nn.Dropout(0.1, axes=[0, -1], always=True), torch.ones(3, 50, 4)
    assert repr(module) == "Dropout(p=0.1, inplace=False, always=True, axes=(0, -1))"
    module.p = 0.6
    assert torch.equal(seeded(module, x), seeded(F.dropout, x, 0.6, axes=(0, 2)))
    module.p = 0
    with no_draws("cpu"):
        assert module(x) is x


@pytest.mark.parametrize("shape", [(10_000,), (10_000, 3), (10_000, 2, 3, 2)])
def test_drop_path_drops_whole_samples(device, shape):
    y = nn.DropPath(0.2)(torch.ones(shape, device=device)).view(10_000, -1).cpu()
    assert torch.equal(y, y[:, :1].expand_as(y))
    assert y.unique().tolist() == [0, 1.25]
    assert_rate(y[:, 0] == 0, 0.2)


def test_bad_arguments_are_found_at_construction():
    with pytest.raises(ValueError, match="Dropout2d: p must be between 0 and 1"):
        nn.Dropout2d(1.5)
    with pytest.raises(TypeError, match="Dropout: axes must be an int or a sequence of ints"):
        nn.Dropout(axes="0")
