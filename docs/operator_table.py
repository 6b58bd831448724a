"""Writes the pages in operators/ from the registry: `python docs/operator_table.py`. A test checks them."""

import collections
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from c2dropout.core import registry
from c2dropout.core.schema import Count, Schema

_TITLES = {
    "dropout": "Dropout operators",
    "nn": "Layer and loss operators",
    "math": "Arithmetic operators",
    "tensor": "Tensor operators",
    "optim": "Optimizer operators",
    "recurrent": "Recurrent and control operators",
    "io": "Input and output operators",
}
_SHARED_PAGES = {"control": "recurrent", "collectives": "io"}
_HEAD = """
`docs/operator_table.py` writes this page from the registry. [Operators](../operators.md) explains its columns.

| Operator | Inputs | Outputs | Engines | Gradient |
| --- | --- | --- | --- | --- |
"""
_ARGUMENTS = """
## Arguments

| Operators | Argument | Meaning |
| --- | --- | --- |
"""


def _count(count: Count) -> str:
    least, most = (count, count) if isinstance(count, int) else count
    if most is None:
        return f"{least} or more"
    return str(least) if least == most else f"{least} to {most}"


def _meanings(name: str) -> tuple[tuple[str, str], ...]:
    """Each argument with its meaning. Raises if one has none."""
    arguments = registry.entry(name).schema.arguments
    meanings = arguments if isinstance(arguments, Mapping) else dict.fromkeys(arguments, "")
    if missing := [argument for argument, meaning in meanings.items() if not meaning]:
        raise ValueError(f"{name} must say what {', '.join(missing)} means: give `arguments` as a mapping")
    return tuple(meanings.items())


def _row(name: str) -> str:
    entry = registry.entry(name)
    kinds = {engine: [kind for kind, other in entry.engines if other == engine] for _, engine in entry.engines}
    engines = ", ".join(engine if len(found) > 1 else f"{engine} ({found[0]})" for engine, found in kinds.items())
    schema, rule = entry.schema, entry.gradient
    gradient = "no" if rule is None else "stops" if rule is registry.pass_nothing_back else "yes"
    return f"| {name} | {_count(schema.inputs)} | {_count(schema.outputs)} | {engines} | {gradient} |\n"


def _argument_rows(family: list[str]) -> str:
    """Only the first row names the operators."""
    by_meaning = collections.defaultdict(list)
    for argument, meaning in _meanings(family[0]):
        by_meaning[meaning].append(f"`{argument}`")
    return "".join(
        f"| {'' if position else ', '.join(family)} | {', '.join(arguments)} | {meaning} |\n"
        for position, (meaning, arguments) in enumerate(by_meaning.items())
    )


def listed() -> list[str]:
    forward = [name for name in registry.operator_types() if not name.endswith(("Gradient", "Grad"))]
    return sorted([*forward, "StopGradient", "ZeroGradient"])


def page(title: str, names: Sequence[str]) -> str:
    families = collections.defaultdict(list)
    for name in names:
        families[_meanings(name)].append(name)
    rows, arguments = "".join(map(_row, names)), "".join(map(_argument_rows, families.values()))
    return f"# {title}\n{_HEAD}{rows}{_ARGUMENTS}{arguments}"


def pages() -> dict[str, str]:
    """By file name. An operator's page is that of the package that registers it, so none may be loaded yet."""
    subjects = {}

    def noting(name: str, *others: Any) -> Schema:
        importing = next(each.frame for each in inspect.stack(0) if each.function == "<module>")
        package = importing.f_globals["__name__"].split(".")[2]
        subjects[name] = _SHARED_PAGES.get(package, package)
        return Schema(name, *others)

    with mock.patch.object(registry, "Schema", noting):
        names = listed()
    groups = collections.defaultdict(list)
    for name in names:
        groups[subjects[name]].append(name)
    return {f"{subject}.md": page(_TITLES[subject], members) for subject, members in groups.items()}


if __name__ == "__main__":
    for file, text in pages().items():
        (Path(__file__).with_name("operators") / file).write_text(text)
