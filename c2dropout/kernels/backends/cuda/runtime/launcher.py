"""Loads kernels for one device, and adds their launches to plans."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from c2dropout.kernels import _native
from c2dropout.kernels.backends.cuda.runtime import compiler
from c2dropout.kernels.backends.cuda.variants import Kernel, Variant
from c2dropout.kernels.plans import Plan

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
        self.generation = int(self._target.partition("_")[2].removesuffix("a"))
        """Of the code, such as 80 for sm_80."""
        self.has_warpgroups = self._target == "sm_90a"
        from cuda.bindings import driver

        self._driver = driver
        self._index = device_index
        (self._device,) = self._call(driver.cuDeviceGet, device_index)
        (self._handle,) = self._call(driver.cuDevicePrimaryCtxRetain, self._device)
        limit = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        self.most_shared_bytes: int = self._call(driver.cuDeviceGetAttribute, limit, self._device)[0]
        library = ctypes.CDLL("libcuda.so.1")
        self._launching = _native.Driver(
            lambda name: ctypes.cast(library[name], ctypes.c_void_p).value, int(self._handle), device_index
        )
        self.loaded: dict[Variant, tuple[_native.CudaKernel, Kernel]] = {}
        self._loading = threading.Lock()
        self._function_for(_PROBE, "c2dropout_probe")  # Only now can the caller still choose another back end.

    def launch(self, plan: Plan, variant: Variant, size: int, fields: Mapping[str, Any]) -> None:
        with self._loading:
            if variant not in self.loaded:
                kernel = variant.kernel()
                handle = self._function_for(kernel.source, kernel.name, kernel.shared_bytes)
                sizes = kernel.threads, kernel.shared_bytes, kernel.layout.size
                self.loaded[variant] = _native.CudaKernel(kernel.name, self._launching, handle, *sizes), kernel
        function, kernel = self.loaded[variant]
        plan.launch(function, -(-size // kernel.block_elements), kernel.layout, fields)

    def _function_for(self, source: str, name: str, shared_bytes: int = 0) -> int:
        image = compiler.compile_cached(source, self._target)
        driver = self._driver
        with self._ready_to_load():
            # Unlike a module's function, a library's kernel belongs to no one context.
            (library,) = self._call(driver.cuLibraryLoadData, image, [], [], 0, [], [], 0)
            (kernel,) = self._call(driver.cuLibraryGetKernel, library, name.encode())
            self._call(driver.cuKernelGetFunction, kernel)  # Otherwise the driver reads the code at the first launch.
            if shared_bytes:
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                self._call(driver.cuKernelSetAttribute, limit, shared_bytes, kernel, self._device)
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
