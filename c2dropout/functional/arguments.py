"""Checks of the arguments that every function here shares."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from c2dropout.kernels import Key, checks, torch_private
from c2dropout.kernels.cuda import AnyKey, DeviceKey
from c2dropout.kernels.key import integer
from c2dropout.kernels.layout import Axes, mask_size
from c2dropout.kernels.shards import Shard, check_shard

Save = Literal["auto", "bits", "key"]
Placement = tuple[Sequence[int], Sequence[int]]
"""The shape of a whole tensor, and where in it the input starts."""
LARGEST_TO_REDRAW = 8192


def is_ratio_tensor(p: Any, name: str) -> bool:
    if not isinstance(p, Tensor) or (p.dim() and p.numel() != 1):
        return False
    if p.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name}: p requires a gradient, but dropout has none for its ratio. Pass p.detach()")
    checks.check_storage(name, p=p)
    return True


def ratio(p: Any, name: str) -> float:
    return checks.check_ratio(p.item() if is_ratio_tensor(p, name) else p, f"{name}: p")


def check_mode(name: str, training: Any) -> None:
    if not isinstance(training, bool):
        raise TypeError(f"{name}: training must be a bool, got {type(training).__name__}")


def check_source(name: str, generator: torch.Generator | None, key: AnyKey | None, save: Save) -> None:
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"{name}: generator must be a torch.Generator, got {type(generator).__name__}")
    if key is not None and not isinstance(key, (Key, DeviceKey)):
        raise TypeError(f"{name}: key must be a c2dropout.Key, got {type(key).__name__}")
    if key is not None and generator is not None:
        raise ValueError(f"{name}: a mask comes from a key or from a generator, but both were given")
    if save not in ("auto", "bits", "key"):
        raise ValueError(f'{name}: save must be "auto", "bits" or "key", got {save!r}')


def flat_shard(name: str, x: Tensor, shard: Any) -> Shard:
    """The `shard` of a public function, as operators take it."""
    if shard is None:
        return ()
    parts = list(shard) if isinstance(shard, (tuple, list)) else []
    if len(parts) != 2 or not all(isinstance(part, (tuple, list)) for part in parts):
        raise TypeError(f"{name}: shard must be (global_shape, start), each a tuple or list of ints, got {shard!r}")
    if len(parts[0]) != x.dim() or len(parts[1]) != x.dim():
        raise ValueError(f"{name}: shard must have a size and a start for each of {x.dim()} axes, got {shard!r}")
    flat = [
        each if type(each) is int or isinstance(each, torch.SymInt) else integer(each, f"{name}: each number in shard")
        for each in (*parts[0], *parts[1])
    ]
    check_shard(x.shape, flat, f"{name}: shard")  # type: ignore[arg-type]
    return flat  # type: ignore[return-value]


def saves_bits(save: Save, x: Tensor, axes: Axes) -> bool:
    if save != "auto":
        return save == "bits"
    # Drawing again is as fast as reading on a GPU, and for a small mask it is faster than allocating. In a compiled
    # graph, though, storing a key would take a launch of its own.
    return torch.compiler.is_compiling() or (not x.is_cuda and mask_size(x.shape, axes) > LARGEST_TO_REDRAW)


def unsupported(x: Tensor) -> str | None:
    """What `x` is, if neither our kernels nor our operators can take it."""
    kind = type(x)
    known = kind is Tensor or kind is torch.nn.Parameter or isinstance(x, torch_private.TRACING_TENSORS)
    if not known and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and not torch_private.is_in_flight(x):
        return f"a {kind.__name__}" if x.dtype in checks.DTYPES else f"a {x.dtype} {kind.__name__}"
    if x.is_nested:
        return "a nested tensor"
    if x.layout is not torch.strided:
        return f"a {x.layout} tensor"
    return None if x.dtype in checks.DTYPES else f"a {x.dtype} tensor"


def is_stand_in(value: Any) -> bool:
    """Whether it takes the place of a tensor without being one, as a proxy of torch.fx does."""
    return value is not None and not isinstance(value, Tensor) and hasattr(type(value), "__torch_function__")


def hand_over(function: Callable[..., Any], input: Any, *arguments: Any, **options: Any) -> Any:
    """Lets the stand-ins among the arguments deal with a call."""
    stand_ins = tuple(filter(is_stand_in, (input, *arguments, *options.values())))
    if not stand_ins:
        raise TypeError(f"{function.__name__}: input must be a torch.Tensor, got {type(input).__name__}")
    return handle_torch_function(function, stand_ins, input, *arguments, **options)
