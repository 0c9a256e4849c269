"""Opening a data set from one string, as the commands do: a folder, a label file or a TFDS name."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any, Literal

from keras_vit._utils.checks import check_choice
from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data.dataset import Dataset
from keras_vit.data.images.find import TABLES
from keras_vit.data.readers import tfds
from keras_vit.data.readers.csv import LabelFile
from keras_vit.data.readers.folder import listing, read_folder, split_folder, unwrapped
from keras_vit.data.readers.options import NONE, Options, Path, refuse_label_file_options
from keras_vit.data.readers.own_splits import has_labels, label_files, matched
from keras_vit.data.readers.tfds_prepare import is_prepared_folder, open_builder
from keras_vit.data.splits import choose

_TFDS_NAME = re.compile(r"[A-Za-z]\w*(/[\w=,.+-]+)?(:[\d*.]+)?")


def open_source(
    text: str | os.PathLike[str],
    validation: float | str | os.PathLike[str] | None = None,
    seed: int = 0,
    *,
    class_names: Sequence[str] | None = None,
    multi_label: bool | None = None,
    regression: bool | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    **options: Any,
) -> tuple[Dataset, Dataset | None]:
    """Read training and validation sets from any source, as the commands do.

    A source's own validation data (`val/` beside `train/`, rows marked `val`, the paper's TFDS test split)
    takes the place of a fraction.

    Args:
        text: A folder, a label file, a TFDS name or a prepared TFDS folder.
        validation: A fraction, a second folder or label file, a value of the split column, or a TFDS split.
        seed: The same seed holds out the same images.
        class_names: The classes in order, such as a trained model's. By default, the labels found, sorted.
        multi_label: `None` decides by whether any image has several labels.
        regression: The labels are a label file's columns of numbers, as in `from_csv`.
        on_error: `"skip"` decodes every image now and leaves out the missing and the unreadable.
        **options: Those of `from_folder`, `from_csv` or `from_tfds`, such as `group_column`.

    Returns:
        The training `Dataset`, and the validation `Dataset` or `None`.

    Example:

    ```python
    train, val = kv.data.open_source("parts/", validation=0.2)
    ```
    """
    check_choice("on_error", on_error, ("raise", "skip"))
    path = os.path.expanduser(text)
    options["regression"] = regression or None
    options = {name: value for name, value in options.items() if value is not None}
    result: Any
    if is_tfds(path):
        refuse_label_file_options(f"the TFDS data set {escaped(path)}", options)
        if "group_pattern" in options:
            raise ValueError(
                f"The TFDS data set {escaped(path)} has no paths; leave out {option('group_pattern')}."
            )
        options.pop("scoring", None)
        builder = open_builder(path, options.get("data_dir"), options.get("download", True))
        own = None if "split" in options else tfds.own_validation_split(builder)
        chosen: Any = choose(validation, {"validation": own} if own else {}, path)
        result = tfds.from_tfds(path, validation=chosen, seed=seed, class_names=class_names, **options)
        if on_error == "skip":
            result = tuple(x.readable() for x in result) if isinstance(result, tuple) else result.readable()
    elif not os.path.exists(path):
        raise FileNotFoundError(
            f"{escaped(path)} does not exist; pass a folder of class folders, a label file or a TFDS name."
        )
    else:
        local = Options.of(class_names=class_names, multi_label=multi_label, on_error=on_error, **options)
        result = _open_local(path, validation, seed, local)
    train, val = result if isinstance(result, tuple) else (result, None)
    for dataset in (train, val):
        if dataset is not None and multi_label:
            dataset.multi_label = True
    return train, val


def _open_local(path: str, validation: float | Path | None, seed: int, options: Options) -> Any:
    named = os.path.expanduser(validation) if isinstance(validation, str | os.PathLike) else ""
    is_source = has_labels(named) if os.path.isdir(named) else os.path.isfile(named)
    if is_source and os.path.isdir(named) != os.path.isdir(path) and options.split_column in (None, NONE):

        def one(source: str, options: Options) -> Dataset:
            is_listed = os.path.isfile(source) or label_files(source)
            sets = _open_local(source, None, seed, options if is_listed else options.for_class_folders())
            return sets[0] if isinstance(sets, tuple) else sets

        return matched(one(path, options), one(named, options.for_validation()))
    if os.path.isdir(path):
        return read_folder(path, validation, seed, options, held_out=True)
    return LabelFile([path], options).sets(validation, seed, held_out=True)


def open_train_and_test(
    text: str | os.PathLike[str], test: float | str | None, **options: Any
) -> tuple[Dataset, Dataset | None]:
    """`open_source` for scoring: a folder's own `test/` also takes the place of a fraction."""
    is_fraction = isinstance(test, float) and 0 < test < 1
    train, val = open_source(text, None if is_fraction else test, **options)
    if isinstance(test, float) and val is None:
        return train.split(test, options.get("seed", 0))
    return train, val


def open_test_set(text: str | os.PathLike[str], split: str | None = None, **options: Any) -> Dataset:
    """Read the images of a source that a model should be scored on.

    Args:
        text: A folder, a label file, a TFDS name or a prepared TFDS folder.
        split: A TFDS split, a folder beside `train/`, or a value of a label file's split column.
        **options: Those of `open_source`.

    Returns:
        A `Dataset` of that split. By default it is the source's held-out split, or all of it if it has none.

    Example:

    ```python
    test = kv.data.open_test_set("test_photos/")
    ```
    """
    path = os.path.expanduser(text)
    if is_tfds(path):
        # Opening the training split as well would index all of ImageNet.
        builder = open_builder(path, options.get("data_dir"))
        options["split"] = split or tfds.own_validation_split(builder) or "train"
    elif options.pop("data_dir", None):
        raise ValueError(
            f"The option {option('data_dir')} is for TFDS, and {escaped(path)} is local; pass the folder "
            "to score."
        )
    elif split and os.path.isdir(path) and (folder := split_folder(unwrapped(path), split)):
        path = folder
    elif split:
        local = Options.of(scoring=True, **options)
        source = listing(path, local) if os.path.isdir(path) else LabelFile([path], local)
        return source.dataset(source.splits.rows(split))
    everything, held_out = open_source(path, scoring=True, **options)
    return held_out or everything


def is_tfds(text: str) -> bool:
    """Whether this is a prepared folder or may be a name; a mistyped file should not start a download."""
    if os.path.exists(text):
        return is_prepared_folder(text)
    if "://" in text:
        return True
    is_path = text.lower().endswith((*TABLES, ".txt")) or os.path.isdir(os.path.dirname(text))
    return not is_path and bool(_TFDS_NAME.fullmatch(text))
