"""Writes operators.md from the registry: `python docs/operator_table.py`. A test checks that the page is current."""

import collections
from collections.abc import Mapping
from pathlib import Path

from c2dropout.core import registry
from c2dropout.core.schema import Count

PAGE = Path(__file__).with_name("operators.md")
_HEAD = """# Operators

`docs/operator_table.py` writes this page from the registry. Each operator runs on the CPU and on CUDA, unless its
engines say otherwise. Gradient operators are left out; "Gradient" says what `AddGradientOperators` does on reaching
the operator: it goes through (yes), passes nothing back (stops), or raises (no).

| Operator | Inputs | Outputs | Engines | Gradient |
| --- | --- | --- | --- | --- |
"""
_ARGUMENTS = """
## Arguments

Operators with the same arguments share a table, and the rest take none. Defaults are in parentheses. A flag is 0
or 1, and is off unless it shows another default.
"""


def _count(count: Count) -> str:
    if isinstance(count, int):
        return str(count)
    return f"{count[0]} or more" if count[1] is None else f"{count[0]} to {count[1]}"


def _meanings(name: str) -> tuple[tuple[str, str], ...]:
    """Each argument with its meaning. Raises if one has none."""
    arguments = registry.entry(name).schema.arguments
    meanings = arguments if isinstance(arguments, Mapping) else dict.fromkeys(arguments, "")
    if missing := [argument for argument, meaning in meanings.items() if not meaning]:
        raise ValueError(f"{name} must say what {', '.join(missing)} means: give `arguments` as a mapping")
    return tuple(meanings.items())


def _row(name: str, family: list[str]) -> str:
    entry = registry.entry(name)
    kinds = {engine: [kind for kind, other in entry.engines if other == engine] for _, engine in entry.engines}
    engines = ", ".join(engine if len(found) > 1 else f"{engine} ({found[0]})" for engine, found in kinds.items())
    schema, rule = entry.schema, entry.gradient
    gradient = "no" if rule is None else "stops" if rule is registry.pass_nothing_back else "yes"
    title = f"[{name}](#{'-'.join(family).lower()})" if schema.arguments else name
    return f"| {title} | {_count(schema.inputs)} | {_count(schema.outputs)} | {engines} | {gradient} |\n"


def _section(family: list[str]) -> str:
    by_meaning = collections.defaultdict(list)
    for argument, meaning in _meanings(family[0]):
        by_meaning[meaning].append(f"`{argument}`")
    rows = "".join(f"| {', '.join(arguments)} | {meaning} |\n" for meaning, arguments in by_meaning.items())
    return f"\n### {', '.join(family)}\n\n| Argument | Meaning |\n| --- | --- |\n{rows}"


def page() -> str:
    forward = [name for name in registry.operator_types() if not name.endswith(("Gradient", "Grad"))]
    names = sorted([*forward, "StopGradient", "ZeroGradient"])
    families = collections.defaultdict(list)
    for name in names:
        families[_meanings(name)].append(name)
    rows = "".join(_row(name, families[_meanings(name)]) for name in names)
    return _HEAD + rows + _ARGUMENTS + "".join(_section(family) for meanings, family in families.items() if meanings)


if __name__ == "__main__":
    PAGE.write_text(page())
