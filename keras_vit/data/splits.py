"""A reader's training and validation sets, with the same classes and groups."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from keras_vit.data.dataset import Dataset
from keras_vit.data.labels import preview, sorted_names
from keras_vit.data.leaks import warn_of_copies, warn_of_shared_groups


def split_if_asked(dataset: Dataset, validation: float | None, seed: int) -> Any:
    """A reader's result: one data set, or a pair when a fraction is given."""
    if validation is None:
        return dataset
    train, val = dataset.split(validation, seed)
    warn_of_copies(train, val)
    return train, val


def paired(train: Dataset, val: Dataset) -> tuple[Dataset, Dataset]:
    """Two sets that were read apart, with one list of classes."""
    names = train.class_names
    if not set(val.class_names) <= set(names):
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
    warn_of_shared_groups(train, val)
    warn_of_copies(train, val)
    return train, val
