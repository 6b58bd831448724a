"""Workspaces by name, and which one is current. All threads share them."""

import contextlib
import contextvars
import os
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from c2dropout.core.runtime.blobs import BlobTable
from c2dropout.core.runtime.executor import BoundNet

_T = TypeVar("_T")


@dataclass
class Space:
    """What a workspace holds."""

    blobs: BlobTable = field(default_factory=BlobTable)
    nets: dict[str, BoundNet] = field(default_factory=dict)

    def call(self, function: Callable[..., _T], *args: Any) -> _T:
        """Calls a function of the current workspace on this one. Other threads are not affected."""
        token = _override.set(self)
        try:
            return function(*args)
        finally:
            _override.reset(token)


_by_name = {"default": Space()}
_current = types.SimpleNamespace(name="default")
_override = contextvars.ContextVar[Space | None]("workspace", default=None)


def current() -> Space:
    return _override.get() or _by_name[_current.name]


def CurrentWorkspace() -> str:
    """The name of the workspace in use."""
    return str(_current.name)


def Workspaces() -> list[str]:
    """The names of all workspaces."""
    return list(_by_name)


def SwitchWorkspace(name: str | bytes, create_if_missing: bool = False) -> None:
    """Makes a workspace the current one, for all threads. It must exist, unless `create_if_missing` is set."""
    name = name.decode() if isinstance(name, bytes) else name
    if name not in _by_name:
        if not create_if_missing:
            raise RuntimeError(f'there is no workspace "{name}"; pass create_if_missing=True to make it')
        _by_name.setdefault(name, Space())
    _current.name = name


@contextlib.contextmanager
def WorkspaceGuard(workspace_name: str | bytes) -> Iterator[None]:
    """Switches to a workspace, making it if need be, and back afterwards."""
    outer = CurrentWorkspace()
    SwitchWorkspace(workspace_name, True)
    try:
        yield
    finally:
        SwitchWorkspace(outer)


def ResetWorkspace(root_folder: str | os.PathLike[str] | None = None) -> bool:
    """Forgets the current workspace's blobs and nets. `root_folder` becomes the `RootFolder`, and is created."""
    if root_folder is not None:
        os.makedirs(root_folder, exist_ok=True)
    folder = RootFolder() if root_folder is None else os.fspath(root_folder)
    _by_name[_current.name] = Space(BlobTable(folder))
    return True


def RootFolder() -> str:
    """The folder that the current workspace's operators take file names from."""
    return current().blobs.root_folder
