"""Adagrad."""

from typing import Any

from c2dropout.core import GradientSlice, Net
from c2dropout.core.building.references import Blobs
from c2dropout.model_helper import ModelHelper
from c2dropout.optimizer.base import AdaptiveOptimizer
from c2dropout.optimizer.policies import FIXED
from c2dropout.optimizer.updates import add_updates
from c2dropout.parameter_info import ParameterInfo


class AdagradOptimizer(AdaptiveOptimizer):
    """Divides each step by the root of the sum of the squared gradients so far.

    Args:
        alpha, decay: The learning rate, and a factor on that sum at each step. Sparse gradients need a `decay` of 1.
        weight_decay: Applies to all but parameters of one dimension, which are mostly biases.
        rowWise: Keeps one sum for each row. It needs sparse gradients.
        output_effective_lr, output_effective_lr_and_update: For dense gradients, write `<param>_effective_lr`, or
            that and `<param>_update`. `policy`, `sparse_dedup_aggregator`, `lars` and `kwargs` are as for SGD.
    Raises:
        ValueError: `lars` comes with `weight_decay`, or one of the last five named options is in use.
    """

    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 1,
        weight_decay: float = 0.0,
        policy: str = FIXED,
        sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False,
        engine: str = "",
        lars: float | None = None,
        output_effective_lr: bool = False,
        output_effective_lr_and_update: bool = False,
        pruning_options: Any = None,
        swa_options: Any = None,
        ema_options: Any = None,
        weight_scale: Any = None,
        counter_halflife: int = -1,
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, engine, kwargs)
        self._check_not_negative(epsilon=epsilon, weight_decay=weight_decay, lars=lars or 0)
        self._refuse(
            pruning_options=pruning_options,
            swa_options=swa_options,
            ema_options=ema_options,
            weight_scale=weight_scale,
            counter_halflife=counter_halflife > 0,
        )
        if lars is not None and weight_decay:
            raise ValueError("AdagradOptimizer: lars and weight_decay cannot be used together")
        self.epsilon = epsilon
        self.decay = decay
        self.weight_decay = weight_decay
        self.sparse_dedup_aggregator = sparse_dedup_aggregator
        self.lars = lars
        self.rowWise = rowWise
        self.output_effective_lr = output_effective_lr
        self.output_effective_lr_and_update = output_effective_lr_and_update

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        if self.alpha == 0:
            return
        param, grad = param_info.blob, param_info.grad
        if isinstance(grad, GradientSlice) and self.decay != 1:
            raise ValueError(f'AdagradOptimizer: decay must be 1, since "{param}" has a sparse gradient')
        rate, _ = self.build_lr(net, param_init_net, self.alpha, policy=self.policy, **self.init_kwargs)
        if not self.rowWise:
            state = [param, self._zeros(param_init_net, param, f"{param}_squared_sum")]
        elif isinstance(grad, GradientSlice):
            state = [param, self._row_zeros(param_init_net, param_info, f"{param}_avg_squared_sum", value=0.0)]
        else:
            raise ValueError(f'AdagradOptimizer: rowWise needs a sparse gradient, and that of "{param}" is dense')
        settings = {"epsilon": float(self.epsilon), "engine": self.engine}
        if self.weight_decay and len(self._shape(param_init_net, param_info)) != 1:
            settings["weight_decay"] = float(self.weight_decay)

        if isinstance(grad, GradientSlice):
            grad = self.dedup(net, self.sparse_dedup_aggregator, grad)
            update = net.RowWiseSparseAdagrad if self.rowWise else net.SparseAdagrad
            update([*state, grad.indices, grad.values, rate], state, **settings)
            return
        if self.lars is not None:
            rate = self._lars_rate(net, param_init_net, param, grad, rate, self.lars)
        count = 2 if self.output_effective_lr_and_update else int(self.output_effective_lr)
        extras = [f"{param}_effective_lr", f"{param}_update"][:count]
        net.Adagrad([*state, grad, rate], [*state, *extras], decay=float(self.decay), **settings)


def build_adagrad(
    model: ModelHelper,
    base_learning_rate: float,
    parameters: Blobs | None = None,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> AdagradOptimizer:
    """Adds Adagrad, as `build_sgd` adds SGD. With `parameters`, only those are updated and clipped."""
    optimizer = AdagradOptimizer(base_learning_rate, **kwargs)
    return add_updates(model, optimizer, max_gradient_norm, allow_lr_injection, parameters)
