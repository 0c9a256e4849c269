"""Data sets from a CSV file of image paths and labels."""

from __future__ import annotations

import array
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, overload

import numpy as np

from keras_vit.checks import check_choice
from keras_vit.data.dataset import Dataset
from keras_vit.data.labels import LabelCollector, SparseLabels, check_class_names, preview
from keras_vit.data.readers.csv_labels import as_flag, find_separators, labels_in
from keras_vit.data.readers.csv_layout import (
    Column,
    LabelColumns,
    Table,
    cell,
    find_label_columns,
    find_table,
)
from keras_vit.data.readers.csv_paths import has_image_suffix
from keras_vit.data.readers.csv_text import Row, find_encoding, read_rows
from keras_vit.data.readers.train_val import paired, split_if_asked
from keras_vit.data.stores import FileStore

Path = str | os.PathLike[str]


@overload
def from_csv(path: Path, *, validation: None = None, **options: Any) -> Dataset: ...
@overload
def from_csv(path: Path, *, validation: float | Path, **options: Any) -> tuple[Dataset, Dataset]: ...
def from_csv(  # type: ignore[misc]
    path: Path,
    *,
    validation: float | Path | None = None,
    seed: int = 0,
    class_names: Sequence[str] | None = None,
    multi_label: bool | None = None,
    root: Path | None = None,
    image_column: Column | None = None,
    label_columns: Column | Sequence[Column] | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    on_error: Literal["raise", "skip"] = "raise",
) -> Dataset | tuple[Dataset, Dataset]:
    """The images that a CSV file lists, or (training, validation) sets.

    Labels are one per row, several in a cell (`cat;dog`), or a column of 0 and 1 for each class. The
    options are for files that leave something ambiguous; the error says which one to pass.

    Args:
        validation: A fraction to hold out, or a second file like the first.
        multi_label: `None` decides by whether any row has several labels.
        root: The folder that the paths start from; by default the file's own.
        image_column, label_columns: Titles, or positions from 0.
        separator: What parts the labels within a cell.
        on_error: `"skip"` decodes every file now and leaves out the missing and the unreadable.

    Example:
        train, val = from_csv("parts/labels.csv", validation=0.2)
    """
    check_choice("on_error", on_error, ("raise", "skip"))
    check_choice("multi_label", multi_label, (None, True, False))
    names = None if class_names is None else check_class_names(class_names)
    folder = None if root is None else os.path.expanduser(root)

    def read(file: Path) -> Dataset:
        file = os.path.expanduser(file)
        text_encoding = encoding or find_encoding(file)
        table = find_table(file, text_encoding, folder, image_column)
        columns = find_label_columns(file, table, label_columns, multi_label)
        dataset = _Reader(file, text_encoding, table, columns).read(names, multi_label, separator, on_error)
        return dataset.readable() if on_error == "skip" else dataset

    if isinstance(validation, str | os.PathLike):
        return paired(read(path), read(validation))
    return split_if_asked(read(path), validation, seed)


@dataclass(frozen=True)
class _Reader:
    """Streams the file twice: how a cell is parted depends on all the other cells."""

    path: str
    encoding: str
    table: Table
    layout: LabelColumns

    def read(
        self,
        class_names: tuple[str, ...] | None,
        multi_label: bool | None,
        separator: str | None,
        on_error: str,
    ) -> Dataset:
        known = frozenset(class_names or ())
        separators = [separator] if separator else self._separators(multi_label, known)
        store, collector, lines = FileStore(self.table.finder.root), LabelCollector(), array.array("q")
        for line, cells in self._rows():
            store.append(self._file(line, cell(cells, self.table.image), must_exist=on_error == "raise"))
            if self.layout.flags:
                labels = self._flagged(line, cells)
            else:
                labels = [
                    x for text in self._label_cells(line, cells) for x in labels_in(text, separators, known)
                ]
            collector.add(labels, f"Line {line} of {self.path}")
            lines.append(line)
        if self.layout.flags and class_names is None:
            class_names = tuple(map(self.table.title, self.layout.columns))
        sparse, names = collector.finish(class_names)
        if not sparse.values.size:
            raise ValueError(f"No row of {self.path} has a label; fill them in, or pass label_columns.")
        if class_names is None:
            _warn_of_lookalikes(self.path, names)

        sizes = sparse.sizes()
        if multi_label is None:
            multi_label = bool(
                (sizes > 1).any() or ((self.layout.flags or self.layout.plural) and not sizes.all())
            )
        if not multi_label and (irregular := np.flatnonzero(sizes != 1)).size:
            raise ValueError(
                f"Line {lines[irregular[0]]} of {self.path} has {sizes[irregular[0]] or 'no'} labels; "
                "give it exactly one or remove it, or pass multi_label=True if an image may have any number."
            )
        rows, sparse = self._merged(store, sparse, lines, multi_label)
        return Dataset(store, sparse, names, multi_label=multi_label, rows=rows)

    def _rows(self) -> Iterator[Row]:
        for line, cells in read_rows(self.path, self.encoding, self.table.delimiter):
            image = cell(cells, self.table.image)
            is_comment = cells[0].startswith("#") and not (
                has_image_suffix(image) or self.table.finder.matches(image)
            )
            if line >= self.table.sample[0][0] and cells != self.table.header and not is_comment:
                yield line, cells

    def _separators(self, multi_label: bool | None, known: frozenset[str]) -> list[str]:
        if self.layout.flags:
            return []
        distinct = dict.fromkeys(text for row in self._rows() for text in self._label_cells(*row))
        if multi_label is False:
            return [mark for mark in ";|" if any(mark in text for text in distinct)]
        return list(find_separators(self.path, distinct, bool(multi_label or self.layout.plural), known))

    def _label_cells(self, line: int, cells: list[str]) -> list[str]:
        columns = self.layout.columns
        texts = [cell(cells, column) for column in columns]
        width = self.table.width
        if self.layout.open_ended:
            texts += cells[columns[-1] + 1 :]
        elif len(cells) > width:
            raise ValueError(
                f"Line {line} of {self.path} has {len(cells)} cells where {width} are expected; "
                f"put quotes around a cell that holds {self.table.delimiter!r}, "
                "or pass multi_label=True if they are further labels."
            )
        if any("\n" in text or "\r" in text for text in texts):
            raise ValueError(
                f"A label on line {line} of {self.path} runs over several lines; "
                "close its quote, or part labels with semicolons."
            )
        return texts

    def _flagged(self, line: int, cells: list[str]) -> list[str]:
        texts = dict(
            zip(map(self.table.title, self.layout.columns), self._label_cells(line, cells), strict=True)
        )
        if len(texts) < len(self.layout.columns):
            raise ValueError(f"Two columns of {self.path} have the same title; give each class one column.")
        for title, text in texts.items():
            if as_flag(text) is None:
                raise ValueError(f"Line {line} of {self.path} has {text!r} under {title!r}; write 0 or 1.")
        return [title for title, text in texts.items() if as_flag(text)]

    def _file(self, line: int, text: str, must_exist: bool) -> str:
        found = self.table.finder.matches(text)
        if len(found) > 1:
            raise ValueError(
                f"{text!r} on line {line} of {self.path} could be {preview(found)}; write the exact name."
            )
        if not found and must_exist:
            raise FileNotFoundError(
                f"Line {line} of {self.path} names {text[:200]!r}, which is no file under "
                f"{self.table.finder.root or '.'}; "
                'correct or remove the line, or pass on_error="skip".'
            )
        return found[0] if found else text

    def _merged(
        self, store: FileStore, labels: SparseLabels, lines: Sequence[int], multi_label: bool
    ) -> tuple[np.ndarray | None, SparseLabels]:
        """The rows to keep and their labels: one per image, so that none lands on both sides of a split."""
        hashes = np.fromiter((hash(store[row]) for row in range(len(store))), np.int64, len(store))
        _, group, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        if counts.max() == 1:
            return None, labels
        first_row: dict[str, int] = {}
        merged_into = np.arange(len(store))
        for row in np.flatnonzero(counts[group] > 1).tolist():
            merged_into[row] = first = first_row.setdefault(store[row], row)
            if not multi_label and labels.values[row] != labels.values[first]:
                raise ValueError(
                    f"Lines {lines[first]} and {lines[row]} of {self.path} give {store.name(row)} different "
                    "labels; remove one, or pass multi_label=True if it has both."
                )
        rows, owner = np.unique(merged_into, return_inverse=True)
        classes = int(labels.values.max()) + 1
        owners, values = np.divmod(np.unique(owner[labels.owners()] * classes + labels.values), classes)
        return rows, SparseLabels(np.searchsorted(owners, np.arange(len(rows) + 1)), values.astype(np.int32))


def _warn_of_lookalikes(path: str, names: Sequence[str]) -> None:
    first: dict[str, str] = {}
    for name in names:
        plain = re.sub(r"(?<=\w)[ _.-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
        if first.setdefault(plain, name) != name:
            warnings.warn(
                f"{path} has the labels {first[plain]!r} and {name!r}, which count as two classes; "
                "spell them alike if they are one.",
                stacklevel=5,
            )
            return
