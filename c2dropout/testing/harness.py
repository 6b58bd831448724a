"""What the checkers share: a scratch workspace, and definitions that draw the same numbers at every run."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from c2dropout import workspace
from c2dropout.core import GradientSlice
from c2dropout.proto import as_message, caffe2_pb2, copy_of

DeviceOptions = Mapping[str, caffe2_pb2.DeviceOption] | None

_SEED = 1701


@contextlib.contextmanager
def temp_workspace(name: str | bytes = b"temp_ws") -> Iterator[None]:
    """An empty workspace for the length of the block."""
    with workspace.WorkspaceGuard(name):
        workspace.ResetWorkspace()
        try:
            yield
        finally:
            workspace.ResetWorkspace()


def seeded_copy(message: Any, kind: Any, device_option: caffe2_pb2.DeviceOption | None) -> Any:
    """A copy of an operator or net on this device. If neither has a seed it gets one, so that its masks repeat."""
    copy = copy_of(as_message(message, kind))
    option = copy.device_option
    if device_option is not None:
        option.ClearField("device_type")
        option.ClearField("device_id")
        option.MergeFrom(as_message(device_option, caffe2_pb2.DeviceOption))
    if not option.HasField("random_seed"):
        option.random_seed = _SEED
    return copy


def feed_inputs(op: caffe2_pb2.OperatorDef, inputs: Sequence[Any], input_device_options: DeviceOptions) -> None:
    """Values beyond the operator's inputs are left out: tests often pass one list to operators of several forms."""
    for name, value in zip(op.input, inputs, strict=False):
        workspace.FeedBlob(name, value, (input_device_options or {}).get(name, op.device_option))


def fetch_gradient(gradient: Any, point: Any) -> Any:
    """The gradient at `point`, as a dense array."""
    if not isinstance(gradient, GradientSlice):
        return workspace.FetchBlob(gradient)
    indices, values = workspace.FetchBlobs(gradient)
    dense = np.zeros(np.shape(point), values.dtype)
    np.add.at(dense, indices, values)
    return dense
