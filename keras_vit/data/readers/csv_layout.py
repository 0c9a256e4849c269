"""Working out a label file's delimiter, header and columns from its first rows.

The images are the evidence: the right reading is the one under which a column names existing files.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from keras_vit.data.images.find import visible_entries
from keras_vit.data.labels import preview
from keras_vit.data.readers.csv_labels import as_flag
from keras_vit.data.readers.csv_paths import FileFinder, has_image_suffix
from keras_vit.data.readers.csv_text import DELIMITERS, Row, read_rows

_SAMPLE_ROWS = 200
_MAX_FOLDERS_TRIED = 32
_IMAGE_HEADER = re.compile(
    r"(image|img|file|photo|picture)?[ _-]?(file)?[ _-]?(name|path|id)?", re.IGNORECASE
)
_LABEL_HEADER = re.compile(r"(label|class|category|tag|target)[ _-]?(name)?", re.IGNORECASE)
_LABELS_HEADER = re.compile(r"(labels|classes|categories|tags|targets)", re.IGNORECASE)
_SPLIT_HEADER = re.compile(r"is[ _-]?(train|training|val|valid|validation|test)|split|k?fold", re.IGNORECASE)
_NUMBERED_LABEL_HEADER = re.compile(r"(label|class|category|tag)[ _-]?\d+", re.IGNORECASE)

Column = str | int


@dataclass(frozen=True)
class Table:
    """Where a file's data is: `header` is empty if there is none, and `sample` is the first data rows."""

    delimiter: str
    finder: FileFinder
    image: int
    header: list[str]
    sample: list[Row]

    @functools.cached_property
    def width(self) -> int:
        return len(self.header) or max(len(cells) for _, cells in self.sample)

    def title(self, column: int) -> str:
        return cell(self.header, column)


@dataclass(frozen=True)
class LabelColumns:
    """The columns with labels.

    Attributes:
        flags: Each column is a class, and its cells say yes or no.
        open_ended: Cells past the last column are further labels.
        plural: The header promises several labels per cell.
    """

    columns: list[int]
    flags: bool = False
    open_ended: bool = False
    plural: bool = False


def cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def find_table(path: str, encoding: str, root: str | None, image_column: Column | None) -> Table:
    samples, failure = {}, None
    for delimiter in DELIMITERS:
        try:
            samples[delimiter] = list(itertools.islice(read_rows(path, encoding, delimiter), _SAMPLE_ROWS))
        except ValueError as error:
            failure = failure or error
    if not any(samples.values()):
        raise failure or ValueError(f"{path} is empty; it needs one row of image path and label per image.")
    finder, delimiter, columns = _best_reading(path, root, samples)
    rows = samples[delimiter]
    header, sample = _header_and_data(rows, columns[0], finder)
    if image_column is not None:
        columns = [_position(path, header, image_column)]
    elif len(columns) > 1:
        columns = [
            c for c in columns if cell(header, c) and _IMAGE_HEADER.fullmatch(cell(header, c))
        ] or columns
        if len({tuple(finder.matches(cell(sample[0][1], c))) for c in columns}) > 1:
            titles = preview([cell(header, column) or column for column in columns])
            raise ValueError(f"The columns {titles} of {path} all name images; pass image_column.")
    return Table(delimiter, finder, columns[0], header, sample)


def find_label_columns(
    path: str, table: Table, wanted: Column | Sequence[Column] | None, multi_label: bool | None
) -> LabelColumns:
    widths = {len(cells) for _, cells in table.sample}
    if wanted is not None:
        chosen = [
            _position(path, table.header, x) for x in ([wanted] if isinstance(wanted, Column) else wanted)
        ]
        return _described(table, chosen)
    # pandas writes its index as a column without a title.
    others = [c for c in range(table.width) if c != table.image and (table.title(c) or not table.header)]
    others = [c for c in others if not _SPLIT_HEADER.fullmatch(table.title(c))]
    if not others:
        raise ValueError(f"{path} has no column beside the images; add their labels, or use unlabelled().")
    if not table.header:
        if len(others) == 1 or (table.image == 0 and (multi_label or len(widths - {1}) > 1)):
            if len(others) > 1 and _are_flags(table, others):
                raise ValueError(
                    f"{path} has columns of zeros and ones but no header; name each column's class."
                )
            return LabelColumns(
                others, open_ended=table.image == 0 and (len(others) > 1 or bool(multi_label))
            )
    else:
        for pattern in (_LABELS_HEADER, _LABEL_HEADER, _NUMBERED_LABEL_HEADER):
            named = [column for column in others if pattern.fullmatch(table.title(column))]
            rivals = [c for c in others if _LABEL_HEADER.fullmatch(table.title(c)) and c not in named]
            if named and not rivals and (len(named) == 1 or pattern is _NUMBERED_LABEL_HEADER):
                return _described(table, named, multi_label)
        if len(others) == 1 or _are_flags(table, others):
            return _described(table, others, multi_label)
    titles = preview([table.title(column) or column for column in others], limit=8)
    raise ValueError(
        f"Cannot tell which columns of {path} hold the labels: {titles}; "
        'give one the title "label", or pass label_columns.'
    )


def _described(table: Table, columns: list[int], multi_label: bool | None = None) -> LabelColumns:
    plural = any(_LABELS_HEADER.fullmatch(table.title(column)) for column in columns)
    flags = len(columns) > 1 and all(map(table.title, columns)) and _are_flags(table, columns)
    open_ended = not flags and (plural or bool(multi_label)) and columns[-1] == len(table.header) - 1
    return LabelColumns(columns, flags, open_ended, plural)


def _are_flags(table: Table, columns: list[int]) -> bool:
    """Whether every column is mostly yes or no. A stray value is then reported, not made a class."""
    flags = [[as_flag(cell(cells, column)) for _, cells in table.sample] for column in columns]
    return any(map(any, flags)) and all(column.count(None) <= len(column) / 4 for column in flags)


def _position(path: str, header: list[str], column: Column) -> int:
    if isinstance(column, int) and column >= 0:
        return column
    found = [index for index, title in enumerate(header) if title.casefold() == str(column).casefold()]
    if len(found) != 1:
        has = f"its columns are {preview(header, limit=12)}" if header else "it has no header"
        raise ValueError(
            f"{path} has {len(found)} columns called {column!r}; {has}. Pass a title or a position."
        )
    return found[0]


def _best_reading(
    path: str, root: str | None, samples: dict[str, list[Row]]
) -> tuple[FileFinder, str, list[int]]:
    """The folder and delimiter that find the most files, and the columns that do so."""
    beside = os.path.dirname(path) if root is None else root
    # Competition data keeps train.csv beside train/ or images/ and lists bare names.
    inner = [e.path for e in visible_entries(beside or ".") if os.path.isdir(e)] if root is None else []
    namesake = [f for f in inner if os.path.basename(f) == os.path.splitext(os.path.basename(path))[0]]
    for folders in ([beside], namesake, inner[:_MAX_FOLDERS_TRIED]):
        readings = [(finder, *_image_columns(finder, samples)) for finder in map(FileFinder, folders)]
        readings = [reading for reading in readings if reading[2]]
        if len(readings) > 1:
            raise ValueError(
                f"The images of {path} could be in {preview([r[0].root for r in readings])}; pass root."
            )
        if readings:
            return readings[0]
    named = (
        text for rows in samples.values() for _, cells in rows for text in cells if has_image_suffix(text)
    )
    example = next(named, None)
    raise FileNotFoundError(
        f"No cell in the first rows of {path} names an image under {beside or '.'}"
        f"{f', not even {example!r}' if example else ''}; "
        "correct the paths or pass root, the folder they start from."
    )


def _image_columns(finder: FileFinder, samples: dict[str, list[Row]]) -> tuple[str, list[int]]:
    best: tuple[tuple[int, int], str, list[int]] = ((0, 0), "", [])
    for delimiter, rows in samples.items():
        # A space is the last resort, since it also splits names and titles.
        if delimiter == " " and best[2]:
            break
        files: dict[int, set[str]] = {}
        for _, cells in rows:
            for column, text in enumerate(cells):
                if len(text) > 1 or column < 2:
                    files.setdefault(column, set()).update(finder.matches(text)[:1])
        most = max(map(len, files.values()), default=0)
        if most and (score := (most, sum(len(cells) > 1 for _, cells in rows))) > best[0]:
            best = score, delimiter, [column for column, found in files.items() if len(found) == most]
    return best[1], best[2]


def _header_and_data(rows: list[Row], image: int, finder: FileFinder) -> tuple[list[str], list[Row]]:
    """Split off the header, if there is one, and any titles above it."""

    def names_image(cells: list[str]) -> bool:
        text = cell(cells, image)
        return bool(finder.matches(text)) or (has_image_suffix(text) and len(cells) > 1)

    first = next(index for index, (_, cells) in enumerate(rows) if names_image(cells))
    # A row whose file is missing still has labels like the other rows', and is no header.
    values = {pair for _, cells in rows[first:] if names_image(cells) for pair in enumerate(cells)}
    above = [
        index
        for index, (_, cells) in enumerate(rows[:first])
        if len(cells) > max(image, 1) and not all(p in values for p in enumerate(cells) if p[0] != image)
    ]
    titled = [
        i for i in above if rows[i][1][image] and _IMAGE_HEADER.fullmatch(rows[i][1][image].lstrip("# "))
    ]
    if not above:
        return [], [row for index, row in enumerate(rows) if index >= first or len(row[1]) > max(image, 1)]
    at = (titled or above)[-1]
    return rows[at][1], rows[at + 1 :]
