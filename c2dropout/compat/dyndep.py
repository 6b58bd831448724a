"""`caffe2.python.dyndep`. Libraries of operators were built against Caffe2's C++ core, so none is ever opened."""

import os
import warnings

__all__ = ["GetImportedOpsLibraries", "InitOpsLibrary"]

_named: set[str] = set()


def InitOpsLibrary(name: str | os.PathLike[str], trigger_lazy: bool = True) -> None:
    """Notes the name, and warns the first time. A net that uses one of the library's operators fails by its name."""
    if (path := os.fspath(name)) not in _named:
        _named.add(path)
        warnings.warn(f'library "{path}" is not loaded; add its operators with core.register_operator', stacklevel=2)


def GetImportedOpsLibraries() -> set[str]:
    """The names that `InitOpsLibrary` has been given."""
    return set(_named)
