"""What only the CUDNN engine has: its state."""

import numpy as np
import pytest
import torch

from c2dropout import core, workspace
from c2dropout._warnings import PerformanceWarning
from c2dropout.kernels.backends import cudnn
from c2dropout.kernels.backends.cudnn import library
from c2dropout.kernels.mask import packing
from tests.kernels.backends.test_cuda import kernel_names
from tests.support import assert_independent, assert_rate, option_for, run_operator

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def on_the_gpu():
    with core.DeviceScope(option_for("cuda")):
        yield


@pytest.fixture
def set_ups(monkeypatch):
    """The seed of each call that makes cuDNN set a state up."""
    assert cudnn.is_usable(GPU)
    seeds, real = [], library.load().cudnnSetDropoutDescriptor

    def spy(descriptor, handle, p, state, size, seed):
        if state:
            seeds.append(seed)
        return real(descriptor, handle, p, state, size, seed)

    monkeypatch.setattr(library.load(), "cudnnSetDropoutDescriptor", spy)
    return seeds


def two_layers(seed):
    net = core.Net("net")
    first, _ = net.Dropout(["x", "ratio"], ["h", "m0"], engine="CUDNN", is_test=0, random_seed=seed)
    second, _ = net.Dropout(first, ["y", "m1"], engine="CUDNN", ratio=0.5, is_test=0, random_seed=seed)
    net.AddGradientOperators([second])
    workspace.FeedBlob("ratio", np.float32(0.5), option_for("cpu"))
    workspace.CreateNet(net, input_blobs=["x"])
    return net


@pytest.mark.parametrize("seed", [None, 5])
def test_one_set_up_serves_every_shape_and_ratio(set_ups, seed):
    net = two_layers(seed)
    assert len(set_ups) == 1
    for batch, ratio in [(4, 0.5), (7, 0.25), (4, 0.75), (0, 0.5), (4, 0.5)]:
        workspace.FeedBlob("x", np.ones((batch, 3000), np.float32))
        workspace.FeedBlob("ratio", np.float32(ratio), option_for("cpu"))
        workspace.RunNet(net)
        y, dx, first, second = workspace.FetchBlobs(["y", "x_grad", "m0", "m1"])
        np.testing.assert_allclose([y, dx], [first * second * 2 / (1 - ratio)] * 2, rtol=1e-6)
        if batch:
            assert_rate(~first, ratio)
            assert {use.engine for use in workspace.engines_used(net) if "Dropout" in use.operator} == {"CUDNN"}
    assert len(set_ups) == 1


def test_one_off_runs_depend_only_on_the_state_of_torchs_generators():
    def masks(draws_before, runs):
        torch.manual_seed(11)
        for _ in range(draws_before):
            torch.rand(8, device=GPU)
        ones = [np.ones(500, np.float32)]
        return [run_operator("Dropout", ones, 2, is_test=0, engine="CUDNN")[1].tobytes() for _ in range(runs)]

    histories = [(0, 1), (2, 2), (5, 3), (0, 2), (4, 1)]
    found = [masks(*history) for history in histories]
    assert [masks(*history) for history in reversed(histories)] == found[::-1]
    assert len(set(found[2])) == 3


def test_the_library_really_runs():
    net = two_layers(1)
    workspace.FeedBlob("x", np.ones(1000, np.float32))
    names = kernel_names(lambda: workspace.RunNet(net))
    assert sum("cudnn" in name and "dropout" in name for name in names) == 4, names


def test_a_state_used_from_two_streams_gives_the_masks_of_one():
    workspace.FeedBlob("x", np.ones(2**20, np.float32))
    net = two_layers(1)
    expected = [workspace.RunNet(net) and workspace.FetchBlob("m0") for _ in range(2)]
    workspace.CreateNet(net, overwrite=True)
    state = next(iter(workspace.spaces.current().nets[net.Name()].randomness.cudnn_states.values()))
    x, results = workspace.fetch_tensor("x"), []
    torch.cuda.synchronize()
    for stream, delay in [(torch.cuda.Stream(), 100_000_000), (torch.cuda.Stream(), 0)]:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(delay)
            results += [cudnn.forward(x, 0.5, state, bits=packing.empty_bits(len(x), GPU)) for _ in range(2)]
    torch.cuda.synchronize()
    assert np.array_equal([(y != 0).cpu() for y in results[::2]], expected)


def test_one_off_runs_on_two_streams_are_uncorrelated():
    masks = []
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            masks.append(run_operator("Dropout", [np.ones(50_000, np.float32)], 2, is_test=0, engine="CUDNN")[1])
        stream.synchronize()
    assert_independent(*masks, 0.5)


def test_a_state_of_the_wrong_size_is_refused():
    net = two_layers(1)
    state = workspace.get_dropout_state(net)
    state["cudnn"][0] = state["cudnn"][0][:-4]
    with pytest.raises(ValueError, match="this GPU and cuDNN use"):
        workspace.set_dropout_state(net, state)


def test_an_unknown_mask_layout_means_default_with_a_warning(monkeypatch):
    real = packing.unpack
    cudnn.is_usable.cache_clear()
    monkeypatch.setattr(packing, "unpack", lambda bits, shape: real(bits, shape).flip(0))
    try:
        with pytest.warns(PerformanceWarning, match="lays out its dropout masks"):
            net = two_layers(1)
    finally:
        cudnn.is_usable.cache_clear()
    assert {use.engine for use in workspace.engines_used(net)} == {"DEFAULT"}
