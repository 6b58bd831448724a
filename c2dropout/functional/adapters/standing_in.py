"""Lets one of our packages be imported in the place of one of torch's."""

import importlib
import importlib.util
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any


def stand_in_for(theirs: ModuleType, namespace: dict[str, Any]) -> None:
    """Gives a package, by its globals, the names that it lacks and `theirs` has, for star imports and `dir` too.

    The package's own names are the classes and functions that it has imported from its submodules.
    """
    package = namespace["__name__"]
    own = [
        name
        for name, value in namespace.items()
        if isinstance(value, (type, FunctionType)) and value.__module__.startswith(f"{package}.")
    ]
    for name in own:  # A pickle names the module of a class or a function, and only the package is public.
        namespace[name].__module__ = package

    def __getattr__(name: str) -> Any:
        if name.startswith("__") or not hasattr(theirs, name):
            raise AttributeError(f"neither {package} nor {theirs.__name__} has an attribute {name!r}")
        return getattr(theirs, name)

    def __dir__() -> list[str]:
        return sorted({*namespace, *dir(theirs)})

    starred = sorted(name for name in {*own, *getattr(theirs, "__all__", vars(theirs))} if not name.startswith("_"))
    namespace.update(__all__=starred, __getattr__=__getattr__, __dir__=__dir__)


class SubmoduleAliases(Loader):
    """For `sys.meta_path`. Importing a submodule of `ours` gives that of `theirs` itself, and never a second copy."""

    def __init__(self, ours: str, theirs: str) -> None:
        self.ours, self.theirs = f"{ours}.", f"{theirs}."
        self._alias_the_loaded()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith(self.ours) and importlib.util.find_spec(self.theirs + name.removeprefix(self.ours)):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        importlib.import_module(self.theirs + module.__name__.removeprefix(self.ours))
        del sys.modules[module.__name__]
        self._alias_the_loaded()

    def _alias_the_loaded(self) -> None:
        # A submodule that an import has to load is then set on its parent, where it would replace a function of the
        # same name, such as torch.nn.utils.weight_norm.
        for name, module in sys.modules.copy().items():
            if name.startswith(self.theirs):
                sys.modules.setdefault(self.ours + name.removeprefix(self.theirs), module)
