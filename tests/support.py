import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from c2dropout import core, workspace
from c2dropout.proto import caffe2_pb2
from tests.spec import mask_stream

ROOT = Path(__file__).parent.parent
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def option_for(device, seed=None):
    return core.DeviceOption(caffe2_pb2.CUDA if device == "cuda" else caffe2_pb2.CPU, random_seed=seed)


def reference_mask(shape, p, seed, offset=0, start=0):
    return torch.from_numpy(mask_stream.keep(int(np.prod(shape)), p, seed, offset, start)).reshape(tuple(shape))


def shared_mask(shape, axes, p, key):
    """The reference's mask for a Key, with a size of 1 along `axes`."""
    sizes = [1 if axis in axes or axis - len(shape) in axes else size for axis, size in enumerate(shape)]
    return reference_mask(sizes, p, key.seed, key.offset)


def shard_mask(shape, whole, start, p, key, axes=()):
    """The reference's mask for a part of a tensor, which it draws a row at a time so that the whole may be huge."""
    shape, whole, start = (
        [fill if axis in axes else n for axis, n in enumerate(each)] or [fill]
        for each, fill in ((shape, 1), (whole, 1), (start, 0))
    )
    if 0 < math.prod(whole) < 200_000:
        part = tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))
        return reference_mask(whole, p, key.seed, key.offset)[part]
    kept = torch.empty(shape, dtype=torch.bool)
    for row in np.ndindex(*shape[:-1]):
        first = 0
        for size, position, before in zip(whole, (*row, 0), start, strict=True):
            first = first * size + position + before
        kept[row] = reference_mask(shape[-1:], p, key.seed, key.offset, first)
    return kept


def reference_values(x, kept, p, form="plain"):
    real = torch.float64 if x.dtype is torch.float64 else torch.float32
    x, dtype, kept = x.detach().cpu().to(real), x.dtype, torch.as_tensor(kept).cpu()

    def either(if_kept, if_dropped):
        return torch.where(kept, torch.tensor(if_kept, dtype=real), torch.tensor(if_dropped, dtype=real))

    if form == "plain" or p == 1:
        return (x * either(1 / (1 - p) if p < 1 else 0, 0)).to(dtype)
    floor = 1.7580993408473766  # SELU's scale times its alpha.
    scale = 1 / math.sqrt((1 - p) * (1 + p * floor**2))
    y = x * either(scale, 0)
    return (y + either(floor * scale * p, floor * scale * (p - 1)) if form == "alpha" else y).to(dtype)


def assert_same_bits(actual, expected):
    """Signs of zero count. A NaN need only be some NaN."""
    actual, expected = actual.cpu(), expected.cpu()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(actual.isnan(), expected.isnan())
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
    assert torch.equal(*(each.masked_fill(each.isnan(), 0).view(integers) for each in (actual, expected)))


def assert_rate(events, rate):
    """The share of true events is within five standard deviations of `rate`."""
    events = np.asarray(events)
    assert abs(events.mean() - rate) <= 5 * np.sqrt(rate * (1 - rate) / events.size)


def assert_independent(first, second, p):
    assert_rate(np.asarray(first) == np.asarray(second), p**2 + (1 - p) ** 2)


def run_operator(kind, inputs, outputs=1, **arguments):
    """Feeds the inputs as in0, in1 and so on, runs one operator, and fetches its outputs."""
    for position, value in enumerate(inputs):
        workspace.FeedBlob(f"in{position}", value)
    names = [f"out{position}" for position in range(outputs)] if isinstance(outputs, int) else outputs
    workspace.RunOperatorOnce(core.CreateOperator(kind, [f"in{i}" for i in range(len(inputs))], names, **arguments))
    return workspace.FetchBlobs(names)


def kernel_names(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        work()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    # Beside another thread, as under pytest-xdist, a key takes two of torch's random kernels.
    return [name for name in names if len(sys._current_frames()) == 1 or "distribution" not in name]


def run_python(*arguments, check=True, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
