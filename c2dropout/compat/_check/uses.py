"""Finds the parts of Caffe2 that a script uses and this package lacks.

It works out what each expression stands for: one of our own objects, which can be asked for its attributes, a module,
or a `Guess`. Where that is unknown, or depends on the path that a run takes, it reports nothing.
"""

import ast
import enum
import importlib
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from c2dropout import brew, compat, core
from c2dropout.compat._check.sources import Source
from c2dropout.compat.cnn import CNNModelHelper
from c2dropout.model_helper import ModelHelper
from c2dropout.proto import caffe2_pb2

_BUILDER_NAME = re.compile(r"\w*([Mm]odel|[Nn]et)(\d*|_\w+)")
_KNOWN_LIBRARIES = {*sys.stdlib_module_names, "c2dropout", "google", "numpy", "torch", ""}


class Guess(enum.Enum):
    BUILDER = "a net, a model or a blob, perhaps of the script's own class"
    FOREIGN = "something from another library, or from a module that is absent"


class Module(NamedTuple):
    """A package of Caffe2's, or a module of the user's."""

    name: str
    source: Source | None = None


class Lack(NamedTuple):
    path: Path
    line: int
    what: str
    guarded: bool


def lacks_of(script: Path) -> tuple[list[Lack], list[str], list[str]]:
    """What a script and the modules beside it lack, why any of those could not be read, and its other imports."""
    reader = _Reader(script)
    for source in reader.sources:  # Each import adds to the list.
        for node in source.nodes:
            reader.value(source, node)
    found = (lack for lack, excuses in reader.lacks.items() if not excuses & reader.defined)
    order = [source.path for source in reader.sources]
    lacks = sorted(found, key=lambda lack: (order.index(lack.path), lack.line))
    return lacks, reader.unreadable, sorted(reader.elsewhere - _KNOWN_LIBRARIES)


class _Reader:
    def __init__(self, script: Path) -> None:
        self.folder, self.sources = script.resolve().parent, [Source(script, "")]
        self.lacks: dict[Lack, set[str]] = {}
        """Each with those of `defined` that would supply it."""
        self.defined: set[str] = set()
        """What the script itself adds, such as "attribute x", "method X" or "operator X"."""
        self.unreadable: list[str] = []
        self.elsewhere: set[str] = set()
        self._values: dict[ast.AST, object] = {}
        self._modules: dict[str, object] = {}
        self._builders = {kind: kind("check") for kind in (core.Net, ModelHelper)} | {CNNModelHelper: CNNModelHelper()}
        self._method_names = {name for each in (*self._builders.values(), caffe2_pb2.NetDef) for name in dir(each)}

    def _lack(self, source: Source, node: ast.AST, what: str, *excuses: str) -> None:
        line = getattr(node, "end_lineno" if isinstance(node, ast.Attribute) else "lineno")
        self.lacks[Lack(source.path, line, what, source.is_guarded(node, re.split("[ .]", what)[-1]))] = set(excuses)

    def _module(self, name: str) -> object:
        if name not in self._modules:
            self._modules[name] = self._find_module(name)
        return self._modules[name]

    def _find_module(self, name: str) -> object:
        if name in compat._ALIASES:
            try:
                return importlib.import_module(compat._ALIASES[name])
            except ImportError as error:
                self.unreadable.append(f"{name}: {error}")
                return Guess.FOREIGN
        if name in compat._PACKAGES:
            return Module(name)
        roots, parts = [self.folder], name.split(".")
        if parts[0] == "caffe2":
            is_model = name.startswith(f"{compat._MODELS}.")
            roots, parts = list(compat._own_models([str(self.folder)])) if is_model else [], parts[3:]
        for place in (root.joinpath(*parts) for root in roots):
            for file, package in ((place / "__init__.py", name), (Path(f"{place}.py"), name.rpartition(".")[0])):
                if file.is_file() and not file.samefile(self.sources[0].path):
                    try:
                        self.sources.append(Source(file, package))
                    except (OSError, ValueError) as error:
                        self.unreadable.append(str(error))
                        return Guess.FOREIGN
                    return Module(name, self.sources[-1])
            if place.is_dir() or Path(f"{place}.py").is_file():
                return Module(name)
        self.elsewhere.update([] if "." in name else [name])
        return None if name.partition(".")[0] == "caffe2" else Guess.FOREIGN

    def _import(self, source: Source, node: ast.alias, statement: ast.AST) -> object:
        name = node.name
        if isinstance(statement, ast.ImportFrom):
            above = source.package.rsplit(".", statement.level - 1)[0] if statement.level else ""
            name = ".".join(filter(None, (above, statement.module)))
        parts = name.split(".")
        modules = [self._module(".".join(parts[: count + 1])) if name else Module("") for count in range(len(parts))]
        if modules[-1] is None:
            self._lack(source, node, f"module {name}")
            return Guess.FOREIGN if node.asname or isinstance(statement, ast.ImportFrom) else modules[0]
        if isinstance(statement, ast.Import):
            return modules[-1 if node.asname else 0]
        return modules[-1] if node.name == "*" else self._member(source, node, modules[-1], node.name, name)

    def _member(self, source: Source, node: ast.AST, owner: object, name: str, label: str) -> object:
        if isinstance(owner, Module):
            if owner.source and (found := self._global(owner.source, name, set())) not in (None, Guess.FOREIGN):
                return found
            found = self._module(full := f"{owner.name}.{name}".lstrip("."))
            if found is None and not owner.source and not name.startswith("_"):
                self._lack(source, node, f"module {full}")
                return Guess.FOREIGN
            return None if found is Guess.FOREIGN else found
        if owner is None or isinstance(owner, Guess | str | ast.AST):
            return owner if owner is Guess.FOREIGN else None
        if hasattr(owner, name):
            return getattr(owner, name)
        if not isinstance(owner, core.Net | ModelHelper):
            excuses = [f"helper {name}"] if owner is brew else []
            self._lack(source, node, f"name {label}.{name}", f"attribute {name}", *excuses)
        elif name[0].isupper():
            self._lack_operator(source, node, name, "operator or method", f"attribute {name}")
        elif not name.startswith("_"):
            self._lack(source, node, f"name {type(owner).__name__}.{name}", f"attribute {name}")
        return None

    def _global(self, source: Source, name: str, seen: set[Source]) -> object:
        """A name at the top of a file, which may come from an `import *`."""
        if binders := source.bindings.get((source.tree, name)):
            return self._agreed(source, binders)
        seen.add(source)
        for module in (self.value(source, each) for each in source.bindings.get((source.tree, "*"), ())):
            if isinstance(module, Module) and module.source and module.source not in seen:
                if (found := self._global(module.source, name, seen)) is not Guess.FOREIGN:
                    return found
            elif isinstance(module, ModuleType) and hasattr(module, name):
                return getattr(module, name)
        return Guess.FOREIGN

    def _lack_operator(self, source: Source, node: ast.AST, name: str, kind: str, *excuses: str) -> None:
        if not core.IsOperator(name):
            self._lack(source, node, f"{kind} {name}", f"operator {name}", *excuses)

    def _agreed(self, source: Source, binders: list[ast.AST]) -> object:
        values = [self.value(source, each) for each in binders]
        if values and all(each is values[0] for each in values):
            return values[0]
        if Guess.FOREIGN in values or any(isinstance(each, ast.AST) for each in values):
            return Guess.FOREIGN
        return Guess.BUILDER if any(map(_is_builder, values)) else None

    def value(self, source: Source, node: ast.AST) -> object:
        """What a node stands for, or what it binds its name to. None is unknown."""
        if node not in self._values:
            self._values[node] = None  # A name may be defined by way of itself.
            self._values[node] = self._work_out(source, node, source.parents.get(node, node))
        return self._values[node]

    def _work_out(self, source: Source, node: ast.AST, parent: ast.AST) -> object:
        match node:
            case ast.alias():
                return self._import(source, node, parent)
            case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                self.defined.add(f"attribute {getattr(node, 'attr', '')}")
                assigned = parent.value if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr) else None
                return assigned and self.value(source, assigned)
            case ast.Name():
                binders = source.binders(node)
                return self._agreed(source, binders) if binders else self._global(source, node.id, set())
            case ast.Attribute():
                return self._attribute(source, node, isinstance(parent, ast.Call) and parent.func is node)
            case ast.Call():
                return self._call(source, node)
            case ast.arg():
                return self._parameter(source, node, parent)
            case ast.ClassDef():
                self.defined.update(f"method {name}" for scope, name in source.bindings if scope is node)
                bases = [self.value(source, base) for base in node.bases]
                return (
                    Guess.BUILDER if any(each is Guess.BUILDER or _is_builder_class(each) for each in bases) else node
                )
            case ast.FunctionDef():
                if any(self.value(source, each) is brew.Register for each in node.decorator_list):
                    self.defined.add(f"helper {node.name}")
            case ast.Constant(value=str(text)):
                is_used = isinstance(parent, ast.Call | ast.keyword | ast.Assign | ast.arguments)
                if is_used and text.lower() in ("leveldb", "rocksdb"):
                    self._lack(source, node, f"database type {text}")
                elif (is_used or isinstance(parent, ast.Tuple)) and re.fullmatch(r"[A-Z]\w+Fill", text):
                    self._lack_operator(source, node, text, "operator")
                return text
        return None

    def _parameter(self, source: Source, node: ast.arg, parameters: ast.AST) -> object:
        """Goes by the `self` of a model's class, and by what the file's calls pass."""
        function = source.parents[parameters]
        if not isinstance(function, ast.FunctionDef) or node not in function.args.args:
            return None
        position, owner = function.args.args.index(node), source.parents[function]
        if isinstance(owner, ast.ClassDef):
            return Guess.BUILDER if node.arg == "self" and self.value(source, owner) is Guess.BUILDER else None
        calls = (
            each
            for each in source.nodes
            if isinstance(each, ast.Call) and getattr(each.func, "id", "") == function.name
        )
        passed = self._agreed(source, [argument for call in calls for argument in call.args[position : position + 1]])
        return Guess.BUILDER if _is_builder(passed) else passed if passed is Guess.FOREIGN else None

    def _attribute(self, source: Source, node: ast.Attribute, is_called: bool) -> object:
        owner, name = self.value(source, node.value), node.attr
        if owner is not None and owner is not Guess.BUILDER and not isinstance(owner, ast.AST):
            return self._member(source, node, owner, name, ast.unparse(node.value))
        if is_called and name[0].isupper() and (owner is Guess.BUILDER or (not owner and _builds(source, node.value))):
            if name not in self._method_names:
                self._lack_operator(source, node, name, "operator or method", f"attribute {name}", f"method {name}")
            return Guess.BUILDER if core.IsOperator(name) else None
        return self._agreed(source, source.binders(node))

    def _call(self, source: Source, node: ast.Call) -> object:
        function = self.value(source, node.func)
        first = next(
            iter((*node.args, *(each.value for each in node.keywords if each.arg in ("operator_type", "name")))), None
        )
        if function is brew.Register:
            self.defined.add(f"helper {_last_name(first)}")
        elif first and function in (core.CreateOperator, core.register_operator):
            if isinstance(name := self.value(source, first), str) and function is core.CreateOperator:
                self._lack_operator(source, node, name, "operator")
            elif isinstance(name, str):
                self.defined.add(f"operator {name}")
        elif _is_builder_class(function):
            return self._builders.get(function, Guess.BUILDER)  # type: ignore[call-overload]
        elif isinstance(function, Guess | ast.ClassDef):
            return function
        elif isinstance(node.func, ast.Attribute):
            owner, name = self.value(source, node.func.value), node.func.attr
            if (_is_builder(owner) and core.IsOperator(name)) or (owner is brew and brew.has_helper(name)):
                return Guess.BUILDER
        return None


def _last_name(node: ast.AST | None) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _builds(source: Source, node: ast.AST) -> bool:
    """Whether an object of unknown type has a model's name, or the file elsewhere treats one of its name as a model."""
    name = re.escape(ast.unparse(node))
    use = rf"\bbrew\.\w+\(\s*{name}\s*,|(?<![\w.]){name}\.(param_init_net|AddGradientOperators|Proto)\b"
    return bool(_BUILDER_NAME.fullmatch(_last_name(node)) or re.search(use, source.text))


def _is_builder(value: object) -> bool:
    return value is Guess.BUILDER or isinstance(value, core.Net | ModelHelper)


def _is_builder_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, core.Net | ModelHelper)
