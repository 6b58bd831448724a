"""`caffe2.python.memonger`. Each pass returns an unchanged copy of its net, and so saves no memory."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from c2dropout.core import Net
from c2dropout.core.building.net import as_net_definition
from c2dropout.core.building.references import BlobLike
from c2dropout.proto import caffe2_pb2, copy_of

__all__ = [
    "optimize_inference_fast", "optimize_inference_for_dag", "optimize_interference", "release_blobs_when_used",
    "share_grad_blobs",
]  # fmt: skip


class Optimization(NamedTuple):
    net: caffe2_pb2.NetDef
    assignments: list[Any]
    blob_assignments: dict[str, str]


def _unchanged(net: Net | caffe2_pb2.NetDef) -> caffe2_pb2.NetDef:
    return copy_of(as_net_definition(net))


def share_grad_blobs(
    net: Net,
    losses: Iterable[BlobLike],
    param_grads: Iterable[Any],
    namescope: str,
    dont_share_blobs: Iterable[BlobLike] | None = None,
    share_activations: bool = False,
    blob_shapes: Mapping[str, Any] | None = None,
) -> caffe2_pb2.NetDef:
    """A copy of the net's NetDef, in which no blobs are shared."""
    return _unchanged(net)


def optimize_inference_for_dag(net: Net, input_blobs: Iterable[BlobLike], namescope: str = "") -> caffe2_pb2.NetDef:
    """A copy of the net's NetDef, in which no blobs are shared."""
    return _unchanged(net)


def optimize_inference_fast(net: caffe2_pb2.NetDef, static_blobs: Iterable[BlobLike]) -> caffe2_pb2.NetDef:
    """A copy of the NetDef, in which no blobs are shared."""
    return _unchanged(net)


def release_blobs_when_used(
    netproto: caffe2_pb2.NetDef, dont_free_blobs: Iterable[BlobLike], selector_fun: Callable[[str], bool] | None = None
) -> caffe2_pb2.NetDef:
    """A copy of the NetDef, in which no blobs are freed."""
    return _unchanged(netproto)


def optimize_interference(
    net: caffe2_pb2.NetDef,
    static_blobs: Iterable[BlobLike],
    ordering_function: object = None,
    blob_sizes: Mapping[str, int] | None = None,
    algo: object = None,
) -> Optimization:
    """A copy of the NetDef, with no assignments."""
    return Optimization(_unchanged(net), [], {})
