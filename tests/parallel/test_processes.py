"""Training in several processes gives what one process gives."""

import itertools
import os
import re

import numpy as np
import pytest
import torch

from c2dropout import core, data_parallel_model, model_helper, optimizer, rnn_cell, workspace
from c2dropout.operators.collectives import buckets
from tests.parallel import models
from tests.parallel.launching import LOOPBACK, launch
from tests.spec import mask_stream
from tests.support import ROOT, assert_independent, option_for, reference_mask, run_python

STEPS = 4
WIDE = 45_000  # The first weight is then large enough to travel alone, and the rest share a bucket.


def blockwise(device, devices, rendezvous):
    model = models.seeded(model_helper.ModelHelper(name="blocks"), None)
    data_parallel_model.Parallelize_BMUF(
        model,
        lambda model: None,
        models.forward,
        _plain_sgd,
        devices=devices,
        rendezvous=rendezvous,
        cpu_device=device == "cpu",
        warmup_iterations=2,
    )
    return model


def _plain_sgd(model):
    update = optimizer.SgdOptimizer(0.1)
    for param in model.GetParams():
        update(model.net, model.param_init_net, param, model.param_to_grad[param])


def everything(rank, device, devices):
    """Many checks' worth of results from one launch. With no `rank`, they are those of this process alone."""
    index, found = rank.index if rank else 0, {}

    def fresh(build=models.parallel, **options):
        workspace.ResetWorkspace()
        torch.manual_seed(5)
        return models.start(build(device, devices, rendezvous=rank and rank.rendezvous(), **options))

    for name, options in {
        "plain": {},
        "wide": dict(width=WIDE),
        "seeded": dict(ratio=models.RATIO, seed=7, norm=True),
        "unseeded": dict(ratio=models.RATIO),
    }.items():
        model = fresh(**options)
        models.train(model, range(STEPS), index)
        found[name] = models.parameters(model)
        if "ratio" in options:
            found[f"{name} masks"] = models.fetch_each(model, "_drop_mask")

    # Blobs whose shapes differ, and are empty on some ranks.
    model, net = fresh(), core.Net("sync")
    data_parallel_model.AddBlobSync(model, ["note", "flag"], net)
    for prefix in models.prefixes(model):
        workspace.FeedBlob(prefix + "note", np.full((3 - index, 2), index + 1.5), option_for(device))
        workspace.FeedBlob(prefix + "flag", np.array(index == 0), option_for(device))
    workspace.RunNetOnce(net)
    data_parallel_model.Synchronize(model, 60)
    found["synced"] = [[each.tolist() for each in models.fetch_each(model, name)] for name in ("note", "flag")]

    model = fresh(blockwise)
    models.feed(model, 0, index)
    data_parallel_model.RunWarmup(model)
    models.train(model, range(STEPS), index)
    found["blocks"] = models.parameters(model)
    found["connected"] = torch.distributed.is_initialized()
    return found


def meet_again(rank):
    """With the prefix of a run that has ended."""
    data_parallel_model.Synchronize(models.parallel(rendezvous=rank.rendezvous()), 60)
    return torch.distributed.get_world_size()


def check_everything(results, devices, tolerance):
    assert all(result["connected"] for result in results)
    replicas = len(results) * len(devices)
    joined = {name: [each for result in results for each in result[name]] for name in results[0].keys() - {"connected"}}
    alone = everything(None, "cpu", range(replicas))
    expected = {
        "plain": models.on_the_joined_batch(replicas, STEPS),
        "wide": models.on_the_joined_batch(replicas, STEPS, WIDE),
        **{name: alone[name][0] for name in ("seeded", "unseeded", "blocks")},
    }
    for name, parameters in expected.items():
        assert len(joined[name]) == replicas
        models.assert_alike(joined[name][0], parameters, tolerance)
        for other in joined[name][1:]:
            models.assert_alike(other, joined[name][0])

    for replica, mask in enumerate(joined["seeded masks"]):
        seed = mask_stream.operator_seed(7, "_drop_mask", 0, replica)
        assert np.array_equal(mask, reference_mask(mask.shape, models.RATIO, seed, 8 * (STEPS - 1)))
    for name in ("seeded masks", "unseeded masks"):
        for first, second in itertools.combinations(joined[name], 2):
            assert_independent(first, second, models.RATIO)
    for result in results:
        assert result["synced"] == [[[[1.5, 1.5]] * 3] * len(devices), [True] * len(devices)]


@pytest.mark.parametrize(("ranks", "devices"), [(1, [0]), (2, [0]), (2, [1, 3]), (3, [0]), (4, [0])])
def test_ranks_agree_with_one_process(ranks, devices, tmp_path):
    check_everything(launch(everything, ranks, tmp_path, "cpu", devices), devices, 2e-5)
    assert launch(meet_again, ranks, tmp_path) == [ranks] * ranks


def on_nccl(rank):
    backends, all_reduce = set(), torch.distributed.all_reduce

    def noting(tensor, group, **options):
        backends.add((tensor.device.type, str(torch.distributed.get_backend(group))))
        return all_reduce(tensor, group=group, **options)

    torch.distributed.all_reduce = noting
    return everything(rank, "cuda", [0]), backends


@pytest.mark.cuda
def test_one_rank_on_nccl(tmp_path):
    ((result, backends),) = launch(on_nccl, 1, tmp_path, method="spawn")
    assert backends == {("cuda", "nccl")}
    check_everything([result], [0], 5e-4)


def uneven(rank):
    """Ranks whose batches, and so whose sparse gradients, have different lengths. Rank 1's has none."""
    rank.join()
    model = model_helper.ModelHelper(name="uneven")
    shared = model.param_init_net.GaussianFill([], "shared", shape=[2])  # Unseeded, so only a broadcast aligns it.
    model.AddParameter(shared)

    def forward(model, scale):
        model.AddParameter(table := model.param_init_net.ConstantFill([], "table", shape=[4, 2], value=0.0))
        return [model.net.Gather([table, "rows"], "embedded").SumElements([], "a"), model.SumElements(shared, "b")]

    data_parallel_model.Parallelize_CPU(model, lambda model: None, forward, None, lambda m: optimizer.build_sgd(m, 1))
    rows = np.array([[[0, 3], [3, 3]], [], [[1, 3]]][rank.index], np.int64).reshape(-1, 2)
    workspace.FeedBlob("cpu_0/rows", rows)
    torch.manual_seed(rank.index)
    data_parallel_model.RunInitNet(model)
    before = workspace.FetchBlob(shared)
    data_parallel_model.RunNet(model, 2)
    assert np.array_equal(workspace.FetchBlob("cpu_0/rows"), rows)
    return workspace.FetchBlob("cpu_0/table"), before, workspace.FetchBlob(shared)


def test_uneven_sparse_gradients_and_a_parameter_outside_the_replicas(tmp_path):
    results = launch(uneven, 3, tmp_path)
    for table, before, after in results:
        assert table[:, 0].tolist() == [-2, -2, 0, -8]
        assert np.array_equal(before, results[0][1])
        np.testing.assert_allclose(after, before - 6, rtol=1e-6)


def many_gradients(rank, sizes):
    rank.join()
    calls, all_reduce = [], torch.distributed.all_reduce

    def noting(tensor, **options):
        calls.append(tensor.nbytes)
        return all_reduce(tensor, **options)

    torch.distributed.all_reduce = noting

    def forward(model, scale):
        for position, size in enumerate(sizes):
            model.AddParameter(model.param_init_net.ConstantFill([], f"w{position}", shape=[size], value=0.0))
        return [model.SumElements(w).Scale(scale=(rank.index + 1.0) * i) for i, w in enumerate(model.GetParams())]

    model = model_helper.ModelHelper(name="many")
    data_parallel_model.Parallelize_CPU(model, lambda model: None, forward, lambda model: None)
    data_parallel_model.RunInitNet(model)
    data_parallel_model.RunNet(model, 1)
    sums = [np.unique(workspace.FetchBlob(model.param_to_grad[param])).tolist() for param in model.params]
    return calls, sums, [op.type for op in model.net.Proto().op]


def test_gradients_travel_in_buckets_while_the_backward_pass_goes_on(tmp_path):
    half = buckets.ALONE_BYTES // 8
    sizes = [half] * 10 + [2 * half] + [3] * 20
    for calls, sums, kinds in launch(many_gradients, 2, tmp_path, sizes):
        assert calls == [buckets.ALONE_BYTES, buckets.BUCKET_BYTES + 240, buckets.ALONE_BYTES]
        assert sums == [[3 * position] for position in range(len(sizes))]
        assert "SumElementsGradient" in kinds[kinds.index("_StartSum") :]


def recurrent(rank):
    """Each rank's sequences have their own length, so its masks' offsets are its own."""
    rank.join()

    def forward(model, scale):
        inner = rnn_cell.DropoutCell(rnn_cell.LSTMCell(4, 4, 0.0, False, name="a"), 0.5, is_test=False, name="drop")
        cell = rnn_cell.MultiRNNCell([inner, rnn_cell.LSTMCell(4, 4, 0.0, False, name="b")], name="stack")
        states = [model.param_init_net.ConstantFill([], f"state{i}", shape=[4], value=0.0) for i in range(4)]
        output, _ = cell.apply_over_sequence(model, core.ScopedBlobReference("x"), None, states)
        return [model.net.SumElements(output, "loss")]

    def fresh():
        workspace.ResetWorkspace()
        model = model_helper.ModelHelper(name="rnn")
        build = lambda model: optimizer.build_sgd(model, 0.1)  # noqa: E731
        data_parallel_model.Parallelize_CPU(model, lambda model: None, forward, optimizer_builder_fun=build)
        workspace.FeedBlob("cpu_0/x", np.ones((3 + 2 * rank.index, 2, 4), np.float32))
        data_parallel_model.RunInitNet(model)
        return model

    model, path = fresh(), f"{rank.folder}/checkpoint"
    data_parallel_model.RunNet(model, 2)
    table = workspace.FetchBlob("rnn_dropout_state")
    if rank.index == 0:
        models.save(model, path)
    data_parallel_model.RunNet(model, 2)
    expected, model = models.parameters(model)[0], fresh()
    if rank.index == 0:
        models.load(path)
    data_parallel_model.FinalizeAfterCheckpoint(model)
    data_parallel_model.RunNet(model, 2)
    return table, models.parameters(model)[0], expected


def test_a_recurrent_net_resumes_with_each_ranks_own_offsets(tmp_path):
    for table, resumed, expected in launch(recurrent, 2, tmp_path):
        assert table[:, :, 1].tolist() == [[2 * 3 * 8], [2 * 5 * 8]]
        assert table[0, 0, 0] != table[1, 0, 0]
        models.assert_alike(resumed, expected)


def test_the_example_trains_and_resumes_under_torchrun(tmp_path):
    def run(epochs):
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        arguments = [ROOT / "examples" / "data_parallel.py", "--epochs", epochs, "--checkpoint", tmp_path / "saved"]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK}
        return run_python(*launcher, *arguments, "--device=cpu", env=environment, timeout=240).stdout

    assert re.findall(r"epoch (\d+)", run(2)) == ["1", "2"]
    printed = run(8)
    assert re.findall(r"epoch (\d+)", printed) == list("345678")
    assert "2 processes" in printed
    assert float(re.findall(r"accuracy ([\d.]+)%", printed)[-1]) > 90
