"""Lets scripts that import `caffe2.python` and `caffe2.proto` run on this package.

Each public module below this package stands for the module of `caffe2.python` at the same path.
A module that this package lacks may be the user's own; see `_own_models`.
"""

import functools
import importlib
import importlib.abc
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

__all__ = ["install"]


def _modules_in(folder: Path, prefix: str = "") -> Iterator[str]:
    """The public modules in a folder and its packages, without importing any."""
    for module in pkgutil.iter_modules([str(folder)]):
        if module.ispkg and not module.name.startswith("_"):
            yield from _modules_in(folder / module.name, f"{prefix}{module.name}.")
        elif not module.name.startswith("_"):
            yield prefix + module.name


_HERE = Path(__file__).parent
_HELPERS = (
    "algebra", "arg_scope", "array_helpers", "control_ops", "conv", "db_input", "dropout", "elementwise_linear", "fc",
    "nonlinearity", "normalization", "pooling", "train",
)  # fmt: skip
_TOP_LEVEL = (
    "attention", "brew", "core", "data_parallel_model", "gru_cell", "model_helper", "optimizer", "recurrent",
    "rnn_cell", "workspace",
)  # fmt: skip
_TESTING = ("device_checker", "gradient_checker", "hypothesis_test_util", "test_util")
_PREDICTOR = ("mobile_exporter", "predictor_exporter", "predictor_py_utils")
_ALIASES = {
    **{f"caffe2.proto.{name}": "c2dropout.proto.caffe2_pb2" for name in ("caffe2_pb2", "metanet_pb2")},
    "caffe2.python.caffe2_pb2": "c2dropout.proto.caffe2_pb2",
    "caffe2.python.predictor_constants": "c2dropout.predictor.constants",
    "caffe2.python._import_c_extension": "c2dropout.workspace.objects",
    "caffe2.python.scope": "c2dropout.core.scope",
    **{f"caffe2.python.{name}": f"c2dropout.{name}" for name in _TOP_LEVEL},
    **{f"caffe2.python.{name}": f"c2dropout.compat.{name}" for name in _modules_in(_HERE)},
    **{f"caffe2.python.{name}": f"c2dropout.testing.{name}" for name in _TESTING},
    **{f"caffe2.python.predictor.{name}": f"c2dropout.predictor.{name}" for name in _PREDICTOR},
    **{f"caffe2.python.helpers.{name}": f"c2dropout.helpers.{name}" for name in _HELPERS},
    **{f"caffe2.python.modeling.{name}": f"c2dropout.{name}" for name in ("initializers", "parameter_info")},
}
_MODELS = "caffe2.python.models"
_PACKAGES = {"caffe2", _MODELS, *(name.rpartition(".")[0] for name in _ALIASES)}


def _own_models(first: Sequence[str] = ()) -> Iterator[Path]:
    """Each `caffe2/python/models` that is below a folder on `sys.path`, or in the same `caffe2/python` as one.

    So a script finds the models of the tree where it lies, and its workers do too, since they inherit `sys.path`.
    """
    for folder in (Path(entry).absolute() for entry in (*first, *sys.path) if isinstance(entry, str)):
        around = [each for each in (folder, *folder.parents) if each.parts[-2:] == ("caffe2", "python")]
        yield from (each / "models" for each in (*around[:1], folder / "caffe2" / "python"))


def _is_package(name: str) -> bool:
    """One of ours, or one that a module which the user has put in `sys.modules` implies."""
    return name in _PACKAGES or any(each.startswith(f"{name}.") for each in list(sys.modules))


def _child(package: str, name: str) -> ModuleType:
    """Caffe2's modules import each other, so scripts reach some as attributes without importing them."""
    if (full := f"{package}.{name}") in _ALIASES or full in sys.modules or _is_package(full):
        return importlib.import_module(full)
    raise AttributeError(f"module {package!r} has no attribute {name!r}")


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in _ALIASES or fullname in _PACKAGES:
            return ModuleSpec(fullname, self, is_package=fullname in _PACKAGES)
        if not fullname.startswith("caffe2."):
            return None
        folders = [*(path or ()), *(map(str, _own_models()) if fullname.rpartition(".")[0] == _MODELS else ())]
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(fullname, folders, target):
                return spec
        if _is_package(fullname):
            return ModuleSpec(fullname, self, is_package=True)
        if fullname.rpartition(".")[0] not in _PACKAGES:
            return None
        # With `name` set, `from caffe2.python import x` would replace this error with one that says less.
        raise ModuleNotFoundError(f"No module named {fullname!r}: c2dropout does not provide this part of Caffe2")

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in _ALIASES:
            # The import returns whatever is in sys.modules, so both names give one module, with one state.
            sys.modules[module.__name__] = importlib.import_module(_ALIASES[module.__name__])
        else:
            vars(module)["__getattr__"] = functools.partial(_child, module.__name__)


def install() -> None:
    """Makes `caffe2.*` imports give this package's modules from now on. Calling it again is harmless."""
    if any(isinstance(finder, _Importer) for finder in sys.meta_path):
        return
    if "caffe2" in sys.modules:
        raise RuntimeError("another caffe2 package has been imported already; call install() before any import of it")
    sys.meta_path.insert(0, _Importer())
    sys.path.insert(1, str(_HERE / "children"))
