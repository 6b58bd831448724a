"""Checks of the arguments that every function here shares."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from c2dropout import _torch
from c2dropout._warnings import warn_once
from c2dropout.functional.adapters import dtensor
from c2dropout.kernels import _native
from c2dropout.kernels.mask.key import AnyKey, DeviceKey, Key, integer
from c2dropout.kernels.mask.layout import Axes, mask_size
from c2dropout.kernels.mask.rules import check_ratio
from c2dropout.kernels.mask.shards import Shard, check_shard
from c2dropout.kernels.operands import DTYPES

Save = Literal["auto", "bits", "key"]
SAVES = get_args(Save)
ShardPlace = tuple[Sequence[int], Sequence[int]]
"""The shape of a whole tensor, and where in it the input starts."""
_LARGEST_TO_REDRAW = 8192


def check_storage(name: str, **operands: Any) -> None:
    """Refuses any tensor whose storage was freed, as sharded training does. Torch's own operators would crash on it."""
    if torch.compiler.is_dynamo_compiling() or is_traced_by_jit():
        return
    for role, operand in operands.items():
        if isinstance(operand, Tensor):
            memory: Any = operand if _native.is_plain(operand) else torch.func.debug_unwrap(operand)
            if dtensor.is_dtensor(memory):
                with torch.no_grad():
                    memory = memory.to_local()
            _native.check_storage(memory, f"{name}: {role}")


def warn(message: str) -> None:
    """Tells of a slower path, once. Compiled code does so as it is traced."""
    if torch.compiler.is_dynamo_compiling():
        from c2dropout.functional.adapters.compile_time import constant

        constant(_warn_now, message)
    else:
        warn_once(message)


def _warn_now(message: str) -> None:
    warn_once(message)  # The compiler takes no cached function as an argument.


def is_traced_by_jit() -> bool:
    return torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call, no-any-return]


def is_ratio_tensor(p: Any, name: str) -> bool:
    if not isinstance(p, Tensor) or (p.dim() and p.numel() != 1):
        return False
    if p.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name}: p requires a gradient, but dropout has none for its ratio. Pass p.detach()")
    check_storage(name, p=p)
    return True


def ratio(p: Any, name: str) -> float:
    if type(p) is float and 0 <= p <= 1:
        return p
    return check_ratio(p.item() if is_ratio_tensor(p, name) else p, f"{name}: p")


def check_options(name: str, training: Any, generator: Any, key: AnyKey | None, save: Save) -> None:
    if not isinstance(training, int) or training not in (0, 1):
        raise TypeError(f"{name}: training must be a bool, got {type(training).__name__}")
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"{name}: generator must be a torch.Generator, got {type(generator).__name__}")
    if key is not None and not isinstance(key, (Key, DeviceKey)):
        raise TypeError(f"{name}: key must be a c2dropout.Key, got {type(key).__name__}")
    if key is not None and generator is not None:
        raise ValueError(f"{name}: a mask comes from a key or from a generator, but both were given")
    if save not in SAVES:
        raise ValueError(f'{name}: save must be "auto", "bits" or "key", got {save!r}')


def flat_shard(name: str, x: Tensor, shard: Any) -> Shard:
    """The `shard` of a public function, as operators take it."""
    return () if shard is None else shard_for_shape(name, x.shape, shard)


def shard_for_shape(name: str, shape: Sequence[int], shard: Any) -> Shard:
    parts = list(shard) if isinstance(shard, (tuple, list)) else []
    if len(parts) != 2 or not all(isinstance(part, (tuple, list)) for part in parts):
        raise TypeError(f"{name}: shard must be (global_shape, start), each a tuple or list of ints, got {shard!r}")
    if len(parts[0]) != len(shape) or len(parts[1]) != len(shape):
        raise ValueError(f"{name}: shard must have a size and a start for each of {len(shape)} axes, got {shard!r}")
    flat = [
        each if type(each) is int or isinstance(each, torch.SymInt) else integer(each, f"{name}: each number in shard")
        for each in (*parts[0], *parts[1])
    ]
    check_shard(shape, flat, f"{name}: shard")  # type: ignore[arg-type]
    return tuple(flat)  # type: ignore[arg-type]


def saves_bits(save: Save, x: Any, axes: Axes = ()) -> bool:
    """For a tensor or an operand. Drawing again is as fast as reading on a GPU, and for a small mask it is faster."""
    if save != "auto":
        return save == "bits"
    return x.device.type != "cuda" and mask_size(x.shape, axes) > _LARGEST_TO_REDRAW


def operator_saves_bits(save: Save, x: Tensor, axes: Axes = ()) -> bool:
    """In a compiled graph, storing a key would take a launch of its own."""
    return (save == "auto" and torch.compiler.is_compiling()) or saves_bits(save, x, axes)


def unsupported(x: Tensor, dtypes: tuple[torch.dtype, ...] = DTYPES) -> str | None:
    """What `x` is, if neither our kernels nor our operators can take it."""
    kind = type(x)
    known = kind is Tensor or kind is torch.nn.Parameter or _torch.is_fake(x)
    if not known and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and not _torch.is_in_flight(x):
        return f"a {kind.__name__}" if x.dtype in dtypes else f"a {x.dtype} {kind.__name__}"
    if x.is_nested:
        return "a nested tensor"
    if x.layout is not torch.strided:
        return f"a {x.layout} tensor"
    return None if x.dtype in dtypes else f"a {x.dtype} tensor"


def is_proxy(value: Any) -> bool:
    """Whether it takes the place of a tensor without being one, as a proxy of torch.fx does."""
    return value is not None and not isinstance(value, Tensor) and hasattr(type(value), "__torch_function__")


def hand_over(function: Callable[..., Any], input: Any, *arguments: Any, **options: Any) -> Any:
    """Lets the proxies among the arguments deal with a call."""
    proxies = tuple(filter(is_proxy, (input, *arguments, *options.values())))
    if not proxies:
        raise TypeError(f"{function.__name__}: input must be a torch.Tensor, got {type(input).__name__}")
    return handle_torch_function(function, proxies, input, *arguments, **options)
