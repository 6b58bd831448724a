"""Checks for operators and nets, under Caffe2's names. `hypothesis_test_util` needs the hypothesis package."""

from c2dropout.testing.device_checker import DeviceChecker
from c2dropout.testing.gradient_checker import GradientChecker, NetGradientChecker

__all__ = ["DeviceChecker", "GradientChecker", "NetGradientChecker"]
