"""The engine that a helper names."""

from typing import Any


def with_engine(use_cudnn: bool, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Names the CUDNN engine as Caffe2's helpers do, unless the caller has named one."""
    return {"engine": "CUDNN", **kwargs} if use_cudnn else kwargs
