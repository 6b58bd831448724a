"""Files that earlier releases wrote still open, and mean what they meant."""

import pickle
import shutil

import numpy as np
import pytest
import torch

from c2dropout import data_parallel_model, workspace
from c2dropout.predictor import predictor_exporter
from c2dropout.proto import read_net
from tests.files import freeze_torch
from tests.files.freeze import (
    FROZEN,
    LAYERS,
    RATIO,
    RUNS,
    SEED,
    SIZE,
    TENSORS,
    created_net,
    net_with_noise,
    replicated_model,
)
from tests.files.freeze_torch import Block, KeyedBlock, X, parts
from tests.files.support import RECORDED, RESULTS, cases, load, run
from tests.spec import mask_stream
from tests.support import reference_mask

pytestmark = pytest.mark.parametrize("folder", sorted(FROZEN.iterdir()), ids=lambda folder: folder.name)


def test_a_reader_keeps_its_shard_and_position(folder):
    shutil.copy(RECORDED / "examples.minidb", ".")
    load("reader", folder / "blobs.minidb")
    run("TensorProtosDBInput", "reader", ["image", "label"], batch_size=3)
    assert workspace.FetchBlob("label").tolist() == [3, 1, 3]


def test_tensors_keep_types_that_caffe2_lacks(folder):
    load(list(TENSORS), folder / "blobs.minidb")
    for name, expected in TENSORS.items():
        found = workspace.fetch_tensor(name)
        assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())


def test_masks_go_on_from_a_saved_position(device, folder):
    net = created_net(SEED + 1)
    workspace.set_dropout_state(net, torch.load(folder / "dropout_state.pt", weights_only=True))
    workspace.RunNet(net)
    expected = reference_mask([SIZE], RATIO, mask_stream.operator_seed(SEED, "DEFAULT"), 8 * RUNS)
    assert np.array_equal(workspace.FetchBlob("DEFAULT"), expected)
    drawn = torch.rand(RUNS + 1, SIZE, dtype=torch.float64, generator=torch.Generator().manual_seed(SEED))
    assert np.array_equal(workspace.FetchBlob("MT19937"), drawn[-1] < 1 - RATIO)


def test_each_replicas_masks_go_on_from_a_checkpoint(folder):
    model = replicated_model(SEED + 1)
    load(data_parallel_model.GetCheckpointParams(model), folder / "replicas.minidb")
    data_parallel_model.FinalizeAfterCheckpoint(model)
    data_parallel_model.RunNet(model, 1)
    for replica in range(2):
        for mask in (f"_{name}_mask" for name in LAYERS):
            expected = reference_mask([SIZE], RATIO, mask_stream.operator_seed(SEED, mask, 0, replica), 8 * RUNS)
            assert np.array_equal(workspace.FetchBlob(f"cpu_{replica}/{mask}"), expected)


def test_a_training_net_takes_the_same_steps(folder):
    load([], folder / "training_start.minidb", load_all=True)
    workspace.CreateNet(net := read_net(folder / "training.pb"))
    workspace.RunNet(net, RUNS)
    load([], folder / "training_end.minidb", load_all=True, add_prefix="expected/")
    names = [name.removeprefix("expected/") for name in workspace.Blobs() if name.startswith("expected/")]
    assert "cpu_1/bias" in names
    for name in names:
        np.testing.assert_allclose(*workspace.FetchBlobs([name, f"expected/{name}"]), 1e-4, 1e-5, err_msg=name)


def test_both_kinds_of_predictor(folder):
    predictor = workspace.Predictor(*((folder / name).read_bytes() for name in ("init_net.pb", "predict_net.pb")))
    np.testing.assert_allclose(predictor.run([cases.X])[-1], RESULTS["y"], rtol=1e-5)
    net = predictor_exporter.prepare_prediction_net(folder / "predictor.minidb", "minidb")
    workspace.FeedBlob("data", cases.X)
    workspace.RunNet(net)
    np.testing.assert_allclose(workspace.FetchBlob("y"), RESULTS["y"], rtol=1e-5)


def test_pickled_keys_messages_and_functions(folder):
    assert pickle.loads((folder / "values.pickle").read_bytes()) == freeze_torch.values()


def assert_trains_alike(stored, fresh):
    results = []
    for model in (stored, fresh):
        torch.manual_seed(SEED)
        y = model(x := X.clone().requires_grad_())
        results.append((y, *torch.autograd.grad(y, x, X)))
    torch.testing.assert_close(*results)


def test_pickled_modules(folder):
    stored = torch.load(folder / "modules.pt", weights_only=False)
    assert repr(stored) == repr(parts())
    assert_trains_alike(Block(*stored), Block(*parts()))


def test_pickled_modules_can_be_switched_off(folder):
    model = Block(*torch.load(folder / "modules.pt", weights_only=False))
    model.first[-2].always = False
    graph = torch.fx.symbolic_trace(model).eval()
    expected = graph(X)
    assert not torch.equal(model.train()(X), expected)
    for module in model.modules():
        if isinstance(module, torch.nn.modules.dropout._DropoutNd):
            module.p = 0
    torch.testing.assert_close(model(X), expected)


def test_a_scripted_model(folder):
    assert_trains_alike(torch.jit.load(folder / "scripted.pt"), Block(*parts()))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # From the loader of torch 2.11.
def test_an_exported_model(folder):
    fresh = KeyedBlock(*parts())
    if folder.name != "0.1.0":  # That release recorded our operators for the calls with no key too.
        fresh = torch.export.export(fresh, (X,)).module()
    assert_trains_alike(torch.export.load(folder / "exported.pt2").module(), fresh)


def since_0_2(folder, name):
    if folder.name == "0.1.0":
        pytest.skip("that release had nothing of the kind")
    return folder / name


def test_fills_go_on_from_a_saved_state(folder):
    state, expected = torch.load(since_0_2(folder, "state_with_fills.pt"), weights_only=True)
    workspace.set_dropout_state(net := net_with_noise(SEED + 1), state)
    workspace.RunNet(net)
    assert state["version"] == 2 and torch.equal(workspace.fetch_tensor("y"), expected)


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_exported_attention(folder):
    program = torch.export.load(since_0_2(folder, "attention.pt2"))
    assert "c2dropout.attention_forward" in program.graph_module.code
    assert_trains_alike(program.module(), freeze_torch.Attention())


def test_a_keyed_block_has_the_same_masks(folder):
    torch.testing.assert_close(freeze_torch.keyed_masks(), torch.load(since_0_2(folder, "keyed_masks.pt")))
