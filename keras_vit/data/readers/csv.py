"""Data sets from a label file: CSV or JSON Lines.

Options and headers decide how a file is read, content only confirms, and two possible readings are an error.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np

from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data.dataset import Dataset
from keras_vit.data.groups import Groups, read_groups
from keras_vit.data.labels import LabelCollector, preview
from keras_vit.data.readers.csv_columns import MISSING
from keras_vit.data.readers.csv_labels import read_labels
from keras_vit.data.readers.csv_splits import choose_rows, split_columns
from keras_vit.data.readers.csv_table import Table, read_table
from keras_vit.data.readers.options import Column, Options, Path
from keras_vit.data.splits import paired, split_if_asked
from keras_vit.data.stores import FileStore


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
    uncertain: Literal["negative", "positive", "skip"] | None = None,
    split_column: Column | None = None,
    group_column: Column | None = None,
    group_pattern: str | None = None,
) -> Dataset | tuple[Dataset, Dataset]:
    """Read the images that a CSV or JSON Lines file lists.

    Labels are one per row, several in a cell (`cat;dog`), or a column of 0 and 1 for each class. If the file
    leaves something ambiguous, the error says which option to pass. A column is given by its header, or by
    its position from 0.

    Args:
        path: The label file.
        validation: A fraction to hold out, a second file like the first, or a value of the split column.
        seed: The same seed holds out the same images.
        class_names: The classes in order, such as a trained model's. By default, the labels found, sorted.
        multi_label: `None` decides by whether any row has several labels. `False` splits no cell.
        root: The folder that holds the images; by default the file's own.
        image_column: The column that names the images.
        label_columns: The column of labels, or a list of such columns or of those that are classes.
        separator: What separates the labels within a cell.
        encoding: The file's encoding, if it is not UTF-8 or UTF-16.
        on_error: `"skip"` decodes every image now and leaves out the missing and the unreadable.
        uncertain: What -1 means in a class's column: `"negative"`, `"positive"`, or `"skip"` the row.
        split_column: The column that gives each row's split. Only its training rows are trained on.
        group_column: The column whose equal values no split may divide, such as a part's number.
        group_pattern: In its place, a regular expression for the paths, as in `Dataset.with_groups`.

    Returns:
        A `Dataset` or, with `validation`, the training and the validation `Dataset`.

    Example:

    ```python
    train, val = kv.data.from_csv("parts/labels.csv", validation=0.2, group_column="part")
    ```
    """
    options = (root, image_column, label_columns, separator, encoding, uncertain, split_column)
    checked = Options(class_names, multi_label, on_error, *options, group_column, group_pattern)
    return LabelFile(path, checked).sets(validation, seed)


class LabelFile:
    """The file, the labels and the split of each row."""

    def __init__(self, path: Path, options: Options) -> None:
        self.options, self.table = options, read_table(os.path.expanduser(path), options)
        self.labels = read_labels(self.table, options)
        self.splits = split_columns(self.table, options.split_column, self.labels.columns)

    def sets(self, validation: float | Path | None, seed: int, held_out: bool = False) -> Any:
        """`from_csv`'s result. With `held_out`, the file's own validation or test rows come unasked."""
        if isinstance(validation, str | os.PathLike) and os.path.isfile(os.path.expanduser(validation)):
            return paired(
                self.sets(None, seed), LabelFile(validation, self.options.for_validation()).dataset()
            )
        train, val, fraction = choose_rows(self.table.name, self.splits, validation, held_out)
        if val is None:
            return split_if_asked(self.dataset(train), fraction, seed)
        return paired(self.dataset(train), self.dataset(val))

    def dataset(self, rows: Sequence[int] | None = None) -> Dataset:
        table, read, skip = self.table, self.labels, self.options.on_error == "skip"
        rows = [row for row in rows or range(len(table.rows)) if read.of_rows[row] is not None]
        collector, store = LabelCollector(), FileStore(table.root, (_file(table, row, skip) for row in rows))
        for row in rows:
            collector.add(read.of_rows[row] or (), table.where(row))
        labels, names = collector.finish(read.class_names)
        if not labels.values.size:
            raise ValueError(
                f"No row of {table.name} has a label; fill them in, or pass {option('label_columns')}=..."
            )
        sizes, multi_label = labels.sizes(), self.options.multi_label
        if multi_label is None:
            multi_label = bool((sizes > 1).any() or (read.may_be_empty and not sizes.all()))
        first: dict[str, int] = {}
        owners = np.array([first.setdefault(store[index], index) for index in range(len(rows))])
        for index in () if multi_label else np.flatnonzero(sizes != 1):
            raise ValueError(
                f"{table.where(rows[index])} has {sizes[index] or 'no'} labels; give it exactly one or "
                f"remove it, or pass {option('multi_label', True)} if an image may have any number."
            )
        for index in () if multi_label else np.flatnonzero(labels.values != labels.values[owners]):
            raise ValueError(
                f"{table.where_both(rows[owners[index]], rows[index])} give {store.name(int(index))!r} "
                f"different labels; remove one, or pass {option('multi_label', True)} if it has both."
            )
        kept = None
        if len(first) < len(rows):  # One row for each image, so that none lands in two splits.
            kept, images = np.unique(owners, return_inverse=True)
            labels = labels.merged(images)
        columns = f"images in column {table.titles([table.image])}, labels in {table.titles(read.columns)}"
        columns += "" if table.group is None else f", groups in {table.titles([table.group])}"
        dataset = Dataset(
            store, labels, names, multi_label=multi_label, rows=kept, origin=f"{table.name}, {columns}"
        )
        if table.group is None:
            dataset = dataset.with_groups(self.options.group_pattern)
        else:
            dataset = dataset._replace(groups=_groups(table, rows, owners))
        return dataset.readable() if skip else dataset


def _groups(table: Table, rows: list[int], owners: np.ndarray) -> Groups:
    """The group of each image. `owners` has, for each of `rows`, the first that names the same image."""
    assert table.group is not None
    cells = np.array(["" if (x := table.cell(row, table.group)) in MISSING else x for row in rows], object)
    for index in np.flatnonzero(cells != cells[owners]):
        raise ValueError(
            f"{table.where_both(rows[owners[index]], rows[index])} "
            f"put {table.cell(rows[index], table.image)!r} in different groups; correct one."
        )
    kept, where = np.unique(owners), f"The column {table.titles([table.group])} of {table.name}"
    return read_groups(cells[kept], [table.cell(rows[index], table.image) for index in kept], where)


def _file(table: Table, row: int, may_be_missing: bool) -> str:
    found, text = table.files[row], table.cell(row, table.image)
    if len(found) > 1:
        raise ValueError(
            f"{table.where(row)} names {text!r}, which could be {preview(sorted(found))}; write the whole "
            f"path, or pass {option('root')}=... for the folder that is meant."
        )
    if not found and not may_be_missing:
        raise FileNotFoundError(
            f"{table.where(row)} names {text[:200]!r}, which is no file under {escaped(table.root or '.')}; "
            f"correct or remove the line, or pass {option('on_error', 'skip')}."
        )
    return found[0] if found else text
