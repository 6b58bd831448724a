"""Trains one model on several devices, processes and hosts. See docs/data-parallel.md."""

from c2dropout.data_parallel_model.blockwise import Parallelize_BMUF, Parallelize_CPU_BMUF, Parallelize_GPU_BMUF
from c2dropout.data_parallel_model.checkpoints import FinalizeAfterCheckpoint, GetCheckpointParams
from c2dropout.data_parallel_model.memory import OptimizeGradientMemory
from c2dropout.data_parallel_model.nets import (
    AddBlobSync,
    ConvertNetForDevice,
    ExtractPredictorNet,
    GetLearningRateBlobNames,
    stripBlobName,
)
from c2dropout.data_parallel_model.running import CreateNet, RunInitNet, RunNet, RunWarmup, Synchronize
from c2dropout.data_parallel_model.synchronous import Parallelize, Parallelize_CPU, Parallelize_GPU

__all__ = [
    "AddBlobSync", "ConvertNetForDevice", "CreateNet", "ExtractPredictorNet", "FinalizeAfterCheckpoint",
    "GetCheckpointParams", "GetLearningRateBlobNames", "OptimizeGradientMemory", "Parallelize", "Parallelize_BMUF",
    "Parallelize_CPU", "Parallelize_CPU_BMUF", "Parallelize_GPU", "Parallelize_GPU_BMUF", "RunInitNet", "RunNet",
    "RunWarmup", "Synchronize", "stripBlobName",
]  # fmt: skip
