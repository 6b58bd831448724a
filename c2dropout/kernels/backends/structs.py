"""Reads the layouts of jobs from the headers that declare them, so that no other file repeats one."""

import functools
import re
import struct
from pathlib import Path

from c2dropout.kernels.plans import Struct

_FORMATS = {
    **dict.fromkeys(("u64", "uint64_t", "pointer"), "Q"),
    **dict.fromkeys(("i64", "int64_t"), "q"),
    **dict.fromkeys(("int", "DType"), "i"),
    **{"u32": "I", "bool": "?", "float": "f", "double": "d"},
}
# A struct's template parameters, its name, and the declarations that it starts with.
_STRUCT = re.compile(r"(?:template <([^>]*)>\s*)?struct (\w+) \{((?:[^;(){}]+;)+)")
_DECLARATION = re.compile(r"(?:const )?(\w+(?:<.*>)?)(\*?) (.+)")


@functools.cache
def headers(folder: str) -> dict[str, str]:
    """The text of a back end's headers and of the shared ones, by the bare names that NVRTC includes them by."""
    here = Path(__file__).parent
    files = [*here.glob("*.h"), *(here / folder).glob("*.h"), *(here / folder).rglob("*.cuh")]
    return dict(sorted((file.name, file.read_text("utf-8")) for file in files))


@functools.cache
def _code(folder: str) -> str:
    return re.sub(r"//.*", "", "\n".join(headers(folder).values()))


@functools.cache
def constant(folder: str, name: str) -> int:
    """A number, or the name of a constexpr that is one."""
    return int(name if name.isdigit() else re.findall(rf"constexpr \w+ {name} = (\d+);", _code(folder))[0])


@functools.cache
def layout_of(folder: str, kind: str, macros: tuple[tuple[str, str], ...] = ()) -> Struct:
    """`kind` is a struct's name, with any template arguments. `macros` are the names that are defined, with values."""
    name, _, arguments = kind.removesuffix(">").partition("<")
    parameters, body = next((found[0], found[2]) for found in _STRUCT.findall(_code(folder)) if found[1] == name)
    values = dict(macros) | dict(zip(re.findall(r"(\w+)(?:,|$)", parameters), arguments.split(", "), strict=False))
    body = re.sub(r"#ifdef (\w+)(.*?)#endif", lambda found: found[2] * (found[1] in values), body, flags=re.DOTALL)
    body = re.sub(r"\w+", lambda word: values.get(word[0], word[0]), body)

    size, alignment, draw_at = 0, 1, 0 if name == "Draw" else None
    fields: dict[str, tuple[int, struct.Struct | Struct]] = {}
    for element, star, names in (_DECLARATION.findall(each.strip())[0] for each in body.split(";")[:-1]):
        code = _FORMATS.get("pointer" if star else element)
        part = struct.Struct(f"={code}") if code else layout_of(folder, element, macros)
        step = part.alignment if isinstance(part, Struct) else part.size
        for field, count in re.findall(r"(\w+)(?:\[(\w+)\])?", names):
            offset = size + -size % step
            fields[field] = offset, part
            size, alignment = offset + part.size * constant(folder, count or "1"), max(alignment, step)
            if isinstance(part, Struct) and part.draw_at is not None:
                draw_at = offset + part.draw_at
    return Struct(size + -size % alignment, alignment, fields, draw_at)
