"""Which images are held out, for every reader and command. `stratify` deals the images of a fraction."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_vit.data.dataset import Dataset
from keras_vit.data.labels import preview, sorted_names


def choose(
    validation: float | str | os.PathLike[str] | None,
    own: Mapping[Any, str],
    source: str,
    unasked: bool = True,
) -> str | float | None:
    """The name of what to hold out, or else the fraction, or `None` for nothing.

    What the caller names comes first. Next is the source's own validation split, also in place of a
    fraction. Its test split is taken only if nothing else would be held out.

    Args:
        own: The source's names for those of "validation" and "test" that it has.
        unasked: Whether the caller expects these, as `open_source` does. A plain reader's does not.
    """
    if isinstance(validation, str | os.PathLike):
        return os.fspath(validation)
    if validation is None:
        return own.get("validation", own.get("test")) if unasked else None
    return own.get("validation", validation)


def from_flag(text: str, source: str, split_column: object) -> str | float:
    """The value of --validation as a name or a fraction, which is 0 for none."""
    # Only a label file has folds, and there 0 needs the split column, since it also means none.
    if text.isdecimal() and (
        split_column or (int(text) and (os.path.isfile(source) or os.path.exists(text)))
    ):
        return text
    try:
        return 0 if text.lower() == "none" else float(text)
    except ValueError:
        return text


def split_if_asked(dataset: Dataset, validation: float | None, seed: int) -> Any:
    """A reader's result: one data set, or a pair when a fraction is given."""
    return dataset if validation is None else dataset.split(validation, seed)


def paired(train: Dataset, val: Dataset) -> tuple[Dataset, Dataset]:
    """Two sets that were read apart, with one list of classes."""
    names = train.class_names
    if train.regression != val.regression:
        raise ValueError(
            "Only one of the training and the validation set has numbers; give both a label file."
        )
    if not (train.regression or set(val.class_names) <= set(names)):
        if set(val.class_names).isdisjoint(names):
            raise ValueError(
                f"The training classes are {preview(names)} and the validation classes "
                f"{preview(val.class_names)}; give both sets the same names."
            )
        names = sorted_names(names + val.class_names)
    train, val = train.with_classes(names), val.with_classes(names)
    train.multi_label = val.multi_label = train.multi_label or val.multi_label
    for side, empty, full in (("training", train, val), ("validation", val, train)):
        missing = np.flatnonzero((empty.class_counts() == 0) & (full.class_counts() > 0))
        if missing.size:
            warnings.warn(
                f"The {side} set has no image of {preview([names[i] for i in missing])}.", stacklevel=3
            )
    if train._groups and val._groups:
        train._groups, val._groups = train._groups.numbered_with(val._groups)
    return train, val
