"""A Python file's syntax tree, and where each of its names is bound."""

import ast
import re
import warnings
from collections import defaultdict
from pathlib import Path

_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_PYTHON_2 = re.compile(r"""\b(print|exec)\s+[^\s(=]|\b(except|raise) [\w.() ,]+,|`|<>|\bur['"]|\b\d+L\b|\b0\d+\b""")
_CATCHES_ABSENCE = re.compile(r"\b(ImportError|ModuleNotFoundError|AttributeError)\b")


def _parse(path: Path) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        is_old = isinstance(error, TabError) or _PYTHON_2.search(error.text or "")
        hint = ". This looks like Python 2: convert it to Python 3 first, as with 2to3" if is_old else ""
        raise ValueError(f"{path}:{error.lineno or 1}: {error.msg}{hint}") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"{path}: it cannot be read as Python: {error}") from error


class Source:
    def __init__(self, path: Path, package: str) -> None:
        self.path, self.package, self.tree = path, package, _parse(path)
        self.nodes, self.text = list(ast.walk(self.tree)), path.read_text("utf-8", "replace")
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self.bindings: dict[tuple[ast.AST, str], list[ast.AST]] = defaultdict(list)
        """By scope and name. Those of attributes, such as `self.net`, count for the whole file."""
        for node in self.nodes:
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                self.bindings[self.tree, ast.unparse(node)].append(node)
            elif name := _name_bound_by(node):
                self.bindings[self.around(node, _SCOPES)[0], name].append(node)

    def around(self, node: ast.AST, kinds: tuple[type, ...]) -> list[ast.AST]:
        """The nodes of these kinds that `node` is within, the nearest first."""
        found = []
        while node in self.parents:
            if isinstance(node := self.parents[node], kinds):
                found.append(node)
        return found

    def binders(self, use: ast.Name | ast.Attribute) -> list[ast.AST]:
        """The nodes that may have given this name its value."""
        name = ast.unparse(use)
        for depth, scope in enumerate(self.around(use, _SCOPES)):
            if (found := self.bindings.get((scope, name))) and not (depth and isinstance(scope, ast.ClassDef)):
                beside = set(ast.walk(self.around(use, (ast.stmt,))[0]))
                earlier = [each for each in found if _line(each) <= use.lineno and each not in beside]
                return found if depth else earlier or found
        return []

    def is_guarded(self, node: ast.AST, name: str) -> bool:
        """Whether the script is prepared for `name`, which `node` uses, to be absent."""
        asks = re.compile(rf"\b(hasattr|IsOperator|IsOperatorWithEngine|has_helper)\(.*'{re.escape(name)}'")
        for outer in self.around(node, (ast.Try, ast.If, ast.IfExp)):
            if isinstance(outer, ast.Try):
                caught = (ast.unparse(each.type) if each.type else "Exception" for each in outer.handlers)
                is_import = isinstance(node, ast.alias)
                if _line(node) < min(map(_line, outer.handlers), default=0) and any(
                    _CATCHES_ABSENCE.search(each) or (is_import and "Exception" in each) for each in caught
                ):
                    return True
            elif isinstance(outer, ast.If | ast.IfExp) and asks.search(ast.unparse(outer.test)):
                return True
        return False


def _line(node: ast.AST) -> int:
    return getattr(node, "lineno", 0)


def _name_bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
        case (
            ast.Name(id=name, ctx=ast.Store())
            | ast.arg(arg=name)
            | ast.FunctionDef(name=name)
            | ast.ClassDef(name=name)
        ):
            return name
    return None
