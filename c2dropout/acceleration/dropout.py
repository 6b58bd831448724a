"""Overrides for torch's forms of dropout."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from c2dropout import _torch
from c2dropout.acceleration import forgetting, report, tensors
from c2dropout.functional import arguments, eager
from c2dropout.functional.adapters.dtensor import is_dtensor
from c2dropout.functional.keys import blocks
from c2dropout.functional.routing import plan_eagerly, route
from c2dropout.kernels.mask.layout import Axes, mask_size
from c2dropout.kernels.mask.packing import packed_size
from c2dropout.kernels.plans import Operand, Plan


class _Form(NamedTuple):
    by_channel: bool
    alpha: bool
    smallest_on_cpu: int
    """With fewer elements torch is faster, since reaching our kernels from the dispatcher takes host time."""
    smallest_on_cuda: int


FORMS = {
    "dropout": _Form(False, False, 1 << 12, 1 << 22),
    "alpha_dropout": _Form(False, True, 1 << 12, 1 << 22),
    "feature_dropout": _Form(True, False, 1 << 21, 1 << 24),
    "feature_alpha_dropout": _Form(True, True, 1 << 21, 1 << 23),
}
OPERATORS = [stem + ending for stem in FORMS for ending in ("", "_")]
_SMALL = "torch is faster on a tensor this small"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.takes_any_size = False


thread = _Thread()


def overrides() -> Iterator[tuple[str, str, Callable[..., Tensor]]]:
    """Operators, dispatch keys and kernels."""
    for name in OPERATORS:
        # Inference mode skips the autograd key. That key is an alias, so that torch.compile's own decomposition,
        # which is registered for it in Python, still comes first in traced code. The CPU's kernel is a composite one.
        for key in ("CPU", "CUDA", "Autograd"):
            yield name, key, _override(name, "CPU")
        # A DTensor, or torch.func, would take the call apart before it reached those keys.
        yield name, "Python", _override(name, "Python")
        yield name, _torch.BEFORE_TRANSFORMS, tensors.before_transforms(name, _override(name, _torch.BEFORE_TRANSFORMS))


def _override(name: str, key: str) -> Callable[..., Tensor]:
    original = torch.library.get_kernel(f"aten::{name}", key).call_boxed
    stem, inplace = name.rstrip("_"), name.endswith("_")
    form, only_dtensors, totals, small = FORMS[stem], key == "Python", report.running_totals, (stem, _SMALL)
    *_, on_cpu, on_cuda = form
    # On a GPU torch's kernel only calls this, and the direct call is quicker.
    fused, is_usual = _torch.builtin("native_dropout"), name == "dropout" and key == "CPU"

    @_torch.never_compiled_alone
    def kernel(dispatch_keys: Any, x: Any, p: float, train: bool) -> Any:
        if not (train and 0 < p < 1) or (only_dtensors and not is_dtensor(x)):
            return original(dispatch_keys, x, p, train)
        # `take` would do the same, but for a model that is bound by the host the usual calls must cost next to nothing.
        size = x.numel() if type(x) is Tensor else 0
        if 0 < size < (on_cuda if x.is_cuda else on_cpu):
            if not (thread.takes_any_size or blocks.is_open()):
                totals[small] += 1
                return fused(x, p, True)[0] if is_usual and x.is_cuda else original(dispatch_keys, x, p, train)
        elif size and is_usual and (y := eager.run(_plan, (), (x,), p, None, None)) is not None:
            report.count(name, None, _usual_bytes_not_saved(size, x.dtype, x.device) if y.requires_grad else 0)
            forgetting.notice(x, y)
            return y
        y = None if tensors.is_for_tracer(x) else take(stem, form, x, p, inplace)
        return original(dispatch_keys, x, p, train) if y is None else y

    return kernel


def _plan(plan: Plan, input: Operand) -> Any:
    """For the usual call. It accepts nothing that `take` would not."""
    return plan_eagerly((), False, False, "auto", (), plan, input) if tensors.has_kernels(input.device) else None


def take(name: str, form: _Form, x: Tensor, p: float, inplace: bool) -> Tensor | None:
    """Our result for a call that drops, or None if it is left to torch."""
    if form.by_channel and x.dim() < 2:
        return None  # Torch has its own words for it.
    is_keyed = blocks.is_open()
    # A DTensor is taken at any size, since torch's own masks depend on how it is split.
    if not is_keyed and is_small(form, x) and not (thread.takes_any_size or is_dtensor(x)):
        report.count(name, _SMALL)
        return None
    if (reason := tensors.obstacle(x, is_keyed)) is not None:
        leave(name, reason, is_keyed)
        return None
    axes = tuple(range(2, x.dim())) if form.by_channel else ()
    is_usual = name == "dropout" and not inplace
    report.count(name, None, _bytes_not_saved(x, axes, is_usual and x.is_cuda) if eager.records(x) else 0)
    y = route(name, x, p, True, inplace, axes, form.alpha, None, None, "auto")
    if is_usual and not is_dynamo_compiling() and not eager.is_watched():
        forgetting.notice(x, y)
    return y


def leave(name: str, reason: str, is_keyed: bool) -> None:
    report.count(name, reason)
    if is_keyed:
        arguments.warn(f"{name}: {reason}, so its mask comes from torch's generator and not from keyed()")


def is_small(form: _Form, x: Tensor) -> bool:
    answer: bool = x.numel() < (form.smallest_on_cuda if x.is_cuda else form.smallest_on_cpu)
    if is_dynamo_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_or_false

        return guard_or_false(answer)  # A size that depends on data counts as large.
    return answer


def _bytes_not_saved(x: Tensor | tensors.Layout, axes: Axes, saves_bools: bool) -> int:
    """Torch saves the mask in the input's type, or as bools in its fused kernel and in compiled code."""
    size = mask_size(x.shape, axes) if axes else math.prod(x.shape)
    if is_dynamo_compiling():
        return size - packed_size(size)
    theirs = size if saves_bools else size * x.dtype.itemsize
    return theirs - packed_size(size) if arguments.saves_bits("auto", x, axes) else theirs


@functools.lru_cache(maxsize=256)
def _usual_bytes_not_saved(size: int, dtype: torch.dtype, device: torch.device) -> int:
    return _bytes_not_saved(tensors.Layout((size,), dtype, device), (), device.type == "cuda")
