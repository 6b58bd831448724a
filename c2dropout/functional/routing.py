"""Sends a plain or alpha dropout to the eager route, to an adapter, to our operators, or to torch's own code."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from c2dropout import _torch
from c2dropout.functional import arguments, eager, keys
from c2dropout.functional.adapters import dtensor, noise, recorded
from c2dropout.functional.arguments import Save
from c2dropout.functional.keys import blocks
from c2dropout.functional.ops import dropout as ops
from c2dropout.functional.ops import fused as fused_ops
from c2dropout.functional.ops import masking, registration
from c2dropout.kernels import operands
from c2dropout.kernels.dropout import plan_dropout
from c2dropout.kernels.mask.key import AnyKey
from c2dropout.kernels.mask.layout import Axes, mask_shape, mask_size
from c2dropout.kernels.mask.shards import Shard, has_elements, runs_for
from c2dropout.kernels.plans import Operand, Plan


def plan_eagerly(axes: Axes, alpha: bool, inplace: bool, save: Save, shard: Shard, plan: Plan, input: Operand) -> Any:
    if input.dtype not in operands.DTYPES or save not in arguments.SAVES or not plan.draws:
        return None
    if inplace and (input.negated or operands.is_expanded(input)):
        return None
    plan.form = "alpha" if alpha else "plain"
    keeps_bits = input.requires_grad and arguments.saves_bits(save, input, axes)
    bits = operands.new_bits(plan, mask_size(input.shape, axes)) if keeps_bits else None
    plan.keep_for_backward(ops.DropoutGradient(axes, alpha, shard), bits)
    return plan_dropout(alpha, axes, runs_for(input.shape, shard, axes), plan, input, bits, input if inplace else None)


@_torch.never_compiled_alone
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
    if type(training) is not bool or generator is not None or key is not None or save != "auto":
        arguments.check_options(name, training, generator, key, save)
    is_keyless = key is None and generator is None
    if type(p) is not float or not 0 <= p <= 1:
        if arguments.is_ratio_tensor(p, name):
            if recorded.takes(x, generator, key, shard):
                return recorded.dropout(x, p, training, always, inplace, axes, alpha)
            if is_dynamo_compiling() or recorded.is_recording():
                if not (training or always):
                    return x
                if generator is None and len(shard) == 0 and _can_leave_unread(x, p):
                    key, shard = blocks.take(x.shape, (), axes) if is_keyless and blocks.decides(x) else (key, shard)
                    y = _drop_by_unread_ratio(x, p, axes, alpha, key, shard)
                    return x.copy_(y) if inplace else y
            if is_keyless and (training or always) and blocks.decides(x) and arguments.ratio(p, name) == 0:
                blocks.take(())  # As where the tensor is never read.
        p = arguments.ratio(p, name)
    if p == 0 or not (training or always):
        is_kept = is_exporting() and recorded.takes(x, generator, key, shard)
        return recorded.dropout(x, p, False, False, inplace, axes, alpha) if is_kept else x

    is_mapped = False
    if is_keyless and blocks.decides(x) and arguments.unsupported(x) is None:
        is_mapped = _is_mapped()
        key, shard = blocks.take(x.shape, shard, axes, has_samples=not is_mapped)
    if not is_dynamo_compiling() and (not inplace or eager.can_overwrite(x)):
        result: Tensor | None = eager.run(
            plan_eagerly, (axes, alpha, bool(inplace), save, shard), (x,), p, key, generator
        )
        if result is not None:
            return result
    has_fixed_sizes = not (is_dynamo_compiling() or _torch.is_fake(x) or arguments.is_traced_by_jit())
    if has_fixed_sizes and not x.numel() and not has_elements(x.shape, shard):
        return x

    arguments.check_storage(name, input=x)
    if recorded.takes(x, generator, key, shard):
        return recorded.dropout(x, p, True, always, inplace, axes, alpha)
    if dtensor.is_dtensor(x) and x.dtype in operands.DTYPES:
        if dtensor.is_elsewhere(x):
            nothing, shard = dtensor.nothing_of(x)
            route(name, nothing, p, True, False, (), False, generator, key, save, shard)
            return x
        split = dtensor.split_of(name, x, shard)
        part = split.local(split.matched(name, "input", x))
        key = dtensor.common_key(x, p, generator) if key is None else key
        y = split.joined(route(name, part, p, True, False, axes, alpha, None, key, save, split.shard()), x)
    elif (kind := arguments.unsupported(x)) is None:
        keys.check_generator(generator, x)
        words, token = ([], None) if key is None else keys.as_arguments(key)
        token = registration.fresh_token(x.device) if key is None or is_mapped else token
        save_bits = arguments.operator_saves_bits(save, x, axes)
        y = ops.FORWARD(x, p, list(axes), alpha, save_bits, words, token, generator, list(shard))[0]
    elif generator is not None or key is not None or shard or (axes and name == "dropout"):
        raise TypeError(f"{name}: axes, key, generator and shard need a dense floating-point tensor, got {kind}")
    else:
        theirs: Tensor = getattr(torch.nn.functional, name)(x, p, True, inplace)
        arguments.warn(f"{name}: c2dropout has no kernel for {kind}, so torch's own dropout runs")
        return theirs
    return x.copy_(y) if inplace else y


def drop_again(x: Tensor, p: float, key: AnyKey, shard: Shard) -> Tensor:
    """Plain dropout with a mask that is already named, for checked arguments in eager code."""
    y: Tensor | None = eager.run(plan_eagerly, ((), False, False, "key", shard), (x,), p, key, None)
    return route("dropout", x, p, True, False, (), False, None, key, "key", shard) if y is None else y


def _is_mapped() -> bool:
    """Whether vmap has a say in the mask. It has none in a recomputation, which must repeat its forward pass."""
    if is_dynamo_compiling():
        from c2dropout.functional.adapters.compile_time import constant

        return bool(constant(_torch.is_vmapping))
    return _torch.is_transforming() and _torch.is_vmapping() and not _torch.is_in_backward()


def _can_leave_unread(x: Tensor, p: Any) -> bool:
    return p.is_floating_point() and not arguments.unsupported(x) and not _torch.is_transforming()


def _drop_by_unread_ratio(x: Tensor, p: Any, axes: Axes, alpha: bool, key: AnyKey | None, shard: Shard) -> Tensor:
    """Reading a tensor would break the graph, and only the fused operator takes one."""
    source = noise.ones_for(x, axes) if axes or alpha or not x.is_contiguous() else x
    if len(shard):  # Of the mask, which the source now has the shape of.
        start = [0 if axis in axes else first for axis, first in enumerate(shard[x.dim() :])]
        shard = (*mask_shape(shard[: x.dim()], axes), *start)
    y: Tensor = fused_ops.FORWARD(source, None, None, None, True, *masking.arguments(p, key, None, x, shard))[0]
    return y if source is x else noise.apply(x, y, p, alpha)
