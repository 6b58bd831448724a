"""Streams, threads and launches."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from c2dropout import kernels
from c2dropout._warnings import PerformanceWarning
from c2dropout.kernels import Key, _native
from c2dropout.kernels.backends.cuda.runtime import compiler
from tests.support import assert_same_bits, kernel_names, reference_mask, reference_values, run_python

pytestmark = pytest.mark.cuda


def expected(x, seed):
    return reference_values(x, reference_mask(x.shape, 0.3, seed), 0.3)


def test_one_launch_and_none_when_empty():
    x, nothing = torch.randn(100_003, device="cuda"), torch.empty(3, 0, 5, device="cuda")
    bits = kernels.empty_bits(len(x), x.device)
    assert kernel_names(lambda: kernels.draw(x, 0.3, Key(1), bits=bits)) == ["c2dropout_float_drawandsave"]
    assert kernel_names(lambda: kernels.draw(nothing, 0.3, Key(1))) == []


def test_work_goes_to_the_current_stream():
    x, side = torch.zeros(100_000, device="cuda"), torch.cuda.Stream()
    kernels.draw(x, 0.3, Key(1))
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        assert _native.current_stream(0) == side.cuda_stream
        torch.cuda._sleep(50_000_000)
        y = kernels.draw(x.fill_(1), 0.3, Key(1))
    side.synchronize()
    assert_same_bits(y, expected(x, 1))


def test_threads_that_have_no_context_yet():
    x = torch.randn(50_000, device="cuda")
    outputs = [torch.empty_like(x) for _ in range(32)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seed: kernels.draw(x, 0.3, Key(seed), out=outputs[seed]), range(32)))
    for seed, y in enumerate(outputs):
        assert_same_bits(y, expected(x, seed))


def test_without_nvrtc_the_portable_back_end_gives_the_same_bits(monkeypatch):
    def missing():
        raise compiler.UnavailableError("NVRTC cannot be loaded")

    x = torch.randn(1000, device="cuda")
    monkeypatch.setattr(compiler, "_nvrtc", missing)
    kernels.backend_for.cache_clear()
    try:
        with pytest.warns(PerformanceWarning, match="NVRTC cannot be loaded"):
            assert_same_bits(kernels.draw(x, 0.3, Key(1)), expected(x, 1))
    finally:
        kernels.backend_for.cache_clear()


def test_importing_starts_no_context():
    run_python(
        "-c",
        "import torch; from cuda.bindings import driver\n"
        "from c2dropout import brew, core, optimizer, testing, workspace\n"
        "assert workspace.has_gpu_support and core.IsOperator('Dropout') and not torch.cuda.is_initialized()\n"
        "driver.cuInit(0); assert driver.cuDevicePrimaryCtxGetState(0)[2] == 0",
    )
