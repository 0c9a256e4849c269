"""The two sides of a split: giving them the same classes, and warning of what would bend a score."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_vit.data.dataset import Dataset
from keras_vit.data.labels import preview, sorted_names
from keras_vit.tables import escaped

# Looking for copies touches every file, which would delay the start of a large run.
_MAX_FILES_COMPARED = 100_000


def split_if_asked(dataset: Dataset, validation: float | None, seed: int) -> Any:
    """A reader's result: one data set, or a pair when a fraction is given."""
    if validation is None:
        return dataset
    train, val = dataset.split(validation, seed)
    _warn_of_copies(train, val)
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
    _warn_of_copies(train, val)
    return train, val


def _warn_of_copies(train: Dataset, val: Dataset) -> None:
    if len(train) + len(val) > _MAX_FILES_COMPARED or not all(
        isinstance(x.raw(0), str) for x in (train, val)
    ):
        return
    left, right = (
        [path for path in map(x.raw, range(len(x))) if isinstance(path, str) and os.path.isfile(path)]
        for x in (train, val)
    )
    # Each test costs more than the one before and sees only what that one let through.
    tests: tuple[Callable[[str], object], ...] = (os.path.getsize, _middle_hash, _whole_hash)
    for test in tests:
        try:
            left_keys, right_keys = [test(path) for path in left], [test(path) for path in right]
        except OSError:  # An unreadable file is named when it is decoded.
            return
        shared = set(left_keys) & set(right_keys)
        originals = dict(zip(left_keys, left, strict=True))
        left = [path for path, key in zip(left, left_keys, strict=True) if key in shared]
        copies = [
            (path, originals[key]) for path, key in zip(right, right_keys, strict=True) if key in shared
        ]
        right = [path for path, _ in copies]
    if copies:
        warnings.warn(
            f"{len(copies):,} of {len(val):,} validation files are copies of training files, which flatters "
            f"the score; for example, {escaped(copies[0][0])} equals {escaped(copies[0][1])}.",
            stacklevel=4,
        )


def _middle_hash(path: str) -> int:
    with open(path, "rb") as file:
        file.seek(os.path.getsize(path) // 2)
        return hash(file.read(4096))


def _whole_hash(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
