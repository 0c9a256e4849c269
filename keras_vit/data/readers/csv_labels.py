"""The labels of each row of a table, and how a cell's text becomes class names."""

from __future__ import annotations

import ast
import collections
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from keras_vit._utils.options import option
from keras_vit.data.images.find import composed
from keras_vit.data.labels import warn_of_lookalikes
from keras_vit.data.readers.csv_columns import MISSING, are_flags, flagged, label_columns
from keras_vit.data.readers.csv_table import LABEL_HEADER, LABELS_HEADER, Table, one_or_several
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
                f"around a cell that holds the delimiter, or pass {option('multi_label', True)} if they are "
                "further labels."
            )
    if flags:
        names = options.class_names or titles
        return Labels(flagged(table, columns, options.uncertain), columns, names, may_be_empty=True)
    rows = _written(table, columns, options, plural)
    if options.class_names is None:
        names, images = sorted(set().union(*rows)), len(set(table.cells(table.image)))
        is_exempt = options.scoring or options.multi_label or images <= 10
        if min(len(names), len(set(rows))) > 0.75 * images and not is_exempt:
            raise ValueError(
                f"{table.name} has {len(names):,} classes for {images:,} images under "
                f"{table.titles(columns)}, such as {names[0][:200]!r}; pass {option('label_columns')}=... "
                f"if these are names or captions, {option('multi_label', True)} if they are tags, or "
                f"{option('class_names')}=... if they really are classes."
            )
        warn_of_lookalikes(table.name, names)
    return Labels(rows, columns, options.class_names, plural)


def _written(table: Table, columns: list[int], options: Options, plural: bool) -> list[tuple[str, ...]]:
    """The labels that are written in each row's cells. Those past the last column are further labels."""
    cells = zip(*map(table.cells, columns), strict=True)
    rows = [(*own, *whole[table.width :]) for own, (_, whole) in zip(cells, table.rows, strict=True)]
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
        has_rows = len(set(images)) < len(set(zip(images, rows, strict=True)))
        # Lists, or several rows or columns for an image, are reason enough for multi_label=True.
        explained, has_gaps = all_lists or has_rows or max(map(len, rows)) > 1, len(filled) < len(texts)
        marks = _separators(table.name, plain, options, plural, explained, has_gaps)

    def labels_in(text: str) -> list[str]:
        if _QUOTED_LIST.fullmatch(text):
            parts = [_unquoted(x) for x in _QUOTED.findall(text)]
        elif _is_list(text) or (all_lists and text not in MISSING):
            by_space = options.separator == " " or re.fullmatch(r"[\d. ]*", text[1:-1])
            parts = re.split("[,;| ]" if by_space else "[,;]", text[1:-1])
        elif marks and not _BRACKETED.fullmatch(text):
            parts = re.split("|".join(map(re.escape, marks)), text)
        else:
            parts = [text]
        names = [composed(" ".join(part.split())) for part in parts]
        names = [name for name in names if name in known or name not in MISSING]
        if len(names) > 1 and options.multi_label is False:
            return [" ".join(text.split())]
        if len(names) > 2 and set(names) <= {"0", "1"}:
            raise ValueError(
                f"{text[:200]!r} in {table.name} is a list of zeros and ones in one cell; give each class a "
                "column."
            )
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
    name: str, cells: list[str], options: Options, plural: bool, explained: bool, has_gaps: bool
) -> list[str]:
    """Commas and spaces also occur inside names, so they separate labels only for a reason."""
    multi_label, known = options.multi_label, options.class_names or ()

    def recurring(mark: str) -> dict[str, list[bool]]:
        """For each cell with that mark, whether each of its parts occurs in another cell."""
        parts = {text: {part.strip() for part in text.split(mark)} - {""} for text in [*cells, *known]}
        count = collections.Counter(part for each in parts.values() for part in each)
        return {text: [count[part] > 1 for part in parts[text]] for text in cells if mark in text}

    commas, spaces = recurring(","), recurring(" ")
    if commas and (multi_label or plural):
        return [","]
    for text in (text for text, parts in commas.items() if any(parts)):
        raise one_or_several(text, name)
    if all(re.fullmatch(r"[\d ]*", text) for text in cells):
        return [" "]
    tags = [text for text, parts in spaces.items() if (any if multi_label or plural else all)(parts)]
    split = multi_label and not explained and (tags or not has_gaps)
    unproved = split and spaces and not tags
    if unproved or (not split and tags and (plural or 2 * len(tags) >= len(spaces))):
        reading = "several labels" if split else "one label"
        either = "" if multi_label else f"{option('multi_label', True)} or "
        warnings.warn(
            f"{[*tags, *spaces][0][:200]!r} in {name} is read as {reading}; "
            f"pass {either}{option('separator', ' ')} for several, or {option('separator', ';')} for one.",
            stacklevel=6,
        )
    return [" "] if split else []
