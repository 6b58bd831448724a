"""Loads kernels for one device, and launches them where torch would: in the current context and stream."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

import torch

from c2dropout.kernels import _native, replay, torch_private
from c2dropout.kernels.checks import DTYPES
from c2dropout.kernels.cuda import compiler
from c2dropout.kernels.cuda.runs import ShardVariant, form_for
from c2dropout.kernels.cuda.variants import THREADS, FlatVariant, Kernel, Mask, Variant
from c2dropout.kernels.shards import WHOLE, Runs

_DRIVER_FUNCTIONS = (
    *("cuLaunchKernel", "cuCtxGetCurrent", "cuCtxGetDevice"),
    *("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuGetErrorName"),
)
_PROBE = 'extern "C" __global__ void c2dropout_probe() {}'
_REFUSALS = {
    "CUDA_ERROR_INVALID_IMAGE",
    "CUDA_ERROR_INVALID_PTX",
    "CUDA_ERROR_JIT_COMPILATION_DISABLED",
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND",
    "CUDA_ERROR_NO_BINARY_FOR_GPU",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
}
"""What a driver says of code that it cannot run, as when NVRTC is from a later CUDA than it is."""


class Launcher:
    def __init__(self, device_index: int) -> None:
        if torch.version.cuda is None:
            raise compiler.UnavailableError("c2dropout's GPU kernels need NVIDIA's CUDA")
        self._target = compiler.target_for(torch.cuda.get_device_capability(device_index))
        from cuda.bindings import driver

        self._driver = driver
        self._index = device_index
        (device,) = self._call(driver.cuDeviceGet, device_index)
        (self._handle,) = self._call(driver.cuDevicePrimaryCtxRetain, device)
        library = ctypes.CDLL("libcuda.so.1")
        addresses = [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _DRIVER_FUNCTIONS]
        self._context = _native.Context(addresses, int(self._handle), device_index)
        self._functions: dict[Variant, tuple[int, Kernel]] = {}
        self._loading = threading.Lock()
        self._function_for(_PROBE, "c2dropout_probe")  # Only now can the caller still choose another back end.

    def launch(self, variant: Variant, size: int, job: Sequence[object]) -> None:
        function, kernel = self._functions.get(variant) or self._load(variant)
        blocks, stream = -(-size // kernel.block_elements), replay.step(torch_private.current_raw_stream, self._index)
        argument = replay.step(kernel.argument.pack, *job)
        replay.step(self._context.launch, kernel.name, function, blocks, kernel.threads, stream, argument)

    def launch_drawing(self, variant: Variant, size: int, job: Sequence[object], runs: Runs, elements: int) -> None:
        """For a kernel that may draw a mask of so many elements. If it does not, `runs` must be WHOLE."""
        if runs is not WHOLE and (found := form_for(runs, elements)):
            variant, job = ShardVariant(variant, found[0]), (*found[1], *job)
        self.launch(variant, size, job)

    def shortcut(self) -> _native.CudaShortcut:
        def load(dtype: int, mask: int, aligned: bool, shifted: bool) -> tuple[int, int]:
            function, kernel = self._load(FlatVariant(DTYPES[dtype], get_args(Mask)[mask], aligned, False, shifted))
            return function, kernel.block_elements

        return _native.CudaShortcut(self._context, THREADS, load, torch_private.current_raw_stream)

    def _load(self, variant: Variant) -> tuple[int, Kernel]:
        with self._loading:
            if variant not in self._functions:
                kernel = variant.kernel()
                self._functions[variant] = self._function_for(kernel.source, kernel.name), kernel
            return self._functions[variant]

    def _function_for(self, source: str, name: str) -> int:
        image = compiler.compile_cached(source, self._target)
        driver = self._driver
        with self._ready_to_load():
            # Unlike a module's function, a library's kernel belongs to no one context.
            (library,) = self._call(driver.cuLibraryLoadData, image, [], [], 0, [], [], 0)
            (kernel,) = self._call(driver.cuLibraryGetKernel, library, name.encode())
            self._call(driver.cuKernelGetFunction, kernel)  # Otherwise the driver reads the code at the first launch.
        return int(kernel)

    @contextlib.contextmanager
    def _ready_to_load(self) -> Iterator[None]:
        """Loading allocates, which the driver may refuse while any thread captures a graph, unless in relaxed mode."""
        driver = self._driver
        with contextlib.ExitStack() as undo:
            self._call(driver.cuCtxPushCurrent, self._handle)
            undo.callback(driver.cuCtxPopCurrent)
            relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            (before,) = self._call(driver.cuThreadExchangeStreamCaptureMode, relaxed)
            undo.callback(driver.cuThreadExchangeStreamCaptureMode, before)
            yield

    def _call(self, function: Callable[..., tuple[Any, ...]], *arguments: object) -> tuple[Any, ...]:
        try:
            result = function(*arguments)
        except (KeyError, ValueError) as error:  # The driver is newer than cuda-bindings' list of its codes.
            raise RuntimeError(
                f"the CUDA driver failed on cuda:{self._index}, with a code that cuda-bindings does not know ({error})"
            ) from None
        if result[0].name in _REFUSALS:
            raise compiler.UnavailableError(
                f"the CUDA driver refuses what NVRTC {compiler.nvrtc_version()} compiles for {self._target} "
                f"({result[0].name}), and may be too old for it"
            )
        if result[0]:
            raise RuntimeError(f"the CUDA driver failed with {result[0].name} on cuda:{self._index}")
        return result[1:]
