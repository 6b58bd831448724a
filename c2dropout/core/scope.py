"""Name scopes and device scopes. Each thread has its own."""

import contextlib
import threading
from collections.abc import Iterator

from c2dropout.proto import as_message, caffe2_pb2, copy_of

__all__ = ["CurrentDeviceScope", "CurrentNameScope", "DeviceScope", "EmptyDeviceScope", "EmptyNameScope", "NameScope"]

_NAMESCOPE_SEPARATOR = "/"


class _Current(threading.local):
    name = ""
    device: caffe2_pb2.DeviceOption | None = None


_current = _Current()


def CurrentNameScope() -> str:
    """The prefix of this thread's new blob names: empty, or ending in a slash."""
    return _current.name


def CurrentDeviceScope() -> caffe2_pb2.DeviceOption | None:
    """This thread's device for new operators and fed blobs, or None outside any DeviceScope."""
    return _current.device


@contextlib.contextmanager
def _setting(field: str, value: object) -> Iterator[None]:
    outer = getattr(_current, field)
    setattr(_current, field, value)
    try:
        yield
    finally:
        setattr(_current, field, outer)


@contextlib.contextmanager
def NameScope(prefix: str, reset: bool = False) -> Iterator[None]:
    """Puts `prefix/` before each blob name that is given as a string. `reset` first leaves the enclosing scopes."""
    if not isinstance(prefix, str):
        raise TypeError(f"NameScope: the prefix must be a string, got {type(prefix).__name__}")
    with _setting("name", ("" if reset else _current.name) + (prefix and prefix + _NAMESCOPE_SEPARATOR)):
        yield


@contextlib.contextmanager
def DeviceScope(scope: caffe2_pb2.DeviceOption | None, node_name: str | None = None) -> Iterator[None]:
    """Makes `scope` the device of new operators and fed blobs. It inherits the outer node name and extra info."""
    if not scope and not node_name:
        raise TypeError("DeviceScope needs a DeviceOption or a node name")
    inner = caffe2_pb2.DeviceOption() if not scope else copy_of(as_message(scope, caffe2_pb2.DeviceOption))
    if node_name:
        inner.node_name = node_name
    if (outer := _current.device) is not None:
        if outer.HasField("node_name") and not inner.HasField("node_name"):
            inner.node_name = outer.node_name
        inner.extra_info[:] = sorted([*inner.extra_info, *outer.extra_info])
    with _setting("device", inner):
        yield


def EmptyNameScope() -> contextlib.AbstractContextManager[None]:
    """Leaves every name scope for the length of the block."""
    return _setting("name", "")


def EmptyDeviceScope() -> contextlib.AbstractContextManager[None]:
    """Leaves every device scope for the length of the block."""
    return _setting("device", None)
