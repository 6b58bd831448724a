"""The less common optimizers. Their arguments are those of their operators, and otherwise as for Adagrad."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from c2dropout.core import BlobReference, GradientSlice, Net
from c2dropout.core.building.references import Blobs
from c2dropout.model_helper import ModelHelper
from c2dropout.optimizer.base import AdaptiveOptimizer, iteration_counter
from c2dropout.optimizer.policies import FIXED
from c2dropout.optimizer.updates import add_updates
from c2dropout.parameter_info import ParameterInfo


class _OneOperator(AdaptiveOptimizer):
    """Updates a parameter with the operator that the class is named after, or with its Sparse form."""

    _operator: ClassVar[str]
    _after_state: ClassVar[tuple[str, ...]] = "grad rate", "indices grad rate"
    """The operator's other inputs, for a dense gradient and for a sparse one."""

    def _set(
        self, state: dict[str, dict[str, Any]], aggregator: str | None, lars: float | None = None, **settings: Any
    ) -> None:
        """`state` has each blob's suffix and ConstantFill's arguments. Without a `shape` it is the parameter's."""
        self._check_not_negative(lars=lars or 0, **settings)
        self._state, self._arguments, self._extras = state, list(settings), 0
        self.sparse_dedup_aggregator, self.lars = aggregator, lars
        vars(self).update(settings)

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        if self.alpha == 0:
            return
        param, grad = param_info.blob, param_info.grad
        blobs: dict[str, Any] = {"grad": grad}
        if isinstance(grad, GradientSlice):
            if len(self._after_state) == 1:
                raise ValueError(f'{type(self).__name__} needs a dense gradient, and that of "{param}" is sparse')
            blobs["indices"], blobs["grad"] = self.dedup(net, self.sparse_dedup_aggregator, grad)
        is_sparse = "indices" in blobs
        others = self._after_state[is_sparse].split()
        if "rate" in others:
            blobs["rate"], _ = self.build_lr(net, param_init_net, self.alpha, policy=self.policy, **self.init_kwargs)
            if self.lars is not None and not is_sparse:
                blobs["rate"] = self._lars_rate(net, param_init_net, param, grad, blobs["rate"], self.lars)
        elif self.policy != FIXED or self.init_kwargs:
            raise ValueError(f"{type(self).__name__} sets its own rate, and takes no policy or other keywords")
        if "iteration" in others:
            blobs["iteration"] = self._share(iteration_counter(param_init_net, net))
        state = [self._state_blob(param_init_net, param, name, fill) for name, fill in self._state.items()]
        extras = [f"{param}_effective_lr", f"{param}_update"][: 0 if is_sparse else self._extras]
        getattr(net, "Sparse" * is_sparse + self._operator)(
            [param, *state, *(blobs[name] for name in others)],
            [param, *state, *extras],
            engine=self.engine or "",
            **{name: getattr(self, name) for name in self._arguments},
        )

    def _state_blob(self, init_net: Net, param: BlobReference, name: str, fill: dict[str, Any]) -> BlobReference:
        settings = {**fill, "value": float(fill.get("value", 0))}
        self._aux_params.local.append(
            init_net.ConstantFill([] if "shape" in fill else param, f"{param}_{name}", **settings)
        )
        return self._aux_params.local[-1]


class AdadeltaOptimizer(_OneOperator):
    """Scales each step by the root mean square of earlier steps, over that of the gradients."""

    _operator = "Adadelta"

    def __init__(
        self, alpha: float = 0.01, epsilon: float = 1e-4, decay: float = 0.95, policy: str = FIXED,
        sparse_dedup_aggregator: str | None = None, engine: str = "", **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(alpha, policy, engine, kwargs)
        state: dict[str, Any] = {"squared_moment": {}, "squared_moment_update": {}}
        self._set(state, sparse_dedup_aggregator, epsilon=epsilon, decay=decay)


class WngradOptimizer(_OneOperator):
    """Divides a parameter's step by one number, which starts at `moment_init` and grows with its gradients."""

    _operator = "Wngrad"

    def __init__(
        self, alpha: float = 1.0, epsilon: float = 1e-9, policy: str = FIXED,
        sparse_dedup_aggregator: str | None = None, engine: str = "", moment_init: float = 100.0,
        lars: float | None = None, output_effective_lr: bool = False, output_effective_lr_and_update: bool = False,
        **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(alpha, policy, engine, kwargs)
        self._set({"moment": {"shape": [1], "value": moment_init}}, sparse_dedup_aggregator, lars, epsilon=epsilon)
        self._extras = 2 if output_effective_lr_and_update else int(output_effective_lr)


class StormOptimizer(_OneOperator):
    """Momentum whose rate falls with the cube root of the sum of squared gradients, from `grad_sq_init` on."""

    _operator, _after_state = "Storm", ("grad rate", "grad indices rate")

    def __init__(
        self, lr: float = 0.1, momentum: float = 10.0, beta: float = 0.1, grad_sq_init: float = 0.01,
        policy: str = FIXED, sparse_dedup_aggregator: str | None = None, lars: float | None = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(lr, policy, "", kwargs)
        state = {"moment": {}, "grad_sq_sum": {"shape": [1], "value": grad_sq_init}}
        self._set(state, sparse_dedup_aggregator, lars, momentum=momentum, beta=beta)


class DecayAdagradOptimizer(_OneOperator):
    """Adagrad with a running mean of the gradient and decoupled weight decay, for dense gradients."""

    _operator, _after_state = "DecayAdagrad", ("grad rate iteration",)

    def __init__(
        self, alpha: float = 0.01, beta1: float = 0.0, beta2: float = 0.999, epsilon: float = 0.1,
        weight_decay: float = 0.0, ema_options: Any = None, bias_correction_first: bool = True, policy: str = FIXED,
        engine: str = "", **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(alpha, policy, engine, kwargs)
        self._refuse(ema_options=ema_options)
        settings = {"epsilon": epsilon, "weight_decay": weight_decay, "bias_correction_first": bias_correction_first}
        # Caffe2's checkpoints have this spelling.
        self._set({"first_mo1ment": {}, "second_moment": {}}, None, None, beta1=beta1, **settings)


class FtrlOptimizer(_OneOperator):
    """Follow the regularized leader, whose `lambda1` makes weights exactly 0."""

    _operator = "Ftrl"
    _after_state: ClassVar[tuple[str, ...]] = "grad", "indices grad"

    def __init__(
        self, alpha: float = 0.01, beta: float = 1e-4, lambda1: float = 0, lambda2: float = 0,
        sparse_dedup_aggregator: str | None = None, engine: str = "",
    ) -> None:  # fmt: skip
        super().__init__(alpha, FIXED, engine, {})
        state = {f"{self._operator.lower()}_nz": {"extra_shape": [2]}}
        self._set(state, sparse_dedup_aggregator, alpha=alpha, beta=beta, lambda1=lambda1, lambda2=lambda2)


class GFtrlOptimizer(FtrlOptimizer):
    """As FtrlOptimizer, but makes whole columns 0. It needs dense gradients."""

    _operator, _after_state = "GFtrl", ("grad",)


class YellowFinOptimizer(_OneOperator):
    """SGD that tunes its own rate and momentum, from `alpha` and `mu` on. It needs dense gradients."""

    _operator, _after_state = "YellowFin", ("grad iteration",)

    def __init__(
        self, alpha: float = 0.1, mu: float = 0.0, beta: float = 0.999, curv_win_width: int = 20,
        zero_debias: bool = True, epsilon: float = 1e-6, policy: str = FIXED,
        sparse_dedup_aggregator: str | None = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(alpha, policy, "", kwargs)
        state: dict[str, Any] = {
            "moment": {},
            "lr_avg": {"shape": [1], "value": alpha},
            "mu_avg": {"shape": [1], "value": mu},
        }
        state.update(curv_win={"shape": [curv_win_width]}, g_avg={}, g2_avg={}, scalars_memory={"shape": [5]})
        self._set(state, None, beta=beta, curv_win_width=curv_win_width, zero_debias=zero_debias, epsilon=epsilon)


_O = TypeVar("_O", bound=_OneOperator)


def _builder(name: str, kind: Callable[..., _O]) -> Callable[..., _O]:
    def build(
        model: ModelHelper, base_learning_rate: float, parameters: Blobs | None = None,
        max_gradient_norm: float | None = None, allow_lr_injection: bool = False, **kwargs: Any,
    ) -> _O:  # fmt: skip
        return add_updates(model, kind(base_learning_rate, **kwargs), max_gradient_norm, allow_lr_injection, parameters)

    build.__name__ = build.__qualname__ = name
    build.__doc__ = f"As `build_adagrad`, with the `kwargs` of {kind.__name__}."
    return build


build_adadelta = _builder("build_adadelta", AdadeltaOptimizer)
build_wngrad = _builder("build_wngrad", WngradOptimizer)
build_storm = _builder("build_storm", StormOptimizer)


def build_decay_adagrad(
    model: ModelHelper, base_learning_rate: float, max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False, **kwargs: Any,
) -> DecayAdagradOptimizer:  # fmt: skip
    """As `build_sgd`, with the `kwargs` of DecayAdagradOptimizer."""
    optimizer = DecayAdagradOptimizer(base_learning_rate, **kwargs)
    return add_updates(model, optimizer, max_gradient_norm, allow_lr_injection)


def build_ftrl(model: ModelHelper, engine: str = "", **kwargs: Any) -> FtrlOptimizer:
    """Adds the updates of an FtrlOptimizer with these arguments, and returns it."""
    return add_updates(model, FtrlOptimizer(engine=engine, **kwargs))


def build_gftrl(model: ModelHelper, engine: str = "", **kwargs: Any) -> GFtrlOptimizer:
    """Adds the updates of a GFtrlOptimizer with these arguments, and returns it."""
    return add_updates(model, GFtrlOptimizer(engine=engine, **kwargs))


def build_yellowfin(model: ModelHelper, base_learning_rate: float = 0.1, **kwargs: Any) -> YellowFinOptimizer:
    """Adds the updates of a YellowFinOptimizer with these arguments, and returns it."""
    return add_updates(model, YellowFinOptimizer(base_learning_rate, **kwargs))
