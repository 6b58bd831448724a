"""LearningRate: `base_lr` times a factor that its policy gives for the iteration."""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from c2dropout.core import Arguments, Operator, register_operator
from c2dropout.core.errors import suggestion
from c2dropout.core.registry import Run
from c2dropout.core.schema import HELPER_ARGUMENTS
from c2dropout.operators.common import as_scalar, check_integers

Policy = Callable[[int], float]


def _positive(args: Arguments, name: str) -> int:
    if (value := args.int(name)) <= 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return value


def _step(args: Arguments) -> Policy:
    size, gamma = _positive(args, "stepsize"), args.float("gamma")
    return lambda i: math.pow(gamma, i // size)


def _exp(args: Arguments) -> Policy:
    gamma = args.float("gamma")
    return lambda i: math.pow(gamma, i)


def _inv(args: Arguments) -> Policy:
    gamma, power = args.float("gamma"), args.float("power")
    return lambda i: math.pow(1 + gamma * i, -power)


def _poly(args: Arguments) -> Policy:
    last, power = _positive(args, "max_iter"), args.float("power")

    def factor(i: int) -> float:
        if i > last and not power.is_integer():
            raise ValueError(f"the poly policy has no rate for iteration {i}, past its max_iter of {last}")
        return math.pow(1 - i / last, power)

    return factor


def _linear_warmup(args: Arguments) -> Policy:
    start, length = args.float("start_multiplier", 0.0), args.int("num_iter", 0)
    return lambda i: start + (1 - start) * i / length if i < length else 1.0


def _constant_warmup(args: Arguments) -> Policy:
    early, length = args.float("multiplier", 0.5), args.int("num_iter", 0)
    return lambda i: early if i < length else 1.0


def _hill(args: Arguments) -> Policy:
    peak, floor = _positive(args, "num_iter"), args.float("end_multiplier", 0.0)
    rise, fall = _linear_warmup(args), _inv(args)
    return lambda i: rise(i) if i < peak else max(floor, fall(i - peak))


def _alter(args: Arguments) -> Policy:
    active, idle = args.int("active_period"), args.int("inactive_period")
    if min(active, idle) < 0 or active + idle == 0:
        raise ValueError(f"the periods must not be negative, nor both 0, got {active} and {idle}")
    shift = 0 if args.bool("active_first", True) else active
    return lambda i: float((i + shift) % (active + idle) < active)


def _gate(args: Arguments) -> Policy:
    early, late, change = args.float("multiplier_1", 1.0), args.float("multiplier_2", 1.0), args.int("num_iter", 0)
    return lambda i: early if i < change else late


def _piece_warmup(args: Arguments) -> Policy:
    factors = [args.float(name, 0.5) for name in ("m1", "m2", "m3")]
    first, second = args.int("n1", 0), args.int("n2", 0)
    return lambda i: factors[0 if i < first else 1 if i < second else 2]


_POLICIES: dict[str, Callable[[Arguments], Policy]] = {
    "fixed": lambda args: lambda i: 1.0,
    "step": _step,
    "exp": _exp,
    "inv": _inv,
    "poly": _poly,
    "linearWarmup": _linear_warmup,
    "constantWarmup": _constant_warmup,
    "hill": _hill,
    "alter": _alter,
    "gate": _gate,
    "pieceWarmup": _piece_warmup,
}
_ARGUMENTS = (
    *("base_lr", "policy", "stepsize", "gamma", "power", "max_iter", "num_iter", "multiplier", "start_multiplier"),
    *("end_multiplier", "active_period", "inactive_period", "active_first", "multiplier_1", "multiplier_2"),
    *("m1", "m2", "m3", "n1", "n2"),
)


@register_operator(
    "LearningRate",
    inputs=1,
    outputs=1,
    arguments=_ARGUMENTS,
    any_device=[0],
    shapes=lambda args, iteration: [torch.empty((), dtype=torch.float32, device="meta")],
)
def learning_rate(op: Operator) -> Run:
    (y,) = op.outputs
    base, name = op.args.float("base_lr"), op.args.string("policy")
    if name not in _POLICIES:
        raise ValueError(f"policy must be one of {', '.join(_POLICIES)}, got {name!r}{suggestion(name, _POLICIES)}")
    policy = _POLICIES[name](op.args)
    # build_sgd sends every keyword that it does not know here, so this is where a slip in one can be seen.
    if unknown := [each for each in op.args.unread() if each not in (*_ARGUMENTS, *HELPER_ARGUMENTS)]:
        warnings.warn(f"{op.label}: ignoring {', '.join(unknown)}, which no learning rate policy takes", stacklevel=2)

    def run(iteration: Tensor) -> None:
        check_integers(iteration, "the iteration")
        rate = base * policy(int(as_scalar(iteration, "the iteration")))
        y.empty((), torch.float32).fill_(rate)

    return run
