"""Warnings of leaks, which inflate a score: groups, copies and near-duplicates in both splits."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data.dataset import Dataset
from keras_vit.data.duplicates import duplicate_groups, thumbnails
from keras_vit.data.identity import digest
from keras_vit.data.labels import preview

# Looking for copies touches every file, which would delay the start of a large run.
_MAX_FILES_COMPARED = 100_000
# Looking for near-duplicates decodes them.
_MAX_DECODED = {"train": 4000, "val": 1000}

# The reader and then the trainer see the same pair.
_REPORTED: weakref.WeakKeyDictionary[Dataset, list[str]] = weakref.WeakKeyDictionary()


def warn_of_leaks(train: Any, val: Any, unlabelled: bool = False) -> None:
    """Warn of groups and near-duplicates in both sets. Of large ones, a sample is decoded."""
    if type(train) is not Dataset or type(val) is not Dataset:
        return
    warn_of_shared_groups(train, val)
    if train._is_remote or val._is_remote:
        return
    sampled = len(train) > _MAX_DECODED["train"] or len(val) > _MAX_DECODED["val"]
    random = np.random.default_rng(0)
    train, val = (
        part.subset(np.sort(random.permutation(len(part))[:limit]))
        for part, limit in zip((train, val), _MAX_DECODED.values(), strict=True)
    )
    originals = originals_of(thumbnails(val), thumbnails(train))
    if (leaked := np.flatnonzero(originals >= 0)).size:
        original = train.source(originals[leaked[0]])
        kind = "training"
        way_out = (
            f"To keep them together, pass {option('group_column')}=... or {option('group_pattern')}=..., "
            f"or fine-tune with {option('recipe', 'auto')}."
        )
        if unlabelled:
            kind, way_out = "unlabelled", "Take those out of the unlabelled images."
        warnings.warn(
            f"At least {len(leaked):,} of {len(val):,} validation images have a near-duplicate among "
            f"{f'a sample of {len(train):,}' if sampled else 'the'} {kind} images, which flatters the "
            f"score; for example, {escaped(val.source(leaked[0]))} looks like {escaped(original)}. {way_out}",
            stacklevel=3,
        )


def originals_of(val: np.ndarray, train: np.ndarray) -> np.ndarray:
    """For each validation thumbnail, the position of a close near-duplicate in `train`, or -1."""
    # Stricter than for folds: a look-alike that joins a group does no harm, but a false alarm does.
    known, scored = np.split(duplicate_groups(np.concatenate([train, val]), ratio=0.1), [len(train)])
    first = np.full(len(train) + len(val), -1)
    sets, positions = np.unique(known, return_index=True)
    first[sets] = positions
    return first[scored]


def in_shared_groups(val: Dataset, train: Dataset) -> np.ndarray:
    """A mask of the validation images whose group also has training images."""
    if not train._groups or not val._groups:
        return np.zeros(len(val), bool)
    known, scored = train._groups.numbered_with(val._groups)
    return np.isin(scored.ids, known.ids)


def warn_of_shared_groups(train: Dataset, val: Dataset) -> None:
    if val.groups is None:
        return
    shared = [val.group_names[group] for group in val.groups[in_shared_groups(val, train)]]
    if shared and _REPORTED.get(val) != shared:
        _REPORTED[val] = shared
        warnings.warn(
            f"{len(shared):,} of {len(val):,} validation images share a group with training images, which "
            f"flatters the score; move each of these groups to one side: {preview(sorted(set(shared)))}.",
            stacklevel=4,
        )


def warn_of_copies(train: Dataset, val: Dataset) -> None:
    if len(train) + len(val) > _MAX_FILES_COMPARED or not all(
        isinstance(x.raw(0), str) for x in (train, val)
    ):
        return
    left, right = (
        [path for path in map(x.raw, range(len(x))) if isinstance(path, str) and os.path.isfile(path)]
        for x in (train, val)
    )
    # Each test costs more than the one before and sees only what that one let through.
    tests: tuple[Callable[[str], object], ...] = (os.path.getsize, _middle_hash, digest)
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
