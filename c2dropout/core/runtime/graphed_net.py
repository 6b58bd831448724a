"""A net that is replayed as a CUDA graph for as long as its inputs keep their shapes."""

import warnings
from collections.abc import MutableMapping
from typing import Any

from torch import Tensor

from c2dropout import kernels
from c2dropout._warnings import PerformanceWarning
from c2dropout.core.passes.dataflow import python_inputs
from c2dropout.core.runtime.blobs import Blob, PackedMask
from c2dropout.core.runtime.cuda_graph import Graph, NotCapturedError
from c2dropout.core.runtime.executor import BoundNet, with_inner_operators
from c2dropout.core.runtime.operator import Operator
from c2dropout.core.runtime.randomness import DeviceKeys, Randomness
from c2dropout.kernels.backends.cuda import CudaBackend
from c2dropout.proto import caffe2_pb2

_MOST_SHAPE_CHANGES = 10  # Runs in a row with new shapes, after which the user hears that the graph is of no use.


def _needs_the_graph(value: object) -> bool:
    return isinstance(value, PackedMask) or (isinstance(value, Tensor) and value.is_cuda and value.is_floating_point())


class GraphedNet(BoundNet):
    """Counters, learning rates and other operators that need nothing from the graph run before it, in the usual way.

    A run with new shapes is an ordinary one. If the next has the same shapes, it is captured.
    """

    def __init__(self, net: caffe2_pb2.NetDef, blobs: MutableMapping[str, Blob], randomness: Randomness) -> None:
        super().__init__(net, blobs, randomness)
        self._early: list[Operator] = []
        self._body: list[Operator] = []
        self._inputs: list[Blob] = []
        self._signature: list[Any] | None = None
        self._graph: Graph | None = None
        self._draws: list[int] = []
        self._changes = 0
        self._keys: DeviceKeys | None = None

        gpus = {op.device for op in with_inner_operators(self.operators) if op.device.type == "cuda"}
        if len(gpus) != 1:
            self._give_up(f"it runs on {len(gpus)} GPUs")
        elif randomness.all_twisters:
            self._give_up("the MT19937 engine draws its masks on the CPU")
        elif any(op.definition.type == "Alias" for op in self.operators):
            self._give_up("an Alias ties two of its blobs; use Copy in its place")
        elif any(op.definition.type == "_SeekMasks" for op in self.operators):
            self._give_up("it is a data-parallel net, which keeps its masks' position in a blob")
        elif not isinstance(kernels.backend_for(device := gpus.pop()), CudaBackend):
            self._give_up("the CUDA kernels are not available")
        else:
            self._device, self._keys = device, DeviceKeys(randomness, device)

    def _give_up(self, reason: str) -> None:
        if self._keys is not None:
            self._keys.close()
        self._keys = self._graph = None
        message = f'net "{self.name}" cannot be a CUDA graph, and runs as usual: {reason}'
        warnings.warn(message, PerformanceWarning, stacklevel=4)

    def run(self) -> None:
        if self._keys is not None:
            self._check_sharing()
            # A graph knows each blob's memory by that blob alone, and would miss a write under another name.
            if tied := next((blob.name for blob in self._shared if blob.tie), None):
                self._give_up(f'an Alias ties "{tied}" to another blob; use Copy in its place')
        keys = self._keys
        if keys is None:
            super().run()
            return
        keys.start_run()
        if self._signature is None:
            self._run_and_divide()
            return
        for op in self._early:
            op.run()
        try:
            graph = self._graph_for_inputs(keys)
        except NotCapturedError as reason:
            self._give_up(str(reason))
            graph = None
        if graph is None:
            for op in self._body:
                op.run()
        else:
            graph.replay()
            keys.advance(self._draws)
            keys.upload()  # While the GPU is busy, so that the next run need not wait for it.

    def _run_and_divide(self) -> None:
        """The first run, which shows the types of the blobs, and so which operators can run early."""
        early, body, inputs = [], [], {}
        written: set[Blob] = set()
        for op in self.operators:
            changeable = python_inputs(op.definition)
            changed = [*op.output_blobs, *(blob for blob in op.input_blobs if blob.name in changeable)]
            waits = not written.isdisjoint(op.input_blobs) or any(b in written or b in inputs for b in changed)
            if waits or any(_needs_the_graph(blob.value) for blob in op.input_blobs):
                body.append(op)
                inputs.update({blob: self._describe(blob) for blob in op.input_blobs if blob not in written})
                written.update(op.output_blobs)
            else:
                early.append(op)
            op.run()
        self._early, self._body, self._inputs, self._signature = early, body, list(inputs), list(inputs.values())

        effectful = (op for op in with_inner_operators(body) if op.schema.has_side_effects(op.args))
        reasons = [f"{op.label} has side effects, which a replay would leave out" for op in effectful]
        reasons += [f"{op.label} runs on the CPU, on results from the GPU" for op in body if op.device.type != "cuda"]
        for blob in inputs:
            if blob in written and isinstance(blob.value, Tensor) and blob.value.is_cpu:
                reasons.append(f'it updates "{blob.name}" on the CPU, among its work on the GPU')
        if reasons:
            self._give_up(reasons[0])

    @staticmethod
    def _describe(blob: Blob) -> Any:
        """What a graph would depend on. Operators read a value on the CPU when they are captured, and not again."""
        value = blob.value
        if not isinstance(value, Tensor):
            return None
        return value.shape, value.dtype, value.device, value.tolist() if value.is_cpu else None

    def _graph_for_inputs(self, keys: DeviceKeys) -> Graph | None:
        signature = [self._describe(blob) for blob in self._inputs]
        if signature != self._signature:
            self._signature, self._graph = signature, None
            self._changes += 1
            if self._changes == _MOST_SHAPE_CHANGES:
                message = (
                    f'net "{self.name}" gains nothing from cuda_graph: its shapes or CPU inputs change at every run'
                )
                warnings.warn(message, PerformanceWarning, stacklevel=4)
            return None
        self._changes = 0
        if self._graph is None:
            for blob in self._inputs:
                if not isinstance(blob.value, Tensor):
                    raise NotCapturedError(f'its input "{blob.name}" is not a tensor')
            marks = self.randomness.mark_fills()
            try:
                self._graph = Graph(self._body, [blob for blob in self._inputs if blob.value.is_cuda], self._device)
            finally:  # A capture runs nothing, so it must leave the random numbers where they were.
                self._draws = keys.rewind()
                self.randomness.rewind_fills(marks)
        return self._graph
