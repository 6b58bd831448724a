"""Workspaces by name, and which one is current. All threads share them."""

import contextlib
import os
import types
from collections.abc import Iterator
from dataclasses import dataclass, field

from c2dropout.core.runtime.blobs import BlobTable
from c2dropout.core.runtime.executor import BoundNet


@dataclass
class Workspace:
    blobs: BlobTable = field(default_factory=BlobTable)
    nets: dict[str, BoundNet] = field(default_factory=dict)


_by_name = {"default": Workspace()}
_current = types.SimpleNamespace(name="default")


def current() -> Workspace:
    return _by_name[_current.name]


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
        _by_name.setdefault(name, Workspace())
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
    _by_name[_current.name] = Workspace(BlobTable(folder))
    return True


def RootFolder() -> str:
    """The folder that the current workspace's operators take file names from."""
    return current().blobs.root_folder
