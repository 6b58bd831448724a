"""What the launcher asks of the CUDA driver, and what it makes of the answers."""

import contextlib
import types
import unittest.mock

import pytest
import torch

from c2dropout import functional as F
from c2dropout import kernels
from c2dropout.kernels import Key, fused
from c2dropout.kernels.cuda import CudaBackend, compiler, launcher
from c2dropout.kernels.fallback import PerformanceWarning
from c2dropout.kernels.jobs import Masking
from c2dropout.kernels.portable import PortableBackend
from c2dropout.kernels.replay import history_of
from tests.functional.support import captured, leaf
from tests.support import DTYPES, assert_same_bits, reference_mask, reference_values

driver = pytest.importorskip("cuda.bindings.driver")
GPU, OK, MODES = torch.device("cuda", 0), driver.CUresult.CUDA_SUCCESS, driver.CUstreamCaptureMode


@pytest.fixture
def fresh_back_ends():
    forget = kernels.backend_for.cache_clear  # A test may replace the function.
    forget()
    yield
    forget()


class Driver:
    """Stands in for the driver, with one thread's contexts and capture mode."""

    def __init__(self):
        self.contexts, self.mode, self.loads, self.answer = [], MODES.CU_STREAM_CAPTURE_MODE_GLOBAL, [], OK

    def cuDeviceGet(self, index):
        return OK, index

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, 100 + device

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self.mode = self.mode, mode
        return OK, before

    def cuLibraryLoadData(self, image, *_):
        return OK, image

    def cuLibraryGetKernel(self, library, name):
        return OK if name in library else driver.CUresult.CUDA_ERROR_NOT_FOUND, 1

    def cuKernelGetFunction(self, kernel):
        self.loads.append((list(self.contexts), self.mode))
        return driver.CUresult(self.answer), 2


@pytest.fixture
def mock(monkeypatch, tmp_path, fresh_back_ends):
    made = Driver()
    for name in filter(lambda name: name.startswith("cu"), dir(made)):
        monkeypatch.setattr(driver, name, getattr(made, name))
    addresses = dict.fromkeys(launcher._DRIVER_FUNCTIONS, 0)
    monkeypatch.setattr(
        launcher, "ctypes", types.SimpleNamespace(**{**vars(launcher.ctypes), "CDLL": lambda _: addresses})
    )
    monkeypatch.setattr(launcher.torch_private, "current_raw_stream", lambda index: 0)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    monkeypatch.setenv("C2DROPOUT_CACHE_DIR", str(tmp_path))
    yield made
    assert (made.contexts, made.mode) == ([], MODES.CU_STREAM_CAPTURE_MODE_GLOBAL)


def test_code_is_loaded_in_its_devices_context_and_in_relaxed_mode(mock):
    assert isinstance(kernels.backend_for(torch.device("cuda", 3)), CudaBackend)
    assert mock.loads == [([103], MODES.CU_STREAM_CAPTURE_MODE_RELAXED)]


@pytest.mark.parametrize("answer", sorted(launcher._REFUSALS))
def test_a_driver_that_refuses_the_code_means_the_portable_back_end(mock, answer):
    mock.answer = getattr(driver.CUresult, answer)
    with pytest.warns(PerformanceWarning, match=f"the CUDA driver refuses what NVRTC .*{answer}"):
        assert isinstance(kernels.backend_for(GPU), PortableBackend)


def test_a_passing_failure_is_raised_and_not_remembered(mock):
    mock.answer = driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(RuntimeError, match="CUDA_ERROR_OUT_OF_MEMORY on cuda:0"):
        kernels.backend_for(GPU)
    mock.answer = OK
    assert isinstance(kernels.backend_for(GPU), CudaBackend)


def test_a_code_that_the_bindings_do_not_know_is_named(mock):
    mock.answer = 987
    with pytest.raises(RuntimeError, match=r"the CUDA driver failed on cuda:0.*987"):
        kernels.backend_for(GPU)


def expected(x):
    return reference_values(x, reference_mask(x.shape, 0.3, 1), 0.3)


@pytest.mark.cuda
def test_code_for_another_gpu_means_the_portable_back_end(monkeypatch, fresh_back_ends):
    other = "sm_75" if torch.cuda.get_device_capability()[0] > 7 else "sm_90"
    monkeypatch.setattr(compiler, "target_for", lambda capability: other)
    x = torch.randn(1000, device=GPU)
    with pytest.warns(PerformanceWarning, match="the CUDA driver refuses"):
        assert_same_bits(kernels.draw(x, 0.3, Key(1)), expected(x))


@pytest.mark.cuda
@pytest.mark.parametrize("target", [None, "compute_75"])
def test_a_kernels_first_use_may_be_in_a_graph(monkeypatch, fresh_back_ends, target):
    if target:
        use_ptx(monkeypatch, target)
    x, graph = torch.randn(1000, device=GPU), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kernels.draw(x, 0.3, Key(1))
    graph.replay()
    assert_same_bits(y, expected(x))


def use_ptx(monkeypatch, target):
    major, minor = map(int, compiler.nvrtc_version().split("."))
    if driver.cuDriverGetVersion()[1] < 1000 * major + 10 * minor:
        pytest.skip("the driver is older than NVRTC, so it cannot read its PTX")
    monkeypatch.setattr(compiler, "target_for", lambda capability: target)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_code_for_gpus_before_ampere_gives_the_same_bits(monkeypatch, fresh_back_ends, dtype):
    """They round to bfloat16, and pass a NaN through ReLU, without an instruction for it. PTX runs that code here."""
    use_ptx(monkeypatch, "compute_75")
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16 if dtype.itemsize > 2 else dtype)
    x = every.to(GPU, dtype)
    assert_same_bits(kernels.draw(x, 0.3, Key(1)), expected(x))
    rectified = fused.forward(x, Masking(0.3, Key(1), None), activation="relu")
    torch.testing.assert_close(rectified.cpu(), expected(x.cpu().relu()), rtol=0, atol=0, equal_nan=True)


@pytest.mark.cuda
@pytest.mark.parametrize("way", ["context", "stream"])
def test_in_a_green_context_a_kernel_keeps_its_place_among_torchs(way):
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    green, x = green_contexts.GreenContext.create(num_sms=16, device_id=0), torch.zeros(1 << 16, device=GPU)
    for value in range(1, 4):  # The first rounds load kernels and allocate, which may wait for the GPU.
        torch.cuda.synchronize()
        with contextlib.ExitStack() as undo:
            if way == "context":
                green.set_context()
                undo.callback(green.pop_context)
            else:
                undo.enter_context(torch.cuda.stream(green.Stream()))
            torch.cuda._sleep(100_000_000)
            x.fill_(value)
            results = [kernels.draw(x, 0.3, Key(1)), fused.forward(x, Masking(0.3, Key(1)), activation="relu")]
            torch.cuda.current_stream().synchronize()
        torch.cuda.synchronize()
        for y in results:
            assert_same_bits(y, expected(x))


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning")
@pytest.mark.parametrize("options", [{}, dict(save="bits"), dict(shard=((4, 9, 20), (0, 1, 3))), dict(key=Key(3))])
def test_the_portable_back_end_replays_the_same_masks_in_a_graph(monkeypatch, fresh_back_ends, options):
    x = leaf(4, 6, 8, device=GPU)

    def work():
        y = F.dropout(x, **options) + F.fused_dropout(x, activation="relu", **options)
        y = y + F.dropout_add_norm(x, None, torch.ones(8, device=GPU))[1]
        return y, torch.autograd.grad(y.sum(), x)[0]

    def replays():
        replay = captured(work)
        torch.manual_seed(1)
        return [replay() for _ in range(2)]

    wanted = replays()
    portable = PortableBackend()
    for module in (kernels, kernels.dropout):
        monkeypatch.setattr(module, "backend_for", lambda device: portable)
    history_of.cache_clear()
    with unittest.mock.patch.object(portable, "run_fused", wraps=portable.run_fused) as spy:
        torch.testing.assert_close(replays(), wanted)
    assert spy.called and not torch.equal(wanted[0][0], wanted[1][0])
