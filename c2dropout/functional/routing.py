"""Sends a call to the kernels directly, through our operators, or to torch's own code."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from c2dropout.functional import (
    arguments,
    direct,
    distributed,
    fused_library,
    keys,
    library,
    masking,
    noise,
    recorded,
    registration,
)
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
    always: bool = False,
) -> Tensor:
    """`name` is the caller's, which is also that of its counterpart in torch.nn.functional."""
    if training is not True and training is not False:
        arguments.check_mode(name, training)
    if generator is not None or key is not None or save != "auto":
        arguments.check_source(name, generator, key, save)
    if type(p) is not float or not 0 <= p <= 1:
        if arguments.is_ratio_tensor(p, name):
            if takes_torchs_operators(x, generator, key, shard):
                return recorded.dropout(x, p, training, always, inplace, axes, alpha)
            if is_dynamo_compiling() or recorded.is_recording():
                if not (training or always):
                    return x
                if generator is None and not shard and _can_leave_unread(x, p):
                    y = _drop_by_unread_ratio(x, p, axes, alpha, key)
                    return x.copy_(y) if inplace else y
        p = arguments.ratio(p, name)
    if training or always:
        return _drop(name, x, p, inplace, axes, alpha, generator, key, save, shard, always) if p != 0 else x
    if is_exporting() and takes_torchs_operators(x, generator, key, shard):
        return recorded.dropout(x, p, False, False, inplace, axes, alpha)
    return x


def takes_torchs_operators(x: Tensor, generator: torch.Generator | None, key: AnyKey | None, shard: Shard) -> bool:
    """Whether the call is being recorded, and asks for no mask that only this package can draw."""
    return key is None and generator is None and not shard and recorded.is_recording() and not arguments.unsupported(x)


def _can_leave_unread(x: Tensor, p: Any) -> bool:
    return p.is_floating_point() and not arguments.unsupported(x) and not torch_private.is_transforming()


def _drop_by_unread_ratio(x: Tensor, p: Any, axes: Axes, alpha: bool, key: AnyKey | None) -> Tensor:
    """Reading a tensor would break the graph, and only the fused operator takes one."""
    source = noise.ones_for(x, axes) if axes or alpha or not x.is_contiguous() else x
    y: Tensor = fused_library.FORWARD(source, None, None, None, True, *masking.arguments(p, key, None, x, (), False))[0]
    return y if source is x else noise.apply(x, y, p, alpha)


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
    always: bool,
) -> Tensor:
    if not is_dynamo_compiling():
        if not torch_private.has_symbolic_sizes(x) and not x.numel() and not has_elements(x.shape, shard):
            return x
        if generator is not None:
            replay.step(keys.check_generator, generator, x)
        if direct.serves(x) and (not inplace or can_overwrite(x, x.requires_grad and torch.is_grad_enabled())):
            return direct.dropout(x, p, key or keys.next_key(x, generator), axes, alpha, inplace, save, shard)

    checks.check_storage(name, input=x)
    if takes_torchs_operators(x, generator, key, shard):
        return recorded.dropout(x, p, True, always, inplace, axes, alpha)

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
