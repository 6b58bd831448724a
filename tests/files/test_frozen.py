"""Files that earlier releases wrote still open, and mean what they meant."""

import shutil

import numpy as np
import pytest
import torch

from c2dropout import data_parallel_model, workspace
from tests.files.freeze import FROZEN, LAYERS, RATIO, RUNS, SEED, SIZE, TENSORS, created_net, replicated_model
from tests.files.support import RECORDED, load, run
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
