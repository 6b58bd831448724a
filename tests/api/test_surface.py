"""The public names are those on record, and each says what it does."""

import difflib
import functools
import inspect

from tests.api import surface
from tests.support import ROOT, run_python

# Torch and unittest say what these do.
CONVENTIONAL = ("forward", "reset_parameters", "setUp", "tearDown")


def test_the_surface_is_the_one_on_record():
    # In a process of its own, since other tests register operators and helpers.
    now = run_python("-c", "from tests.api import surface; print(surface.surface(), end='')", cwd=ROOT).stdout
    lines = difflib.unified_diff(surface.RECORD.read_text().splitlines(), now.splitlines(), lineterm="", n=0)
    changes = [line for line in list(lines)[2:] if not line.startswith("@@")]
    assert not changes, (
        "The public surface has changed. A line with - is a promise in docs/api.md, and one with + will become one.\n"
        "Give any upgrade step in CHANGELOG.md, and record the change: python -m tests.api.surface\n"
        + "\n".join(changes)
    )


def has_own_docstring(value):
    if isinstance(value, functools.partial):
        return "__doc__" in vars(value)
    # A NamedTuple is given a docstring that only repeats its fields.
    return bool(value.__doc__) and not value.__doc__.startswith(f"{value.__name__}(")


def test_each_function_and_class_has_a_docstring():
    described = {
        name: value
        for name, value in surface.exports()
        if surface.is_plain_class(value) or inspect.isfunction(value) or isinstance(value, functools.partial)
    }
    classes = {name: value for name, value in described.items() if inspect.isclass(value)} | surface.handed_out()
    for name, kind in classes.items():
        methods = {member: value for member, value in surface.members(kind).items() if member not in CONVENTIONAL}
        described |= {f"{name}.{member}": value for member, value in methods.items() if inspect.isfunction(value)}
    assert [name for name, value in described.items() if not has_own_docstring(value)] == []


def test_each_environment_variable_is_documented():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in surface.environment_variables() if f"| `{name}` |" not in page] == []


def test_each_promised_member_is_documented():
    page = (ROOT / "docs" / "extending.md").read_text()
    holders = {"Gradient": "g", "Operator": "op"}
    names = [f"{holders[kind]}.{member}" for kind, members in surface.PROMISED_MEMBERS.items() for member in members]
    assert [name for name in names if f"`{name}" not in page] == []
