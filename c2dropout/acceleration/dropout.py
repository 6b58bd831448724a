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
from c2dropout.acceleration import report, tensors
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
    """With fewer elements torch is faster, since our calls take more of the host's time."""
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
    form, only_dtensors = FORMS[stem], key == "Python"

    @_torch.never_compiled_alone
    def kernel(dispatch_keys: Any, x: Any, p: float, train: bool) -> Any:
        applies = train and 0 < p < 1 and (not only_dtensors or is_dtensor(x)) and not tensors.is_for_tracer(x)
        y = take(stem, form, x, p, inplace) if applies else None
        return original(dispatch_keys, x, p, train) if y is None else y

    return kernel


@functools.cache
def shortcut() -> Callable[..., Tensor]:
    """For F.dropout to call in the place of the operator. It settles the usual calls as `take` would.

    The way through the dispatcher and back into Python would cost a model that is bound by the host some 2%.
    """
    operator, is_traced = _torch.builtin("dropout"), _torch.sign_of_tracing_before_dispatch()
    on_cpu, on_gpu = _torch.composite("dropout"), _torch.builtin("native_dropout")  # That is all torch calls there.

    @_torch.never_compiled_alone
    def dropout(input: Any, p: Any, train: Any) -> Any:
        is_usual = type(input) is Tensor and type(p) in (float, int) and type(train) is bool
        if is_dynamo_compiling() or not (is_usual and 0 <= p < 1) or eager.is_watched() or is_traced():
            return operator(input, p, train)
        if not (train and p):
            return input
        if not is_too_small(FORMS["dropout"], input):
            if (y := eager.run(_plan, (), (input,), p, None, None)) is not None:
                return y
        elif input.numel() and (input.is_cuda or input.is_cpu):
            report.count("dropout", _SMALL)
            return on_gpu(input, p, True)[0] if input.is_cuda else on_cpu(input, p, True)
        return operator(input, p, train)

    _torch.script_as("dropout", dropout)
    return dropout


def _plan(plan: Plan, input: Operand) -> Any:
    """It accepts nothing that `take` would not."""
    if not tensors.has_kernels(input.device):
        return None
    results = plan_eagerly((), False, False, "auto", (), plan, input)
    report.count_runs(plan, "dropout", _bytes_not_saved(input, (), True) if input.requires_grad else 0)
    return results


def take(name: str, form: _Form, x: Tensor, p: float, inplace: bool) -> Tensor | None:
    """Our result for a call that drops, or None if it is left to torch."""
    if form.by_channel and x.dim() < 2:
        return None  # Torch has its own words for it.
    # A DTensor is taken at any size, since torch's own masks depend on how it is split.
    if is_too_small(form, x) and not is_dtensor(x):
        report.count(name, _SMALL)
        return None
    is_keyed = blocks.is_open()
    if (reason := tensors.obstacle(x, is_keyed)) is not None:
        leave(name, reason, is_keyed)
        return None
    axes = tuple(range(2, x.dim())) if form.by_channel else ()
    report.count(name, None, _bytes_not_saved(x, axes, name == "dropout" and not inplace) if eager.records(x) else 0)
    return route(name, x, p, True, inplace, axes, form.alpha, None, None, "auto")


def leave(name: str, reason: str, is_keyed: bool) -> None:
    report.count(name, reason)
    if is_keyed:
        arguments.warn(f"{name}: {reason}, so its mask comes from torch's generator and not from keyed()")


def is_too_small(form: _Form, x: Tensor) -> bool:
    """Whether its size leaves it to torch. In a `keyed()` block, no size does."""
    if blocks.is_open():
        return False
    answer: bool = x.numel() < (form.smallest_on_cuda if x.is_cuda else form.smallest_on_cpu)
    if is_dynamo_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_or_false

        answer = guard_or_false(answer)  # A size that depends on data counts as large.
    return answer and not thread.takes_any_size


def _bytes_not_saved(x: Tensor | Operand, axes: Axes, is_plain: bool) -> int:
    """Torch saves the mask in the input's type, or as bools in compiled code and in its plain dropout on a GPU."""
    size = mask_size(x.shape, axes) if axes else math.prod(x.shape)
    if is_dynamo_compiling():
        return size - packed_size(size)
    theirs = size if is_plain and x.device.type == "cuda" else size * x.dtype.itemsize
    return theirs - packed_size(size) if arguments.saves_bits("auto", x, axes) else theirs
