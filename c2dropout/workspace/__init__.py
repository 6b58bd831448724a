"""Holds blobs and nets by name, and runs the nets."""

import torch

from c2dropout.core import GlobalInit
from c2dropout.core.registry import operator_types as RegisteredOperators
from c2dropout.proto import caffe2_pb2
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
    "BenchmarkNet", "Blobs", "CreateBlob", "CreateNet", "CurrentWorkspace", "DeserializeBlob", "FeedBlob", "FetchBlob",
    "FetchBlobs", "GetBlobSizeBytes", "GetCuDNNVersion", "GetNetName", "GlobalInit", "GpuDeviceType", "HasBlob",
    "InferShapesAndTypes", "Nets", "NumCudaDevices", "NumGpuDevices", "Predictor", "RegisteredOperators",
    "ResetWorkspace", "RootFolder", "RunNet", "RunNetOnce", "RunOperatorMultiple", "RunOperatorOnce",
    "RunOperatorsOnce", "RunPlan", "SerializeBlob", "SwitchWorkspace", "WorkspaceGuard", "Workspaces", "blobs",
    "engines_used", "feed_tensor", "fetch_tensor", "get_dropout_state", "has_cuda_support", "has_gpu_support",
    "has_hip_support", "set_dropout_state",
]  # fmt: skip


def NumCudaDevices() -> int:
    """How many GPUs torch can use."""
    return torch.cuda.device_count()


def GetCuDNNVersion() -> int:
    """cuDNN's version as it counts it, such as 91900, or 0 without cuDNN."""
    return torch.backends.cudnn.version() or 0


NumGpuDevices = NumCudaDevices
GpuDeviceType = caffe2_pb2.CUDA
# Scripts take this to mean that a GPU can be used. Counting devices starts no CUDA context.
has_gpu_support = has_cuda_support = NumCudaDevices() > 0
has_hip_support = False
