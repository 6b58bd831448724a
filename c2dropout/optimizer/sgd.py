"""Stochastic gradient descent."""

from typing import Any

from c2dropout.core import GradientSlice, Net
from c2dropout.model_helper import ModelHelper
from c2dropout.optimizer.base import Optimizer
from c2dropout.optimizer.policies import FIXED
from c2dropout.optimizer.updates import add_updates
from c2dropout.parameter_info import ParameterInfo


class SgdOptimizer(Optimizer):
    """SGD with Caffe2's update rule, whose momentum is Nesterov's by default. Other keywords go to the `policy`.

    `weight_decay` times each parameter is added to its gradient, as in torch. `lars` applies to dense gradients.
    """

    def __init__(
        self,
        base_learning_rate: float = 0.01,
        policy: str = FIXED,
        momentum: float = 0.0,
        nesterov: bool = True,
        sparse_dedup_aggregator: str | None = None,
        lars: float | None = None,
        *,
        weight_decay: float = 0.0,
        **kwargs: Any,
    ) -> None:
        for name, value in (("the learning rate", base_learning_rate), ("momentum", momentum), ("lars", lars or 0)):
            if not value >= 0:
                raise ValueError(f"SGD: {name} must not be negative, got {value}")
        super().__init__()
        self._check_not_negative(weight_decay=weight_decay or 0)
        self._weight_decay = weight_decay
        self.base_learning_rate = base_learning_rate
        self.policy = policy
        self.momentum = momentum
        self.nesterov = nesterov
        self.sparse_dedup_aggregator = sparse_dedup_aggregator
        self.lars = lars
        self.init_kwargs = kwargs

    def scale_learning_rate(self, scale: float) -> None:
        """Affects the updates that are added after this."""
        self.base_learning_rate *= scale

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        if self.base_learning_rate == 0:
            return
        param, grad = param_info.blob, self._decayed(net, param_init_net, param_info, self._weight_decay)
        # build_lr negates the rate, for an update that adds it. The momentum operators subtract.
        signed_rate = -self.base_learning_rate if self.momentum else self.base_learning_rate
        rate, _ = self.build_lr(net, param_init_net, signed_rate, policy=self.policy, **self.init_kwargs)
        if isinstance(grad, GradientSlice):
            grad = self.dedup(net, self.sparse_dedup_aggregator, grad)
        elif self.lars is not None:
            rate = self._layer_rate(net, param_init_net, param, grad, rate, self.lars)

        if self.momentum:
            velocity = self._zeros(param_init_net, param, f"{param}_momentum")
            settings = {"momentum": float(self.momentum), "nesterov": self.nesterov}
            if isinstance(grad, GradientSlice):
                inputs = [grad.values, velocity, rate, param, grad.indices]
                net.SparseMomentumSGDUpdate(inputs, [self._step_blob(net, grad.values), velocity, param], **settings)
            else:
                net.MomentumSGDUpdate(
                    [grad, velocity, rate, param], [self._step_blob(net, grad), velocity, param], **settings
                )
        elif isinstance(grad, GradientSlice):
            net.ScatterWeightedSum([param, self._one(param_init_net), grad.indices, grad.values, rate], param)
        else:
            net.WeightedSum([param, self._one(param_init_net), grad, rate], param)

    def _step_blob(self, net: Net, grad: Any) -> Any:
        """Where a momentum update writes its step: over the gradient, unless another parameter has that one too."""
        return net.NextBlob(f"{grad}_step") if str(grad) in self._shared_gradients else grad


def build_sgd(
    model: ModelHelper,
    base_learning_rate: float,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> SgdOptimizer:
    """Adds SGD to a model that has its gradient operators. Other keywords are SgdOptimizer's.

    `max_gradient_norm` scales a step down when the joint norm of all gradients exceeds it. `allow_lr_injection`
    multiplies the rate by the blob "lr_injection", which the caller may feed between runs.
    """
    return add_updates(model, SgdOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)
