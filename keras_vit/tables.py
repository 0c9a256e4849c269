"""Rows as aligned text, and names made safe to show."""

from __future__ import annotations

import re
from collections.abc import Sequence

# Control characters, line separators, what reorders text, a file name's stray bytes, and what XML forbids.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escaped(text: object) -> str:
    """`text` on one line, with what a terminal would obey written as Python writes it."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def as_table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[escaped(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
