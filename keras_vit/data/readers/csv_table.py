"""A label file as a table: its rows, its header, and the column that names the images."""

from __future__ import annotations

import functools
import io
import itertools
import re
import warnings
from dataclasses import dataclass, field

from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data.images.locate import FileFinder, file_finders, has_image_suffix, locate
from keras_vit.data.labels import preview
from keras_vit.data.readers.csv_rows import Row, csv_rows, json_rows, read_text
from keras_vit.data.readers.options import Column, Options

_SAMPLE_ROWS = 200
_FILE = r"[# ]*(image|img|photo|picture|file|f(?=name|path)|(?=path))[ _.-]?(file)?[ _.-]?"
_FILE_HEADER = re.compile(_FILE + "(name|path|index)?s?", re.IGNORECASE)
_ID_HEADER = re.compile(f"({_FILE})?id|name", re.IGNORECASE)
LABEL_HEADER = re.compile(r"(label|class|category|tag|target)[ _-]?(name)?", re.IGNORECASE)
LABELS_HEADER = re.compile(r"labels|classes|categories|tags|targets", re.IGNORECASE)
_NO_IMAGE_HEADER = re.compile(f"{LABEL_HEADER.pattern}|{LABELS_HEADER.pattern}|mask.*|thumb.*", re.IGNORECASE)


@dataclass
class Table:
    """`name` is the path as messages show it, `header` may be empty, and `files` are each row's matches."""

    name: str
    header: list[str]
    rows: list[Row]
    image: int = 0
    root: str = ""
    files: list[list[str]] = field(default_factory=list)
    group: int | None = None

    @functools.cached_property
    def width(self) -> int:
        return len(self.header) or max(len(cells) for _, cells in self.rows)

    def title(self, column: int) -> str:
        return cell(self.header, column)

    def titles(self, columns: list[int]) -> str:
        return preview([self.title(column) or column for column in columns], limit=20)

    def cell(self, row: int, column: int) -> str:
        return cell(self.rows[row][1], column)

    def cells(self, column: int, limit: int | None = None) -> list[str]:
        return [cells[column] if column < len(cells) else "" for _, cells in self.rows[:limit]]

    def where(self, row: int) -> str:
        return f"Line {self.rows[row][0]} of {self.name}"

    def where_both(self, first: int, second: int) -> str:
        return f"Lines {self.rows[first][0]} and {self.rows[second][0]} of {self.name}"

    def position(self, name: str, column: Column) -> int:
        found = [c for c, title in enumerate(self.header) if title == column] or [
            c for c, title in enumerate(self.header) if title.casefold() == str(column).strip().casefold()
        ]
        if len(found) == 1 and isinstance(column, str):
            return found[0]
        if str(column).isdecimal() and int(column) < self.width:
            return int(column)
        raise ValueError(
            f"{option(name, column)} fits {len(found)} columns of {self.name}, whose columns are "
            f"{self.titles(list(range(self.width)))}; pass one header, or a position from 0."
        )


def cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def one_or_several(text: str, file: str) -> ValueError:
    return ValueError(
        f"{text[:200]!r} in {file} could be one label or several; "
        f"pass {option('multi_label', True)} for several and {option('multi_label', False)} for one."
    )


def read_table(path: str, options: Options) -> Table:
    name, text = escaped(path), read_text(path, options.encoding)
    records = list(json_rows(name, text)) if re.match(r'[\s\[]*\{\s*"', text) else []
    lines = list(itertools.islice(filter(str.strip, io.StringIO(text, newline=None)), _SAMPLE_ROWS))
    if not lines:
        raise ValueError(f"{name} is empty; it needs one row of image path and label per image.")
    # Line by line, so that a stray quote cannot hide the delimiter.
    samples = {d: [x for line in lines for x in csv_rows(name, line[:100_000], d)] for d in ",;\t| "}
    ranked = dict(sorted(samples.items(), key=lambda sample: _merit(*sample), reverse=True))
    samples = {"": records[:_SAMPLE_ROWS]} if records else ranked
    finders = file_finders(path, options.root)
    for index, finder in enumerate(finders):
        fitting = (d for d, rows in samples.items() if any(finder.matches(x) for _, row in rows for x in row))
        if (delimiter := next(fitting, None)) is None:
            continue
        rows = records or list(csv_rows(name, text, delimiter, finder))
        table = _with_header(name, rows, finder, delimiter)
        table.group = _group_column(table, options)
        if (image := _image_column(table, finder, options.image_column)) is not None:
            rows = [
                (line, cells)
                for line, cells in table.rows
                if cells != table.header and (cells[0][:1] != "#" or finder.is_name(cell(cells, image)))
            ]
            if delimiter == " " and not table.header and image == 0:
                rows = _spaced_labels(name, rows, options)
            root, files = locate([cell(cells, image) for _, cells in rows], finders[index:])
            return Table(name, table.header, rows, image, root, files, table.group)
    named = [x for rows in samples.values() for _, cells in rows for x in cells if has_image_suffix(x)]
    raise FileNotFoundError(
        f"The first rows of {name} name no image under {escaped(finders[0].root or '.')}"
        f"{f', not even {named[0][:200]!r}' if named else ''}; correct the paths, or pass "
        f"{option('root')}=... for the folder they start from, or {option('encoding')}=... if the file is "
        "not UTF-8."
    )


def _group_column(table: Table, options: Options) -> int | None:
    try:
        return None if options.group_column is None else table.position("group_column", options.group_column)
    except ValueError as error:
        if not options.scoring:
            raise
        warnings.warn(f"The images to score are read without groups. {error}", stacklevel=5)
        return None


def _spaced_labels(name: str, rows: list[Row], options: Options) -> list[Row]:
    """In a list such as `0001 Boeing 707`, the words after the image may be one name or several tags."""
    several = next((cells[1:] for _, cells in rows if len(cells) > 2), None)
    if several is None or options.label_columns is not None or options.multi_label:
        return rows
    if len({len(cells) for _, cells in rows} - {1}) == 1:  # Columns, of which the user must choose one.
        return rows
    if options.multi_label is False:
        return [(line, [cells[0], " ".join(cells[1:])]) for line, cells in rows]
    if not "".join(several).isdecimal():
        raise one_or_several(" ".join(several), name)
    return rows


def _merit(delimiter: str, rows: list[Row]) -> tuple[bool, bool, int]:
    """A delimiter should lay a header bare and divide many rows. Spaces also divide names and titles."""
    divided = [cells for _, cells in rows if len(cells) > 1]
    has_header = any(_FILE_HEADER.fullmatch(x) or _ID_HEADER.fullmatch(x) for row in divided[:9] for x in row)
    return bool(divided) and delimiter != " ", has_header, len(divided)


def _with_header(name: str, rows: list[Row], finder: FileFinder, delimiter: str) -> Table:
    """Split off the header, if there is one, and any titles above it."""
    sample = [cells for _, cells in rows[:_SAMPLE_ROWS]]

    def is_titled(cells: list[str]) -> bool:
        titled = [c for c, x in enumerate(cells) if _FILE_HEADER.fullmatch(x) or _ID_HEADER.fullmatch(x)]
        return any(finder.is_name(cell(row, c)) for c in titled for row in sample)

    def is_data(cells: list[str]) -> bool:
        if any(map(has_image_suffix, cells)):
            return len(cells) > 1 or bool(finder.matches(cells[0]))
        is_count = len(cells) == 1 and cells[0].isdecimal() and delimiter == " "
        return any(map(finder.matches, cells)) and not is_count and not is_titled(cells)

    first = next((index for index, cells in enumerate(sample) if is_data(cells)), 0)
    # A row whose file is missing is no header: its other cells are like those below it.
    below = {pair for cells in sample[first:] if is_data(cells) for pair in enumerate(cells)}
    above = [i for i in range(first) if len(sample[i]) > 1]
    headers = [i for i in above if is_titled(sample[i])] or [
        i for i in above if sum(pair not in below for pair in enumerate(sample[i])) > 1
    ]
    if not headers:
        return Table(name, [], [rows[i] for i in above] + rows[first:])
    header, rows = sample[headers[-1]], rows[headers[-1] + 1 :]
    # CelebA and R leave out the header of the first column.
    is_short = delimiter == " " and all(len(cells) == len(header) + 1 for _, cells in rows)
    return Table(name, [""] * (is_short and not _FILE_HEADER.fullmatch(header[0])) + header, rows)


def _image_column(table: Table, finder: FileFinder, wanted: Column | None) -> int | None:
    """The header decides among the columns that name a file. Row numbers and labels may do so by chance."""
    columns = [table.position("image_column", wanted)] if wanted is not None else range(table.width)
    sample = {
        c: set(table.cells(c, _SAMPLE_ROWS)) - {"", table.title(c)}
        for c in columns
        if wanted is not None or not (c == table.group or _NO_IMAGE_HEADER.fullmatch(table.title(c)))
    }
    found = [c for c in sample if any(map(finder.matches, sample[c]))]
    numbers = [c for c in found if all(x.isdecimal() for x in sample[c] if x[0] != "#")]
    declared = [c for c in sample if _FILE_HEADER.fullmatch(table.title(c))]
    ids = [c for c in found if _ID_HEADER.fullmatch(table.title(c))]
    named_ids = [c for c in ids if c not in numbers]
    rivals = [c for c in found if c in declared or (c in named_ids and re.match(_FILE, table.title(c), re.I))]
    if not rivals:
        unknown = [c for c in numbers if table.title(c) and table.width > 2 and sample[c] - {"0", "1"}]
        rivals = [c for c in found if c not in numbers or c in (ids or unknown)] or found
        # A column of file names stays a reading if its files are missing, and they may lie deeper.
        named = [c for c in sample if any(has_image_suffix(x) and "://" not in x for x in sample[c])]
        lost = [c for c in declared + named if c not in found and not named_ids]
        if not found or (lost and not finder.deep):
            return None
        rivals += sorted(set(lost))
    for _, cells in table.rows if len(rivals) > 1 else ():
        files = [set(finder.matches(cell(cells, c))) for c in rivals]
        if any(files) and not set.intersection(*files) and cells != table.header:
            raise ValueError(
                f"The columns {table.titles(rivals)} of {table.name} could each name the images; "
                f"pass {option('image_column')}=... for the one that does."
            )
    return max(rivals, key=lambda c: any(map(has_image_suffix, sample[c])), default=None)
