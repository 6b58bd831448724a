"""Writes results into the docs."""

from collections.abc import Iterable, Sequence
from pathlib import Path


def table(rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def publish(section: str, text: str, page: Path) -> None:
    """Replaces what stands between the page's two markers for this section, or adds the section at the end."""
    opening, closing = f"<!-- {section} -->", f"<!-- end of {section} -->"
    before, found, rest = (page.read_text() if page.exists() else "").partition(opening)
    body = f"{opening}\n{text}\n{closing}"
    page.write_text(before + body + rest.partition(closing)[2] if found else f"{before}\n{body}\n")
