"""A resumed run equals one that went on, whatever its replicas have of their own, and no two of them draw alike."""

import functools
import itertools
import os

import numpy as np
import pytest
import torch

from c2dropout import core, data_parallel_model, model_helper, workspace
from c2dropout.data_parallel_model import GetCheckpointParams
from tests.parallel.launching import launch
from tests.parallel.resuming import PARTS, build, going_on_and_resuming, results, resume, save, start, train

CASES = [
    (parts, blockwise, seed)
    for parts in [(), *((part,) for part in PARTS), PARTS[:4]]
    for blockwise in (False, True)
    for seed in (None, 3)
    if not (blockwise and "late noise" in parts)
]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("parts", "blockwise", "seed"), CASES, ids=str)
def test_devices_resume_exactly(parts, blockwise, seed, monkeypatch):
    if "twisters" in parts:
        monkeypatch.setenv("C2DROPOUT_ENGINE", "MT19937")
    expected, found = going_on_and_resuming(lambda: build(parts, (0, 1, 2), blockwise, seed), "saved")
    assert found == expected


def resume_every_case(rank, devices):
    rank.join()
    found = []
    for parts, blockwise, seed in CASES:
        os.environ["C2DROPOUT_ENGINE"] = "MT19937" if "twisters" in parts else "DEFAULT"
        make = functools.partial(build, parts, devices, blockwise, seed)
        found.append(going_on_and_resuming(make, f"{rank.folder}/saved", rank.index))
    return found


@pytest.mark.parametrize(("ranks", "devices"), [(2, [0, 1]), (3, [0])])
def test_processes_resume_exactly_from_what_rank_0_saved(ranks, devices, tmp_path):
    for found in launch(resume_every_case, ranks, tmp_path, devices):
        assert [case for case, (expected, resumed) in zip(CASES, found, strict=True) if resumed != expected] == []


def uneven_blocks(rank):
    rank.join()
    train(model := start(build(PARTS[:3], [0], blockwise=True)), range(2), rank.index, steps=1 + 2 * rank.index)
    if rank.index == 0:
        save(GetCheckpointParams(model), f"{rank.folder}/saved")
    table = workspace.FetchBlob("train_dropout_state")
    train(model, [2], rank.index)
    return table[:, 0, 1].tolist(), results(model)


def test_blocks_may_be_uneven_and_two_processes_resume_as_two_devices(tmp_path):
    (offsets, first), (same, second) = launch(uneven_blocks, 2, tmp_path)
    assert offsets == same == [16, 48]
    resume(model := start(build(PARTS[:3], blockwise=True)), tmp_path / "saved")
    train(model, [2])
    found = results(model)
    assert (found["cpu_0/loss"], found["cpu_1/loss"]) == (first["cpu_0/loss"], second["cpu_0/loss"])


def test_a_checkpoint_after_the_warm_up_resumes_exactly():
    data_parallel_model.RunWarmup(model := start(build(["dropout"], blockwise=True, warmup_iterations=3)))
    save(GetCheckpointParams(model), "saved")
    train(model, [1])
    expected = results(model)
    workspace.ResetWorkspace()
    resume(start(model), "saved")
    train(model, [1])
    assert results(model) == expected


def draws(model, layer="fc"):
    names = (
        f"cpu_{number}/{name}" for number in model.GetDevices() for name in (f"_{layer}_drop_mask", f"{layer}_noise")
    )
    return [workspace.FetchBlob(name).tobytes() for name in names]


def noise_of_each_rank(rank):
    rank.join()
    found = []
    for seed in (None, 3):
        workspace.ResetWorkspace()
        train(start(build(["noise", "late noise"], seed=seed)), [0])
        found += [workspace.FetchBlob(f"cpu_{n}/{name}").flat[0] for n in (0, 1) for name in ("fc_noise", "offset")]
    return found


def test_ranks_that_seed_torch_alike_draw_their_own_noise(tmp_path):
    assert len(set(itertools.chain(*launch(noise_of_each_rank, 2, tmp_path)))) == 16


@pytest.mark.parametrize("blockwise", [False, True])
@pytest.mark.parametrize(("engine", "seed"), [("DEFAULT", 3), ("DEFAULT", None), ("MT19937", 3)])
def test_a_replica_that_leaves_and_returns_goes_on_where_it_stopped(engine, seed, blockwise, monkeypatch):
    monkeypatch.setenv("C2DROPOUT_ENGINE", engine)
    train(model := start(build(PARTS[:2], range(3), blockwise, seed)), range(2))
    save(GetCheckpointParams(model), "saved")
    train(model, [2])
    expected = draws(model)[4:]
    for count in (1, 2, 3):
        workspace.ResetWorkspace()
        resume(model := start(build(PARTS[:2], range(count), blockwise, seed), count), "saved")
        train(model, [2])
        save(GetCheckpointParams(model), "saved")
    assert draws(model)[4:] == expected


def first_release_blobs(model):
    return [blob for blob in GetCheckpointParams(model) if "_data_parallel_" not in str(blob)]


@pytest.mark.parametrize("load_all", [False, True])
@pytest.mark.parametrize("parts", [[], ["noise"], ["dropout", "noise", "memory"]])
def test_a_checkpoint_of_the_first_release_gives_all_replicas_the_first_ones_state(parts, load_all):
    train(model := start(build(parts, blockwise=True)), range(2))
    save(first_release_blobs(model), "saved")
    expected = workspace.FetchBlob("cpu_0/fc_w_momentum")
    train(model, [2])  # The records of this later state must not be used.
    resume(model, "saved", load_all=load_all)
    assert np.array_equal(workspace.FetchBlobs(["cpu_0/fc_w_momentum", "cpu_1/fc_w_momentum"]), [expected] * 2)
    train(model, [2], steps=1)
    if "dropout" in parts:
        assert workspace.FetchBlob("train_dropout_state")[:, 0, 1].tolist() == [40, 40]


def test_load_still_misses_the_masks_and_parameters():
    train(model := start(build(["dropout"])), [0])
    for missing in ("train_dropout_state", "cpu_0/fc_b"):
        save(GetCheckpointParams(model) - {missing}, "saved")
        with pytest.raises(core.OperatorError, match=f'there is no blob "{missing}"'):
            resume(model, "saved")


def test_a_checkpoint_records_each_replica_only_if_their_state_differs():
    def has_record(model):
        return any("_data_parallel_replicas" in str(blob) for blob in GetCheckpointParams(model))

    assert not has_record(build(["dropout", "noise", "made-up names"]))
    assert not has_record(build(["memory"], [0]))
    assert has_record(build(["memory"]))


@pytest.mark.parametrize("record", ["generators", "replicas"])
@pytest.mark.parametrize(
    ("words", "message"),
    [([2, 0, 0], "has version 2"), ([1, 0, 1, 9], "damaged"), ([1, 0, -1], "damaged"), ([0.5], "vector of int64")],
)
def test_a_record_that_cannot_be_read_is_refused(record, words, message):
    model = start(build(["noise", "memory"]))
    workspace.FeedBlob(f"train_data_parallel_{record}", np.array(words))
    with pytest.raises((ValueError, core.OperatorError), match=message):
        data_parallel_model.FinalizeAfterCheckpoint(model)
        train(model, [0])


@pytest.mark.parametrize("other", [dict(layer="critic"), dict(seed=4), {}], ids=["layers", "seed", "nothing"])
@pytest.mark.parametrize("run", [workspace.RunNet, workspace.RunNetOnce])
def test_models_with_one_name_draw_as_if_each_were_alone(other, run):
    def second_draws(runs_of_first):
        workspace.ResetWorkspace()
        first, second = start(build(PARTS[:2], name=None)), start(build(PARTS[:2], name=None, **other))
        for model in ([first] * runs_of_first + [second]) * 2:
            run(model.net)
        return draws(second, other.get("layer", "fc"))

    assert second_draws(2) == second_draws(0)


@pytest.mark.parametrize("load_all", [False, True])
@pytest.mark.parametrize("alone", [False, True])
def test_models_with_one_name_have_their_own_checkpoints(alone, load_all):
    def models(layers):
        workspace.ResetWorkspace()
        return [start(build(PARTS[:2], blockwise=True, name=None, layer=layer)) for layer in layers]

    first, second = models(["generator", "fc"])
    train(second, [0])
    train(first, range(3))
    save(GetCheckpointParams(second), "saved")
    train(second, [1])
    expected = results(second)
    second = models(["fc"] if alone else ["generator", "fc"])[-1]
    resume(second, "saved", load_all=load_all)
    train(second, [1])
    assert results(second) == expected


def test_the_second_model_of_a_name_opens_a_checkpoint_that_has_no_tag():
    train(model := start(build(["dropout"])), [0])
    save(first_release_blobs(model), "saved")
    train(model, [1])
    expected = results(model)
    workspace.ResetWorkspace()
    start(build(["dropout"], layer="generator"))
    resume(model := start(build(["dropout"])), "saved")
    train(model, [1])
    assert results(model) == expected
    assert workspace.FetchBlob("train_dropout_state").size == 0


def test_models_that_came_to_one_blob_from_two_workspaces_are_refused():
    first = build(["dropout"])
    workspace.ResetWorkspace()
    second = start(build(["dropout"], layer="critic"))
    train(start(first), [0])
    with pytest.raises(core.OperatorError, match=r"in use by another model.*different names"):
        train(second, [0])


def test_a_plan_and_a_net_that_is_created_again_go_on_with_masks_and_noise():
    train(model := start(build(PARTS[:2], seed=None)), [0], steps=4)
    expected = draws(model)
    workspace.ResetWorkspace()
    train(start(model), [0], steps=1)
    workspace.RunPlan(core.execution_step("step", model.net))
    data_parallel_model.CreateNet(model, overwrite=True)
    workspace.RunNet(model.net)
    workspace.RunNetOnce(model.net)
    assert draws(model) == expected


def test_resetting_the_momentum_covers_a_sparse_update():
    def forward(model, scale):
        model.AddParameter(table := model.param_init_net.ConstantFill([], "table", shape=[3, 2], value=1.0))
        return [model.net.Gather([table, model.net.Const([1], "rows", np.int32)], "taken").SumElements([], "loss")]

    def update(model):
        (table,), rate = model.GetParams(), model.param_init_net.ConstantFill([], "rate", shape=[1], value=0.1)
        grad, velocity = model.param_to_grad[table], model.param_init_net.ConstantFill(table, "velocity", value=0.0)
        inputs = [grad.values, velocity, rate, table, grad.indices]
        model.net.SparseMomentumSGDUpdate(inputs, [grad.values, velocity, table], momentum=0.9)

    model = model_helper.ModelHelper()
    data_parallel_model.Parallelize_CPU_BMUF(
        model, lambda _: None, forward, update, devices=[0], reset_momentum_sgd=True
    )
    train(start(model), [0])
    assert workspace.FetchBlob("cpu_0/table").min() < 1
    assert not workspace.FetchBlob("cpu_0/velocity").any()


@pytest.mark.cuda
@pytest.mark.parametrize("seed", [None, 3])
def test_noise_on_a_gpu_resumes_there_and_its_state_loads_on_the_cpu(seed):
    def create(on_cpu):
        def forward(model, scale):
            return [model.net.GaussianFill([], "noise", shape=[64]).SumElements([], "loss")]

        workspace.ResetWorkspace()
        model = model_helper.ModelHelper(name="train")
        with core.DeviceScope(core.DeviceOption(0, random_seed=seed)):
            data_parallel_model.Parallelize(
                model, lambda _: None, forward, lambda _: None, devices=[0], cpu_device=on_cpu
            )
        data_parallel_model.RunInitNet(model)
        return model

    data_parallel_model.RunNet(model := create(False), 2)
    save(GetCheckpointParams(model), "saved")
    data_parallel_model.RunNet(model, 1)
    expected = workspace.fetch_tensor("gpu_0/noise").cpu()
    for prefix in ("gpu", "cpu"):
        resume(model := create(prefix == "cpu"), "saved")
        data_parallel_model.RunNet(model, 1)
        found = workspace.fetch_tensor(f"{prefix}_0/noise").cpu()
        assert torch.equal(found, expected) == (prefix == "gpu" or seed is not None)
