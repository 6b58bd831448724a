"""Loads kernels into one device's primary context, and launches them on torch's current stream."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import torch

from c2dropout.kernels import torch_private
from c2dropout.kernels.cuda import compiler
from c2dropout.kernels.cuda.variants import THREADS, CellVariant, Kernel, Variant


class _Arguments(threading.local):
    """One thread's argument block. The driver copies it during the launch call."""

    def __init__(self) -> None:
        self.job = ctypes.create_string_buffer(256)
        self.pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.job))
        self.address = ctypes.addressof(self.pointers)


class Launcher:
    def __init__(self, device_index: int) -> None:
        if torch.version.cuda is None:
            raise compiler.UnavailableError("c2dropout's GPU kernels need NVIDIA's CUDA")
        self._target = compiler.target_for(torch.cuda.get_device_capability(device_index))
        from cuda.bindings import driver

        self._driver = driver
        self._index = device_index
        (device,) = self._checked(driver.cuDeviceGet(device_index))
        (self._context,) = self._checked(driver.cuDevicePrimaryCtxRetain(device))
        self._context_address = int(self._context)
        self._functions: dict[Variant | CellVariant, tuple[Any, Kernel]] = {}
        self._loading = threading.Lock()
        self._arguments = _Arguments()

    def launch(self, variant: Variant | CellVariant, size: int, job: Sequence[float]) -> None:
        driver, arguments = self._driver, self._arguments
        # The tensor's device need not be the current one, and a new thread has no context at all.
        foreign = int(driver.cuCtxGetCurrent()[1]) != self._context_address
        if foreign:
            self._checked(driver.cuCtxPushCurrent(self._context))
        try:
            function, kernel = self._functions.get(variant) or self._load(variant)
            kernel.argument.pack_into(arguments.job, 0, *job)
            blocks, stream = -(-size // kernel.block_elements), torch_private.current_raw_stream(self._index)
            self._checked(driver.cuLaunchKernel(function, blocks, 1, 1, THREADS, 1, 1, 0, stream, arguments.address, 0))
        finally:
            if foreign:
                driver.cuCtxPopCurrent()

    def _load(self, variant: Variant | CellVariant) -> tuple[Any, Kernel]:
        with self._loading:
            if variant not in self._functions:
                kernel = variant.kernel()
                image = compiler.compile_cached(kernel.source, self._target)
                (module,) = self._checked(self._driver.cuModuleLoadData(image))
                (function,) = self._checked(self._driver.cuModuleGetFunction(module, kernel.name.encode()))
                self._functions[variant] = function, kernel
            return self._functions[variant]

    def _checked(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        if result[0]:
            raise RuntimeError(f"the CUDA driver failed with {result[0].name} on cuda:{self._index}")
        return result[1:]
