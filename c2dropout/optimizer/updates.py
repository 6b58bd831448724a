"""The walk over a model's parameters, and the factors that clipping and injection put on the learning rate."""

import collections
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from c2dropout import core, workspace
from c2dropout.core import GradientSlice
from c2dropout.model_helper import ModelHelper
from c2dropout.optimizer.base import HOST, Optimizer, float32_copy
from c2dropout.parameter_info import ParameterInfo
from c2dropout.proto import caffe2_pb2

LR_INJECTION = "lr_injection"
_Optimizer = TypeVar("_Optimizer", bound=Optimizer)


def devices_of(model: ModelHelper, infos: Sequence[ParameterInfo]) -> list[caffe2_pb2.DeviceOption]:
    """Where each parameter is written, or failing that its gradient."""
    written = {
        name: definition.device_option
        for net in (model.net, model.param_init_net)
        for definition in net._net.op
        for name in definition.output
    }
    return [written.get(info.name) or written.get(str(_values(info))) or HOST for info in infos]


def shared_gradients(infos: Sequence[ParameterInfo]) -> set[str]:
    uses = collections.Counter(str(_values(info)) for info in infos)
    return {name for name, count in uses.items() if count > 1}


def add_updates(
    model: ModelHelper, optimizer: _Optimizer, max_gradient_norm: float | None, allow_lr_injection: bool
) -> _Optimizer:
    """Has `optimizer` update each of the model's parameters, on that parameter's device. Returns it."""
    model.Validate()
    infos = model.GetOptimizationParamInfo()
    devices = devices_of(model, infos)

    # A model on one device works out its multiplier there, so that a step never waits for the CPU.
    places = {(device.HasField("device_type"), device.device_type, device.device_id) for device in devices}
    home = devices[0] if len(places) == 1 else HOST
    multiplier = None
    if max_gradient_norm is not None:
        multiplier = _clipping_factor(model, infos, devices, home, max_gradient_norm)
    if allow_lr_injection:
        injected = model.param_init_net.ConstantFill([], LR_INJECTION, shape=[1], value=1.0, device_option=HOST)
        with core.DeviceScope(home):
            injected = model.net.CopyFromCPUInput(injected)
            multiplier = model.net.Mul([multiplier, injected], "lr_multiplier", broadcast=1) if multiplier else injected
    optimizer.add_lr_multiplier(multiplier)

    shared = shared_gradients(infos)
    for info, device in zip(infos, devices, strict=True):
        chosen = info.optimizer or optimizer
        chosen._shared_gradients = shared
        with core.DeviceScope(device):
            chosen(model.net, model.param_init_net, info)
    return optimizer


def set_lr_injection(lr_injection_value: float) -> None:
    """Sets the factor on the learning rate of optimizers built with `allow_lr_injection`. It starts at 1."""
    workspace.FeedBlob(LR_INJECTION, np.array([float(lr_injection_value)], np.float32), HOST)


def get_lr_injection() -> Any:
    """That factor, as an array of one element."""
    return workspace.FetchBlob(LR_INJECTION)


def _values(info: ParameterInfo) -> Any:
    return info.grad.values if isinstance(info.grad, GradientSlice) else info.grad


def _clipping_factor(
    model: ModelHelper,
    infos: Sequence[ParameterInfo],
    devices: Sequence[caffe2_pb2.DeviceOption],
    home: caffe2_pb2.DeviceOption,
    limit: float,
) -> Any:
    """A blob on `home` with what the gradients must be multiplied by, for their joint norm to be at most `limit`."""
    if not limit > 0:
        raise ValueError(f"max_gradient_norm must be positive, got {limit}")
    net, squares = model.net, []
    with core.NameScope("norm_clipped_grad_update"):
        for position, (info, device) in enumerate(zip(infos, devices, strict=True)):
            with core.DeviceScope(device):
                values = _values(info)
                if float32_copy(info) is not None:  # In float16, a norm above 256 would overflow when squared.
                    values = net.HalfToFloat(values, f"grad_{position}_fp32")
                square = net.SumSqrElements(values, f"grad_{position}_squared_sum")
                squares.append(net.EnsureCPUOutput(square) if home is HOST else square)
        with core.DeviceScope(home):
            norm = net.Pow(net.Sum(squares, "grad_squared_full_sum"), "global_norm", exponent=0.5)
            allowed = model.param_init_net.ConstantFill([], "clip_norm", shape=[], value=float(limit))
            return net.Div([allowed, net.Max([norm, allowed], "max_norm")], "norm_ratio")
