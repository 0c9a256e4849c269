"""The labels of each row of a table, and how a cell's text becomes class names."""

from __future__ import annotations

import ast
import collections
import re
import warnings
from collections.abc import Collection, Sequence
from typing import NamedTuple

from keras_vit.data.images.find import composed
from keras_vit.data.labels import warn_of_lookalikes
from keras_vit.data.readers.csv_columns import MISSING, are_flags, flagged, label_columns
from keras_vit.data.readers.csv_table import LABEL_HEADER, LABELS_HEADER, Table
from keras_vit.data.readers.options import Options

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_QUOTED_LIST = re.compile(r"""[\[({]\s*(np\.str_\(|u)?['"].*[\])}]""")
_BRACKETED = re.compile(r"\[[^\[\]]*\]")


class Labels(NamedTuple):
    """`of_rows` has `None` for a row to leave out. If `may_be_empty`, a blank makes the set multi-label."""

    of_rows: Sequence[tuple[str, ...] | None]
    columns: list[int]
    class_names: Sequence[str] | None
    may_be_empty: bool


def read_labels(table: Table, options: Options) -> Labels:
    columns = label_columns(table, options)
    titles = [table.title(column) for column in columns]
    plural = any(map(LABELS_HEADER.fullmatch, titles))
    # A lone column is a class only if an option says so.
    lone = (options.multi_label or options.uncertain) and not plural and not LABEL_HEADER.fullmatch(titles[0])
    flags = bool(len(columns) > 1 or lone) and all(titles) and are_flags(table, columns)
    several = plural if options.multi_label is None else options.multi_label
    for row, (_, cells) in enumerate(table.rows):
        if len(cells) > table.width and (flags or not several or columns[-1] < table.width - 1):
            raise ValueError(
                f"{table.where(row)} has {len(cells)} cells where {table.width} are expected; put quotes "
                "around a cell that holds the delimiter, or pass multi_label=True if they are further labels."
            )
    if flags:
        return Labels(
            flagged(table, columns, options.uncertain), columns, options.class_names or titles, True
        )
    rows = _written(table, columns, options, plural)
    if options.class_names is None:
        names, images = sorted(set().union(*rows)), len(set(table.cells(table.image)))
        if min(len(names), len(set(rows))) > 0.75 * images > 7.5 and not (
            options.scoring or options.multi_label
        ):
            raise ValueError(
                f"{table.name} has {len(names):,} classes for {images:,} images under "
                f"{table.titles(columns)}, such as {names[0][:200]!r}; pass label_columns=... if these are "
                "names or captions, multi_label=True if they are tags, or class_names=... if they are meant."
            )
        warn_of_lookalikes(table.name, names)
    return Labels(rows, columns, options.class_names, plural)


def _written(table: Table, columns: list[int], options: Options, plural: bool) -> list[tuple[str, ...]]:
    """The labels that are written in each row's cells. Those past the last column are further labels."""
    rows = [
        (*(table.cell(row, c) for c in columns), *x[table.width :]) for row, (_, x) in enumerate(table.rows)
    ]
    for row in (row for row, texts in enumerate(rows) if "\n" in "".join(texts)):
        raise ValueError(f"{table.where(row)} has a label that runs over several lines; close its quote.")
    known, texts = frozenset(options.class_names or ()), dict.fromkeys(x for row in rows for x in row)
    filled = [text for text in texts if text not in MISSING]
    all_lists = all(map(_BRACKETED.fullmatch, filled))
    unlisted = [x for x in filled if x not in known and not _is_list(x)]
    plain = [x.strip("[]") if all_lists else x for x in unlisted if all_lists or not _BRACKETED.fullmatch(x)]
    marks = [options.separator] if options.separator else [x for x in ";|" if x in "".join(plain)]
    if not marks and options.multi_label is not False:
        images = table.cells(table.image)
        # Several columns or rows for an image, or lists, are reason enough for multi_label=True.
        explained = (
            all_lists
            or max(map(len, rows)) > 1
            or len(set(images)) < len(set(zip(images, rows, strict=True)))
        )
        marks = _separators(
            table.name, plain, known, options.multi_label, plural, explained, len(filled) < len(texts)
        )

    def labels_in(text: str) -> list[str]:
        if _QUOTED_LIST.fullmatch(text):
            parts = [_unquoted(x) for x in _QUOTED.findall(text)]
        elif _is_list(text) or (all_lists and text not in MISSING):
            by_space = options.separator == " " or re.fullmatch(r"[\d. ]*", text[1:-1])
            parts = re.split("[,;| ]" if by_space else "[,;]", text[1:-1])
        else:
            parts = (
                re.split("|".join(map(re.escape, marks)), text)
                if marks and not _BRACKETED.fullmatch(text)
                else [text]
            )
        names = [
            x for x in (composed(" ".join(part.split())) for part in parts) if x in known or x not in MISSING
        ]
        if len(names) > 1 and options.multi_label is False:
            return [" ".join(text.split())]
        if len(names) > 2 and set(names) <= {"0", "1"}:
            raise ValueError(f"{text[:200]!r} in {table.name} is a row of flags; give each class a column.")
        # A column of integers with one gap comes back from pandas as floats.
        return [x if x in known else re.sub(r"^(\d+)\.0+$", r"\1", x) for x in names]

    split = {text: [text] if text in known else labels_in(text) for text in texts}
    joined = {row: tuple(name for text in row for name in split[text]) for row in set(rows)}
    return [joined[row] for row in rows]


def _is_list(text: str) -> bool:
    """Whether the cell is a list as Python, JSON or NumPy writes one, which `[no defect]` is not."""
    is_bare = _BRACKETED.fullmatch(text) and (" " not in text or re.search(r"[,;]|^\[[\d. ]*\]$", text))
    return bool(is_bare or _QUOTED_LIST.fullmatch(text))


def _unquoted(text: str) -> str:
    try:
        return str(ast.literal_eval(text))
    except SyntaxError:
        return text[1:-1]


def _separators(
    name: str,
    cells: list[str],
    known: Collection[str],
    multi_label: bool | None,
    plural: bool,
    explained: bool,
    has_gaps: bool,
) -> list[str]:
    """Commas and spaces also occur inside names, so they separate labels only for a reason."""

    def recurring(mark: str) -> dict[str, list[bool]]:
        """For each cell with that mark, whether each of its parts occurs in another cell."""
        parts = {text: {part.strip() for part in text.split(mark)} - {""} for text in [*cells, *known]}
        count = collections.Counter(part for each in parts.values() for part in each)
        return {text: [count[part] > 1 for part in parts[text]] for text in cells if mark in text}

    commas, spaces = recurring(","), recurring(" ")
    if commas and (multi_label or plural):
        return [","]
    for text in (text for text, parts in commas.items() if any(parts)):
        raise ValueError(
            f"{text[:200]!r} in {name} could be one label or several; "
            "pass multi_label=True for several and multi_label=False for one."
        )
    if all(re.fullmatch(r"[\d ]*", text) for text in cells):
        return [" "]
    tags = [text for text, parts in spaces.items() if (any if multi_label or plural else all)(parts)]
    split = multi_label and not explained and (tags or not has_gaps)
    if split and spaces and not tags:
        doubt = f'{next(iter(spaces))[:200]!r} in {name} is read as several labels; pass separator=";"'
    elif not split and tags and (plural or 2 * len(tags) >= len(spaces)):
        either = "" if multi_label else "multi_label=True or "
        doubt = f'{tags[0][:200]!r} in {name} is read as one label; pass {either}separator=" " for several'
        doubt += ', or separator=";"'
    else:
        doubt = ""
    if doubt:
        warnings.warn(f"{doubt} for one.", stacklevel=6)
    return [" "] if split else []
