"""Stochastic gradient descent, plain or with float32 copies of float16 parameters."""

from typing import Any

from c2dropout.core import GradientSlice, Net
from c2dropout.model_helper import ModelHelper
from c2dropout.optimizer.base import Optimizer, float32_copy
from c2dropout.optimizer.policies import FIXED
from c2dropout.optimizer.updates import add_updates
from c2dropout.parameter_info import ParameterInfo


class SgdOptimizer(Optimizer):
    """SGD with Caffe2's update rule, whose momentum is Nesterov's by default.

    Args:
        policy, **kwargs: A learning rate policy and its arguments, such as `policy="step", stepsize=100, gamma=0.5`.
        sparse_dedup_aggregator: "sum" or "mean", to merge the repeated rows of a sparse gradient first.
        lars: The offset for layer-wise adaptive rate scaling, which applies to dense gradients. None turns it off.
        weight_decay: This multiple of each parameter is added to its gradient, as in torch.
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
            rate = self._lars_rate(net, param_init_net, param, grad, rate, self.lars)

        one = self._one(param_init_net)
        if self.momentum:
            velocity = self._zeros(param_init_net, param, f"{param}_momentum")
            settings = {"momentum": float(self.momentum), "nesterov": self.nesterov}
            if isinstance(grad, GradientSlice):
                inputs = [grad.values, velocity, rate, param, grad.indices]
                net.SparseMomentumSGDUpdate(inputs, [self._step_blob(net, grad.values), velocity, param], **settings)
            else:
                outputs = [self._step_blob(net, grad), velocity, param]
                net.MomentumSGDUpdate([grad, velocity, rate, param], outputs, **settings)
        elif isinstance(grad, GradientSlice):
            net.ScatterWeightedSum([param, one, grad.indices, grad.values, rate], param)
        else:
            net.WeightedSum([param, one, grad, rate], param)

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
    """Adds an SGD update of each parameter to a model that has its gradient operators, and returns the optimizer.

    Args:
        max_gradient_norm: Scales a step down when the joint norm of all gradients exceeds it.
        allow_lr_injection: Multiplies the rate by a factor that `set_lr_injection` can change between runs.
        **kwargs: SgdOptimizer's arguments, such as `momentum`, `weight_decay` and `policy`.
    Raises:
        TypeError: Neither the optimizer nor a learning rate policy takes one of the keywords.
        ValueError: A setting is out of range or not supported, such as `weight_decay` with a sparse gradient.
    """
    return add_updates(model, SgdOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)


class MultiPrecisionSgdOptimizer(SgdOptimizer):
    """Updates the copy that PseudoFP16Initializer made, and rounds it into the parameter. Others get plain SGD."""

    def __init__(
        self,
        base_learning_rate: float = 0.1,
        momentum: float = 0.0,
        policy: str = FIXED,
        nesterov: bool = True,
        sparse_dedup_aggregator: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(base_learning_rate, policy, momentum, nesterov, sparse_dedup_aggregator, **kwargs)

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param, master = param_info.blob, float32_copy(param_info)
        if master is None or self.base_learning_rate == 0:
            super()._run(net, param_init_net, param_info)
            return
        if isinstance(param_info.grad, GradientSlice):
            raise ValueError(f'the float16 parameter "{param}" needs a dense gradient, and has a sparse one')
        if self.lars is not None:
            raise ValueError(f'lars is not supported for the float16 parameter "{param}"')
        rate, _ = self.build_lr(net, param_init_net, -self.base_learning_rate, policy=self.policy, **self.init_kwargs)
        velocity = self._zeros(param_init_net, master, f"{param}_momentum")
        assert param_info.grad is not None
        full_precision = ParameterInfo(None, master, grad=net.HalfToFloat(param_info.grad, param_info.grad + "_fp32"))
        grad = self._decayed(net, param_init_net, full_precision, self._weight_decay)
        settings = {"momentum": float(self.momentum), "nesterov": self.nesterov}
        net.MomentumSGDUpdate([grad, velocity, rate, master], [grad, velocity, master], **settings)
        net.FloatToHalf(master, param)


def build_multi_precision_sgd(
    model: ModelHelper,
    base_learning_rate: float,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> MultiPrecisionSgdOptimizer:
    """Adds SGD for parameters from PseudoFP16Initializer. The arguments and result are as for `build_sgd`."""
    optimizer = MultiPrecisionSgdOptimizer(base_learning_rate, **kwargs)
    return add_updates(model, optimizer, max_gradient_norm, allow_lr_injection)


def build_fp16_sgd(
    model: ModelHelper, base_learning_rate: float, *, weight_decay: float = 1e-4, **kwargs: Any
) -> MultiPrecisionSgdOptimizer:
    """As `build_multi_precision_sgd`, with weight decay on every parameter. The update is computed in float32."""
    return build_multi_precision_sgd(model, base_learning_rate, weight_decay=weight_decay, **kwargs)
