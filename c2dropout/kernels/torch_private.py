"""Every private name of torch that this package uses. Each has a test."""

import torch


def current_raw_stream(device_index: int) -> int:
    """The handle of torch's current CUDA stream. The public way builds a Stream, which costs as much as a launch."""
    return torch._C._cuda_getCurrentRawStream(device_index)
