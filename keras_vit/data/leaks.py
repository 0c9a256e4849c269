"""Which images are near-duplicates of each other, or of those that a model has learned from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from keras_vit.data import likeness
from keras_vit.data.dataset import Dataset
from keras_vit.data.duplicates import duplicate_groups, remembered, signatures_of
from keras_vit.data.groups import folded

_ARRAYS = ("seen_digests", "seen_detailed", "seen_signatures", "seen_groups")


def find_duplicates(dataset: Dataset) -> np.ndarray:
    """Find the images that are copies or other exposures of each other, or frames of one burst or clip.

    It finds copies that were re-saved, resized, brightened, turned, mirrored or slightly cropped.
    Colour is ignored, and a flat picture matches only its exact copies. Time and memory grow about linearly.

    Args:
        dataset: The images, which need no labels. Each is decoded once, and the result is cached.

    Returns:
        A number for each image, counted from 0, which near-duplicates share: int64 (images,).

    Example:

    ```python
    parts = kv.data.from_folder("parts/")
    print(f"{len(parts)} photos show {kv.data.find_duplicates(parts).max() + 1} different views")
    ```
    """
    if not isinstance(dataset, Dataset):
        raise ValueError(
            f"dataset must be a keras_vit data set, not a {type(dataset).__name__}; "
            "make one of any images with keras_vit.data.unlabelled."
        )
    return dataset._duplicates(dataset._all_digests())


@dataclass(frozen=True, eq=False)
class Seen:
    """A set of images by their content, and the names of their groups. `Seen()` is empty, and `|` unites.

    Attributes:
        digests: Sorted, and each once.
        signatures: Gives one for each digest. It may have to decode, so it is called only when needed.
    """

    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    signatures: Callable[[], np.ndarray] = lambda: np.zeros((0, *likeness.SHAPE), np.int8)
    groups: frozenset[str] = frozenset()

    @classmethod
    def of(cls, dataset: Dataset) -> Seen:
        """With any images that a teacher labelled. Records in a bucket count only by their groups."""
        known, added = dataset._parts()
        every = _digests(known)
        rows = np.flatnonzero(every)
        digests, first = np.unique(every[rows], return_index=True)
        signatures = functools.cache(lambda: signatures_of(known, every)[rows[first]])
        seen = cls(digests, signatures, frozenset(_group_names(known)) - {""})
        return seen if added is None else seen | cls.of(added)

    def __or__(self, other: Seen) -> Seen:
        digests, first = np.unique(np.concatenate([self.digests, other.digests]), return_index=True)
        signatures = functools.cache(lambda: np.concatenate([self.signatures(), other.signatures()])[first])
        return Seen(digests, signatures, self.groups | other.groups)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """For an .npz file, without pickles."""
        detailed = np.asarray(self.signatures().any(axis=(1, 2)))
        arrays = self.digests, detailed, self.signatures()[detailed], np.array(sorted(self.groups), str)
        return dict(zip(_ARRAYS, arrays, strict=True))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Seen:
        """From `to_arrays`. Other keys are ignored."""
        digests, detailed, stored, groups = (arrays[name] for name in _ARRAYS)
        signatures = np.zeros((len(digests), *likeness.SHAPE), np.int8)
        signatures[detailed] = stored
        return cls(digests, lambda: signatures, frozenset(groups.tolist()))

    def covers(self, dataset: Dataset) -> np.ndarray:
        """A mask of the images that are copies or near-duplicates of these, or in one of their groups."""
        digests, count = _digests(dataset), len(self.digests)

        def alike() -> np.ndarray:
            signatures = np.concatenate([self.signatures(), signatures_of(dataset, digests)])
            groups = duplicate_groups(np.concatenate([self.digests, digests]), signatures, start=count)
            return np.isin(groups[count:], groups[:count])

        found = np.isin(digests, self.digests)
        if self.groups and dataset.groups is not None:
            found |= np.array([name in self.groups for name in _group_names(dataset)], bool)
        if found.all() or not count or not digests.any():
            return found
        return found | remembered(alike, "covers", self.digests, digests).astype(bool)


def _digests(dataset: Dataset) -> np.ndarray:
    # Reading a whole bucket would delay every run by hours.
    return np.zeros(len(dataset), np.uint64) if dataset._is_remote else dataset._all_digests()


def _group_names(dataset: Dataset) -> list[str]:
    return [] if dataset.groups is None else [folded(dataset.group_names[group]) for group in dataset.groups]
