"""Data sets from a label file. `rows` reads it, and `table` and `cells` give the rows their meaning."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np

from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data.dataset import Dataset
from keras_vit.data.groups import Groups, read_groups
from keras_vit.data.images.find import refuse_unreadable
from keras_vit.data.labels import LabelCollector, preview, spellings
from keras_vit.data.readers import cells, values
from keras_vit.data.readers.options import FOLDERS, NONE, Column, Options, Path
from keras_vit.data.readers.own_splits import left_out, matched, splits_in_paths
from keras_vit.data.readers.table import LABELS, MISSING, Table, is_declared
from keras_vit.data.stores import FileStore, MemoryStore, Store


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
    regression: bool = False,
    decimal: Literal[".", ","] | None = None,
) -> Dataset | tuple[Dataset, Dataset]:
    """Read the images that a table lists: CSV, TSV, JSON, JSON Lines, Excel or Parquet.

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
        label_columns: The column of labels, a list of such columns or of classes, or `"folders"`.
        separator: What separates the labels within a cell.
        encoding: The file's encoding, if it is not UTF-8 or UTF-16.
        on_error: `"skip"` decodes every image now and leaves out the missing and the unreadable.
        uncertain: What -1 means in a class's column: `"negative"`, `"positive"`, or `"skip"` the row.
        split_column: The column of splits or folds, if the file does not declare it. `"none"` reads all rows.
        group_column: The column whose equal values no split may divide, or `"none"`. By default, one with a
            header such as `group`, `patient` or `subject`.
        group_pattern: In its place, a regular expression for the paths, as in `Dataset.with_groups`.
        regression: The labels are numbers to predict, by default every column of them. `class_names` are then
            the columns' names. A row with an empty cell is left out.
        decimal: The decimal mark of those numbers, if cells such as `1,234` leave it open.

    Returns:
        A `Dataset` of the training rows or, with `validation`, the training and the validation `Dataset`.

    Example:

    ```python
    train, val = kv.data.from_csv("parts/labels.csv", validation=0.2, group_column="part")
    ```
    """
    options = (root, image_column, label_columns, separator, encoding, uncertain, split_column)
    checked = Options(
        class_names, multi_label, on_error, *options, group_column, group_pattern, regression, decimal
    )
    return LabelFile([path], checked).sets(validation, seed)


class LabelFile:
    """The labels and the split of each row.

    If the images lie `in_class_folders` and the file says nothing else of their classes, `by_folder` is true.
    """

    def __init__(self, paths: Sequence[Path], options: Options, in_class_folders: bool = False) -> None:
        self.options, self.table = options, (table := Table([os.path.expanduser(x) for x in paths], options))
        parents = [os.path.dirname(found[0]) if found else "" for found in table.files]
        splits = splits_in_paths(parents, os.path.basename(paths[0]))
        which = slice(1) if in_class_folders else slice(-1, None)
        folders = [
            tuple(x for x in parent.split(os.sep) if x and x != split)[which]
            for parent, split in itertools.zip_longest(parents, splits)
        ]
        self.columns = [] if options.regression else table.label_columns(in_class_folders)
        self.by_folder, self.may_be_empty = table.by_folder or (in_class_folders and not self.columns), False
        self.labels: list[cells.Labels]
        self.class_names: Sequence[str] | None
        if options.regression:
            self.columns, self.value_names = values.value_columns(table)
            self.values = values.read_values(table, self.columns)
            self.class_names, self.by_folder = None, False
            # As text, a row's numbers go through the checks of any label.
            self.labels = [None if "nan" in x else (x,) for x in map(str, self.values.tolist())]
        elif not self.by_folder:
            self.labels, self.class_names, self.may_be_empty = self._labels()
            pairs = {pair for pair in zip(folders, self.labels, strict=True) if pair[0]}
            self.by_folder = in_class_folders and len(pairs) == len(dict(pairs)) == len({x for _, x in pairs})
            is_plain = len(self.columns) > 1 or is_declared(table.title(self.columns[0]))
            if in_class_folders and not (self.by_folder or is_plain):
                raise table.which_labels(self.columns, [])
        if self.by_folder:
            self.labels, self.class_names, self.columns = list(folders), options.class_names, []
        if any(x == (split,) != ("train",) for x, split in zip(self.labels, splits, strict=False)):
            splits = []  # The classes are called test and control, say.
        self.group = table.group_column(self.columns)
        self.splits = table.row_splits(splits, self.columns, list(map(bool, self.labels)))

    def _labels(self) -> tuple[list[cells.Labels], Sequence[str] | None, bool]:
        """Each row's labels, the classes if they are known, and whether a blank means "none of them"."""
        table, columns, options = self.table, self.columns, self.options
        if not columns:
            raise ValueError(
                f"{table.name} has no column beside the images that could hold labels; add one, pass "
                f"{option('label_columns', FOLDERS)} if the folders are the classes, or use "
                "keras_vit.data.unlabelled."
            )
        titles, flags = [table.title(column) for column in columns], cells.are_classes(table, columns)
        plural = any(map(LABELS.fullmatch, titles))
        several = plural if options.multi_label is None else options.multi_label
        if not (flags or several or options.class_names or options.separator):
            values.refuse_fractions(table, columns)
        for row, (_, whole) in enumerate(table.rows):
            if len(whole) > table.width and (flags or not several or columns[-1] < table.width - 1):
                raise ValueError(
                    f"{table.where(row)} has {len(whole)} cells where {table.width} are expected; put quotes "
                    f"around a cell that holds the delimiter, or pass {option('multi_label', True)} if they "
                    "are further labels."
                )
        if flags:  # Roboflow marks the images that nobody has labelled.
            labels = [None if x == ("Unlabeled",) else x for x in cells.flagged(table, columns)]
            return labels, options.class_names or [x for x in titles if x != "Unlabeled"], True
        labels, images = cells.written(table, columns), table.cells(table.image)
        is_ours = titles == ["prediction"] and {"rank", "confidence", "error"} <= set(table.header)
        labels = cells.predicted(table, labels) if is_ours else cells.without_absent(table, columns, labels)
        known = options.class_names or table.read.classes.get(titles[0])
        spelt = spellings((name for row in labels for name in row or ()), known or ())
        count = min(len(set(spelt.values())), len(set(labels)))
        if count > 0.75 * len(set(images)) > 7.5 and not (known or options.scoring or options.multi_label):
            readings = [
                f"{option('label_columns')}=... for another column if they are names or captions",
                f"{option('separator')}=... for what divides them if they are tags",
                f"{option('class_names')}=... if they are classes",
                f"{option('regression', True)} if they are numbers to predict",
            ]
            what = f"{count:,} classes for {len(set(images)):,} images under {table.titles(columns)}"
            raise table.ambiguous(f"what the {what} are", readings)
        return [row and tuple(dict.fromkeys(map(spelt.__getitem__, row))) for row in labels], known, plural

    def sets(self, validation: float | Path | None, seed: int, held_out: bool = False) -> Any:
        """`from_csv`'s result. With `held_out`, the file's own validation or test rows come unasked."""
        options = self.options
        if isinstance(validation, str | os.PathLike) and os.path.isfile(os.path.expanduser(validation)):
            train = self.sets(None, seed)
            return matched(train, LabelFile([validation], options.for_validation()).sets(None, 0))
        rows, val, fraction = self.splits.choose(validation, held_out, options.scoring)
        is_dealt = (fraction or held_out) and not (val or options.scoring)
        if is_dealt and self.group and options.group_column is None and not options.regression:
            groups = self.table.cells(self.group[0])
            pairs = {(x, groups[row] or row) for row in rows for x in self.labels[row] or ()}
            if len(pairs) == len(dict(pairs)) > 0:
                raise ValueError(
                    f"Each class of {self.table.name} lies in one {self.table.titles(self.group)}, so none "
                    f"could be scored; add others, or pass {option('group_column', NONE)}."
                )
        return matched(self.dataset(rows), self.dataset(val) if val else fraction, seed)

    def dataset(self, listed: Sequence[int]) -> Dataset:
        table, options, names = self.table, self.options, self.table.cells(self.table.image)
        if (multi_label := options.multi_label) is None:
            multi_label = any(len(labels or ()) > 1 for labels in self.labels)
            empty = [names[row] for row in listed if self.may_be_empty and self.labels[row] == ()]
            is_plural = set(self.columns) & set(table.titled(LABELS))
            if empty and is_plural and not (multi_label or options.scoring):
                readings = [f"{option('multi_label', True)} if it has none of the classes"]
                readings.append(f"{option('multi_label', False)} to leave it out as not yet labelled")
                raise table.ambiguous(f"why {empty[0]!r} has no label", readings)
            multi_label |= bool(empty)
        rows = [row for row in listed if self.labels[row] or (multi_label and self.labels[row] is not None)]
        if not any(self.labels[row] for row in rows):
            raise ValueError(
                f"No row of {table.name} has a label; fill them in, or pass {option('label_columns')}=..."
            )
        store: Store = FileStore(table.root, (self._file(row, names[row]) for row in rows))
        first: dict[str, int] = {}
        owners = np.array([first.setdefault(store[index], index) for index in range(len(rows))])
        if table.inside:
            images = [table.inside[table.rows[row][0] - 1] for row in rows]
            store = MemoryStore(images, [f"{table.name}, {names[row]}" for row in rows])
        collector = LabelCollector()
        for row in rows:
            collector.add(self.labels[row] or (), table.where(row))
        labels, classes = collector.finish(self.class_names)
        # One row for each image, so that none lands in two splits.
        kept, images_of = np.unique(owners, return_inverse=True)
        labels = labels.merged(images_of) if (repeats := len(kept) < len(rows)) else labels
        for image in () if multi_label else np.flatnonzero(labels.sizes() > 1):
            lines = [rows[index] for index in np.flatnonzero(images_of == image)[:5]]
            way = f", or pass {option('multi_label', True)} if it has them all" * (not options.regression)
            raise ValueError(
                f"{table.where(*lines)}: {names[lines[0]]!r} has different labels; leave it one{way}."
            )
        if repeats and len(kept) > 1 and labels.sizes().min() == len(classes) > 1:
            raise ValueError(
                f"{table.name} lists every label for every image; remove the rows that do not hold, or mark "
                "them with 0 in a column called present."
            )
        origin = f"{table.name}, images in column {table.titles([table.image])}, labels in "
        origin += "the folders' names" if self.by_folder else table.titles(self.columns)
        origin += f", groups in {table.titles(self.group)}" * bool(self.group) + self.splits.note(listed)
        unlabelled = {names[row] for row in listed} - {names[row] for row in rows}
        origin += left_out(table.name, "images without a label", sorted(unlabelled))
        if negatives := int((labels.sizes() == 0).sum()):
            origin += f", with {negatives:,} images of none of the classes"
        dataset = Dataset(
            store, labels, classes, multi_label=multi_label, rows=kept if repeats else None, origin=origin
        )
        if options.regression:
            dataset = dataset._with_values(self.values[rows][kept], self.value_names)
        dataset = dataset.with_groups(options.group_pattern)
        if self.group:
            dataset = dataset._replace(groups=self._groups(rows, owners, [names[rows[x]] for x in kept]))
        return dataset.readable() if options.on_error == "skip" else dataset

    def _groups(self, rows: list[int], owners: np.ndarray, names: list[str]) -> Groups | None:
        """The group of each image. `owners` has, for each of `rows`, the first that names the same image."""
        table = self.table
        values = np.array(["" if x in MISSING else x for x in table.cells(self.group[0])], object)[rows]
        for index in np.flatnonzero(values != values[owners]):
            raise ValueError(
                f"{table.where(rows[owners[index]], rows[index])} put one image in different groups; "
                "correct one."
            )
        where = f"The column {table.titles(self.group)} of {table.name}"
        return read_groups(values[np.unique(owners)], names, where) if any(values) else None

    def _file(self, row: int, text: str) -> str:
        found, where, root = self.table.files[row], self.table.where, escaped(self.table.root or ".")
        if len(found) > 1:
            raise ValueError(
                f"{where(row)} names {text!r}, which could be {preview(sorted(found))}; write the whole "
                f"path, or pass {option('root')}=... for the folder that is meant."
            )
        if not found and self.options.on_error != "skip":
            raise FileNotFoundError(
                f"{where(row)} names {text[:200]!r}, which is no file under {root}; "
                f"correct or remove the line, or pass {option('on_error', 'skip')}."
            )
        refuse_unreadable(found)
        return found[0] if found else text
