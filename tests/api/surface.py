"""Lists everything that programs may rely on. `python -m tests.api.surface` writes the list to surface.txt.

Annotations, and members that come from other packages, are left out: they vary with the version of Python and torch.
"""

import argparse
import ast
import enum
import functools
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import torch

import c2dropout
from c2dropout import cli, compat
from c2dropout.core import registry

RECORD = Path(__file__).with_name("surface.txt")
PACKAGE = Path(c2dropout.__file__).parent

_OWN_MODULES = ("", ".compat", ".files.handles", ".functional", ".nn", ".proto", ".testing")
MODULES = sorted({*(f"c2dropout{name}" for name in _OWN_MODULES), *compat._ALIASES.values()})
_STAND_INS = ("c2dropout.functional", "c2dropout.nn")
_SHOWN_AS = {"c2dropout.files.handles": "c2dropout.core.C"}

# Programs are handed these, and never name or make them.
_HANDED_OUT = {
    "c2dropout.accelerate()": "c2dropout.acceleration:Acceleration",
    "c2dropout.compat.memonger.compute_statistics()": "c2dropout.compat.memonger:Statistics",
    "c2dropout.compat.memonger.optimize_interference()": "c2dropout.compat.memonger:Optimization",
    "c2dropout.core.C.create_db()": "c2dropout.files.handles:DB",
    "c2dropout.core.C.create_db().new_cursor()": "c2dropout.files.handles:Cursor",
    "c2dropout.core.C.create_db().new_transaction()": "c2dropout.files.handles:Transaction",
    "c2dropout.core.Net.Python.inputs[]": "c2dropout.operators.io.python:HostTensor",
    "c2dropout.optimizer.Optimizer.get_auxiliary_parameters()": "c2dropout.optimizer.base:AuxOptimizerParams",
    "c2dropout.workspace.engines_used()[]": "c2dropout.workspace.nets:EngineUse",
}
# Programs name these in annotations, and never make them.
_NOT_MADE = ("Arguments", "Gradient", "Operator", "Output")
# The rest of these two classes serves the executor and the built-in operators. docs/extending.md has these members.
PROMISED_MEMBERS = {
    "Gradient": (
        *("args", "emit", "forward", "input_grad", "input_value", "inputs", "output_flows", "output_grad", "outputs"),
        *("pass_on", "wants"),
    ),
    "Operator": ("args", "definition", "device", "input_count", "label", "outputs", "random_seed"),
}
# What subclasses from Caffe2's time define or call, in spite of the underscore.
_PROTECTED = ("_apply", "_prepare_output", "_prepare_output_sequence", "_rectify_apply_inputs", "_run", "__call__")
# What modules define for torch to use.
_FOR_TORCH = {"extra_repr", "register_forward_pre_hook", "RENAMED"}
# These exist only while a RecurrentNetwork runs. Any other operator may be in a saved net.
_NEVER_SAVED = ("_Layer", "_LayerGradient", "_OnesForStates")


def exports():
    """Each name in a public module's `__all__`, with its value. Those that are only passed on are torch's to keep."""
    for name in MODULES:
        module = importlib.import_module(name)
        for export in sorted(module.__all__):
            if name in _STAND_INS and getattr(getattr(module, export), "__module__", None) != name:
                continue
            yield f"{_SHOWN_AS.get(name, name)}.{export}", getattr(module, export)


def handed_out():
    return {name: pkgutil.resolve_name(home) for name, home in _HANDED_OUT.items()}


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "c2dropout"


def _is_our_function(value):
    return inspect.isfunction(value) and _is_ours(value)


def _is_message(value):
    return inspect.isclass(value) and hasattr(value, "DESCRIPTOR")


def is_plain_class(value):
    return inspect.isclass(value) and _is_ours(value) and not _is_message(value) and not issubclass(value, enum.Enum)


def _parameter(parameter):
    default = parameter.default
    shown = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "") + parameter.name
    if default is parameter.empty:
        return shown
    if callable(default):  # Its repr may hold an address.
        return f"{shown}={getattr(default, '__name__', '...')}"
    return f"{shown}={default.name if isinstance(default, enum.Enum) else repr(default)}"


def _signature(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    shown, kinds = list(map(_parameter, parameters)), [each.kind for each in parameters]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        shown.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    return f"({', '.join(shown)})"


def _attributes(kind):
    """Those that the class's own methods assign to `self`."""
    methods = [each for each in vars(kind).values() if _is_our_function(each)]
    trees = [ast.parse(textwrap.dedent(inspect.getsource(method))) for method in methods]
    return {
        node.attr
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }


@functools.cache
def _exported_classes():
    return {value for _, value in exports() if is_plain_class(value)}


def _listed_bases(kind):
    """The nearest classes above this one that a program can name."""
    for base in kind.__bases__:
        if base in _exported_classes() or not _is_ours(base):
            yield base
        else:
            yield from _listed_bases(base)


def members(kind):
    """What a class adds to its listed bases, by name. An attribute's value is None."""
    if issubclass(kind, tuple):
        return dict.fromkeys(kind._fields)
    bases = list(_listed_bases(kind))
    owners = [each for each in kind.__mro__ if not any(issubclass(base, each) for base in bases)]
    found = {}
    for owner in reversed(owners):
        found.update(dict.fromkeys(_attributes(owner)))
        found.update({name: getattr(owner, name) for name in vars(owner) if not name.startswith("_")})
        found.update({name: vars(owner)[name] for name in _PROTECTED if name in vars(owner)})
    inherited = {name for base in kind.__mro__[1:] if base in _exported_classes() for name in members(base)}
    names = sorted((found.keys() - inherited - _FOR_TORCH) & set(PROMISED_MEMBERS.get(kind.__name__, found)))
    return {name: found[name] for name in names if not name.startswith("_") or callable(found[name])}


def _member_lines(name, kind):
    for member, value in members(kind).items():
        yield f"{name}.{member}{_signature(value) if callable(value) else ''}"


def _lines_for(name, value):
    if _is_message(value):
        yield f"{name}: {', '.join(f'{field.name} = {field.number}' for field in value.DESCRIPTOR.fields)}"
    elif is_plain_class(value):
        is_made = _is_our_function(value.__init__) and value.__name__ not in _NOT_MADE
        bases = [base.__name__ for base in _listed_bases(value) if base is not object]
        yield f"{name}{_signature(value.__init__) if is_made else ''}{f': {bases[-1]}' if bases else ''}"
        yield from _member_lines(name, value)
    elif isinstance(value, enum.EnumMeta):
        yield f"{name}: {', '.join(f'{key} = {each.value}' for key, each in value.__members__.items())}"
    elif inspect.isfunction(value) or isinstance(value, functools.partial):
        yield name + _signature(value)
    else:
        yield f"{name} = {value!r}" if type(value) in (int, str) else name


def _python():
    for name, value in exports():
        yield from _lines_for(name, value)
    for name, kind in handed_out().items():
        yield from _member_lines(name, kind)


def _aliases():
    return (f"{alias} = {home}" for alias, home in sorted(compat._ALIASES.items()))


def _count(count):
    return str(count) if isinstance(count, int) else f"{count[0]}..{'' if count[1] is None else count[1]}"


def _operators():
    for name, entry in sorted(registry._loaded().items()):
        if name not in _NEVER_SAVED:
            schema, engines = entry.schema, sorted({engine for _, engine in entry.engines})
            counts = f"{_count(schema.inputs)} -> {_count(schema.outputs)}"
            yield f"{name}({', '.join(sorted(set(schema.arguments)))}): {counts}, on {', '.join(engines)}"


def _torch_operators():
    importlib.import_module("c2dropout.functional")
    schemas = map(str, torch._C._jit_get_all_schemas())
    return sorted(schema for schema in schemas if schema.startswith("c2dropout::"))


def _commands(parser):
    words, subcommands = [], {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            subcommands = action.choices
        else:
            words.append(f"[{'|'.join(action.option_strings)}]" if action.option_strings else action.dest.upper())
    yield " ".join(words)
    for name, subparser in sorted(subcommands.items()):
        yield from (f"{name} {line}" for line in _commands(subparser))


def environment_variables():
    """Those of our own that the source names in a string."""
    folders = [PACKAGE, *((PACKAGE / name).resolve() for name in ("helpers", "operators"))]
    sources = [path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".cc", ".h")]
    uses = (re.findall(r'(?:environ\.get\(|environ\[|getenv\()"(C2DROPOUT_\w+)"', path.read_text()) for path in sources)
    return sorted({name for names in uses for name in names})


def surface():
    sections = {
        "Python": _python(),
        "The caffe2 alias": _aliases(),
        "Operators: arguments, inputs, outputs and engines": _operators(),
        "Torch's operators": _torch_operators(),
        "Commands": (f"c2dropout {line}" for line in _commands(cli.make_parser())),
        "Environment variables": environment_variables(),
    }
    return "\n".join(f"# {title}\n" + "".join(f"{line}\n" for line in lines) for title, lines in sections.items())


if __name__ == "__main__":
    RECORD.write_text(surface())
