"""The columns of numbers in a table, for regression."""

from __future__ import annotations

import re

import numpy as np

from keras_vit._utils.options import option
from keras_vit.data.labels import LARGEST_VALUE
from keras_vit.data.readers.table import LABEL, LABELS, MISSING, Table

# By the decimal mark. The other mark, a space or an apostrophe may divide thousands.
_NUMBER = {
    mark: re.compile(
        rf"[+\u2212-]?(?=[{mark}]?[0-9])([0-9]*|[1-9][0-9]{{0,2}}([{other}\s'\u2019][0-9]{{3}})+)"
        rf"([{mark}][0-9]*)?([eE][+-]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}
_TWO_READINGS = re.compile(r"[+\u2212-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_FRACTION = re.compile(r".*[.,][0-9]*[1-9].*|.*[eE]-.*")
# Also with a currency or a unit.
_AMOUNT = re.compile(r"(\W{0,3}|[A-Z]{3} )[0-9][0-9.,\s'\u2019]*([eE][+-]?[0-9]+|\D{0,8})")
_NUMBERING = re.compile(r"(?i)(.*[ _.-])?(id|no\.?|nr\.?|index|idx)|unnamed: \d+")


def _is_number(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in _NUMBER.values())


def _filled(table: Table, columns: list[int]) -> dict[str, tuple[int, int]]:
    """Each text in these columns, with the row and the column in which it first stands."""
    found: dict[str, tuple[int, int]] = {}
    for column in columns:
        for row, text in enumerate(table.cells(column)):
            if text not in MISSING:
                found.setdefault(text, (row, column))
    return found


def refuse_fractions(table: Table, columns: list[int]) -> None:
    """Each would become a class of its own."""
    if all(map(_is_number, texts := _filled(table, columns))):
        for text in filter(_FRACTION.fullmatch, texts):
            raise ValueError(
                f"{table.where(texts[text][0])} has {text[:40]!r}, and fractions are no classes; pass "
                f"{option('regression', True)} to predict numbers, or {option('class_names')}=... if they "
                f"name classes, or {option('separator', ',')} if a comma divides two."
            )


def value_columns(table: Table) -> tuple[list[int], tuple[str, ...]]:
    """The columns to predict, and their names."""
    names, aside = tuple(table.options.class_names or ()), table.aside() + table.titled(_NUMBERING)
    columns = table.named
    if names and table.header and (not columns or sorted(map(table.title, columns)) == sorted(names)):
        if absent := [x for x in names if x.casefold() not in map(str.casefold, table.header)]:
            raise ValueError(
                f"{table.name} has no column {absent[0]!r}; pass {option('label_columns')}=... for the "
                f"columns that hold {', '.join(map(repr, names))}, in that order."
            )
        columns = [table.position("label_columns", name) for name in names]
    if not columns:
        # With a stray word or with units it is still such a column, so that the error can name the line.
        texts = {c: _filled(table, [c]) for c in table.others if c not in aside}
        amounts = {c: sum(bool(_AMOUNT.fullmatch(x)) for x in each) for c, each in texts.items()}
        columns = [c for c, each in texts.items() if 2 * amounts[c] >= len(each) > 0]
        columns = [c for c in table.titled(LABEL, LABELS) if c in columns] or columns
        _refuse_ids(table, columns)
    if not columns or not (table.header or table.named or len(table.others) == 1):
        raise table.ambiguous("which columns hold the numbers", [f"{option('label_columns')}=... for them"])
    names = names or tuple(table.title(c) or str(place) for place, c in enumerate(columns))
    if not len(set(names)) == len(names) == len(columns):
        raise ValueError(
            f"The columns {table.titles(columns)} of {table.name} each need a name of their own."
        )
    return columns, names


def _refuse_ids(table: Table, columns: list[int]) -> None:
    """Whole numbers that repeat, each time with the same other numbers, may name groups."""
    rows = set(zip(*map(table.cells, columns), strict=True))
    is_open = len(columns) > 1 and table.options.group_column is None and not table.group_column(columns)
    for column in columns if is_open and not table.options.group_pattern else ():
        texts = set(table.cells(column))
        if all(map(str.isdecimal, texts)) and len(texts) == len(rows) < len(set(table.cells(table.image))):
            readings = [f"{option('group_column', table.title(column) or column)} if it does"]
            readings.append(f"{option('label_columns')}=... for the columns to predict")
            raise table.ambiguous(f"whether the column {table.titles([column])} names groups", readings)


def read_values(table: Table, columns: list[int]) -> np.ndarray:
    """(rows, columns), with NaN for an empty cell."""
    for row in (row for row, (_, cells) in enumerate(table.rows) if len(cells) > table.width):
        raise ValueError(
            f"{table.where(row)} has more than the {table.width} cells that are expected; put quotes around "
            "a number with a decimal comma."
        )
    texts = _filled(table, columns)
    # A workbook, JSON and Parquet have numbers of their own, which Python has written out.
    typed = [x for x in texts if not table.read.delimiter and _NUMBER["."].fullmatch(x) and _is_python(x)]
    values = {text: float(text) for text in typed}
    mark = _decimal_mark(table, written := {x: place for x, place in texts.items() if x not in values})
    for text in written:
        values[text] = float(re.sub(f"[^0-9eE+{mark}-]", "", text.replace("\u2212", "-")).replace(",", "."))
    for text in (text for text, value in values.items() if abs(value) > LARGEST_VALUE):
        raise ValueError(f"{table.where(texts[text][0])} has {text[:40]!r}, too large for a model; scale it.")
    return np.array([[values.get(text, np.nan) for text in table.cells(column)] for column in columns]).T


def _is_python(text: str) -> bool:
    return not re.search(r"[^\d.e+-]", text) and str(float(text)).removesuffix(".0") == text


def _decimal_mark(table: Table, texts: dict[str, tuple[int, int]]) -> str:
    """One mark must fit every cell. A point is taken for it, unless semicolons or commas cast doubt."""
    given = table.options.decimal
    misfits = {mark: [x for x in texts if not _NUMBER[mark].fullmatch(x)] for mark in given or ".,"}
    mark = min(misfits, key=lambda x: len(misfits[x]))
    for text in misfits[mark]:
        kind = f"a number with the decimal mark {mark!r}" if _is_number(text) else "a plain number"
        raise ValueError(
            f"{table.where(texts[text][0])} has {text[:200]!r} under {table.titles([texts[text][1]])}, which "
            f"is not {kind}; correct it, empty the cell to leave the image out, or pass other "
            f"{option('label_columns')}=..."
        )
    is_open, has_thousands = not any(misfits.values()), any(re.search("[.,].*[.,]", x) for x in texts)
    for text in () if given or has_thousands else filter(_TWO_READINGS.fullmatch, texts):
        if mark not in text or (is_open and table.read.delimiter == ";"):
            own, other = ".," if "." in text else ",."
            readings = [f"{option('decimal', own)} if it is a fraction", f"{option('decimal', other)} if not"]
            raise table.ambiguous(f"whether {text!r} is a fraction or has thousands", readings)
    return mark
