"""Rows as aligned text or CSV, and names made safe to show."""

from __future__ import annotations

import csv
import io
import re
import shlex
import sys
from collections.abc import Iterable, Sequence

# Control characters, line separators, what reorders text, a file name's stray bytes, and what XML forbids.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escaped(text: object) -> str:
    """`text` on one line, with what a terminal would obey written as Python writes it."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def percent(share: float, digits: int = 1) -> str:
    """Only all is 100% and only none is 0%: a share that would be rounded to those is >99.9% or <0.1%."""
    step = 10.0 ** -(digits + 2)
    if 0 < share < 1 and not step / 2 < share < 1 - step / 2:
        return f"<{step:.{digits}%}" if share < 0.5 else f">{1 - step:.{digits}%}"
    return f"{share:.{digits}%}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * int(number != 1)}"


def as_number(value: float, digits: int = 7) -> str:
    """To that many significant digits, and with an exponent only if it is huge or tiny."""
    text = f"{value:.{digits}g}"
    return f"{float(text):.0f}" if 1 <= abs(value) < 1e12 and "e" in text else text


def as_table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[escaped(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """Text is quoted, because a spreadsheet may also split at a semicolon or a tab inside a name."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue()


def csv_file(rows: Iterable[Sequence[object]]) -> bytes:
    """Excel reads UTF-8 only after a byte order mark, which trips other programs, so ASCII gets none."""
    text = as_csv(rows)
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")


def name_cell(name: object, prefix: str = "'") -> str:
    """A name that is safe in a spreadsheet and in a terminal."""
    return no_formula(escaped(name), prefix)


def no_formula(text: str, prefix: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, unless it gets `prefix`."""
    return prefix + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def path_cell(path: object) -> str:
    """`name_cell` for a path, which stays the same path."""
    return name_cell(path, "./")


def shell_word(text: str) -> str:
    """`text` as one argument in this system's shells. On Windows, what no quotes make harmless becomes ?."""
    if sys.platform != "win32":
        return shlex.quote(text)
    if re.fullmatch(r"[\w./:=+-]+", text):
        return text
    # cmd knows only double quotes, and in those PowerShell would still run $(...).
    harmless = re.sub(r"[`\u201c-\u201e]|\$(?=[\w({?^$])", "?", text)
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", harmless).replace('"', '""') + '"'
