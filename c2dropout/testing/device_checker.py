"""Compares results between devices."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from c2dropout import workspace
from c2dropout.core.building.net import as_net_definition
from c2dropout.core.building.references import BlobLike, blob_name
from c2dropout.proto import caffe2_pb2
from c2dropout.testing import harness

__all__ = ["DeviceChecker"]

_logger = logging.getLogger(__name__)
_WORKSPACE = "device_check"


class DeviceChecker:
    """Runs an operator or net on each device with one seed. Results must be within `threshold` of the first's."""

    def __init__(self, threshold: float, device_options: Iterable[caffe2_pb2.DeviceOption]) -> None:
        self._threshold = threshold
        self._device_options = list(device_options)

    def CheckSimple(
        self,
        op: caffe2_pb2.OperatorDef,
        inputs: Sequence[Any],
        outputs_to_check: Sequence[int],
        input_device_options: harness.DeviceOptions = None,
    ) -> bool:
        """Whether the outputs at these positions agree. Differences are logged."""
        inputs = [np.array(each) if isinstance(each, list | tuple | int | float) else each for each in inputs]
        results = []
        for option in self._device_options:
            here = harness.seeded_copy(op, caffe2_pb2.OperatorDef, option)
            with harness.temp_workspace(_WORKSPACE):
                harness.feed_inputs(here, inputs, input_device_options)
                workspace.RunOperatorOnce(here)
                results.append({op.output[i]: workspace.FetchBlob(op.output[i]) for i in outputs_to_check})
        return self._compare(results)

    def CheckNet(
        self,
        net: Any,
        inputs: Mapping[Any, Any] | None = None,
        blobs_to_check: Iterable[BlobLike] | None = None,
        ignore: Iterable[BlobLike] | None = None,
    ) -> bool:
        """Whether these blobs, or else all that the net writes, agree. Differences are logged."""
        definition = as_net_definition(net)
        written = [name for op in definition.op for name in op.output]
        names = set(map(blob_name, written if blobs_to_check is None else blobs_to_check))
        names -= set(map(blob_name, ignore or ()))
        results = []
        for option in self._device_options:
            here = harness.seeded_copy(definition, caffe2_pb2.NetDef, option)
            for op in here.op:
                op.device_option.ClearField("device_type")
                op.device_option.ClearField("device_id")
            with harness.temp_workspace(_WORKSPACE):
                for name, value in (inputs or {}).items():
                    workspace.FeedBlob(name, value, option)
                workspace.RunNetOnce(here)
                results.append({name: workspace.FetchBlob(name) for name in sorted(names)})
        return self._compare(results)

    def _compare(self, results: Sequence[Mapping[str, Any]]) -> bool:
        same, first = True, results[0] if results else {}
        for position, result in enumerate(results[1:], 1):
            for name, value in result.items():
                if not self._close(value, first[name]):
                    same = False
                    _logger.error('"%s" is\n%s\non device 0, but on device %d\n%s', name, first[name], position, value)
        return same

    def _close(self, a: Any, b: Any) -> bool:
        if np.asarray(a).dtype.kind != "f":
            return np.array_equal(a, b)
        return a.shape == b.shape and np.allclose(a, b, self._threshold, self._threshold, equal_nan=True)
