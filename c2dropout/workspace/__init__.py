"""Holds blobs and nets by name, and runs the nets."""

from typing import Any

import torch

from c2dropout.core import GlobalInit
from c2dropout.core.building.references import blob_name as StringifyBlobName
from c2dropout.core.registry import operator_types as RegisteredOperators
from c2dropout.core.scope import CurrentNameScope as GetNameScope
from c2dropout.proto import caffe2_pb2
from c2dropout.workspace import objects as C
from c2dropout.workspace.nets import (
    BenchmarkNet,
    CreateNet,
    GetNetName,
    InferShapesAndTypes,
    Nets,
    RunNet,
    RunNetOnce,
    RunOperatorMultiple,
    RunOperatorOnce,
    RunOperatorsOnce,
    engines_used,
    get_dropout_state,
    set_dropout_state,
)
from c2dropout.workspace.objects import Workspace
from c2dropout.workspace.plans import RunPlan
from c2dropout.workspace.predictor import Predictor
from c2dropout.workspace.spaces import (
    CurrentWorkspace,
    ResetWorkspace,
    RootFolder,
    SwitchWorkspace,
    WorkspaceGuard,
    Workspaces,
)
from c2dropout.workspace.values import (
    Blobs,
    CreateBlob,
    DeserializeBlob,
    FeedBlob,
    FetchBlob,
    FetchBlobs,
    GetBlobSizeBytes,
    HasBlob,
    SerializeBlob,
    blobs,
    feed_tensor,
    fetch_tensor,
)

__all__ = [
    "BenchmarkNet", "Blobs", "C", "CreateBlob", "CreateNet", "CurrentWorkspace", "DeserializeBlob", "FeedBlob",
    "FetchBlob", "FetchBlobs", "FetchTorch", "GetBlobSizeBytes", "GetCUDAVersion", "GetCuDNNVersion", "GetNameScope",
    "GetNetName", "GlobalInit", "GpuDeviceType", "HasBlob", "InferShapesAndTypes", "Nets", "NumCudaDevices",
    "NumGpuDevices", "Predictor", "RegisteredOperators", "ResetWorkspace", "RootFolder", "RunNet", "RunNetOnce",
    "RunOperatorMultiple", "RunOperatorOnce", "RunOperatorsOnce", "RunPlan", "SerializeBlob", "StringifyBlobName",
    "StringifyProto", "SwitchWorkspace", "Workspace", "WorkspaceGuard", "Workspaces", "blobs", "engines_used",
    "feed_tensor", "fetch_tensor", "get_dropout_state", "has_cuda_support", "has_fbgemm", "has_gpu_support",
    "has_hip_support", "set_dropout_state",
]  # fmt: skip


def NumCudaDevices() -> int:
    """How many GPUs torch can use."""
    return torch.cuda.device_count()


def GetCuDNNVersion() -> int:
    """cuDNN's version as it counts it, such as 91900, or 0 without cuDNN."""
    return torch.backends.cudnn.version() or 0


def GetCUDAVersion() -> int:
    """The version of CUDA that torch was built for, such as 12080 for 12.8, or 0 without CUDA."""
    major, minor = (torch.version.cuda or "0.0").split(".")[:2]
    return 1000 * int(major) + 10 * int(minor)


def StringifyProto(obj: Any) -> bytes:
    """The bytes of a protobuf message, or of a Net or Plan. Bytes are returned as they are."""
    message = obj.Proto() if hasattr(obj, "Proto") else obj
    if not isinstance(message, bytes) and not hasattr(message, "SerializeToString"):
        raise ValueError(f"StringifyProto needs a protobuf message, a Net or a Plan, got {type(obj).__name__}")
    return message if isinstance(message, bytes) else bytes(message.SerializeToString())


FetchTorch = fetch_tensor
NumGpuDevices = NumCudaDevices
GpuDeviceType = caffe2_pb2.CUDA
# Scripts take this to mean that a GPU can be used. Counting devices starts no CUDA context.
has_gpu_support = has_cuda_support = NumCudaDevices() > 0
has_hip_support = has_fbgemm = False
