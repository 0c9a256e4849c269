"""The flags that say how labelled images are read."""

from __future__ import annotations

import argparse
import contextlib
import csv
import os
from collections.abc import Mapping
from typing import Any

# The readers' options that take text, with their help.
TEXT_OPTIONS = {
    "image_column": "the header or position of the column that names the images",
    "label_columns": "the headers or positions of the label columns, separated by commas",
    "split_column": "the header of the column that says which split a row belongs to",
    "group_column": "the header of a column, such as a part's id, whose equal values stay in one split",
    "group_pattern": r"a regular expression that finds such a group in each path, such as 'part(\d+)_'",
    "separator": "the character between several labels in one cell",
    "uncertain": "what -1 means in a column of ones and zeros: negative, positive or skip",
    "root": "the folder that holds a label file's images, if they are not beside it",
    "encoding": "the text encoding of a label file, such as cp1252",
    "class_names": "the names of all the classes, in order, separated by commas",
    "data_dir": "TFDS's folder (default: TFDS_DATA_DIR, or ~/tensorflow_datasets)",
}
_LISTS = ("label_columns", "class_names")


def add_switch(parser: Any, name: str, help: str) -> None:
    """`--name` and `--no_name`; with neither the value is `None`."""
    parser.add_argument(f"--{name}", action="store_true", default=None, help=help)
    parser.add_argument(f"--no_{name}", f"--no-{name}", dest=name, action="store_false", default=None)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "reading DATA",
        "These name groups of related images, and settle how DATA is read if that is ambiguous.",
    )
    add_switch(group, "multi_label", "an image may have any number of classes (default: as DATA shows)")
    for name, help in TEXT_OPTIONS.items():
        group.add_argument(f"--{name}", help=help)


def reader_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `open_source` among the flags' values."""
    names = (*TEXT_OPTIONS, "multi_label", "on_error", "split")
    options = {name: values[name] for name in names if values.get(name) is not None}
    # As a line of CSV, so that a name with a comma can be quoted.
    lists = {
        name: next(csv.reader([options[name]], skipinitialspace=True)) for name in _LISTS if name in options
    }
    return options | lists


def validation(text: str) -> float | str | None:
    """A fraction, or a name. A whole number stays text, since it may be a fold of the split column."""
    try:
        return text if text.isdecimal() else float(text) or None
    except ValueError:
        return None if text.lower() == "none" else text


def held_out(values: Mapping[str, Any]) -> float | str | None:
    """The `validation` of `open_source` among the flags' values."""
    given = values["validation"]
    if not (isinstance(given, str) and given.isdecimal()) or values["split_column"]:
        return given
    # Only a label file has folds, and there 0 needs --split_column, since it also means none.
    return (
        given
        if int(given) and (os.path.isfile(values["data"]) or os.path.exists(given))
        else float(given) or None
    )


def open_for_training(values: Mapping[str, Any]) -> tuple[Any, Any]:
    """The training and held-out images that the flags' values name."""
    import keras_vit as kv
    from keras_vit.training.engine import continuing

    def read(on_error: str) -> tuple[Any, Any]:
        options: dict[str, Any] = reader_options(values) | {"on_error": on_error}
        return kv.data.open_source(
            values["data"], validation=held_out(values), seed=values["seed"], **options
        )

    if values["on_error"] == "raise":
        return read("raise")
    # `train` passes over damaged images itself. Dropping them here would change the split whenever one more
    # goes bad, so that is left for rows that name no file, and for runs that began by dropping.
    with contextlib.suppress(ValueError, OSError):
        parts = read("raise")
        images = sum(len(part) for part in parts if part is not None)
        if (continuing.stored_image_count(values["run_dir"]) or images) >= images:
            return parts
    return read("skip")
