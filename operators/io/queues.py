"""Bounded queues of blobs, through which loader threads feed a net."""

import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from c2dropout._forks import Renewable
from c2dropout.core import Operator, Run, stops_gradient
from c2dropout.core.devices import HOST
from c2dropout.core.runtime.blobs import PackedMask
from c2dropout.operators.common import register_io

_QUEUE_ARGUMENTS = {"capacity": "The most records it holds (1)", "num_blobs": "The blobs in each record (1)"}
_DEQUEUE_ARGUMENTS = {"timeout_secs": "Raises after waiting so long for a record. 0, the default, waits for ever"}


class BlobsQueue(Renewable):
    """Closing it ends all waiting. As in Caffe2, a call that need not wait still succeeds afterwards."""

    def __init__(self, capacity: int, width: int) -> None:
        self.width = width
        self._capacity = capacity
        self._records: collections.deque[Sequence[Any]] = collections.deque()
        self._closed = self._cancelled = False
        super().__init__()

    def renew(self) -> None:
        # `with` takes the lock itself: Ctrl-C inside the condition's Python methods could leave it locked.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)

    def _wait(self, is_ready: Callable[[], bool], timeout: float | None = None) -> bool:
        was_open = not self._closed
        in_time = self._changed.wait_for(lambda: self._closed or is_ready(), timeout)
        if was_open and self._cancelled:
            raise RuntimeError("the wait for the queue was cancelled")
        return in_time

    def put(self, record: Sequence[Any]) -> bool:
        with self._lock:
            self._wait(lambda: len(self._records) < self._capacity)
            if len(self._records) == self._capacity:
                return False
            self._records.append(record)
            self._changed.notify_all()
            return True

    def take(self, timeout: float | None = None) -> Sequence[Any] | None:
        with self._lock:
            if not self._wait(lambda: bool(self._records), timeout):
                raise TimeoutError(f"the queue stayed empty for {timeout:g} seconds")
            self._changed.notify_all()
            return self._records.popleft() if self._records else None

    def close(self, cancelling: bool = False) -> None:
        """With `cancelling`, those that wait now raise, even the safe forms."""
        with self._lock:
            self._closed, self._cancelled = True, self._cancelled or cancelling
            self._changed.notify_all()


def _checked(queue: object, width: int | None = None) -> BlobsQueue:
    if not isinstance(queue, BlobsQueue):
        raise TypeError(f"the first input must come from CreateBlobsQueue, got {type(queue).__name__}")
    if width is not None and width != queue.width:
        raise ValueError(f"the queue has num_blobs={queue.width}, but the operator names {width}")
    return queue


def _snapshot(value: object) -> object:
    """A copy, since the next run or feed may write into the blob's memory."""
    if isinstance(value, PackedMask):
        return value.to_bool()
    return value.clone() if isinstance(value, Tensor) else value.copy() if isinstance(value, np.ndarray) else value


@register_io("CreateBlobsQueue", inputs=0, outputs=1, arguments=_QUEUE_ARGUMENTS)
def create_queue(op: Operator) -> Run:
    capacity, width = op.args.int("capacity", 1), op.args.int("num_blobs", 1)
    if min(capacity, width) < 1:
        raise ValueError(f"capacity and num_blobs must be at least 1, got {capacity} and {width}")
    return lambda: op.outputs[0].set(BlobsQueue(capacity, width))


@register_io("CloseBlobsQueue", inputs=1, outputs=0)
def close_queue(op: Operator) -> Run:
    return lambda queue: _checked(queue).close()


def _report(op: Operator, safe: bool, failed: bool, state: str) -> None:
    if safe:
        op.outputs[-1].empty((), torch.bool, HOST).fill_(failed)
    elif failed:
        raise RuntimeError(f"the queue is closed and {state}")


def _register_ends(prefix: str, safe: bool) -> None:
    """The safe forms have a last output, which is true where the others would raise because the queue is closed."""

    @register_io(f"{prefix}EnqueueBlobs", inputs=(2, None), outputs=(1 + safe, None), in_place=True)
    def enqueue(op: Operator) -> Run:
        """Waits for room, and adds copies of the inputs after the queue. Those blobs must be the outputs too."""
        blobs, outputs = list(op.definition.input[1:]), list(op.definition.output)
        if outputs[: len(outputs) - safe] != blobs:
            raise ValueError(f"the outputs must be {blobs}{' and a status' * safe}, got {outputs}")

        def run(queue: object, *values: object) -> None:
            added = _checked(queue, len(values)).put([_snapshot(value) for value in values])
            _report(op, safe, not added, "full")

        return run

    @register_io(f"{prefix}DequeueBlobs", inputs=1, outputs=(1 + safe, None), arguments=_DEQUEUE_ARGUMENTS)
    def dequeue(op: Operator) -> Run:
        """Waits for the oldest record, for `timeout_secs` if that is positive. Tensors stay on their devices."""
        outputs, timeout = op.outputs[: len(op.outputs) - safe], op.args.float("timeout_secs", 0.0)
        if op.args.int("num_records", 1) != 1:
            raise ValueError("num_records is not supported; dequeue one record at a time")

        def run(queue: object) -> None:
            record = _checked(queue, len(outputs)).take(timeout if timeout > 0 else None)
            for output, value in zip(outputs, record or (), strict=False):
                output.set(value)
            _report(op, safe, record is None, "empty")

        return run

    stops_gradient(f"{prefix}EnqueueBlobs", f"{prefix}DequeueBlobs")


_register_ends("", safe=False)
_register_ends("Safe", safe=True)
stops_gradient("CreateBlobsQueue", "CloseBlobsQueue")
