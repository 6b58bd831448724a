"""The walk over a model's parameters, and the factors that clipping and injection put on the learning rate."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from c2dropout import core, workspace
from c2dropout.core import BlobReference, GradientSlice
from c2dropout.core.building.references import BlobLike, Blobs, as_list, blob_name, full_name
from c2dropout.core.errors import suggestion
from c2dropout.helpers.train import replica_of, shared_gradients
from c2dropout.model_helper import ModelHelper
from c2dropout.optimizer.base import HOST, Optimizer, float32_copy
from c2dropout.parameter_info import ParameterInfo
from c2dropout.proto import caffe2_pb2

LR_INJECTION = "lr_injection"
_Optimizer = TypeVar("_Optimizer", bound=Optimizer)


def blob_devices(model: ModelHelper) -> dict[str, caffe2_pb2.DeviceOption]:
    """Where each of the model's blobs is written."""
    return {
        name: op.device_option for net in (model.net, model.param_init_net) for op in net._net.op for name in op.output
    }


def get_param_device(
    param_name: BlobLike,
    grad: BlobLike | GradientSlice | None,
    param_to_device: Mapping[str, caffe2_pb2.DeviceOption] | None = None,
    default_device: caffe2_pb2.DeviceOption | None = None,
) -> caffe2_pb2.DeviceOption:
    """The device that `param_to_device` gives a parameter or its gradient, or else the default or the CPU."""
    known, values = param_to_device or {}, grad.values if isinstance(grad, GradientSlice) else grad
    return known.get(str(param_name)) or known.get(str(values)) or default_device or HOST


def devices_of(model: ModelHelper, infos: Sequence[ParameterInfo]) -> list[caffe2_pb2.DeviceOption]:
    written = blob_devices(model)
    return [get_param_device(info.name, info.grad, written) for info in infos]


def of_current_replica(model: ModelHelper, infos: Sequence[ParameterInfo]) -> list[ParameterInfo]:
    """In a replica's scope, its own parameters. Those that the replicas share go with the first."""
    here = replica_of(model, core.CurrentNameScope())
    return [info for info in infos if here in (None, replica_of(model, info.name) or 0)]


def _select_parameters(model: ModelHelper, infos: Sequence[ParameterInfo], parameters: Blobs) -> list[ParameterInfo]:
    """Those that `parameters` names. A string may be a whole name, or one within the current scope."""
    known = set(map(str, model.params)) | {info.name for info in infos}
    names = {full_name(blob) if full_name(blob) in known else blob_name(blob) for blob in as_list(parameters)}
    if unknown := sorted(names - known):
        raise ValueError(f'parameters lists "{unknown[0]}", which the model lacks{suggestion(unknown[0], known)}')

    def in_any_replica(name: str) -> str:
        return name if replica_of(model, name) is None else name[name.index("/") :]

    # Replicas would drift apart if only one of them had a parameter updated.
    wanted = set(map(in_any_replica, names))
    return [info for info in infos if in_any_replica(info.name) in wanted]


def _check_lars(optimizer: Optimizer, infos: Sequence[ParameterInfo]) -> None:
    """As in Caffe2, `lars` passes over sparse gradients. It warns where that leaves it nothing to scale."""
    own = [info for info in infos if info.optimizer in (None, optimizer)]
    if getattr(optimizer, "lars", None) is not None and own and all(isinstance(i.grad, GradientSlice) for i in own):
        warnings.warn(
            f'lars applies only to dense gradients, but those of "{own[0]}" and all else that it would update are '
            "sparse. Leave lars out",
            stacklevel=4,
        )


def add_updates(
    model: ModelHelper,
    optimizer: _Optimizer,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    parameters: Blobs | None = None,
) -> _Optimizer:
    """Has `optimizer` update the model's parameters, or the listed ones, each on its own device. Returns it."""
    model.Validate()
    everything = model.GetOptimizationParamInfo()
    trained = everything if parameters is None else _select_parameters(model, everything, parameters)
    _check_lars(optimizer, trained)
    infos = of_current_replica(model, trained)
    devices = devices_of(model, infos)

    # A model on one device works out its multiplier there, so that a step never waits for the CPU.
    places = {(device.HasField("device_type"), device.device_type, device.device_id) for device in devices}
    target = devices[0] if len(places) == 1 else HOST
    multiplier = None
    if max_gradient_norm is not None and infos:
        multiplier = _clipping_factor(model, trained, target, max_gradient_norm)
    if allow_lr_injection:
        injected = model.param_init_net.ConstantFill([], LR_INJECTION, shape=[1], value=1.0, device_option=HOST)
        with core.DeviceScope(target):
            injected = model.net.CopyFromCPUInput(injected)
            multiplier = model.net.Mul([multiplier, injected], "lr_multiplier", broadcast=1) if multiplier else injected
    optimizer.add_lr_multiplier(multiplier)

    shared = shared_gradients(info.grad for info in everything)
    for info, device in zip(infos, devices, strict=True):
        chosen = info.optimizer or optimizer
        chosen._shared_gradients = shared
        # A parameter's own optimizer follows the model's clipping and injection, beside any factor of its own.
        own, follows = chosen._lr_multiplier, chosen is not optimizer and multiplier is not None
        with core.DeviceScope(device):
            if follows:
                factors = [] if own is None else [model.net.CopyFromCPUInput(each) for each in (own, multiplier)]
                chosen.add_lr_multiplier(model.net.Mul(factors, broadcast=1) if factors else multiplier)
            try:
                chosen(model.net, model.param_init_net, info)
            finally:
                if follows:
                    chosen.add_lr_multiplier(own)
    return optimizer


def _injection_blobs() -> list[BlobReference]:
    """The current name scope's, or else those of optimizers that were built in scopes within it."""
    own, scope = core.ScopedName(LR_INJECTION), core.CurrentNameScope()
    if workspace.HasBlob(BlobReference(own)):
        return [BlobReference(own)]
    inner = [name for name in workspace.Blobs() if name.startswith(scope) and name.endswith(f"/{LR_INJECTION}")]
    return [BlobReference(name) for name in inner or [own]]


def set_lr_injection(lr_injection_value: float) -> None:
    """Sets the factor on the learning rate of optimizers built with `allow_lr_injection`. It starts at 1."""
    for blob in _injection_blobs():
        workspace.FeedBlob(blob, np.array([float(lr_injection_value)], np.float32), HOST)


def get_lr_injection() -> Any:
    """The factor that `set_lr_injection` sets, as an array of one element."""
    return workspace.FetchBlob(_injection_blobs()[0])


def _values(info: ParameterInfo) -> Any:
    return info.grad.values if isinstance(info.grad, GradientSlice) else info.grad


def _clipping_factor(
    model: ModelHelper, infos: Sequence[ParameterInfo], target: caffe2_pb2.DeviceOption, limit: float
) -> Any:
    """A blob on `target` with what the gradients must be multiplied by, for their joint norm to be at most `limit`.

    Each replica of a data-parallel model has the whole gradient, so only one of them counts.
    """
    if not limit > 0:
        raise ValueError(f"max_gradient_norm must be positive, got {limit}")
    net, squares = model.net, []
    here = replica_of(model, core.CurrentNameScope())
    counted = [info for info in infos if replica_of(model, info.name) in (None, here or 0)]
    with core.NameScope("norm_clipped_grad_update"):
        for position, (info, device) in enumerate(zip(counted, devices_of(model, counted), strict=True)):
            name: BlobLike = f"grad_{position}_squared_sum"
            is_shared = here is not None and replica_of(model, info.name) is None
            if is_shared:
                name = BlobReference(f"{info}_grad_squared_sum")
            with core.DeviceScope(device):
                # By a later replica's turn, the first one's update has overwritten a shared gradient.
                if not (is_shared and here):
                    values = _values(info)
                    if float32_copy(info) is not None:  # In float16, a norm above 256 would overflow when squared.
                        values = net.HalfToFloat(values, f"grad_{position}_fp32")
                    if isinstance(info.grad, GradientSlice):
                        net.extend_ops([core.CreateOperator("_SparseSumSqr", [values, info.grad.indices], name)])
                    else:
                        net.SumSqrElements(values, name)
                if target is HOST:
                    name = net.EnsureCPUOutput(name)
                elif is_shared:
                    name = net.CopyFromCPUInput(name, device_option=target)
            squares.append(name)
        with core.DeviceScope(target):
            norm = net.Pow(net.Sum(squares, "grad_squared_full_sum"), "global_norm", exponent=0.5)
            # The limit is an argument, since a blob would be shared with any other model in the workspace.
            excess = net.Clip(net.Scale(norm, "relative_norm", scale=1 / limit), "excess", min=1.0)
            return net.Pow(excess, "norm_ratio", exponent=-1.0)
