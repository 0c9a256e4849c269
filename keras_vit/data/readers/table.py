"""The second step in reading a label file: headers and options say what each column holds.

Cells confirm a reading or lead to an error, so that more rows or fewer never give another reading.
"""

from __future__ import annotations

import collections
import functools
import os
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
_NOTES = re.compile(r"(?i)text|caption|prompt|description|notes?|comments?|remarks?")
# Label Studio's, Vertex AI's and that of our own `classify`.
_EXPORTED = re.compile(r"(?i)choices?|(classification)?annotations?|prediction")
_NO_IMAGE = re.compile(r"(?i)mask.*|thumb.*")
_ID = r"[ _.-]?(id|no\.?|nr\.?|num|number|code|name)"
# The widest first, since a patient may have several studies.
_GROUPS = [re.compile(f"(?i){x}({_ID})?") for x in ("patient", "subject", "participant", "group")]
_GROUPS += [re.compile(f"(?i){x}{_ID}") for x in ("person", "case", "study", "lesion", "slide", "video")]
_TOPIC = re.compile(r"(?i)subject|group")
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


def is_declared(title: str) -> bool:
    """Whether a header says that its cells are labels."""
    return any(x.fullmatch(title) for x in (LABEL, LABELS, _EXPORTED))


class Table:
    """A label file's rows, the `files` that each may name, and the positions of the columns that matter."""

    header: list[str]
    rows: list[Row]
    width: int
    image: int

    def __init__(self, paths: Sequence[str], options: Options) -> None:
        self.name = escaped(os.path.commonpath(paths) if len(paths) > 1 else paths[0])
        self.options, self.read = options, read_rows(paths, options.encoding)
        if all(IMAGE_HEADER.fullmatch(cells[0]) for _, cells in self.read.rows):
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
        self.named = [] if self.by_folder else [self.position("label_columns", x) for x in wanted]
        taken = {self.image, *self._given("group_column"), *self._given("split_column")}
        # pandas writes its index as a column without a header.
        filled = [c for c in range(self.width) if (self.title(c) if self.header else any(self.cells(c)))]
        self.others = [c for c in filled if c not in taken]
        self.has_only_classes = os.path.basename(paths[0]) == "_classes.csv"  # Roboflow's, with any names.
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

    def flag_share(self, columns: Sequence[int]) -> float:
        """The share of the filled rows that hold only yes and no in these columns."""
        counts = collections.Counter(zip(*map(self.cells, columns), strict=True))
        filled = {row: count for row, count in counts.items() if not MISSING.issuperset(row)}
        fitting = sum(count for row, count in filled.items() if {-1, 0, 1}.issuperset(map(as_flag, row)))
        return fitting / (sum(filled.values()) or 1)

    def ambiguous(self, question: str, readings: Sequence[str]) -> ValueError:
        return ValueError(
            f"Cannot tell {question} in {self.name}. {self._start()} Pass {'; or '.join(readings)}."
        )

    def _start(self) -> str:
        rows = [self.read.header] * bool(self.read.header) + [cells for _, cells in self.read.rows[:3]]
        return f"It starts {' / '.join(repr(','.join(x[:60] for x in row)[:200]) for row in rows)}."

    def _as(self, name: str, column: int) -> str:
        return option(name, self.title(column) or column)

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
            f"{self.titles(range(self.width))}; pass one header, or a position from 0."
        )

    def _given(self, name: str) -> list[int]:
        column = getattr(self.options, name)
        try:
            return [] if column in (None, NONE) else [self.position(name, column)]
        except ValueError:
            if name == "group_column" and self.options.scoring:  # A second file need not have it.
                return []
            raise

    def _find_images(self, finder: FileFinder, is_last: bool) -> bool:
        """Split off the header and choose the image column, if the images are where `finder` looks."""
        read = self.read
        for line, cells in read.rows if read.delimiter else ():
            long = (cell for cell in cells if "\n" in cell and read.delimiter in cell)
            if any(finder.is_name(x.strip(' "')) for cell in long for x in re.split("[\n,;\t|]", cell)):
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
        free = [] if self.has_only_classes else [c for c in self.others if c not in labels]
        # fastai's is_valid marks the rows of one split. Among columns of classes, "train" is a vehicle.
        markers = {
            role_of(title)[0]: c
            for c in given or free
            if role_of(title := self.title(c))[0]
            and (given or title.lower().startswith("is") or (labels and not role_of(title)[1]))
            and self.flag_share([c])
        }
        for column in markers.values():
            if self.title(column).lower() == "valid" and self.options.split_column is None:
                raise self._could_be_splits(column)
        columns = [c for c in given if any(role_of(x)[0] for x in set(self.cells(c)))]
        columns = columns or [c for c in free if self._names_splits(c, bool(labels))]
        folds = [c for c in given or self.titled(_FOLD, _SPLIT) if c not in (*columns, *markers.values())]
        self.others = [c for c in self.others if c not in (*columns, *markers.values())]
        if self.options.split_column == NONE:
            return [], folds
        if len({tuple(role_of(x)[0] for x in self.cells(c)) for c in columns}) > 1:
            readings = [self._as("split_column", c) for c in columns]
            raise self.ambiguous("which column names the splits", readings)
        if not markers or (columns and not given):
            return self.cells(columns[0]) if columns else [], folds
        splits = ["test" if "train" in markers else "train"] * len(self.rows)
        for role in (x for x in ROLES if x in markers):
            marks = zip(self.cells(markers[role]), splits, strict=True)
            splits = [role if as_flag(mark) == 1 else split for mark, split in marks]
        return splits, folds

    def _names_splits(self, column: int, has_labels: bool) -> bool:
        """Whether its cells say train, val and test. That may be under any header, or none."""
        values = {x for x in set(self.cells(column)) - MISSING if not has_image_suffix(x)}
        words = {x: role_of(x) for x in values} if len(values) < 20 else {}
        if _SPLIT.fullmatch(self.title(column)):
            return any(role for role, _ in words.values())
        # Neither valid beside invalid, nor train among vehicles, holds anything out.
        exact = {x.lower() for x, (role, rest) in words.items() if role and not rest}
        is_pure = all(role for role, _ in words.values())
        if exact <= {"valid"} or (self.others == [column] and not (is_pure or self.by_folder)):
            return False
        if is_pure and (has_labels or len(values) > 1):
            return exact != {"train"} or len(values) > 1 or MISSING.isdisjoint(self.cells(column))
        if (is_pure or exact != {"train"}) and self.options.split_column is None:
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
        needs_fold = bool(values and (wanted is not None or is_coded))
        return RowSplits(self.name, splits, labelled, values, needs_fold)

    def group_column(self, labels: Sequence[int]) -> list[int]:
        if self.options.group_column is not None or self.options.group_pattern is not None:
            return self._given("group_column")
        headed = (c for pattern in _GROUPS for c in self.titled(pattern) if c not in labels)
        return [c for c in headed if not MISSING.issuperset(self.cells(c))][:1]

    def aside(self) -> list[int]:
        """The columns whose headers say that they hold no labels."""
        return self.titled(*_GROUPS, ID_HEADER, _NOTES) + self.folds

    def label_columns(self, in_class_folders: bool) -> list[int]:
        """Nothing, if the labels can only be the names of the folders."""
        if self.named or self.by_folder:
            return self.named
        aside = self.aside()
        rest = [c for c in self.others if c not in aside]
        # Beside class folders, captions and patients are no labels. A "subject" or "group" may be.
        if not rest and (self.others == self.folds or (in_class_folders and not self.titled(_TOPIC))):
            return []
        if len(self.others) == 1 or self.has_only_classes:
            return self.others
        if self.header:
            return self._by_header(rest, aside)
        after = [c for c in self.others if c > self.image]
        if self.flag_share(self.others) == 1:
            raise ValueError(f"{self.name} has columns of zeros and ones; add a header that names each one.")
        # `0001 Boeing 707` may have one label or two.
        multi_label, has_words = self.options.multi_label, self.read.delimiter == " "
        if after and (multi_label or (has_words and multi_label is False)):
            return after
        readings = [f"{option('multi_label', True)} if each cell after the image is a label"] * bool(after)
        readings += [f"{option('multi_label', False)} if they are one"] * has_words
        raise self.which_labels(self.others, readings)

    def _by_header(self, rest: list[int], aside: list[int]) -> list[int]:
        declared, numbered = self.titled(LABEL, LABELS) or self.titled(_EXPORTED), self.titled(NUMBERED)
        # With one stray value it is still a class, so that the error can name the line.
        flags = [c for c in rest if self.flag_share([c]) >= 0.5 or MISSING.issuperset(self.cells(c))]
        rivals = [c for c in aside if self.flag_share([c]) == 1]
        rivals += [c for c in rest if role_of(self.title(c)) in (("validation", []), ("test", []))]
        rivals += [c for c in flags if numbered and c not in numbered]
        # Among columns of yes and no, one called label, fold or test may be a class like the others.
        every = sorted({*flags, *rivals})
        in_doubt = flags == rest and any(self.flag_share([c]) for c in rest) and len(every) > 1
        if declared:
            if len(declared) == 1 and not (in_doubt and (len(every) > 2 or self.options.multi_label)):
                return declared
        elif not (in_doubt and rivals) and (numbered or in_doubt or len(rest) == 1):
            return numbered or rest
        sets = dict.fromkeys([tuple(c for c in flags if c not in rivals + declared), tuple(every)])
        named = [option("label_columns", list(map(self.title, x))) for x in sets if len(x) > 1]
        raise self.which_labels(declared or rest or aside, [f"{x} if each is a class" for x in named])

    def which_labels(self, columns: list[int], readings: list[str]) -> ValueError:
        for column in columns[:8]:
            if example := next(filter(None, self.cells(column, SAMPLE)), ""):
                readings.append(f"{self._as('label_columns', column)} for labels such as {example[:40]!r}")
        if len({os.path.dirname(x) for found in self.files for x in found}) > 1 or not readings:
            readings.append(f"{option('label_columns', FOLDERS)} if the images' folders are the classes")
        return self.ambiguous("which columns hold the labels", readings)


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
