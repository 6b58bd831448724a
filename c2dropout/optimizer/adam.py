"""Adam."""

from typing import Any

from c2dropout import core
from c2dropout.core import BlobReference, GradientSlice, Net
from c2dropout.model_helper import ModelHelper
from c2dropout.optimizer.base import AdaptiveOptimizer
from c2dropout.optimizer.policies import FIXED
from c2dropout.optimizer.updates import add_updates
from c2dropout.parameter_info import ParameterInfo
from c2dropout.proto import caffe2_pb2


class AdamOptimizer(AdaptiveOptimizer):
    """Adam with Caffe2's update rule. `alpha` is the learning rate, and the arguments of SgdOptimizer mean the same.

    Unlike torch's, it adds `epsilon` before it corrects the moments' bias, and its first step counts as the second.

    Args:
        rowWise: Keeps one mean square for each row. It needs sparse gradients.
        enableRAdam: Uses rectified Adam.
        use_smart_decay: A row of a sparse gradient makes up for the steps in which it was absent.
    Raises:
        ValueError: `use_lr_adaption` is in use, or more than one of those three.
    """

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        policy: str = FIXED,
        use_lr_adaption: bool = False,
        lr_alpha: float = 0.01,
        normalized_lr_adaption: bool = True,
        sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False,
        engine: str = "",
        enableRAdam: bool = False,
        use_smart_decay: bool = False,
        *,
        weight_decay: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, engine, kwargs)
        self._check_not_negative(beta1=beta1, beta2=beta2, epsilon=epsilon, weight_decay=weight_decay or 0)
        self._refuse(use_lr_adaption=use_lr_adaption)
        if sum(map(bool, (rowWise, enableRAdam, use_smart_decay))) > 1:
            raise ValueError("AdamOptimizer takes only one of rowWise, enableRAdam and use_smart_decay")
        self.rowWise, self.enableRAdam, self.use_smart_decay = rowWise, enableRAdam, use_smart_decay
        self._weight_decay = weight_decay
        self.beta1 = beta1
        self.beta2 = beta2
        self.epsilon = epsilon
        self.sparse_dedup_aggregator = sparse_dedup_aggregator

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        if self.alpha == 0:
            return
        param, grad = param_info.blob, self._decayed(net, param_init_net, param_info, self._weight_decay)
        rate, iteration = self.build_lr(net, param_init_net, self.alpha, policy=self.policy, **self.init_kwargs)
        self._share(iteration)
        state, kind = [param, self._zeros(param_init_net, param, f"{param}_first_moment")], "SparseAdam"
        if not self.rowWise:
            state.append(self._zeros(param_init_net, param, f"{param}_second_moment"))
        elif isinstance(grad, GradientSlice):
            state.append(self._row_zeros(param_init_net, param_info, f"{param}_avg_second_moment", value=0.0))
            kind = "RowWiseSparseAdam"
        else:
            raise ValueError(f'AdamOptimizer: rowWise needs a sparse gradient, and that of "{param}" is dense')
        settings = {"beta1": float(self.beta1), "beta2": float(self.beta2), "epsilon": float(self.epsilon)}
        settings.update({"enableRAdam": True} if self.enableRAdam else {})
        if isinstance(grad, GradientSlice):
            if self.use_smart_decay:
                state.append(
                    self._row_zeros(
                        param_init_net, param_info, f"{param}_last_seen", value=0, dtype=caffe2_pb2.TensorProto.INT64
                    )
                )
                kind = "SmartDecaySparseAdam"
            grad = self.dedup(net, self.sparse_dedup_aggregator, grad)
            getattr(net, kind)([*state, grad.indices, grad.values, rate, iteration], state, **settings)
        else:
            net.Adam([*state, grad, rate, self._on_device(net, iteration)], state, **settings)

    def _on_device(self, net: Net, iteration: BlobReference) -> BlobReference:
        """The counter on the current device. A CUDA graph cannot follow a value that changes on the CPU."""
        device = core.CurrentDeviceScope()
        if device is None or not core.IsGPUDeviceType(device.device_type):
            return iteration
        copy = core.ScopedBlobReference(self.make_unique_blob_name("iteration"), net)
        if not net.BlobIsDefined(copy):
            net.CopyFromCPUInput(iteration, copy)
        return copy


def build_adam(
    model: ModelHelper,
    base_learning_rate: float,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> AdamOptimizer:
    """Adds Adam, and returns the optimizer. `kwargs` are AdamOptimizer's, and the rest is as for `build_sgd`."""
    return add_updates(model, AdamOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)
