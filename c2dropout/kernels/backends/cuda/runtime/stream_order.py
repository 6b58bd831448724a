"""Synchronises an internal buffer when the CUDA stream changes. Users never see it, so they cannot."""

import torch
from torch import Tensor

from c2dropout.kernels import _native


class StreamOrdered:
    def __init__(self, memory: Tensor) -> None:
        """`memory` was allocated on the current stream."""
        self._memory, self._device = memory, memory.device
        self._stream = torch.cuda.current_stream(self._device)

    def claim(self) -> Tensor:
        """The memory, for work on the current stream. That waits for earlier uses, and the allocator waits for it."""
        moved = _native.current_stream(self._device.index) != self._stream.cuda_stream
        if moved and not torch.cuda.is_current_stream_capturing():
            current = torch.cuda.current_stream(self._device)
            current.wait_stream(self._stream)
            self._memory.record_stream(current)
            self._stream = current
        return self._memory
