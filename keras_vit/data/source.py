"""`Source`: all that training asks of its data, be it a data set of ours or a user's own pipeline."""

from __future__ import annotations

import abc
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_vit._utils.options import option
from keras_vit.data.dataset import Dataset
from keras_vit.data.labels import preview
from keras_vit.data.pipeline.batches import evaluation_batches, training_batches
from keras_vit.data.reading import unreadable
from keras_vit.models.graph.input_spec import InputSpec


class Source(abc.ABC):
    """The training or the validation images of one run, for one model.

    Attributes:
        count: The images in a pass, or `None` if no end is in sight.
        dataset: The data set, if there is one. Only then are there class names, file names and augmentation.
    """

    name: str
    spec: InputSpec
    labelled: bool
    multi_label: bool
    count: int | None
    dataset: Dataset | None = None
    is_endless = False

    @abc.abstractmethod
    def training_batches(self, *, batch_size: int, **options: Any) -> Iterable[Any]: ...

    @abc.abstractmethod
    def evaluation_batches(self, *, batch_size: int, **options: Any) -> Iterable[Any]: ...

    @abc.abstractmethod
    def for_probe(self, count: int | None, class_names: Iterable[str], multi_label: bool) -> Dataset:
        """Labelled images for a linear probe that will use at most `count`."""

    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """JSON values for all that is not the images' content."""

    @abc.abstractmethod
    def digests(self) -> np.ndarray:
        """The images' content, as uint64."""

    @abc.abstractmethod
    def compare(self, before: np.ndarray, now: np.ndarray, finished: bool, mending: bool) -> str:
        """Why a run that recorded the digests `before` cannot go on; empty if it can.

        Args:
            now: Today's digests. Those of unreadable files become 0 here, so that they may be mended later.
            mending: The user was told of unreadable files, and so may have replaced a few.
        """


class DatasetSource(Source):
    dataset: Dataset

    def __init__(self, dataset: Dataset, spec: InputSpec, name: str) -> None:
        self.dataset, self.spec, self.name, self.count = dataset, spec, name, len(dataset)
        self.labelled, self.multi_label = dataset.labelled, dataset.multi_label

    def training_batches(self, **options: Any) -> Iterable[Any]:
        return training_batches(self.dataset, self.spec, **options)

    def evaluation_batches(self, **options: Any) -> Iterable[Any]:
        return evaluation_batches(self.dataset, self.spec, **options)

    def for_probe(self, *_: Any, **__: Any) -> Dataset:
        return self.dataset._parts()[0]

    def identity(self) -> dict[str, Any]:
        return {"images": self.count, "labels": self.dataset._labels_hash()}

    def digests(self) -> np.ndarray:
        return self.dataset._digests()

    def compare(self, before: np.ndarray, now: np.ndarray, finished: bool, mending: bool) -> str:
        known = self.dataset._parts()[0]
        if np.array_equal(before, now):
            return ""
        if not len(before) == len(now) == len(known):
            return f"the {self.name} images are others."
        changed = np.flatnonzero(before != now)
        if few := len(changed) <= min(max(2, len(now) // 100), len(now) // 2):
            now[changed[list(unreadable(known.subset(changed), self.spec))]] = 0
        if not len(changed := np.flatnonzero(before != now)):
            return ""
        names = preview([known.source(position) for position in changed[:100]])
        problem = f"{len(changed):,} of the {self.name} images were damaged or replaced: {names}."
        if finished or not few:
            return problem
        if mending or not np.any((before != 0) & (now != 0) & (before != now)):
            warnings.warn(f"The run continues, although {problem}", stacklevel=2)
            return ""
        return f"{problem} Put them back, or go on with them by {option('on_error', 'skip')}."
