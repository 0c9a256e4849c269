"""A data set as `auto` reads it: features, groups and near-duplicates, from the cache where it can."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_vit.config.classifier import OWN_FEATURES
from keras_vit.data import Dataset, ImageError, duplicates
from keras_vit.data.identity import shortened
from keras_vit.data.reading import content_digests, warn_of_skipped
from keras_vit.evaluation import RegressionReport, Report
from keras_vit.probes import head
from keras_vit.storage.cache import Folder
from keras_vit.training.workflows.auto.backbone import Backbone


@dataclasses.dataclass(frozen=True)
class Images:
    """The readable images of a data set.

    Attributes:
        features: For each backbone, an array in which the images have the `rows`.
        grouped: `data` with each set of near-duplicates in one group.
        copies: A number for each image, which near-duplicates share.
        distances: How unlike the classifier's own images each is, once that is known.
    """

    data: Dataset
    hashes: list[bytes]
    features: Sequence[np.ndarray]
    rows: np.ndarray
    grouped: Dataset
    copies: np.ndarray
    distances: np.ndarray | None = None

    @classmethod
    def read(
        cls,
        data: Dataset,
        backbones: Sequence[Backbone],
        cache: Folder | None,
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
        digests, own = shortened(hashes), backbones[0].columns[OWN_FEATURES]

        def find() -> np.ndarray:
            signatures = duplicates.signatures_of(data, digests)
            return duplicates.duplicate_groups(digests, signatures, features[0][np.ix_(rows, own)])

        copies = duplicates.remembered(find, "groups", digests, backbones[0].key)
        return cls(data, hashes, features, rows, data.with_groups(copies, keep=True), copies)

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
        values = [data._labels_hash()] * data.regression
        return self.hashes, data.class_names, data.multi_label, *arrays, *values

    def folds(self, count: int, seed: int) -> np.ndarray:
        return self.grouped.folds(count, seed, group_duplicates=False)

    def report(self, answers: np.ndarray, scored: np.ndarray | slice = slice(None)) -> Any:
        if self.data.regression:
            return RegressionReport(self.data.subset(scored), answers, self.copies[scored])
        found = Report.from_probabilities(answers, self.data.subset(scored), duplicates=self.copies[scored])
        return dataclasses.replace(
            found, distances=None if self.distances is None else self.distances[scored]
        )
