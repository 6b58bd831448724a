"""Immediate mode: each operator also runs as it is defined, in a workspace of its own. It is an aid to debugging."""

from typing import Any

from c2dropout.core.building.definitions import listeners
from c2dropout.core.building.references import BlobLike
from c2dropout.proto import caffe2_pb2
from c2dropout.workspace.objects import Workspace

_KEY = "immediate"


def StartImmediate(i_know: bool = False) -> None:
    """Runs each operator that is defined from now on, in a new workspace. `i_know` has no effect."""
    listeners[_KEY] = Workspace()


def StopImmediate() -> None:
    """Ends immediate mode, and forgets its blobs."""
    listeners.pop(_KEY, None)


def IsImmediate() -> bool:
    """Whether immediate mode is on."""
    return _KEY in listeners


def _workspace() -> Any:
    if not IsImmediate():
        raise RuntimeError("immediate mode is off; call StartImmediate first")
    return listeners[_KEY]


def ImmediateBlobs() -> list[str]:
    """`Blobs` of immediate mode's workspace."""
    return list(_workspace().blobs)


def FetchImmediate(name: BlobLike) -> Any:
    """`FetchBlob` from immediate mode's workspace."""
    return _workspace().fetch_blob(name)


def FeedImmediate(name: BlobLike, arr: Any, device_option: caffe2_pb2.DeviceOption | None = None) -> Any:
    """`FeedBlob` to immediate mode's workspace."""
    return _workspace().feed_blob(name, arr, device_option)
