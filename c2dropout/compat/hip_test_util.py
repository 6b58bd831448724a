"""Lets tests that have special cases for AMD's GPUs run."""

from collections.abc import Iterable

from c2dropout.proto import caffe2_pb2

__all__ = ["run_in_hip"]


def run_in_hip(gc: caffe2_pb2.DeviceOption, dc: Iterable[caffe2_pb2.DeviceOption]) -> bool:
    """Whether one of a test's device options names a HIP device."""
    return any(option.device_type == caffe2_pb2.DeviceTypeProto.Value("PROTO_HIP") for option in (gc, *dc))
