"""When ranks come to differ in the middle of a run, each one names the difference, and none hangs or aborts."""

import numpy as np
import pytest
import torch

from c2dropout import core, data_parallel_model, model_helper, workspace
from c2dropout.operators.collectives import buckets
from tests.parallel import models
from tests.parallel.launching import launch

LARGE = buckets.ALONE_BYTES // 4
# In the order in which they are summed.
SIZES = {"small": [3, 4, 5], "large": [LARGE, 4, LARGE, 5]}
CHANGES = {"type": lambda x: x.astype(np.float64), "shape": lambda x: np.append(x, x[:1], 0)}


def summing(sizes, parallelize=data_parallel_model.Parallelize_CPU):
    """Each parameter's gradient is the number of its rank, from 1."""

    def forward(model, scale):
        for position in reversed(range(len(sizes))):
            model.AddParameter(model.param_init_net.ConstantFill([], f"w{position}", shape=[sizes[position]]))
        weight = torch.distributed.get_rank() + 1.0
        return [model.SumElements(each).Scale(scale=weight) for each in model.GetParams()]

    workspace.ResetWorkspace()
    model = model_helper.ModelHelper(name="sums")
    parallelize(model, models.nothing, forward, models.nothing, barrier_net_timeout_sec=60)
    data_parallel_model.RunInitNet(model)
    data_parallel_model.RunNet(model, 2)
    return model


def change(name, how):
    workspace.FeedBlob(name, CHANGES[how](workspace.FetchBlob(name)))


def error_of(work, *arguments):
    with pytest.raises(core.OperatorError) as raised:
        work(*arguments)
    return str(raised.value)


def one_rank_changes(rank):
    """Each error, and the words that it must have."""
    rank.join()
    found = []
    for how, words in (("type", "rank 1 has torch.float64"), ("shape", "rank 1 has torch.float32 [")):

        def attempt(
            model, name, expected, work=lambda model: data_parallel_model.RunNet(model, 1), how=how, words=words
        ):
            if rank.index == 1:
                change(name, how)
            found.append((error_of(work, model), [words, expected]))

        for sizes in SIZES.values():
            for position in range(len(sizes)):
                attempt(summing(sizes), f"cpu_0/w{position}", f'"cpu_0/w{position}_grad"')
        attempt(summing(SIZES["large"], data_parallel_model.Parallelize_CPU_BMUF), "cpu_0/w2", '"cpu_0/w2"')

        def forward(model, scale):
            model.AddParameter(model.param_init_net.ConstantFill([], "statistics", shape=[2]), "COMPUTED_PARAM")
            model.AddParameter(table := model.param_init_net.ConstantFill([], "table", shape=[4, 2]))
            return [model.net.Gather([table, model.net.Const([1], "rows", np.int32)], "taken").SumElements([], "loss")]

        def started(synced=()):
            workspace.ResetWorkspace()
            model = model_helper.ModelHelper(name="mixed")
            data_parallel_model.Parallelize_CPU(model, models.nothing, forward, models.nothing)
            data_parallel_model.AddBlobSync(model, synced)
            workspace.FeedBlob("cpu_0/note", np.ones(2, np.float32))
            data_parallel_model.RunInitNet(model)
            data_parallel_model.RunNet(model, 2)
            return model

        attempt(started(), "cpu_0/statistics", '"cpu_0/statistics"')
        if how == "type":
            attempt(started(["note"]), "cpu_0/note", '"cpu_0/note"')
            attempt(started(), "cpu_0/table", '"cpu_0/table"', data_parallel_model.FinalizeAfterCheckpoint)
            attempt(started(), "cpu_0/table", "taken_grad", words="rank 1 has rows of torch.float64")

    model = started(["note"])
    if rank.index == 1:
        workspace.FeedBlob("cpu_0/note", "text")
    found.append((error_of(data_parallel_model.RunNet, model, 1), ['rank 1 has bytes for "cpu_0/note"']))

    work = data_parallel_model.Synchronize if rank.index == 1 else lambda model: data_parallel_model.RunNet(model, 1)
    found.append((error_of(work, started()), ["rank 1 has waiting for the others"]))
    return found


def test_all_ranks_name_a_blob_that_has_changed_on_one(tmp_path):
    for found in launch(one_rank_changes, 3, tmp_path):
        assert len(found) == 23
        for message, expected in found:
            assert all(words in message for words in expected), message
            assert "died" not in message


def gradients(model):
    data_parallel_model.RunNet(model, 1)
    return [np.unique(workspace.FetchBlob(model.param_to_grad[param])).tolist() for param in model.params]


def harmless_changes(rank):
    rank.join()
    found = []
    for sizes in SIZES.values():
        model = summing(sizes)
        for position in range(len(sizes)):
            for how in CHANGES:
                change(f"cpu_0/w{position}", how)
                found += gradients(model) + gradients(model)
        for alone in range(2):
            if rank.index == alone:
                data_parallel_model.CreateNet(model, overwrite=True)
            found += gradients(model) + gradients(model)

    trained = []
    for recreates in (False, True):
        workspace.ResetWorkspace()
        model = models.start(models.parallel(seed=1, ratio=models.RATIO, norm=True))
        for step in range(4):
            if recreates and step % 2 == rank.index:
                data_parallel_model.CreateNet(model, overwrite=True)
            models.train(model, [step], rank.index)
        trained += models.parameters(model)
    return found, trained


def test_all_ranks_may_change_a_blob_and_one_alone_may_create_the_net_again(tmp_path):
    for found, trained in launch(harmless_changes, 2, tmp_path):
        assert len(found) > 100 and all(each == [3] for each in found)
        models.assert_alike(*trained)


def count_meetings(rank):
    rank.join()
    counts, all_gather = [], torch.distributed.all_gather

    def counting(*arguments, **options):
        counts[-1] += 1
        return all_gather(*arguments, **options)

    for sizes in (SIZES["small"], [LARGE] * 6):
        model = summing(sizes)
        counts.append(0)
        torch.distributed.all_gather = counting
        data_parallel_model.RunNet(model, 1)
        torch.distributed.all_gather = all_gather
    return counts


def test_a_step_meets_at_most_twice_for_its_sums(tmp_path):
    assert launch(count_meetings, 2, tmp_path) == [[1, 2]] * 2
