"""A data set as `auto` reads it: features, groups and near-duplicates, from the cache where it can."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_vit.data import Dataset, ImageError, duplicates, leaks
from keras_vit.data.reading import content_digests, warn_of_skipped
from keras_vit.evaluation import Report
from keras_vit.probes import head
from keras_vit.training.workflows.auto.backbone import Backbone

# Folds do well to keep look-alikes together too, but only clear copies are shown as duplicates.
_CLEAR_COPIES = 0.2


@dataclass(frozen=True)
class Images:
    """The readable images of a data set.

    Attributes:
        features: For each backbone, an array in which the images have the `rows`.
        grouped: `data` with each set of near-duplicates in one group.
        copies: A number for each image, which clear copies share.
    """

    data: Dataset
    hashes: list[bytes]
    features: Sequence[np.ndarray]
    rows: np.ndarray
    thumbnails: np.ndarray
    grouped: Dataset
    copies: np.ndarray

    @classmethod
    def read(
        cls,
        data: Dataset,
        backbones: Sequence[Backbone],
        cache: Path | None,
        batch_size: int,
        on_error: str,
        talk: bool,
    ) -> Images:
        hashes = content_digests(data)
        features, found = zip(
            *(each.features(data, hashes, cache, batch_size, on_error, talk) for each in backbones),
            strict=True,
        )
        if not len(rows := np.flatnonzero(readable := np.all(found, axis=0))):
            raise ImageError(f"None of the {len(data):,} images is readable; the first is {data.source(0)}.")
        warn_of_skipped(data, readable)
        data, hashes = data.subset(rows), [hashes[row] for row in rows]
        # Never cached, since they show the photos. Without pixel_max, 10-bit pictures would be flat.
        small = duplicates.thumbnails(data, backbones[0].spec.preprocessing.pixel_max)
        alike = duplicates.duplicate_groups(small)
        copies = duplicates.duplicate_groups(small, _CLEAR_COPIES) if alike.max() + 1 < len(alike) else alike
        return cls(data, hashes, features, rows, small, data.with_groups(alike, keep=True), copies)

    @property
    def groups(self) -> np.ndarray:
        """Each image's group, numbered from 0."""
        return np.unique(np.asarray(self.grouped.groups), return_inverse=True)[1]

    @property
    def identity(self) -> tuple[object, ...]:
        """All that a classifier learns from."""
        data = self.data
        labels = head.targets_of(data).labels
        arrays = (each.tolist() for each in (labels.offsets, labels.values, self.groups))
        return self.hashes, data.class_names, data.multi_label, *arrays

    def folds(self, count: int, seed: int) -> np.ndarray:
        return self.grouped.folds(count, seed)

    def unseen(self, train: Images) -> np.ndarray:
        """A mask of the images that have neither a close near-duplicate nor a group in `train`."""
        originals = leaks.originals_of(self.thumbnails, train.thumbnails)
        return (originals < 0) & ~leaks.in_shared_groups(self.data, train.data)

    def report(self, answers: np.ndarray, scored: np.ndarray | slice = slice(None)) -> Report:
        return Report.from_probabilities(answers, self.data.subset(scored), duplicates=self.copies[scored])
