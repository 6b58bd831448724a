"""The iteration counter, and the mutex that lets several nets share one."""

import torch
from torch import Tensor

from c2dropout._forks import Guard
from c2dropout.core import Operator, Output, register_operator
from c2dropout.core.devices import HOST
from c2dropout.core.registry import Run


class Mutex(Guard):
    """The value of a mutex blob."""


@register_operator("CreateMutex", inputs=0, outputs=1)
def create_mutex(op: Operator) -> Run:
    return lambda: op.outputs[0].set(Mutex())


def _count(output: Output, count: Tensor) -> None:
    if count.dtype is not torch.int64 or count.numel() != 1:
        raise TypeError(f"the counter must be one int64, got {count.dtype} of shape {list(count.shape)}")
    output.copy(count, HOST).add_(1)


@register_operator("Iter", inputs=(0, 1), outputs=1, in_place=True, any_device=[0], shapes=lambda args, *count: count)
def iterate(op: Operator) -> Run:
    """Adds one to a counter, which stays on the CPU. With no input the output is the counter, and starts from 0."""

    def run(count: Tensor | None = None) -> None:
        count = op.output_blobs[0].value if count is None else count
        _count(op.outputs[0], torch.zeros(1, dtype=torch.int64, device=HOST) if count is None else count)

    return run


@register_operator(
    "AtomicIter", inputs=2, outputs=1, in_place=[(1, 0)], any_device=[1], opaque=[0], shapes=lambda args, *ins: ins[1:]
)
def iterate_atomically(op: Operator) -> Run:
    """counter = AtomicIter(mutex, counter)"""

    def run(mutex: object, count: Tensor) -> None:
        if not isinstance(mutex, Mutex):
            raise TypeError(f"the first input must come from CreateMutex, got {type(mutex).__name__}")
        with mutex.lock:
            _count(op.outputs[0], count)

    return run
