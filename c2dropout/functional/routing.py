"""Sends a call to the kernels directly, through our operators, or to torch's own code."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from c2dropout.functional import arguments, direct, distributed, keys, library, registration
from c2dropout.functional.arguments import Save
from c2dropout.kernels import checks, replay, torch_private
from c2dropout.kernels.cuda import AnyKey
from c2dropout.kernels.fallback import warn_once
from c2dropout.kernels.layout import Axes
from c2dropout.kernels.shards import Shard, has_elements


def can_overwrite(x: Tensor, records: bool) -> bool:
    """If not, `copy_` raises torch's own error, and leaves `x` as it was. `records` is for autograd."""
    if x.is_inference() and not torch.is_inference_mode_enabled():  # Here `copy_` would write first.
        raise RuntimeError("dropout cannot overwrite a tensor from inference mode outside that mode; clone it first")
    return (not records or torch_private.autograd_allows_writing(x)) and not checks.is_expanded(x)


@torch_private.never_compiled_alone
def route(
    name: str,
    x: Tensor,
    p: float,
    training: bool,
    inplace: bool,
    axes: Axes,
    alpha: bool,
    generator: torch.Generator | None,
    key: AnyKey | None,
    save: Save,
    shard: Shard = (),
) -> Tensor:
    """`name` is the caller's, which is also that of its counterpart in torch.nn.functional."""
    if type(p) is not float or not 0 <= p <= 1:
        p = arguments.ratio(p, name)
    if generator is not None or key is not None or save != "auto":
        arguments.check_source(name, generator, key, save)
    if not training or p == 0:
        return x
    return _drop(name, x, p, inplace, axes, alpha, generator, key, save, shard)


@replay.repeatable
def _drop(
    name: str,
    x: Tensor,
    p: float,
    inplace: bool,
    axes: Axes,
    alpha: bool,
    generator: torch.Generator | None,
    key: AnyKey | None,
    save: Save,
    shard: Shard,
) -> Tensor:
    if not is_dynamo_compiling():
        if not torch_private.has_symbolic_sizes(x) and not x.numel() and not has_elements(x.shape, shard):
            return x
        if generator is not None:
            replay.step(keys.check_generator, generator, x)
        if direct.serves(x) and (not inplace or can_overwrite(x, x.requires_grad and torch.is_grad_enabled())):
            return direct.dropout(x, p, key or keys.next_key(x, generator), axes, alpha, inplace, save, shard)

    checks.check_storage(name, input=x)
    if distributed.is_dtensor(x) and x.dtype in checks.DTYPES:
        if distributed.is_elsewhere(x):
            nothing, shard = distributed.nothing_of(x)
            route(name, nothing, p, True, False, (), False, generator, key, save, shard)
            return x
        split = distributed.split_of(name, x, shard)
        part = split.local(split.matched(name, "input", x))
        key = distributed.common_key(x, p, generator) if key is None else key
        local = route(name, part, p, True, False, axes, alpha, None, key, save, split.shard())
        joined: Tensor = split.joined(local, x)
        return x.copy_(joined) if inplace else joined

    if (kind := arguments.unsupported(x)) is not None:
        if generator is not None or key is not None or shard or (axes and name == "dropout"):
            raise TypeError(f"{name}: axes, key, generator and shard need a dense floating-point tensor, got {kind}")
        theirs: Tensor = getattr(torch.nn.functional, name)(x, p, True, inplace)
        if not torch.compiler.is_compiling():
            warn_once(f"{name}: c2dropout has no kernel for {kind}, so torch's own dropout runs")
        return theirs

    words, token = ([], registration.fresh_token(x.device)) if key is None else keys.as_arguments(key)
    save_bits = arguments.saves_bits(save, x, axes)
    y: Tensor = library.FORWARD(x, p, list(axes), alpha, save_bits, words, token, generator, list(shard))[0]
    return x.copy_(y) if inplace else y
