"""Writes operators.md from the registry: `python docs/operator_table.py`. A test checks that the page is current."""

from pathlib import Path

from c2dropout.core import registry
from c2dropout.core.schema import Count

PAGE = Path(__file__).with_name("operators.md")
_HEAD = """# Operators

`docs/operator_table.py` writes this page from the registry. Each operator runs on the CPU and on CUDA, unless its
engines say otherwise. Gradient operators are left out; "Gradient" says what `AddGradientOperators` does on reaching
the operator: it goes through (yes), passes nothing back (stops), or raises (no).

| Operator | Inputs | Outputs | Arguments | Engines | Gradient |
| --- | --- | --- | --- | --- | --- |
"""


def _count(count: Count) -> str:
    if isinstance(count, int):
        return str(count)
    return f"{count[0]} or more" if count[1] is None else f"{count[0]} to {count[1]}"


def _row(name: str) -> str:
    entry = registry.entry(name)
    kinds = {engine: [kind for kind, other in entry.engines if other == engine] for _, engine in entry.engines}
    engines = ", ".join(engine if len(found) > 1 else f"{engine} ({found[0]})" for engine, found in kinds.items())
    schema, rule = entry.schema, entry.gradient
    gradient = "no" if rule is None else "stops" if rule is registry.pass_nothing_back else "yes"
    cells = name, _count(schema.inputs), _count(schema.outputs), ", ".join(sorted(schema.arguments)), engines, gradient
    return f"| {' | '.join(cells)} |\n"


def page() -> str:
    forward = [name for name in registry.operator_types() if not name.endswith(("Gradient", "Grad"))]
    return _HEAD + "".join(map(_row, sorted([*forward, "StopGradient", "ZeroGradient"])))


if __name__ == "__main__":
    PAGE.write_text(page())
