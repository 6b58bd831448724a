"""What every optimizer shares: the iteration counter, the learning rate, and the names of its own blobs."""

import collections
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from c2dropout import core, workspace
from c2dropout.core import BlobReference, GradientSlice, Net
from c2dropout.core.building.references import BlobLike, full_name
from c2dropout.optimizer.policies import FIXED, check_policy_keywords
from c2dropout.parameter_info import ParameterInfo
from c2dropout.proto import caffe2_pb2

ITERATION = "optimizer_iteration"
ITERATION_MUTEX = "iteration_mutex"
HOST = core.DeviceOption(caffe2_pb2.CPU)


class AuxOptimizerParams(NamedTuple):
    """The blobs in which an optimizer keeps its state."""

    local: list[BlobReference]
    """State that belongs to one parameter, such as its momentum."""
    shared: list[BlobReference]


class _Rates(NamedTuple):
    """What has been made of the output of one LearningRate operator."""

    base: float
    scaled: dict[tuple[float, str | None], BlobReference]
    """By base rate and multiplier."""


class Optimizer:
    """A subclass defines `_run(net, param_init_net, param_info)`, which adds the update of one parameter."""

    _instance_counts: ClassVar[collections.Counter[str]] = collections.Counter()

    def __init__(self) -> None:
        kind = type(self).__name__
        self._prefix = f"{kind}_{self._instance_counts[kind]}"
        self._instance_counts[kind] += 1
        self._aux_params = AuxOptimizerParams([], [])
        self._lr_multiplier: BlobLike | None = None
        self._rates: dict[tuple[Net, str], _Rates] = {}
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
        device = core.CurrentDeviceScope() or HOST
        if core.IsGPUDeviceType(device.device_type):
            return self.get_gpu_blob_name(base_str, device.device_id, device.node_name)
        return self.get_cpu_blob_name(base_str, device.node_name)

    def build_lr(
        self,
        net: Net,
        param_init_net: Net,
        base_learning_rate: float,
        learning_rate_blob: str | None = None,
        policy: str = FIXED,
        iter_val: int = 0,
        **kwargs: Any,
    ) -> tuple[BlobReference, BlobReference]:
        """Adds the iteration counter and the learning rate on the current device, unless the nets have them already.

        Args:
            learning_rate_blob, iter_val: A name for the rate's blob, and the counter's first value.
            policy, **kwargs: The arguments of the LearningRate operator.
        Returns:
            The blobs of the rate and the counter. The rate is negated, for an update that adds rate * gradient.
        """
        base, multiplier = float(base_learning_rate), self._lr_multiplier
        rate = core.ScopedBlobReference(learning_rate_blob or self.make_unique_blob_name("lr"), net)
        iteration = iteration_counter(param_init_net, net, first=iter_val)
        if not net.BlobIsDefined(rate):
            check_policy_keywords(type(self), policy, kwargs)
            net.LearningRate(iteration, rate, base_lr=-base, policy=policy, **kwargs)

        def new_blob(name: str) -> BlobReference:
            return net.NextScopedBlob(self.make_unique_blob_name(name))

        first, scaled = self._rates.setdefault((net, str(rate)), _Rates(base, {}))
        key = base, None if multiplier is None else full_name(multiplier)
        if key not in scaled:
            if base != first:
                if not first:
                    raise ValueError(f'the rate in "{rate}" is 0, so give build_lr another learning_rate_blob')
                rate = net.Scale(rate, new_blob("rescaled_lr"), scale=base / first)
            if multiplier is not None:
                factor = net.CopyFromCPUInput(multiplier, new_blob("lr_multiplier"))
                rate = net.Mul([rate, factor], new_blob("scaled_lr"), broadcast=1)
            scaled[key] = rate
        return scaled[key], iteration

    def add_lr_multiplier(self, lr_multiplier: BlobLike | None) -> None:
        """Has the learning rate multiplied by a blob, in the updates that are added after this."""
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

    def _zeros(self, param_init_net: Net, like: BlobReference, name: str) -> BlobReference:
        """New state for one parameter, with the shape and type of `like`."""
        state: BlobReference = param_init_net.ConstantFill(like, name, value=0.0)
        self._aux_params.local.append(state)
        return state

    def _row_zeros(self, param_init_net: Net, info: ParameterInfo, name: str, **fill: Any) -> BlobReference:
        """New state with one value for each row of a parameter."""
        state: BlobReference = param_init_net.ConstantFill(
            [], name, shape=self._shape(param_init_net, info)[:1], **fill
        )
        self._aux_params.local.append(state)
        return state

    def _shape(self, param_init_net: Net, info: ParameterInfo) -> Sequence[int]:
        shape = workspace.InferShapesAndTypes([param_init_net])[0].get(info.name) if info.shape is None else info.shape
        if shape is None:
            raise ValueError(f'{type(self).__name__}: its settings depend on the shape of "{info}", which is not known')
        return shape

    def _share(self, blob: BlobReference) -> BlobReference:
        if blob not in self._aux_params.shared:
            self._aux_params.shared.append(blob)
        return blob

    def _one(self, param_init_net: Net, is_state: bool = True) -> BlobReference:
        one = core.ScopedBlobReference(f"ONE_{device_suffix()}")
        if not param_init_net.BlobIsDefined(one):
            param_init_net.ConstantFill([], one, shape=[1], value=1.0)
        return self._share(one) if is_state else one

    def _decayed(self, net: Net, param_init_net: Net, info: ParameterInfo, weight_decay: float) -> Any:
        """The gradient, plus `weight_decay` times the parameter."""
        if not weight_decay:
            return info.grad
        # Outside any replica's scope, the constants stay out of a data-parallel checkpoint.
        with core.NameScope("", reset=True):
            factor = BlobReference(self.make_unique_blob_name("wd"))
            if not param_init_net.BlobIsDefined(factor):
                param_init_net.ConstantFill([], factor, shape=[1], value=float(weight_decay))
            return self._add_parameter(net, param_init_net, info, factor)

    def _add_parameter(self, net: Net, param_init_net: Net, info: ParameterInfo, factor: BlobReference) -> Any:
        if isinstance(grad := info.grad, GradientSlice):
            raise ValueError(f'weight decay needs a dense gradient, and that of "{info}" is sparse')
        total = net.NextBlob(f"{grad}_decayed") if str(grad) in self._shared_gradients else grad
        return net.WeightedSum([grad, self._one(param_init_net), info.blob, factor], total)

    def _lars_rate(
        self, net: Net, param_init_net: Net, param: BlobReference, grad: Any, rate: BlobReference, offset: float
    ) -> Any:
        settings = {"weight_decay": 0.0, "trust": 1.0, "lr_max": float(np.finfo(np.float32).max)}
        constants = [
            param_init_net.ConstantFill([], self.make_unique_blob_name(name), shape=[1], value=value)
            for name, value in settings.items()
        ]
        name = self.make_unique_blob_name(f"{param}_lars")
        factor = net.Lars([param, grad, *constants], name, offset=offset, lr_min=0.0)
        return net.Mul([rate, factor], self.make_unique_blob_name("local_scaled_lr"), broadcast=1)


class AdaptiveOptimizer(Optimizer):
    """The base of those that call their learning rate `alpha`. `init_kwargs` go to the `policy`."""

    def __init__(self, alpha: float, policy: str, engine: str, init_kwargs: dict[str, Any]) -> None:
        super().__init__()
        self._check_not_negative(learning_rate=alpha)
        self.alpha = alpha
        self.policy = policy
        self.engine = engine
        self.init_kwargs = init_kwargs

    def scale_learning_rate(self, scale: float) -> None:
        """Affects the updates that are added after this."""
        self.alpha *= scale


def iteration_counter(
    init_net: Net, net: Net, name: BlobLike = ITERATION, mutex: BlobLike = ITERATION_MUTEX, first: int = 0
) -> BlobReference:
    """The blob that counts the runs of `net`. Its operators are added unless `init_net` has it already."""
    counter = BlobReference(full_name(name), init_net)
    if not init_net.BlobIsDefined(counter):
        with core.DeviceScope(core.DeviceOption(caffe2_pb2.CPU, extra_info=["device_type_override:cpu"])):
            init_net.ConstantFill([], counter, shape=[1], value=first, dtype=caffe2_pb2.TensorProto.INT64)
            net.AtomicIter([init_net.CreateMutex([], mutex), counter], counter)
    elif first:
        fills = (op for op in init_net._net.op if op.type == "ConstantFill" and str(counter) in op.output)
        if (start := next((core.Arguments(op.arg).float("value", 0.0) for op in fills), first)) != first:
            raise ValueError(
                f'iter_val is {first}, but the counter "{counter}" already starts at {start:.0f}; '
                "give iter_val to whatever adds the counter first"
            )
    return counter


def reset_optimizer_instance_count() -> None:
    """Numbers the blobs of later optimizers from 0 again."""
    Optimizer._instance_counts.clear()


def device_suffix() -> str:
    """What tells the current device's constants from those of others."""
    device = core.CurrentDeviceScope() or HOST
    return f"{device.device_type}_{device.device_id}{device.node_name}"


def float32_copy(info: ParameterInfo) -> BlobReference | None:
    """The full-precision copy of a float16 parameter, if it has one."""
    return (info.blob_copy or {}).get(caffe2_pb2.TensorProto.FLOAT)
