"""What the launcher asks of the CUDA driver, and what it makes of the answers."""

import collections
import contextlib
import math
import types
import unittest.mock

import pytest
import torch

from c2dropout import functional as F
from c2dropout import kernels
from c2dropout._warnings import PerformanceWarning
from c2dropout.kernels import Key, _native, attention, backends, plans
from c2dropout.kernels.backends.cuda import CudaBackend
from c2dropout.kernels.backends.cuda.runtime import compiler, launcher
from c2dropout.kernels.backends.portable import PortableBackend
from c2dropout.kernels.mask.key import DeviceKey
from c2dropout.kernels.mask.shards import WHOLE, Runs
from tests.functional.support import captured, leaf
from tests.kernels.calls import Masking, bits_for, fused_backward, fused_forward, norm_backward, norm_forward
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

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, 227 * 1024

    def cuKernelSetAttribute(self, attribute, value, kernel, device):
        return (OK if value <= 227 * 1024 else driver.CUresult.CUDA_ERROR_INVALID_VALUE,)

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
    addresses = collections.defaultdict(lambda: 1)
    monkeypatch.setattr(
        launcher, "ctypes", types.SimpleNamespace(**{**vars(launcher.ctypes), "CDLL": lambda _: addresses})
    )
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


def test_every_form_is_planned_for_a_gpu_and_its_kernels_compile(mock, monkeypatch):
    """Plans depend only on what operands say of tensors, so this needs no GPU."""

    def plan_for_a_gpu_too(planner, options, described, key_type, backend):
        moved = [each and {**each, "device": GPU} for each in described]
        for kind in {key_type, DeviceKey if key_type is Key else key_type}:
            made = plans._make_plan(planner, options, moved, kind, None)
            launches.extend(step for step in made.steps if isinstance(step, plans.Launch))
        return plans._make_plan(planner, options, described, key_type, backend)

    launches, runner = [], _native.Runner(plan_for_a_gpu_too, plans._operand_name, Key, DeviceKey, 100)
    monkeypatch.setattr(plans, "run", runner.run)
    x, key = torch.randn(9000, 2, 8), Key(1)
    for view, axes, runs in [(x, (), Runs(3, ((48, 5),))), (x.permute(2, 1, 0), (), WHOLE), (x, (1,), WHOLE)]:
        kernels.run(view, kernels.rule_for(0.5), key, bits_for(view, axes), None, axes, runs)
    kernels.draw_steps(x, 0.5, key, 8, out=x, bits=bits_for(x))
    fused_backward(
        fused_forward(x, Masking(0.5, key), x[0], "gelu", x), Masking(0.5, key), x.dtype, 16, "gelu", x, x[0]
    )
    y, total, statistics = norm_forward(x, Masking(0.5, key), x, x[0], x[0], "layer", 1e-5)
    norm_backward(y, Masking(0.5, key), None, total, statistics, x[0], "layer", x.dtype)
    kinds = {type(getattr(each, "whole", each)).__name__ for each in kernels.backend_for(GPU).launcher.loaded}
    assert kinds == {f"{name}Variant" for name in ("Flat", "Mask", "Strided", "Fused", "Norm", "Sum")}
    assert all(0 < step.blocks < 2**31 for step in launches)


@pytest.mark.parametrize(
    ("shape", "key_heads", "turns"),
    [((2, 12, 512, 64), 12, 1), ((4, 16, 2**14, 64), 16, 3), ((8, 32, 8192, 128), 8, 2), ((1, 2, 2**17, 64), 2, 1)],
)
def test_attentions_backward_pass_is_planned_in_linear_memory(mock, monkeypatch, shape, key_heads, turns):
    def described(slot, shape, dtype=torch.bfloat16):
        strides = torch.empty(shape, device="meta").stride()
        return dict(
            slot=slot, dtype=dtype, device=GPU, shape=shape, strides=strides, size=math.prod(shape), contiguous=True
        )

    monkeypatch.setattr(compiler, "compile_cached", lambda source, target: source.encode())
    of_keys = shape[0], key_heads, *shape[2:]
    given = [described(*each) for each in [(2, shape), (3, shape), (4, of_keys), (5, of_keys)]]
    given += [None, described(7, shape), described(8, (*shape[:3], 2), torch.float32), None]
    made = plans._make_plan(attention.plan_backward, (attention.Options(0.1, True), False), given, Key, None)
    inputs = 2 * (math.prod(shape) + 2 * math.prod(of_keys))
    assert sum(isinstance(step, plans.Launch) for step in made.steps) == 2 * turns
    assert inputs < sum(getattr(step, "result_bytes", 0) for step in made.steps) < 2.1 * inputs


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
    rectified = fused_forward(x, Masking(0.3, Key(1), None), activation="relu")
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
            results = [kernels.draw(x, 0.3, Key(1)), fused_forward(x, Masking(0.3, Key(1)), activation="relu")]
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
    monkeypatch.setattr(backends, "backend_for", lambda device: portable)
    plans.runner.plans.clear()
    with unittest.mock.patch.object(portable, "fused", wraps=portable.fused) as spy:
        torch.testing.assert_close(replays(), wanted)
    assert spy.called and not torch.equal(wanted[0][0], wanted[1][0])
