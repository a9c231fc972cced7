"""Text for a terminal, on which a job's own words must not act."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def safe(value: object) -> str:
    text = "-" if value is None or value == "" else str(value)
    return "".join(each if each.isprintable() else " " for each in text)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(headings), *([safe(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
