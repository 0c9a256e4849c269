"""One string, as typed on a command line, to a data set."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any, Literal

from keras_vit.checks import check_choice
from keras_vit.data.dataset import Dataset
from keras_vit.data.readers import tfds
from keras_vit.data.readers.csv import from_csv
from keras_vit.data.readers.folder import from_folder, own_splits
from keras_vit.data.readers.train_val import paired

_TFDS_NAME = re.compile(r"[A-Za-z]\w*(/[\w=,.+-]+)?(:[\d*.]+)?")


def open_source(
    text: str | os.PathLike[str],
    validation: float | str | os.PathLike[str] | None = None,
    seed: int = 0,
    *,
    class_names: Sequence[str] | None = None,
    multi_label: bool | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    **options: Any,
) -> tuple[Dataset, Dataset | None]:
    """Training and validation sets from a folder, a CSV file, a TFDS name or a prepared TFDS folder.

    A source's own validation data (`val/` beside `train/`, the paper's TFDS test split) takes the place
    of a fraction. Without either, the second set is `None`. `validation` may also be a second folder or
    CSV file, or a TFDS split. `options` go to the reader.

    Example:
        train, val = open_source("parts/", validation=0.2)
    """
    check_choice("on_error", on_error, ("raise", "skip"))
    path = os.path.expanduser(text)
    named = os.fspath(validation) if isinstance(validation, str | os.PathLike) else None
    shared: dict[str, Any] = dict(seed=seed, class_names=class_names, **options)
    result: Any
    if is_tfds(path):
        builder = tfds.open_builder(path, options.get("data_dir"), options.get("download", True))
        own = None if "split" in options else tfds.own_validation_split(builder)
        chosen: Any = named or own or validation
        result = tfds.from_tfds(path, validation=chosen, **shared)
        if on_error == "skip":
            result = tuple(x.readable() for x in result) if isinstance(result, tuple) else result.readable()
    elif not os.path.exists(path):
        raise FileNotFoundError(
            f"{path} does not exist; pass a folder of class folders, a CSV file or a TFDS name."
        )
    elif named and os.path.exists(named) and os.path.isdir(named) != os.path.isdir(path):
        shared = dict(class_names=class_names, multi_label=multi_label, on_error=on_error)
        result = paired(open_source(path, **shared)[0], open_source(named, **shared)[0])
    elif os.path.isdir(path):
        splits = own_splits(path)
        chosen = named or splits.get("validation") or validation or splits.get("test")
        if isinstance(chosen, str) and not named:
            chosen = os.path.basename(chosen)
        result = from_folder(
            path, validation=validation if chosen is None else chosen, on_error=on_error, **shared
        )
    else:
        result = from_csv(path, validation=validation, multi_label=multi_label, on_error=on_error, **shared)
    train, val = result if isinstance(result, tuple) else (result, None)
    for dataset in (train, val):
        if dataset is not None and multi_label:
            dataset.multi_label = True
    return train, val


def open_train_and_test(
    text: str | os.PathLike[str], test: float | str | None, **options: Any
) -> tuple[Dataset, Dataset | None]:
    """`open_source` for scoring: a folder's own `test/` also takes the place of a fraction."""
    path = os.path.expanduser(text)
    has_own = not isinstance(test, str) and os.path.isdir(path) and len(own_splits(path)) > 1
    return open_source(text, None if has_own else test, **options)


def open_test_set(text: str | os.PathLike[str], split: str | None = None, **options: Any) -> Dataset:
    """A source's held-out split, or all of it if it has none. `split` names another of a TFDS data set."""
    path = os.path.expanduser(text)
    if is_tfds(path):
        # Opening the training split as well would index all of ImageNet.
        builder = tfds.open_builder(path, options.get("data_dir"))
        options["split"] = split or tfds.own_validation_split(builder) or "train"
    elif split or options.get("data_dir"):
        raise ValueError(
            f"A split and a data_dir are for TFDS, and {path} is local; pass the folder to score."
        )
    else:
        options.pop("data_dir", None)
    everything, held_out = open_source(path, **options)
    return held_out or everything


def is_tfds(text: str) -> bool:
    """Whether this is a prepared folder or may be a name; a mistyped file should not start a download."""
    if os.path.exists(text):
        return tfds.is_prepared_folder(text)
    if "://" in text:
        return True
    is_path = text.lower().endswith((".csv", ".tsv", ".txt")) or os.path.isdir(os.path.dirname(text))
    return not is_path and bool(_TFDS_NAME.fullmatch(text))
