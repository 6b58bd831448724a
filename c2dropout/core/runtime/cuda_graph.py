"""Captures a list of operators as one CUDA graph, and replays it on whatever their input blobs then hold."""

import collections
import contextlib
import re
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from c2dropout._forks import Guard
from c2dropout.core.errors import OperatorError, blaming
from c2dropout.core.runtime.blobs import Blob, allocate, share_memory
from c2dropout.core.runtime.collector import collector_paused
from c2dropout.core.runtime.executor import with_inner_operators
from c2dropout.core.runtime.operator import Operator
from c2dropout.kernels.backends.cuda.runtime.captures import restart_if_broken


class RangeCheck(NamedTuple):
    """These values, of which there is at least one, must lie in [lowest, limit)."""

    values: Tensor
    lowest: int
    limit: int
    name: str

    def verify(self, found: Sequence[int]) -> None:
        least, most = min(found), max(found)
        if least < self.lowest or most >= self.limit:
            bad = least if least < self.lowest else most
            raise ValueError(f"{self.name} must be between {self.lowest} and {self.limit - 1}, got {bad}")

    def summary(self) -> Tensor:
        """Values with the same least and greatest. For a batch of labels, Python finds those faster than ATen."""
        return self.values if len(self.values) <= 256 else torch.stack(torch.aminmax(self.values))


class _Deferred(threading.local):
    checks: list[RangeCheck] | None = None
    """Not None while this thread captures a graph."""


_deferred = _Deferred()


def check_range(check: RangeCheck) -> None:
    """A graph cannot check values while it runs, so during a capture the check is put off until before each replay."""
    if _deferred.checks is not None and check.values.is_cuda:
        _deferred.checks.append(check)
    else:
        check.verify(check.summary().tolist())


_TORCH_WAITING = re.compile(
    r"(CUDA error: operation not permitted when stream is capturing|Cannot copy between CPU and CUDA).*", re.DOTALL
)
_live: "weakref.WeakSet[Graph]" = weakref.WeakSet()
_graphs = Guard()
"""Covers `_live` and a whole capture, which changes settings of the process."""
_capture_streams: dict[torch.device, list[torch.cuda.Stream]] = collections.defaultdict(list)


class NotCapturedError(Exception):
    """Why a net cannot be a graph."""


def is_written_by_a_graph(tensor: Tensor, holder: Blob) -> bool:
    """Whether a replay could write this memory, were `holder` to have it."""
    with _graphs.lock:
        return any(graph.writes(tensor.data_ptr(), holder) for graph in _live)


def _free_stream(device: torch.device) -> torch.cuda.Stream:
    """One that no live graph was captured on. cuBLAS's workspace belongs to the stream, and dies with the graph."""
    streams = _capture_streams[device]
    taken = [graph.stream for graph in _live]
    if all(stream in taken for stream in streams):
        streams.append(torch.cuda.Stream(device))
    if not (free := [stream for stream in streams if stream not in taken]):
        raise NotCapturedError(f"{len(taken)} graphs exist, and torch has no stream left for another")
    return free[0]


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    torch.cuda.empty_cache()  # Only this frees the memory of earlier graphs, and a capture cannot ask for it.
    stream.wait_stream(torch.cuda.current_stream(stream.device))
    # Destroying another graph, as the collector might, would break the capture.
    with collector_paused(), torch.cuda.device(stream.device), torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")  # So that other threads may copy and wait as usual.
        try:
            yield
        finally:
            was_broken = restart_if_broken(stream)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                graph.capture_end()
    if was_broken:
        raise NotCapturedError("something waited for the GPU during the capture")
    torch.cuda.current_stream(stream.device).wait_stream(stream)


class Graph:
    def __init__(self, operators: Sequence[Operator], inputs: Sequence[Blob], device: torch.device) -> None:
        """`inputs` are the blobs on `device` that the operators read before they write. This runs nothing."""
        with _graphs.lock:
            self._record(operators, inputs, device)
            _live.add(self)

    def _record(self, operators: Sequence[Operator], inputs: Sequence[Blob], device: torch.device) -> None:
        everything = list(with_inner_operators(operators))
        # The graph has only addresses, so whatever it might use is kept alive here.
        self._before = {
            blob: (blob.value, blob.room) for op in everything for blob in (*op.input_blobs, *op.output_blobs)
        }
        self._written = {blob for op in operators for blob in op.output_blobs}
        self._sources = {
            blob: allocate(blob.value.shape, blob.value.dtype, device) if blob.room is None else blob.value
            for blob in inputs
        }
        for op in everything:
            op.forget_steps()  # So that any scratch of theirs comes from the graph's own memory.
        self._checks: list[tuple[str, RangeCheck]] = []
        self._graph, self.stream = torch.cuda.CUDAGraph(), _free_stream(device)
        try:
            for blob, source in self._sources.items():
                blob.hold(source, source)
            with _capturing(self._graph, self.stream):
                for op in operators:
                    self._capture(op)
                self._carry_over()
            self._results = {blob: (blob.value, blob.room) for blob in self._written}
        except torch.OutOfMemoryError:
            raise NotCapturedError("the GPU has too little free memory") from None
        except RuntimeError as error:
            # torch's advice to pin memory is of no use to someone who wrote a net.
            raise NotCapturedError(_TORCH_WAITING.sub("it waits for the GPU", str(error))) from error
        finally:
            for blob, (value, room) in self._before.items():
                blob.hold(value, room)

        self._changed = [value for value, _ in self._results.values() if isinstance(value, Tensor) and value.is_cuda]
        # An input that is only read is still written when its blob has moved elsewhere, and must be copied in.
        places = [(None, tensor) for tensor in self._changed] + [(blob, each) for blob, each in self._sources.items()]
        self._places = [(blob, t.untyped_storage().data_ptr(), t.untyped_storage().nbytes()) for blob, t in places]

    def writes(self, address: int, holder: Blob) -> bool:
        return any(0 <= address - start < size and blob is not holder for blob, start, size in self._places)

    def _capture(self, op: Operator) -> None:
        checks = _deferred.checks = []
        try:
            op.run()
        finally:
            _deferred.checks = None
        untouched = [source for blob, source in self._sources.items() if blob not in self._written]
        for check in checks:
            if not any(share_memory(check.values, source) for source in untouched):
                raise OperatorError(f"{op.label}: {check.name} come from the net's own results, and must be checked")
            if not any(_same_check(check, earlier) for _, earlier in self._checks):
                self._checks.append((op.label, check))

    def _carry_over(self) -> None:
        """An input that was replaced, and not updated in place, must be where the next replay looks for it."""
        moved = {blob: source for blob, source in self._sources.items() if blob.value is not source}
        for blob, source in moved.items():
            value = blob.value
            if not isinstance(value, Tensor) or (value.shape, value.dtype) != (source.shape, source.dtype):
                raise OperatorError(f'it changes the shape or type of its input "{blob.name}"')
        # A result that is a view of such an input keeps this run's values.
        for blob in self._written:
            if isinstance(blob.value, Tensor) and any(share_memory(blob.value, each) for each in moved.values()):
                blob.hold(copy := blob.value.clone(), None if blob.room is None else copy)
        for blob, source in moved.items():
            blob.hold(source.copy_(blob.value), source)

    def replay(self) -> None:
        for blob, source in self._sources.items():
            if blob.value is not source:
                if not blob.value.is_set_to(source):
                    source.copy_(blob.value.clone() if share_memory(blob.value, source) else blob.value)
                if blob.room is not None:
                    blob.hold(source, source)
        if self._checks:
            summaries = [check.summary() for _, check in self._checks]
            found = torch.cat(summaries).cpu().split_with_sizes([len(summary) for summary in summaries])
            for (label, check), values in zip(self._checks, found, strict=True):
                with blaming(label):
                    check.verify(values.tolist())
        self._graph.replay()
        increment_version(self._changed)
        for blob, (value, room) in self._results.items():
            blob.hold(value, room)


def _same_check(a: RangeCheck, b: RangeCheck) -> bool:
    first, second = ((each.values.data_ptr(), len(each.values), each.lowest, each.limit) for each in (a, b))
    return first == second
