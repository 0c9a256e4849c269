"""Which columns of a table hold the labels, and columns that are one class each."""

from __future__ import annotations

import functools
import re
import warnings

import numpy as np

from keras_vit._utils.options import option
from keras_vit.data.readers.csv_splits import NO, SPLIT_HEADER, YES
from keras_vit.data.readers.csv_table import LABEL_HEADER, LABELS_HEADER, Table
from keras_vit.data.readers.options import Column, Options

_NUMBERED_HEADER = re.compile(r"(label|class|category|tag)[ _-]?\d+", re.IGNORECASE)
# What pandas, R and spreadsheets write for an empty cell.
MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"])
_FLAG_WORDS = dict.fromkeys(YES, 1) | dict.fromkeys(NO, 0)


@functools.lru_cache(maxsize=1024)
def _as_flag(text: str) -> float:
    """The number in a class's own column: 1 for yes, 0 for no or blank, NaN for other text."""
    try:
        return 0 if text in MISSING else float(text.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return _FLAG_WORDS.get(text.lower(), np.nan)


def label_columns(table: Table, options: Options) -> list[int]:
    wanted = options.label_columns
    if wanted is not None and (wanted := [wanted] if isinstance(wanted, Column) else list(wanted)):
        return [table.position("label_columns", column) for column in wanted]
    split = None if options.split_column is None else table.position("split_column", options.split_column)
    multi_label, taken = options.multi_label, (table.image, table.group, split)
    # pandas writes its index as a column without a header.
    others = [c for c in range(table.width) if c not in taken and (table.title(c) or not table.header)]
    if len(others) < 2 and all(SPLIT_HEADER.fullmatch(table.title(c)) for c in others):
        raise ValueError(
            f"{table.name} has no column beside the images; add a column of labels, or use "
            "keras_vit.data.unlabelled."
        )
    if table.header:
        chosen = _by_header(table, others, options)
    elif len(others) > 1 and are_flags(table, others):
        raise ValueError(
            f"{table.name} has columns of zeros and ones but no header; add a header row that names each "
            "column's class."
        )
    else:
        is_ragged = len({len(cells) for _, cells in table.rows} - {1}) > 1
        is_list = table.image == 0 and (is_ragged if multi_label is None else multi_label)
        chosen = others if len(others) == 1 or is_list else []
    if not chosen:
        raise ValueError(
            f"Cannot tell which columns of {table.name} hold the labels: {table.titles(others)}; pass "
            f"{option('label_columns')}=... with the one that does, or with all those that are classes."
        )
    return chosen


def _by_header(table: Table, others: list[int], options: Options) -> list[int]:
    def titled(*patterns: re.Pattern[str]) -> list[int]:
        return [c for c in others if any(pattern.fullmatch(table.title(c)) for pattern in patterns)]

    def is_one_hot(columns: list[int]) -> bool:
        return len(columns) > 1 and bool(((_flags(table, columns) == 1).sum(axis=1) == 1).all())

    plain = sorted(set(others) - set(titled(SPLIT_HEADER)))
    filled = {c: [_as_flag(x) for x in table.cells(c) if x not in MISSING] for c in others}
    flags = [c for c in others if filled[c] and np.isin(filled[c], (-1, 0, 1)).mean() >= 0.75]
    # No class is called is_valid, unless one-hot rows need it.
    markers = [c for c in titled(SPLIT_HEADER) if table.title(c)[:2].lower() == "is"]
    flags = [c for c in flags if c not in markers or any(filled[c])]
    only_flags = not any(filled[c] for c in set(plain) - set(flags))
    named = titled(LABEL_HEADER, LABELS_HEADER)
    chosen = named if len(named) == 1 else [] if named else titled(_NUMBERED_HEADER)
    # A column that completes one-hot rows is a class, whatever it is called.
    if set(chosen) <= set(flags) and is_one_hot(flags):
        return sorted({*flags, *plain}) if only_flags else flags if chosen == flags else []
    if not chosen and (len(plain) == 1 or are_flags(table, plain)):
        chosen = plain
    if not chosen and not named and options.uncertain:  # CheXpert's findings follow the sex and the age.
        chosen = [c for c in plain if c in flags]
    # Otherwise a column of 0 and 1 called "label" or "fold" among others like it could be a class or not.
    rest = set(flags) - {*chosen, *markers}
    if rest and set(chosen) & set(flags) and not is_one_hot(chosen):
        if only_flags and (len(chosen) + len(rest) > 2 or options.multi_label):
            return []
        if len(chosen) + len(rest) > 2 or not named:
            warnings.warn(
                f"The labels of {table.name} are read from {table.titles(chosen)} alone; if "
                f"{table.titles(sorted(rest))} are classes too, pass {option('label_columns')}=... with "
                "all of them.",
                stacklevel=7,
            )
    return chosen


def _flags(table: Table, columns: list[int]) -> np.ndarray:
    return np.array([np.fromiter(map(_as_flag, table.cells(c)), np.float32) for c in columns]).T


def are_flags(table: Table, columns: list[int]) -> bool:
    """Whether every column is mostly yes or no. A stray value is then reported, not made a class."""
    flags = _flags(table, columns)
    return bool(flags.any() and ((np.abs(flags) <= 1).mean(axis=0) >= 0.75).all())


def flagged(table: Table, columns: list[int], uncertain: str | None) -> list[tuple[str, ...] | None]:
    flags, titles = _flags(table, columns), [table.title(column) for column in columns]
    if len(set(titles)) < len(titles):
        raise ValueError(f"Two columns of {table.name} have the same header; give each class one column.")
    # Where there is no other way to say no, as in CelebA, -1 says it.
    wrong = ~np.isin(flags, (-1, 0, 1) if uncertain or flags.all() else (0, 1))
    for row, column in np.argwhere(wrong):
        ways = (option("uncertain", meaning) for meaning in ("negative", "positive", "skip"))
        advice = "pass {}, {} or {} for what it means".format(*ways)
        raise ValueError(
            f"{table.where(row)} has {table.cell(row, columns[column])[:200]!r} under {titles[column]!r}; "
            f"{advice if flags[row, column] == -1 else 'write 0 or 1'}."
        )
    present = flags != 0 if uncertain == "positive" else flags == 1
    skipped = (flags == -1).any(axis=1) & (uncertain == "skip")
    names = np.array(titles, object)
    return [None if skip else tuple(names[row]) for row, skip in zip(present, skipped, strict=True)]
