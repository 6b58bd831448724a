"""Hypothesis strategies for tensors and devices."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from c2dropout import workspace
from c2dropout.proto import caffe2_pb2

Strategy = st.SearchStrategy[Any]


def floats(min_value: float | None = None, max_value: float | None = None, **kwargs: Any) -> Strategy:
    """Floats that float32 holds exactly, unless another `width` is given. The bounds are rounded to that width."""
    width = kwargs.setdefault("width", 32)
    rounding = np.dtype(f"float{width}").type
    return st.floats(*(bound and float(rounding(bound)) for bound in (min_value, max_value)), **kwargs)


def dims(min_value: int = 1, max_value: int = 5) -> Strategy:
    """Lengths of an axis."""
    return st.integers(min_value, max_value)


def elements_of_type(dtype: Any = np.float32, filter_: Callable[[Any], bool] | None = None) -> Strategy:
    """Floats between -1 and 1, integers from 0 up, or bools."""
    kind = np.dtype(dtype)
    elements: Strategy
    if kind.kind == "f":
        elements = floats(-1, 1, width=8 * kind.itemsize)
    elif kind.kind in "iu":
        elements = st.integers(0, np.iinfo(kind).max)
    elif kind.kind == "b":
        elements = st.booleans()
    else:
        raise ValueError(f"there are no default elements for {kind}; pass elements=")
    return elements if filter_ is None else elements.filter(filter_)


def arrays(
    dims: Sequence[int], dtype: Any = np.float32, elements: Strategy | None = None, unique: bool = False
) -> Strategy:
    """Arrays of the shape `dims`, filled from `elements` or else `elements_of_type`."""
    chosen = elements_of_type(dtype) if elements is None else elements
    # Old tests pass st.floats() of width 64 for float32 arrays, which hypothesis would refuse.
    kind = np.dtype(dtype)
    return numpy_strategies.arrays(
        dtype, tuple(dims), elements=chosen.map(lambda value: kind.type(value).item()), unique=unique
    )


def _shapes(min_dim: int, max_dim: int, **sizes: int) -> Strategy:
    return st.lists(dims(**sizes), min_size=min_dim, max_size=max_dim)


def tensor(
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: Any = np.float32,
    elements: Strategy | None = None,
    unique: bool = False,
    **kwargs: int,
) -> Strategy:
    """Arrays with `min_dim` to `max_dim` axes, each from `min_value` to `max_value` long."""
    return _shapes(min_dim, max_dim, **kwargs).flatmap(lambda shape: arrays(shape, dtype, elements, unique))


def tensor1d(
    min_len: int = 1, max_len: int = 64, dtype: Any = np.float32, elements: Strategy | None = None
) -> Strategy:
    """Vectors from `min_len` to `max_len` long."""
    return tensor(1, 1, dtype, elements, min_value=min_len, max_value=max_len)


def tensors(
    n: int, min_dim: int = 1, max_dim: int = 4, dtype: Any = np.float32, elements: Strategy | None = None, **kwargs: int
) -> Strategy:
    """Lists of `n` arrays of one shape."""
    shapes = _shapes(min_dim, max_dim, **kwargs)
    return shapes.flatmap(lambda shape: st.lists(arrays(shape, dtype, elements), min_size=n, max_size=n))


def tensors1d(
    n: int, min_len: int = 1, max_len: int = 64, dtype: Any = np.float32, elements: Strategy | None = None
) -> Strategy:
    """Lists of `n` vectors of one length."""
    return tensors(n, 1, 1, dtype, elements, min_value=min_len, max_value=max_len)


cpu_do = caffe2_pb2.DeviceOption()
cuda_do = gpu_do = caffe2_pb2.DeviceOption(device_type=caffe2_pb2.CUDA)
_gpus = [caffe2_pb2.DeviceOption(device_type=caffe2_pb2.CUDA, device_id=i) for i in range(workspace.NumCudaDevices())]
device_options = [cpu_do, *([cuda_do] if _gpus else [])]
expanded_device_options = [cpu_do, *_gpus]


def device_checker_device_options() -> Strategy:
    """The list of the CPU and, if there is one, the first GPU."""
    return st.just(device_options)


def gradient_checker_device_option() -> Strategy:
    """One of those devices."""
    return st.sampled_from(device_options)


# `@given(**gcs)` supplies `gc`, one device for gradient and reference checks, and `dc`, all for device checks.
gcs = gcs_no_hip = {"gc": gradient_checker_device_option(), "dc": device_checker_device_options()}
gcs_cpu_only = {"gc": st.just(cpu_do), "dc": st.just([cpu_do])}
gcs_cuda_only = gcs_gpu_only = {"gc": st.just(cuda_do), "dc": st.just([cuda_do])}
