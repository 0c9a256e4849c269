"""The flags that say how labelled images are read."""

from __future__ import annotations

import argparse
from typing import Any

DATA = "a folder of class folders, a label file or a TFDS name"
DATA_DIR = str, "TFDS's folder (default: TFDS_DATA_DIR, or ~/tensorflow_datasets)"
SCORE_SEEN = bool, "also score images that the model has learned from, and their near-duplicates"


def add_flags(parser: Any, **flags: tuple[Any, str]) -> None:
    """Flags that are `None` unless given, each from its type or its choices, and its help.

    `bool` makes a switch, which `--no_name` turns off.
    """
    for name, (kind, help) in flags.items():
        if kind is bool:
            parser.add_argument(f"--{name}", action="store_true", default=None, help=help)
            parser.add_argument(f"--no_{name}", dest=name, action="store_false", default=None)
        else:
            parser.add_argument(f"--{name}", help=help, **{"type" if callable(kind) else "choices": kind})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    purpose = "These name groups of related images, and settle how DATA is read if that is ambiguous."
    add_flags(
        parser.add_argument_group("reading DATA", purpose),
        multi_label=(bool, "an image may have any number of classes (default: as DATA shows)"),
        regression=(bool, "the labels are columns of numbers to predict, and not classes"),
        decimal=(str, "their decimal mark, . or a comma, if cells such as 1,234 leave it open"),
        image_column=(str, "the header or position of the column that names the images"),
        label_columns=(str, "the headers or positions of the label columns, with commas; or folders"),
        split_column=(str, "the column of splits or folds, if DATA does not declare it; or none"),
        group_column=(str, "a column whose equal values, such as ids, stay in one split; or none"),
        group_pattern=(str, r"a regular expression that finds such a group in each path, as 'part(\d+)_'"),
        separator=(str, "the character between several labels in one cell"),
        uncertain=(str, "what -1 means in a column of ones and zeros: negative, positive or skip"),
        root=(str, "the folder that holds a label file's images, if they are not beside it"),
        encoding=(str, "the text encoding of a label file, such as cp1252"),
        class_names=(str, "the names of all the classes, in order, separated by commas"),
        data_dir=DATA_DIR,
    )
