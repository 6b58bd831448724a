"""What every optimizer shares: the iteration counter, the learning rate, and the walk over a model's parameters."""

import collections
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from c2dropout import core, workspace
from c2dropout.core import BlobReference, GradientSlice, Net
from c2dropout.core.references import BlobLike
from c2dropout.model_helper import ModelHelper
from c2dropout.parameter_info import ParameterInfo
from c2dropout.proto import caffe2_pb2

ITERATION = "optimizer_iteration"
LR_INJECTION = "lr_injection"
_HOST = core.DeviceOption(caffe2_pb2.CPU)


class AuxOptimizerParams(NamedTuple):
    local: list[BlobReference]
    """State that belongs to one parameter, such as its momentum."""
    shared: list[BlobReference]


class Optimizer:
    """A subclass defines `_run(net, param_init_net, param_info)`, which adds the update of one parameter."""

    _instance_counts: ClassVar[collections.Counter[str]] = collections.Counter()

    def __init__(self) -> None:
        kind = type(self).__name__
        self._prefix = f"{kind}_{self._instance_counts[kind]}"
        self._instance_counts[kind] += 1
        self._aux_params = AuxOptimizerParams([], [])
        self._lr_multiplier: BlobLike | None = None
        self._shared_gradients: set[str] = set()
        """Gradient blobs that stand for several parameters, as those of a Sum's inputs do. No update may write them."""

    def __call__(
        self,
        net: Net,
        param_init_net: Net,
        param: ParameterInfo | BlobLike,
        grad: BlobReference | GradientSlice | None = None,
    ) -> None:
        """Adds the update of one parameter. `grad` is needed unless `param` is a ParameterInfo."""
        info = param if isinstance(param, ParameterInfo) else ParameterInfo(None, BlobReference(param), grad=grad)
        if info.grad is None:
            raise ValueError(f'parameter "{info}" has no gradient')
        self._run(net, param_init_net, info)

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        """Adds the update to `net`, and the state that it needs to `param_init_net`."""
        raise NotImplementedError

    def get_cpu_blob_name(self, base_str: str, node_name: str = "") -> str:
        """A name that is this optimizer's own on the CPU."""
        return f"{self._prefix}_{base_str}{node_name}_cpu"

    def get_gpu_blob_name(self, base_str: str, gpu_id: int, node_name: str) -> str:
        """A name that is this optimizer's own on one GPU."""
        return f"{self._prefix}_{base_str}{node_name}_gpu{gpu_id}"

    def make_unique_blob_name(self, base_str: str) -> str:
        """A name that is this optimizer's own on the current device."""
        device = core.CurrentDeviceScope() or _HOST
        if core.IsGPUDeviceType(device.device_type):
            return self.get_gpu_blob_name(base_str, device.device_id, device.node_name)
        return self.get_cpu_blob_name(base_str, device.node_name)

    def build_lr(
        self,
        net: Net,
        param_init_net: Net,
        base_learning_rate: float,
        learning_rate_blob: str | None = None,
        policy: str = "fixed",
        iter_val: int = 0,
        **kwargs: Any,
    ) -> tuple[BlobReference, BlobReference]:
        """The learning rate on the current device, and the iteration counter. Each is added once."""
        iteration = core.ScopedBlobReference(ITERATION)
        if not param_init_net.BlobIsDefined(iteration):
            with core.DeviceScope(core.DeviceOption(caffe2_pb2.CPU, extra_info=["device_type_override:cpu"])):
                param_init_net.ConstantFill(
                    [], iteration, shape=[1], value=iter_val, dtype=caffe2_pb2.TensorProto.INT64
                )
                net.AtomicIter([param_init_net.CreateMutex([], "iteration_mutex"), iteration], iteration)

        rate = core.ScopedBlobReference(learning_rate_blob or self.make_unique_blob_name("lr"), net)
        if not net.BlobIsDefined(rate):
            net.LearningRate(iteration, rate, base_lr=-float(base_learning_rate), policy=policy, **kwargs)
        if self._lr_multiplier is None:
            return rate, iteration
        scaled = core.ScopedBlobReference(self.make_unique_blob_name("scaled_lr"), net)
        if not net.BlobIsDefined(scaled):
            multiplier = net.CopyFromCPUInput(self._lr_multiplier, self.make_unique_blob_name("lr_multiplier"))
            net.Mul([rate, multiplier], scaled, broadcast=1)
        return scaled, iteration

    def add_lr_multiplier(self, lr_multiplier: BlobLike | None) -> None:
        """Has the learning rate multiplied by a blob. Call it before the updates are added."""
        self._lr_multiplier = lr_multiplier

    def get_auxiliary_parameters(self) -> AuxOptimizerParams:
        """The optimizer's own state, which a checkpoint must hold beside the parameters."""
        return self._aux_params

    @staticmethod
    def dedup(net: Net, sparse_dedup_aggregator: str | None, grad: GradientSlice) -> GradientSlice:
        """The gradient with each row once if an aggregator, "sum" or "mean", is given, and else as it is."""
        return net.DeduplicateGradientSlices(grad, sparse_dedup_aggregator) if sparse_dedup_aggregator else grad

    def _check_not_negative(self, **settings: float) -> None:
        for name, value in settings.items():
            if not value >= 0:
                raise ValueError(f"{type(self).__name__}: {name} must not be negative, got {value}")

    def _refuse(self, **options: object) -> None:
        """Raises if one of these options of Caffe2's is in use."""
        if used := [name for name, value in options.items() if value]:
            raise ValueError(f"{type(self).__name__} does not support {' or '.join(used)}")

    def _zeros(self, param_init_net: Net, model: BlobReference, name: str) -> BlobReference:
        """New state for one parameter, with the shape and type of `model`."""
        state: BlobReference = param_init_net.ConstantFill(model, name, value=0.0)
        self._aux_params.local.append(state)
        return state

    def _one(self, param_init_net: Net) -> BlobReference:
        one = core.ScopedBlobReference(f"ONE_{device_suffix()}")
        if not param_init_net.BlobIsDefined(one):
            param_init_net.ConstantFill([], one, shape=[1], value=1.0)
        if one not in self._aux_params.shared:
            self._aux_params.shared.append(one)
        return one

    def _layer_rate(
        self, net: Net, param_init_net: Net, info: ParameterInfo, rate: BlobReference, offset: float
    ) -> Any:
        settings = {"weight_decay": 0.0, "trust": 1.0, "lr_max": float(np.finfo(np.float32).max)}
        constants = [
            param_init_net.ConstantFill([], self.make_unique_blob_name(name), shape=[1], value=value)
            for name, value in settings.items()
        ]
        name = self.make_unique_blob_name(f"{info}_lars")
        factor = net.Lars([info.blob, info.grad, *constants], name, offset=offset, lr_min=0.0)
        return net.Mul([rate, factor], self.make_unique_blob_name("local_scaled_lr"), broadcast=1)


def device_suffix() -> str:
    """What tells the current device's constants from those of others."""
    device = core.CurrentDeviceScope() or _HOST
    return f"{device.device_type}_{device.device_id}{device.node_name}"


def float32_copy(info: ParameterInfo) -> BlobReference | None:
    """The full-precision copy of a float16 parameter, if it has one."""
    return (info.blob_copy or {}).get(caffe2_pb2.TensorProto.FLOAT)


def devices_of(model: ModelHelper, infos: Sequence[ParameterInfo]) -> list[caffe2_pb2.DeviceOption]:
    """Where each parameter is written, or failing that its gradient."""
    written = {
        name: definition.device_option
        for net in (model.net, model.param_init_net)
        for definition in net._net.op
        for name in definition.output
    }
    return [written.get(info.name) or written.get(str(_values(info))) or _HOST for info in infos]


def shared_gradients(infos: Sequence[ParameterInfo]) -> set[str]:
    uses = collections.Counter(str(_values(info)) for info in infos)
    return {name for name, count in uses.items() if count > 1}


def add_updates(
    model: ModelHelper, optimizer: Optimizer, max_gradient_norm: float | None, allow_lr_injection: bool
) -> None:
    """Has `optimizer` update each of the model's parameters, on that parameter's device."""
    model.Validate()
    infos = model.GetOptimizationParamInfo()
    devices = devices_of(model, infos)

    # A model on one device works out its multiplier there, so that a step never waits for the CPU.
    places = {(device.HasField("device_type"), device.device_type, device.device_id) for device in devices}
    home = devices[0] if len(places) == 1 else _HOST
    multiplier = None
    if max_gradient_norm is not None:
        multiplier = _clipping_factor(model, infos, devices, home, max_gradient_norm)
    if allow_lr_injection:
        injected = model.param_init_net.ConstantFill([], LR_INJECTION, shape=[1], value=1.0, device_option=_HOST)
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


def set_lr_injection(lr_injection_value: float) -> None:
    """Sets the factor on the learning rate of optimizers built with `allow_lr_injection`. It starts at 1."""
    workspace.FeedBlob(LR_INJECTION, np.array([float(lr_injection_value)], np.float32), _HOST)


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
                squares.append(net.EnsureCPUOutput(square) if home is _HOST else square)
        with core.DeviceScope(home):
            norm = net.Pow(net.Sum(squares, "grad_squared_full_sum"), "global_norm", exponent=0.5)
            allowed = model.param_init_net.ConstantFill([], "clip_norm", shape=[], value=float(limit))
            return net.Div([allowed, net.Max([norm, allowed], "max_norm")], "norm_ratio")
