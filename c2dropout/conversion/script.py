"""The Python source of a converted net's `forward`, line by line."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Line:
    code: str
    reads: Sequence["Variable"] = ()
    members: dict[str, Any] = field(default_factory=dict)
    """The tensors and modules that it takes from `self`, by name."""
    head: str = ""
    body: Sequence["Line"] = ()
    """The first lines and the others of a function that `code` ends, and then calls."""


@dataclass(eq=False)
class Variable:
    name: str
    line: Line | None = None
    """None for a function's argument."""
    varies: bool = True
    """Whether its values depend on an input's, on a parameter's or on chance."""
    is_blank: bool = False
    """Whether nothing has been written into it."""


class Names:
    """Identifiers that resemble blobs' names. They end in a number, as nothing else in the source does."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)

    def new(self, blob: str) -> str:
        return f"{identifier(blob.rpartition('/')[2])}_{next(self._numbers)}"


def identifier(blob: str) -> str:
    word = re.sub(r"[^A-Za-z0-9]+", "_", blob).strip("_")
    return word if word[:1].isalpha() else f"blob_{word}"


def needed_by(variables: Iterable[Variable]) -> set[Line]:
    found: set[Line] = set()
    waiting = list(variables)
    while waiting:
        if (line := waiting.pop().line) is not None and line not in found:
            found.add(line)
            waiting += line.reads
    return found


def _with_bodies(lines: Iterable[Line], needed: set[Line]) -> Iterator[Line]:
    for line in filter(needed.__contains__, lines):
        yield from (line, *_with_bodies(line.body, needed))


def members_of(lines: Iterable[Line], needed: set[Line]) -> dict[str, Any]:
    return {name: member for line in _with_bodies(lines, needed) for name, member in line.members.items()}


def source_of(lines: Sequence[Line], needed: set[Line], kept: Sequence[Variable]) -> Iterator[str]:
    """The needed lines. Each variable that is not `kept` lets go of its tensor after its last use."""
    own = set(lines)
    last_uses = {
        variable: line
        for line in lines
        for inner in _with_bodies([line], needed)
        for variable in inner.reads
        if variable.line in own and not variable.line.members and variable not in kept
    }
    ended: dict[Line, list[str]] = {}
    for variable, line in last_uses.items():
        ended.setdefault(line, []).append(variable.name)
    for line in filter(needed.__contains__, lines):
        yield from line.head.splitlines()
        yield from (f"    {text}" for text in source_of(line.body, needed, line.reads))
        yield from line.code.splitlines()
        if line in ended:
            yield " = ".join([*ended[line], "None"])
