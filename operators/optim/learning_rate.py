"""The iteration counter, and LearningRate: `base_lr` times a factor that its policy gives for the iteration."""

import bisect
import itertools
import math
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from c2dropout._forks import Guard
from c2dropout.core import Arguments, Operator, Output, Run, register_operator
from c2dropout.core.devices import HOST
from c2dropout.core.errors import suggestion
from c2dropout.core.runtime.prepared import Step, Steps, prepared
from c2dropout.operators.common import as_scalar, check_integers
from c2dropout.proto import copy_of

Policy = Callable[[int], float]


def _positive(args: Arguments, name: str, default: int | None = None) -> int:
    if (value := args.int(name) if default is None else args.int(name, default)) <= 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return value


def _gamma(args: Arguments) -> float:
    if "gamma" not in args:
        warnings.warn("LearningRate: gamma is not given, so the rate's first fall takes it to 0", stacklevel=1)
    return args.float("gamma", 0.0)


def _step(args: Arguments) -> Policy:
    size, gamma = _positive(args, "stepsize"), _gamma(args)
    return lambda i: math.pow(gamma, i // size)


def _exp(args: Arguments) -> Policy:
    gamma = _gamma(args)
    return lambda i: math.pow(gamma, i)


def _inv(args: Arguments) -> Policy:
    gamma, power = args.float("gamma", 0.0), args.float("power", 0.0)
    return lambda i: math.pow(1 + gamma * i, -power)


def _poly(args: Arguments) -> Policy:
    last, power = _positive(args, "max_iter"), args.float("power")

    def factor(i: int) -> float:
        if i > last and power % 2:  # The rate would be complex, or climb the gradient.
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


def _slope(args: Arguments) -> Policy:
    start, end = args.int("num_iter_1", 0), args.int("num_iter_2", 0)
    early, late = args.float("multiplier_1", 0.0), args.float("multiplier_2", 0.0)
    if not start < end:
        raise ValueError(f"num_iter_1 must be less than num_iter_2, got {start} and {end}")
    # As in Caffe2, multiplier_2 is a floor and not an end: a rising slope jumps to it, and later climbs past it.
    return lambda i: early if i < start else max(late, early + (late - early) * (i - start) / (end - start))


def _triangles(base: float, peak: float, half_period: int, decay: float) -> Policy:
    """Goes from `base` to `peak` and back. Each triangle is `decay` times as high as the one before."""
    if base == 0:
        raise ValueError("base_lr must not be 0, since a cycle's rates are multiples of it")
    height = abs(peak / base) - 1

    def factor(i: int) -> float:
        cycle, position = divmod(i, 2 * half_period)
        return 1 + height * (1 - abs(position / half_period - 1)) * decay**cycle

    return factor


def _cyclical(args: Arguments) -> Policy:
    peak, decay = args.float("max_lr", 0.005), args.float("decay", 1.0)
    return _triangles(args.float("base_lr"), peak, _positive(args, "stepsize"), decay)


def _cosine(args: Arguments, prefix: str = "") -> Policy:
    """Falls along half a cosine, and restarts. Each fall is `t_mult` times as long and `lr_shrink` times as high."""
    low, high = args.float(f"{prefix}min_lr", 0.1), args.float(f"{prefix}max_lr", 0.5)
    period, growth = _positive(args, f"{prefix}period", 50), args.float(f"{prefix}t_mult", 1.0)
    shrink = args.float(f"{prefix}lr_shrink", 0.99)
    if not growth > 0:
        raise ValueError(f"{prefix}t_mult must be positive, got {growth}")

    def factor(i: int) -> float:
        if growth == 1:
            restarts, phase = i // period, i % period / period
        elif (reach := 1 + (growth - 1) * i / period) <= 0:
            raise ValueError(f"with a {prefix}t_mult of {growth:g}, the periods end before iteration {i}")
        else:
            # The lengths form a geometric series, and `reach` is growth ** n where the nth restart falls.
            restarts = math.floor(math.log(reach) / math.log(growth))
            phase = (reach / growth**restarts - 1) / (growth - 1)
        return (low + (high - low) * math.cos(math.pi / 2 * phase) ** 2) * shrink**restarts

    return factor


def _after_warmup(args: Arguments, rest: Policy) -> Policy:
    """A constant, then a line up to 1, and then `rest`, which counts its iterations from there."""
    start = args.float("start_warmup_multiplier", 0.1)
    flat, rising = (args.int(f"{part}_warmup_num_iter", 10_000_000) for part in ("constant", "linear"))

    def factor(i: int) -> float:
        if i >= flat + rising:
            return rest(i - flat - rising)
        return start if i < flat else start + (1 - start) * (i - flat) / rising

    return factor


def _composite_cyclical(args: Arguments) -> Policy:
    peak, decay = args.float("cyclical_max_lr", 0.05), args.float("cyclical_decay", 1.0)
    half_period = _positive(args, "cyclical_step_size", 1_000_000)
    return _after_warmup(args, _triangles(args.float("base_lr"), peak, half_period, decay))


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
    "slope": _slope,
    "cyclical": _cyclical,
    "cosine": _cosine,
    "constantThenLinearWarmup": lambda args: _after_warmup(args, lambda i: 1.0),
    "compositeCyclical": _composite_cyclical,
    "compositeCosine": lambda args: _after_warmup(args, _cosine(args, "cosine_")),
}
_COSINE_ARGUMENTS = ("min_lr", "max_lr", "period", "t_mult", "lr_shrink")
_ARGUMENTS = {
    "base_lr": "The rate that the policy's factor multiplies. It is negative if the update adds its step",
    "policy": f"One of {', '.join(f'`{name}`' for name in _POLICIES)} or `composite`",
    "stepsize": "`step`: the iterations between falls. `cyclical`: half a cycle",
    "gamma": "`step`, `exp`: the factor of each fall. `inv`, `hill`: the factor is (1 + gamma * i) ** -power (0)",
    "power": "`inv`, `hill`, `poly`: the exponent",
    "max_iter": "`poly`: the iteration at which the rate is 0",
    "num_iter": "`linearWarmup`, `constantWarmup`, `hill`, `gate`: the length of the first phase",
    "multiplier": "`constantWarmup`: the factor during the warm-up (0.5)",
    "start_multiplier": "`linearWarmup`, `hill`: the first factor (0)",
    "end_multiplier": "`hill`: the least factor after the peak (0)",
    **dict.fromkeys(("active_period", "inactive_period"), "`alter`: the iterations at a factor of 1, and at 0"),
    "active_first": "`alter`: starts with the active period (1)",
    **dict.fromkeys(("multiplier_1", "multiplier_2"), "`gate`, `slope`: the factors before and after"),
    **dict.fromkeys(("num_iter_1", "num_iter_2"), "`slope`: where the change starts and ends"),
    **dict.fromkeys(("m1", "m2", "m3", "n1", "n2"), "`pieceWarmup`: m1 before iteration n1, m2 before n2, then m3"),
    "decay": "`cyclical`: each cycle's height over that of the one before (1)",
    **dict.fromkeys(("min_lr", "max_lr"), "`cosine`: the range of the factor. `cyclical`: the peak rate is `max_lr`"),
    "period": "`cosine`: the iterations before the first restart (50)",
    **dict.fromkeys(("t_mult", "lr_shrink"), "`cosine`: multiply the period (1) and the factor (0.99) at a restart"),
    "start_warmup_multiplier": "`constantThenLinearWarmup`, `compositeCyclical`, `compositeCosine`: the first factor",
    "constant_warmup_num_iter": "Those three: how long that factor lasts",
    "linear_warmup_num_iter": "Those three: how long it then takes to rise to 1",
    "cyclical_max_lr": "`compositeCyclical`: the peak rate (0.05)",
    "cyclical_step_size": "`compositeCyclical`: half a cycle",
    "cyclical_decay": "`compositeCyclical`: as `decay`",
    "sub_policy_num_iters": "`composite`: how long each part lasts. Part n's arguments start with `sub_policy_<n>_`",
    **{f"cosine_{name}": "`compositeCosine`: as for `cosine`, without the prefix" for name in _COSINE_ARGUMENTS},
}


def _simple(args: Arguments, others: Sequence[str] = ()) -> Policy:
    """The policy that the arguments name. `others` are the further names that an error should offer."""
    if (name := args.string("policy")) not in _POLICIES:
        names = [*_POLICIES, *others]
        raise ValueError(f"policy must be one of {', '.join(names)}, got {name!r}{suggestion(name, names)}")
    return _POLICIES[name](args)


def _composite(op: Operator) -> Policy:
    """Policies that take turns, with arguments named `sub_policy_<n>_<name>`. Each sees the overall iteration."""
    lengths = op.args.ints("sub_policy_num_iters")
    if min(lengths, default=0) <= 0:
        raise ValueError(f"sub_policy_num_iters must list positive lengths, got {lengths}")
    parts = []
    for position in range(len(lengths)):
        prefix = f"sub_policy_{position}_"
        messages = [each for each in op.definition.arg if each.name == "base_lr"]
        for message in op.definition.arg:
            if message.name.startswith(prefix):
                messages.append(renamed := copy_of(message))
                renamed.name = message.name.removeprefix(prefix)
                op.args._mark_read(message.name)
        try:
            args = Arguments(messages)
            parts.append((args.float("lr_scale", 1.0), _simple(args)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"in {prefix}*: {error}") from error
        if unknown := [name for name in args._unread() if name not in _ARGUMENTS]:
            hint = suggestion(unknown[0], (*_ARGUMENTS, "lr_scale"))
            raise ValueError(f"in {prefix}*: no policy has an argument {unknown[0]}{hint}")
    ends = list(itertools.accumulate(lengths[:-1]))

    def factor(i: int) -> float:
        scale, policy = parts[bisect.bisect_left(ends, i)]
        return scale * policy(i)

    return factor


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
    policy = _composite(op) if name == "composite" else _simple(op.args, ["composite"])

    @prepared
    def run(iteration: Tensor) -> Steps:
        check_integers(iteration, "the iteration")
        count, out = as_scalar(iteration, "the iteration"), y.empty((), torch.float32)
        yield lambda: out.fill_(base * policy(int(count)))

    return run


class Mutex(Guard):
    """The value of a mutex blob."""


@register_operator("CreateMutex", inputs=0, outputs=1)
def create_mutex(op: Operator) -> Run:
    return lambda: op.outputs[0].set(Mutex())


def _count(output: Output, count: Tensor) -> Step:
    if count.dtype is not torch.int64 or count.numel() != 1:
        raise TypeError(f"the counter must be one int64, got {count.dtype} of shape {list(count.shape)}")
    out = output.empty(count.shape, count.dtype, HOST)
    return lambda: out.fill_(int(count) + 1)


@register_operator("Iter", inputs=(0, 1), outputs=1, in_place=True, any_device=[0], shapes=lambda args, *count: count)
def iterate(op: Operator) -> Run:
    """Adds one to a counter, which stays on the CPU. With no input the output is the counter, and starts from 0."""

    def run(count: Tensor | None = None) -> None:
        count = op.output_blobs[0].value if count is None else count
        _count(op.outputs[0], torch.zeros(1, dtype=torch.int64, device=HOST) if count is None else count)()

    return run


@register_operator(
    "AtomicIter", inputs=2, outputs=1, in_place=[(1, 0)], any_device=[1], opaque=[0], shapes=lambda args, *ins: ins[1:]
)
def iterate_atomically(op: Operator) -> Run:
    """counter = AtomicIter(mutex, counter)"""

    @prepared
    def run(mutex: object, count: Tensor) -> Steps:
        if not isinstance(mutex, Mutex):
            raise TypeError(f"the first input must come from CreateMutex, got {type(mutex).__name__}")
        add_one = _count(op.outputs[0], count)

        def add_alone() -> None:
            with mutex.lock:
                add_one()

        yield add_alone

    return run
