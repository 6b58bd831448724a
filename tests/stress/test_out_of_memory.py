"""Requests that no machine can meet, after which everything still works."""

import numpy as np
import pytest
import torch

from c2dropout import core, functional, kernels, workspace
from c2dropout.core.runtime import blobs
from tests.stress.support import IMPOSSIBLE, checked_run, dropout_net
from tests.support import reference_mask

NO_MEMORY = "(can't allocate memory|not enough memory|out of memory)"


def endless(device):
    return torch.ones(1, device=device).expand(IMPOSSIBLE)


def error_type(device):
    return torch.OutOfMemoryError if device == "cuda" else RuntimeError


def test_an_operator_is_named_and_its_net_runs_again(device, engine):
    net = dropout_net(device, engine=engine)
    state = workspace.get_dropout_state(net)
    first = checked_run(net)
    workspace.feed_tensor("x", endless(device))
    with pytest.raises(error_type(device), match=rf'Dropout \(operator 0 of net "{net}"\): .*{NO_MEMORY}'):
        workspace.RunNet(net)
    workspace.FeedBlob("x", np.ones(256, np.float32))
    workspace.set_dropout_state(net, state)
    assert np.array_equal(checked_run(net), first)


def test_a_failed_feed_keeps_the_old_value_and_adds_no_blob(device):
    workspace.FeedBlob("old", np.float32([1, 2]))
    for name in ("old", "new"):
        with pytest.raises(error_type(device), match=f'blob "{name}": .*{NO_MEMORY}'):
            workspace.FeedBlob(name, endless(device))
        with pytest.raises(MemoryError, match="Unable to allocate"):
            workspace.FeedBlob(name, np.broadcast_to(np.float32(1), IMPOSSIBLE))
    assert workspace.Blobs() == ["old"] and workspace.FetchBlob("old").tolist() == [1, 2]


@pytest.mark.parametrize(
    "form",
    [
        lambda x, key: functional.dropout(x, key=key),
        lambda x, key: functional.dropout(x.requires_grad_(), key=key, save="bits"),
        lambda x, key: functional.fused_dropout(x, activation="relu", key=key),
    ],
)
@pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning")
def test_a_function_raises_torchs_error_and_works_again(device, form):
    with pytest.raises(error_type(device), match=NO_MEMORY):
        form(endless(device), kernels.Key(1))
    assert torch.equal(form(torch.ones(99, device=device), kernels.Key(1)).cpu(), 2.0 * reference_mask([99], 0.5, 1))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), MemoryError()])
@pytest.mark.parametrize("room", [0, 1, 2])
def test_an_update_that_has_room_for_only_some_outputs_loses_no_input(device, monkeypatch, room, error):
    names, real, made = ["gradient", "momentum", "weights"], blobs.allocate, []

    def allocate(*arguments):
        if len(made) == room:
            raise error
        made.append(real(*arguments).fill_(torch.nan))
        return made[-1]

    for name in (*names, "rate"):
        workspace.feed_tensor(name, torch.ones(1, device=device))
    monkeypatch.setattr(blobs, "allocate", allocate)
    update = core.CreateOperator("MomentumSGDUpdate", [*names[:2], "rate", names[2]], names, momentum=0.5)
    kind = core.OperatorError if isinstance(error, MemoryError) else torch.OutOfMemoryError
    with pytest.raises(kind, match=r"MomentumSGDUpdate: (out of memory|MemoryError)"):
        workspace.RunOperatorOnce(update)
    assert [each.item() for each in workspace.FetchBlobs(names)] == [1, 1, 1]
