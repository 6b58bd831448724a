"""RMSProp."""

from typing import Any

from c2dropout.core import GradientSlice, Net
from c2dropout.model_helper import ModelHelper
from c2dropout.optimizer.base import AdaptiveOptimizer
from c2dropout.optimizer.policies import FIXED
from c2dropout.optimizer.updates import add_updates
from c2dropout.parameter_info import ParameterInfo


class RmsPropOptimizer(AdaptiveOptimizer):
    """Divides each step by the root of a running mean of the squared gradient, which keeps `decay` of its old value.

    `alpha` is the learning rate. As in Caffe2, the momentum that is carried over is multiplied by it again at each
    step. `weight_decay`, `policy` and `kwargs` are as for SgdOptimizer.
    """

    def __init__(
        self,
        alpha: float = 0.01,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-5,
        policy: str = FIXED,
        engine: str = "",
        *,
        weight_decay: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, engine, kwargs)
        self._check_not_negative(decay=decay, momentum=momentum, epsilon=epsilon, weight_decay=weight_decay or 0)
        self._weight_decay = weight_decay
        self.decay = decay
        self.momentum = momentum
        self.epsilon = epsilon

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        if self.alpha == 0:
            return
        param, grad = param_info.blob, self._decayed(net, param_init_net, param_info, self._weight_decay)
        if isinstance(grad, GradientSlice):
            raise ValueError(f'RmsPropOptimizer needs a dense gradient, and that of "{param}" is sparse')
        # build_lr negates the rate, and MomentumSGDUpdate subtracts.
        rate, _ = self.build_lr(net, param_init_net, -self.alpha, policy=self.policy, **self.init_kwargs)
        step = param_init_net.ConstantFill(param, f"{param}_grad_o", value=0.0)
        square, velocity = (self._zeros(param_init_net, param, f"{param}_{n}") for n in ("mean_squares", "momentum"))
        settings = {"decay": float(self.decay), "momentum": float(self.momentum), "epsilon": float(self.epsilon)}
        inputs = [grad, square, velocity, self._one(param_init_net, is_state=False)]
        net.RmsProp(inputs, [step, square, velocity], engine=self.engine, **settings)
        net.MomentumSGDUpdate([step, velocity, rate, param], [step, velocity, param])


def build_rms_prop(
    model: ModelHelper,
    base_learning_rate: float,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> RmsPropOptimizer:
    """Adds RMSProp for dense gradients. `kwargs` are RmsPropOptimizer's, and the rest is as for `build_sgd`."""
    return add_updates(model, RmsPropOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection)
