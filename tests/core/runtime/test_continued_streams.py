"""Plans and saved states continue everything random in a net: masks on each engine, and seeded fills."""

import io

import numpy as np
import pytest
import torch

from c2dropout import core, workspace
from tests.spec import mask_stream

FILLS = {
    "GaussianFill": {},
    "UniformFill": {},
    "UniformIntFill": dict(min=0, max=10**6),
    "XavierFill": {},
    "MSRAFill": {},
}
ENGINES = ["DEFAULT", "CUDNN", "MT19937"]


def noisy_net(engine="DEFAULT", seed=5, fills=FILLS):
    net = core.Net("noisy")
    net.Dropout("x", ["y", "mask"], is_test=0, engine=engine, random_seed=seed)
    for kind, arguments in fills.items():
        getattr(net, kind)([], kind, shape=[4, 5], random_seed=seed or 9, **arguments)
    workspace.FeedBlob("x", np.ones(200, np.float32))
    return net


def drawn():
    return [workspace.FetchBlob(name).tolist() for name in ("mask", *FILLS)]


def after_runs(net, count):
    torch.manual_seed(0)
    workspace.CreateNet(net, overwrite=True)
    workspace.RunNet(net, count)
    return drawn()


def run_as_plan(net, count=1):
    workspace.RunPlan(core.execution_step("step", net, count))
    return drawn()


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("engine", ENGINES)
def test_runs_and_plans_in_any_mixture_equal_one_long_run(device, engine, seed):
    net = noisy_net(engine, seed)
    expected = after_runs(net, 7)
    after_runs(net, 1)
    run_as_plan(net, 2)
    workspace.RunNet(net)
    assert run_as_plan(net, 3) == expected


def test_a_plan_restarts_a_net_that_has_changed(device):
    net = noisy_net()
    first = after_runs(net, 1)
    net.Relu("y", "z")
    assert run_as_plan(net) == first
    assert all(found != earlier for found, earlier in zip(run_as_plan(net), first, strict=True))


def test_a_plan_takes_up_a_new_choice_of_engine(monkeypatch):
    net = noisy_net()
    expected = after_runs(net, 2)[1:]
    after_runs(net, 1)
    monkeypatch.setenv("C2DROPOUT_ENGINE", "MT19937")
    assert run_as_plan(net)[1:] == expected
    assert workspace.engines_used(net)[0].engine == "MT19937"


def test_one_off_runs_restart_and_leave_the_created_net_alone(device):
    net = noisy_net()
    second, first = after_runs(net, 2), after_runs(net, 1)
    workspace.RunNetOnce(net)
    assert drawn() == first
    workspace.RunOperatorsOnce(net.Proto().op)
    assert drawn() == first
    assert run_as_plan(net) == second


def test_a_seeded_fill_draws_from_torchs_generator_with_the_operators_seed(device):
    generator = torch.Generator().manual_seed(mask_stream.operator_seed(5, "GaussianFill"))
    for count in (1, 2):
        assert after_runs(noisy_net(), count)[1] == torch.empty(4, 5).normal_(generator=generator).tolist()


@pytest.mark.parametrize("as_plan", [False, True])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_saved_state_resumes_masks_and_fills(device, engine, as_plan):
    net, file = noisy_net(engine), io.BytesIO()
    expected = after_runs(net, 4)
    after_runs(net, 3)
    torch.save(workspace.get_dropout_state(net), file)
    workspace.ResetWorkspace()
    workspace.CreateNet(resumed := noisy_net(engine, 6))
    workspace.set_dropout_state(resumed, torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    run_as_plan(resumed) if as_plan else workspace.RunNet(resumed)
    assert drawn() == expected


def test_a_state_fits_a_net_whose_fill_has_a_made_up_name():
    def create():
        net = core.Net("unnamed")
        noise = net.GaussianFill([], shape=[3], random_seed=1)
        workspace.CreateNet(net)
        return net, noise

    (first, noise), (second, other) = create(), create()
    workspace.set_dropout_state(second, workspace.get_dropout_state(first))
    assert workspace.RunNet(first) and workspace.RunNet(second) and noise != other
    assert np.array_equal(*workspace.FetchBlobs([noise, other]))


def test_a_version_1_state_moves_the_masks_and_leaves_the_fills():
    net = noisy_net()
    expected = [after_runs(net, 4)[0], *after_runs(net, 1)[1:]]
    workspace.CreateNet(net, overwrite=True)
    position = {"mask": "mask", "seed": mask_stream.operator_seed(5, "mask"), "offset": 24}
    workspace.set_dropout_state(net, {"version": 1, "streams": [position], "cudnn": []})
    workspace.RunNet(net)
    assert drawn() == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(version=3), "has version 3"),
        (lambda state: state["fills"].pop(), "is for the random fills"),
        (lambda state: state["fills"][1].update(output="other"), "is for the random fills"),
        (lambda state: state["fills"][4].update(generator=b"1234"), "damaged fill generator"),
        (lambda state: state["fills"][4].update(generator=7), "not a state from"),
        (lambda state: state["streams"].pop(), "is for the masks"),
    ],
)
def test_a_state_whose_fills_do_not_fit_changes_nothing(damage, message):
    after_runs(net := noisy_net(), 1)
    state = workspace.get_dropout_state(net)
    assert state["version"] == 2
    workspace.RunNet(net)
    before = workspace.get_dropout_state(net)
    damage(state)
    with pytest.raises(ValueError, match=message):
        workspace.set_dropout_state(net, state)
    assert workspace.get_dropout_state(net) == before
