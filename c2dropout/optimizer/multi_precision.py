"""SGD for float16 parameters, whose steps add up in float32 copies."""

from typing import Any

from c2dropout.core import GradientSlice, Net
from c2dropout.model_helper import ModelHelper
from c2dropout.optimizer.base import float32_copy
from c2dropout.optimizer.policies import FIXED
from c2dropout.optimizer.sgd import SgdOptimizer
from c2dropout.optimizer.updates import add_updates
from c2dropout.parameter_info import ParameterInfo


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
        wide = ParameterInfo(None, master, grad=net.HalfToFloat(param_info.grad, param_info.grad + "_fp32"))
        grad = self._decayed(net, param_init_net, wide, self._weight_decay)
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
    """As `build_sgd`, for a model with parameters from PseudoFP16Initializer."""
    return add_updates(
        model, MultiPrecisionSgdOptimizer(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection
    )
