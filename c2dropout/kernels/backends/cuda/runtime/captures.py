"""Lets torch end a stream capture that CUDA has given up on."""

import contextlib

import torch


def restart_if_broken(stream: torch.cuda.Stream) -> bool:
    """Replaces a broken capture with an empty one, and says whether it did. `stream` must be the current one.

    Waiting for the GPU breaks a capture. Torch would then fail half way through `capture_end`, and leave its allocator
    and its generators in capture mode for good.
    """
    from cuda.bindings import driver

    _, status = driver.cuStreamIsCapturing(stream.cuda_stream)
    if status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_INVALIDATED:
        return False
    driver.cuStreamEndCapture(stream.cuda_stream)
    driver.cuStreamBeginCapture(stream.cuda_stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
    # A library may have left its error unread, and the next launch would be blamed for it.
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=stream.device)
    return True
