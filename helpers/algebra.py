from typing import Any

from c2dropout.core.building.references import BlobLike, Blobs
from c2dropout.helpers.keywords import with_engine
from c2dropout.model_helper import ModelHelper

__all__ = ["arg_min", "batch_mat_mul", "mat_mul", "reduce_sum", "sub", "sum", "transpose"]


def sum(model: ModelHelper, blob_in: Blobs, blob_out: BlobLike, **kwargs: Any) -> Any:
    """Adds a Sum of any number of blobs of one shape."""
    return model.net.Sum(blob_in, blob_out, **kwargs)


def sub(model: ModelHelper, blob_in: Blobs, blob_out: BlobLike, **kwargs: Any) -> Any:
    """Adds a Sub: the first blob minus the second."""
    return model.net.Sub(blob_in, blob_out, **kwargs)


def reduce_sum(model: ModelHelper, blob_in: Blobs, blob_out: BlobLike, **kwargs: Any) -> Any:
    """Adds a ReduceSum over the keyword `axes`, or by default over all axes."""
    return model.net.ReduceSum(blob_in, blob_out, **kwargs)


def arg_min(model: ModelHelper, blob_in: Blobs, blob_out: BlobLike, **kwargs: Any) -> Any:
    """Adds an ArgMin along the keyword `axis`, by default the last."""
    return model.net.ArgMin(blob_in, blob_out, **kwargs)


def mat_mul(model: ModelHelper, blob_in: Blobs, blob_out: BlobLike, **kwargs: Any) -> Any:
    """Adds a MatMul of two blobs."""
    return model.net.MatMul(blob_in, blob_out, **kwargs)


def batch_mat_mul(
    model: ModelHelper, blob_in: Blobs, blob_out: BlobLike, enable_tensor_core: bool = False, **kwargs: Any
) -> Any:
    """Adds a BatchMatMul of two blobs. `enable_tensor_core` only names an engine: torch decides the precision."""
    if enable_tensor_core:
        kwargs.setdefault("engine", "TENSORCORE")
    return model.net.BatchMatMul(blob_in, blob_out, **kwargs)


def transpose(model: ModelHelper, blob_in: BlobLike, blob_out: BlobLike, use_cudnn: bool = False, **kwargs: Any) -> Any:
    """Adds a Transpose, which puts the axes in the order of the keyword `axes`, or by default reverses them."""
    return model.net.Transpose(blob_in, blob_out, **with_engine(use_cudnn, kwargs))
