"""The second step in reading a label file: headers and options say what each column holds.

Cells confirm a reading or lead to an error, so that one row more or less never gives another reading.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data.images.locate import FileFinder, file_finders, has_image_suffix, locate
from keras_vit.data.labels import preview
from keras_vit.data.readers.options import FOLDERS, NONE, Column, Options
from keras_vit.data.readers.own_splits import ROLES, RowSplits, role_of
from keras_vit.data.readers.rows import ID_HEADER, IMAGE_HEADER, SAMPLE, Row, read_rows

LABEL = re.compile(r"(?i)(label|class|category|tag|target)[ _-]?(name)?")
LABELS = re.compile(r"(?i)labels|classes|categories|tags|targets")
NUMBERED = re.compile(r"(?i)(label|class|category|tag)[ _-]?\d+")
NOTES = re.compile(r"(?i)text|caption|prompt|description|notes?|comments?")
# Label Studio's, Vertex AI's and that of our own `classify`.
_EXPORTED = re.compile(r"(?i)choices?|(classification)?annotations?|prediction")
_NO_IMAGE = re.compile(r"(?i)mask.*|thumb.*")
_ID = r"[ _.-]?(id|no\.?|nr\.?|num|number|code|name)"
# The widest first, since a patient may have several studies.
_GROUPS = [re.compile(f"(?i){x}({_ID})?") for x in ("patient", "subject", "participant", "group")]
_GROUPS += [re.compile(f"(?i){x}{_ID}") for x in ("person", "case", "study", "lesion", "slide", "video")]
_SPLIT = re.compile(r"(?i)(.*[ _-]|data)?(split|partition)([ _-]?(name|\d+))?")
_FOLD = re.compile(r"(?i)k?fold")
# What pandas, R and spreadsheets write for an empty cell.
MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"])
_FLAGS = dict.fromkeys(["true", "yes", "y", "x"], 1) | dict.fromkeys(["false", "no", "n"], 0)


@functools.lru_cache(maxsize=1024)
def as_flag(text: str) -> float:
    """1 for yes, 0 for no or blank, any other number as it is, and NaN for other text."""
    try:
        return 0 if text in MISSING else float(text.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return _FLAGS.get(text.lower(), float("nan"))


class Table:
    """A label file's rows, the `files` that each may name, and the positions of the columns that matter."""

    header: list[str]
    rows: list[Row]
    width: int
    image: int

    def __init__(self, paths: Sequence[str], options: Options) -> None:
        self.name, self.options, self.read = escaped(paths[0]), options, read_rows(paths, options.encoding)
        if not self.read.rows:
            raise ValueError(f"{self.name} is empty; it needs one row of image path and label per image.")
        finders = file_finders(paths[0], options.root)
        while finders and not self._find_images(finders[0], len(finders) == 1):
            root = finders.pop(0).root
        if not finders:
            raise FileNotFoundError(
                f"{self.name} names no image under {root or '.'!r}. {self._start()} Correct the "
                f"paths, or pass {option('root')}=... for the folder that holds the images, or "
                f"{option('encoding')}=... if the file is not UTF-8."
            )
        is_name = finders[0].is_name
        self.rows = [(n, x) for n, x in self.rows if x[0][:1] != "#" or is_name(_cell(x, self.image))]
        self.inside = self.read.images.get(self.title(self.image))
        names = self.cells(self.image)
        self.root, self.files = ("", [[x] for x in names]) if self.inside else locate(names, finders)
        wanted = options.label_columns
        wanted = [wanted] if isinstance(wanted, Column) else list(wanted or ())
        self.by_folder = wanted == [FOLDERS] and FOLDERS not in self.header
        self.named = [] if self.by_folder else [self._position("label_columns", x) for x in wanted]
        taken = {self.image, *self._given("group_column"), *self._given("split_column")}
        # pandas writes its index as a column without a header.
        filled = [c for c in range(self.width) if (self.title(c) if self.header else any(self.cells(c)))]
        self.others = [c for c in filled if c not in taken]
        self.splits, self.folds = self._splits()

    def title(self, column: int) -> str:
        return _cell(self.header, column)

    def titles(self, columns: Sequence[int]) -> str:
        return preview([self.title(column) or column for column in columns], limit=20)

    def cells(self, column: int, limit: int | None = None) -> list[str]:
        return [cells[column] if column < len(cells) else "" for _, cells in self.rows[:limit]]

    def where(self, *rows: int) -> str:
        lines = " and ".join(str(self.rows[row][0]) for row in rows)
        return f"{'Line' if self.read.delimiter else 'Row'}{'s' * (len(rows) > 1)} {lines} of {self.name}"

    def titled(self, *patterns: re.Pattern[str]) -> list[int]:
        return [c for c in self.others if any(pattern.fullmatch(self.title(c)) for pattern in patterns)]

    def are_flags(self, columns: Sequence[int], up_to: float = 0) -> bool:
        """Whether half the filled rows hold only yes, no, or numbers `up_to` a size.

        So one stray value is reported later, and does not change the reading.
        """
        rows = [row for row in zip(*map(self.cells, columns), strict=True) if not MISSING.issuperset(row)]
        fitting = sum(all(x == 1 or x <= up_to for x in map(abs, map(as_flag, row))) for row in rows)
        return 2 * fitting >= len(rows) > 0

    def ambiguous(self, question: str, readings: Sequence[str]) -> ValueError:
        return ValueError(
            f"Cannot tell {question} in {self.name}. {self._start()} Pass {'; or '.join(readings)}."
        )

    def _start(self) -> str:
        rows = [self.read.header] * bool(self.read.header) + [cells for _, cells in self.read.rows[:3]]
        return f"It starts {' / '.join(repr(','.join(x[:60] for x in row)[:200]) for row in rows)}."

    def _as(self, name: str, column: int) -> str:
        return option(name, self.title(column) or column)

    def _position(self, name: str, column: Column) -> int:
        found = [c for c, title in enumerate(self.header) if title == column] or [
            c for c, title in enumerate(self.header) if title.casefold() == str(column).strip().casefold()
        ]
        if len(found) == 1 and isinstance(column, str):
            return found[0]
        if str(column).isdecimal() and int(column) < self.width:
            return int(column)
        raise ValueError(
            f"{option(name, column)} fits {len(found)} columns of {self.name}, whose columns are "
            f"{self.titles(range(self.width))}; pass one header, or a position from 0."
        )

    def _given(self, name: str) -> list[int]:
        column = getattr(self.options, name)
        try:
            return [] if column in (None, NONE) else [self._position(name, column)]
        except ValueError:
            if name == "group_column" and self.options.scoring:  # A second file need not have it.
                return []
            raise

    def _find_images(self, finder: FileFinder, is_last: bool) -> bool:
        """Split off the header and choose the image column, if the images are where `finder` looks."""
        read = self.read
        for line, cells in read.rows if read.delimiter else ():
            swallowed = (
                x for c in cells if "\n" in c and read.delimiter in c for x in re.split("[\n,;\t|]", c)
            )
            if any(finder.is_name(x.strip(' "')) for x in swallowed):
                raise ValueError(
                    f"A cell on line {line} of {self.name} takes in other rows; close its quote."
                )
        self.header, self.rows = (read.header, read.rows) if read.header else _headed(read.rows, finder)
        # CelebA and R leave out the header of the first column.
        is_short = read.delimiter == " " and all(len(x) == len(self.header) + 1 for _, x in self.rows)
        if is_short and self.header and not IMAGE_HEADER.fullmatch(self.header[0]):
            self.header = ["", *self.header]
        self.width = len(self.header) or max(len(cells) for _, cells in self.rows)
        columns = self._given("image_column") or [
            c
            for c in range(self.width)
            if c not in self._given("group_column")
            and not any(x.fullmatch(self.title(c)) for x in (LABEL, LABELS, _NO_IMAGE))
        ]
        sample = {c: {x for x in self.cells(c, SAMPLE) if x and x[0] != "#"} for c in columns}
        found = [c for c in columns if self.title(c) in read.images or any(map(finder.matches, sample[c]))]
        # A column of file names stays a reading if its files are missing. Row numbers name files by chance.
        named = [
            c for c in columns if c in found or any(has_image_suffix(x) and "://" not in x for x in sample[c])
        ]
        words = [c for c in named if not all(map(str.isdecimal, sample[c]))]
        declared = [c for c in named if IMAGE_HEADER.fullmatch(self.title(c))]
        ids = [c for c in found if ID_HEADER.fullmatch(self.title(c))]
        rivals = declared or [c for c in ids if c in words] or [c for c in named if c in words + ids] or named
        present = [c for c in rivals if c in found]
        if set(present) & {*words, *declared}:
            rivals = present
        elif not present or (present != rivals and not is_last):
            return False
        for _, cells in self.rows if len(rivals) > 1 else ():
            files = [set(finder.matches(_cell(cells, c))) for c in rivals]
            if (any(files) or read.images) and not set.intersection(*files):
                readings = [f"{self._as('image_column', c)} for {min(sample[c])[:60]!r}" for c in rivals]
                raise self.ambiguous("which column names the images", readings)
        self.image = max(rivals, key=lambda c: any(map(has_image_suffix, sample[c])))
        return True

    def _splits(self) -> tuple[list[str], list[int]]:
        """Each row's split, whose columns leave `others`, and the columns that may hold folds."""
        given, labels = self._given("split_column"), self.named or self.titled(LABEL, LABELS, _EXPORTED)
        is_off = self.options.split_column == NONE
        free = [c for c in self.others if [c] != labels and c not in self.titled(LABEL, LABELS)]
        # fastai's is_valid marks the rows of one split. Among columns of classes, "train" is a vehicle.
        if self.name.endswith("_classes.csv"):
            free = [c for c in free if not self.are_flags([c])]
        markers = {
            role_of(title)[0]: c
            for c in given or set(free) - set(labels)
            if role_of(title := self.title(c))[0]
            and (given or title.lower().startswith("is") or (labels and not role_of(title)[1]))
            and self.are_flags([c])
        }
        for column in markers.values():
            if self.title(column).lower() == "valid" and self.options.split_column is None:
                raise self._could_be_splits(column)
        columns = [c for c in given if any(role_of(x)[0] for x in set(self.cells(c)))]
        folds = [c for c in given or self.titled(_FOLD, _SPLIT) if c not in (*columns, *markers.values())]
        columns = columns or [c for c in free if self._names_splits(c)]
        if len({tuple(role_of(x)[0] for x in self.cells(c)) for c in columns}) > 1 and not is_off:
            raise self.ambiguous(
                "which column names the splits", [self._as("split_column", c) for c in columns]
            )
        splits = self.cells(columns[0]) if columns else []
        if markers and (given or not columns):
            splits = ["test" if "train" in markers else "train"] * len(self.rows)
            for role in (x for x in ROLES if x in markers):
                marks = zip(self.cells(markers[role]), splits, strict=True)
                splits = [role if as_flag(mark) == 1 else split for mark, split in marks]
        self.others = [c for c in self.others if c not in (*columns, *markers.values())]
        return [] if is_off else splits, [c for c in folds if c not in columns]

    def _names_splits(self, column: int) -> bool:
        """Whether its cells say train, val and test. That may be under any header, or none."""
        values = set(self.cells(column))
        words = [role_of(x) for x in values - MISSING if len(values) < 20 and not has_image_suffix(x)]
        roles, exact = {role for role, _ in words}, {role for role, rest in words if role and not rest}
        if _SPLIT.fullmatch(self.title(column)):
            return any(roles)
        if exact and None not in roles and {x.lower() for x in values - MISSING} != {"valid"}:
            return len(roles) > 1 or not values & MISSING or "train" not in roles
        if len(exact) > 1 and self.options.split_column is None:
            raise self._could_be_splits(column)
        return False

    def _could_be_splits(self, column: int) -> ValueError:
        readings = [f"{self._as('split_column', column)} if so", f"{option('split_column', NONE)} if not"]
        return self.ambiguous(f"whether the column {self.titles([column])} names splits", readings)

    def row_splits(self, in_paths: list[str], labels: Sequence[int], labelled: list[bool]) -> RowSplits:
        """A column overrules the folders. One of codes under a header such as `split` must be explained."""
        wanted, folds = self.options.split_column, [c for c in self.folds if c not in labels][:1]
        values = self.cells(folds[0]) if folds and wanted != NONE else []
        is_coded = len(set(values)) > 1 and _SPLIT.fullmatch(self.title(folds[0])) and not self.splits
        splits = self.splits or (in_paths if wanted is None else []) or [""] * len(self.rows)
        return RowSplits(
            self.name, splits, labelled, values, bool(values and (wanted is not None or is_coded))
        )

    def group_column(self, labels: Sequence[int]) -> list[int]:
        if self.options.group_column is not None or self.options.group_pattern is not None:
            return self._given("group_column")
        headed = (c for pattern in _GROUPS for c in self.titled(pattern) if c not in labels)
        return [c for c in headed if not MISSING.issuperset(self.cells(c))][:1]

    def label_columns(self) -> list[int]:
        """Nothing, if no column could hold labels."""
        if self.named or self.by_folder:
            return self.named
        flags, aside = [c for c in self.others if self.are_flags([c])], self.titled(*_GROUPS, ID_HEADER)
        rest = [c for c in self.others if c not in aside + self.folds]
        if not rest and len(aside) < 2:
            return aside
        if chosen := self._by_header(rest, flags) if self.header else self._by_position(flags):
            return chosen
        readings = [
            f"{self._as('label_columns', c)} for labels such as {self.cells(c, 1)[0][:40]!r}"
            for c in (self.titled(LABEL, LABELS) or rest or aside)[:8]
        ]
        if len(flags) > 1 and self.header:
            readings.append(f"{option('label_columns', list(map(self.title, flags)))} if each is a class")
        if self.image == 0 and not self.header:
            readings.append(f"{option('multi_label', True)} if each cell after the image is a label")
            readings += [f"{option('multi_label', False)} if they are one"] * (self.read.delimiter == " ")
        readings.append(f"{option('label_columns', FOLDERS)} if the images' folders are the classes")
        raise self.ambiguous("which columns hold the labels", readings)

    def _by_header(self, rest: list[int], flags: list[int]) -> list[int]:
        headed, numbered = self.titled(LABEL, LABELS), self.titled(NUMBERED)
        if self.name.endswith("_classes.csv") and flags:  # Roboflow's, where a class may have any name.
            return self.others
        if not headed and (exported := self.titled(_EXPORTED)):
            return exported if len(exported) == 1 else []
        only_flags = all(c in flags or MISSING.issuperset(self.cells(c)) for c in rest)
        if only_flags and len(flags) > (2 if headed and not self.options.multi_label else 1):
            # One called "label", "fold" or "test" may be no class, unless each row's one yes needs it.
            held_out = [c for c in rest if role_of(self.title(c)) in (("validation", []), ("test", []))]
            is_plain = not headed + held_out and set(flags) <= set(numbered or rest)
            yeses = [[as_flag(x) == 1 for x in self.cells(c)] for c in flags]
            is_one_hot = all(map(any, yeses)) and set(map(sum, zip(*yeses, strict=True))) == {1}
            return sorted({*rest, *flags}) if is_plain or is_one_hot else []
        if headed or numbered:
            return headed or numbered if len(headed) < 2 else []
        if len(rest) == 1:  # Beside notes, "subject" may well be the label.
            return [] if rest == self.titled(NOTES) != self.others else rest
        # CheXpert's findings follow the sex and the age.
        return rest if only_flags and flags else [c for c in rest if c in flags and self.options.uncertain]

    def _by_position(self, flags: list[int]) -> list[int]:
        if len(flags) == len(self.others) > 1:
            raise ValueError(
                f"{self.name} has columns of zeros and ones; add a header that names each class."
            )
        multi_label, is_list = self.options.multi_label, len({len(x) for _, x in self.rows} - {1}) > 1
        if self.read.delimiter == " ":  # `0001 Boeing 707` has one label, and `0002 3 7` two.
            is_list &= all(x.isdecimal() for _, row in self.rows for x in row[1:])
            is_list |= multi_label is False
        return self.others if len(self.others) == 1 or (self.image == 0 and (is_list or multi_label)) else []


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _headed(rows: list[Row], finder: FileFinder) -> tuple[list[str], list[Row]]:
    """The header, if there is one, and the rows below it and any titles."""
    sample = [cells for _, cells in rows[:SAMPLE]]

    def is_header(cells: list[str]) -> bool:
        titled = [c for c, x in enumerate(cells) if IMAGE_HEADER.fullmatch(x) or ID_HEADER.fullmatch(x)]
        return any(finder.is_name(_cell(row, c)) for c in titled for row in sample)

    def is_data(cells: list[str]) -> bool:
        if len(cells) == 1:  # CelebA starts with a count.
            return not cells[0].isdecimal() and bool(finder.matches(cells[0]))
        return any(map(has_image_suffix, cells)) or (any(map(finder.matches, cells)) and not is_header(cells))

    first = next((index for index, cells in enumerate(sample) if is_data(cells)), 0)
    # A row whose file is missing is no header: its other cells are like those below it.
    below = {pair for cells in sample[first:] if is_data(cells) for pair in enumerate(cells)}
    above = [i for i in range(first) if len(sample[i]) > 1]
    headers = [i for i in above if is_header(sample[i])] or [
        i for i in above if sum(pair not in below for pair in enumerate(sample[i])) > 1
    ]
    if not headers:
        return [], [rows[i] for i in above] + rows[first:]
    header = sample[headers[-1]]
    return header, [row for row in rows[headers[-1] + 1 :] if row[1] != header]
