"""Finds the names of torch that a piece of source uses, and that torch does not promise to keep."""

import ast
import importlib
import re

import torch
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DeviceMesh, DTensor, Placement

_CLASSES = (torch.Tensor, torch.Generator, torch.UntypedStorage, torch.cuda.CUDAGraph, ProcessGroup)
_CLASSES += (DeviceMesh, DTensor, Placement, type(torch.library.get_kernel("aten::dropout", "CPU")))
_OF_THE_STANDARD_LIBRARY = {
    "_getframe",
    "_asdict",
    "_current_frames",
    "_exit",
    "_field_defaults",
    "_fields",
    "_make",
    "_replace",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(source):
    """The names that it gives to things of its own."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            found.add(node.attr)
    return found


def paths_in(source):
    """Each dotted name that starts at torch, through whatever alias an import gave it."""
    nodes, aliases = list(ast.walk(ast.parse(source))), {}
    paths = set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for each in node.names:
                path = f"{node.module}.{each.name}" if isinstance(node, ast.ImportFrom) else each.name
                paths.add(path.removesuffix(".*"))
                if each.asname or "." not in each.name:
                    aliases[each.asname or each.name] = path
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and node not in inner and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
            first, rest = text.split(".", 1)
            paths.add(f"{aliases.get(first, first)}.{rest}")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and re.fullmatch(r"[\w.]+", node.value):
            paths.add(node.value)
    return {path for path in paths if re.match(r"torch\.\w", path)}


def attributes_in(source):
    """Of any object, whether reached with a dot or by name."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            found.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            found.update(each.value for each in node.args[1:2] if isinstance(each, ast.Constant))
    return found


def attributes_in_binding(source):
    """C++ reaches Python's objects through strings."""
    code = re.sub(r"//.*|#include.*", "", source)
    words = re.findall(r'"([\w.]+)"', code) + re.findall(r"(?:C2D_NAME\(|C2D_(?:GET|CALL)\([^;]*?, )(\w+)\)", code)
    return {part for word in words for part in word.split(".")}


def private_attributes(names, own):
    """Those that start with an underscore, and that the package does not define."""
    return {name for name in names if is_private(name)} - own - _OF_THE_STANDARD_LIBRARY


def private_paths(paths):
    """Those through an underscore, and all operators but ours."""
    return {
        path
        for path in paths
        if any(map(is_private, path.split("."))) or (path.startswith("torch.ops") and "ops.c2dropout" not in path)
    }


def _has_no_words(thing):
    """A signature that a binding generator wrote says nothing either."""
    return not re.sub(r"^\w+\(self.*", "", thing.__doc__ or "").strip()


def undocumented_paths(paths):
    """Functions and collections with no docstring."""
    found = set()
    for path in paths - private_paths(paths):
        thing, reached = torch, "torch"
        for part in path.split(".")[1:]:
            reached += f".{part}"
            thing = getattr(thing, part) if hasattr(thing, part) else importlib.import_module(reached)
            if part == "ops" or not isinstance(thing, type(torch)):
                break
        if isinstance(thing, tuple) or (callable(thing) and not isinstance(thing, type) and _has_no_words(thing)):
            found.add(reached)
    return found


def undocumented_attributes(names):
    """Those that a class of torch has, and that none gives a docstring."""
    owners = {name: [getattr(kind, name) for kind in _CLASSES if hasattr(kind, name)] for name in names}
    return {
        name for name, found in owners.items() if found and not name.startswith("_") and all(map(_has_no_words, found))
    }
