"""The images that a model has learned from, through any run of its ancestry, and so must not be scored on."""

from __future__ import annotations

import functools
import operator
import zipfile
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_vit._utils.options import advice, option
from keras_vit._utils.tensors import spans_hosts
from keras_vit._utils.text import escaped
from keras_vit.data.dataset import Dataset
from keras_vit.data.leaks import Seen
from keras_vit.data.readers.arrays import unlabelled
from keras_vit.devices import collectives
from keras_vit.storage import lineage, migrations
from keras_vit.storage.folder import Folder
from keras_vit.storage.run import LEARNED, as_npz

# The runs of this process, which may have no folder: the marks that each changed, and its images.
_RUNS: dict[frozenset[str], Seen] = {}


def seen_by(*models: Any, together: bool = False, scored: Dataset | None = None) -> Seen:
    """Of Keras models or exports. Weights that span hosts count only if every process calls this.

    A program that trains without a folder, and then has that very set `scored`, asks for the training score.
    """
    known: set[str] = set()
    for model in models:
        if isinstance(model, keras.Model):
            known.update(lineage.marks([x for x in model.weights if together or not spans_hosts(x)]))
        elif model is not None:
            known.update(model.description.marks)
    here = [seen for changed, seen in _RUNS.items() if not changed.isdisjoint(known)]
    if here and scored:
        asked = Seen.of(scored).digests
        here = [seen for seen in here if not np.array_equal(seen.digests, asked)]
    return functools.reduce(operator.or_, [*here, *_in_folders(known)], Seen())


def _in_folders(known: set[str]) -> Iterator[Seen]:
    for address, is_its_model in lineage.folders(known).items():
        if (folder := Folder(address)).exists(LEARNED):
            yield stored_in(folder, known)
        elif is_its_model and (files := migrations.training_files(folder)):
            yield Seen.of(unlabelled(files))


def stored_in(folder: Folder, known: set[str] | None = None) -> Seen:
    """What a run folder's model has learned from, if it has one of the `known` marks or none are given."""
    try:
        with folder.open(LEARNED) as file, np.load(file) as arrays:
            is_related = known is None or not known.isdisjoint(arrays["marks"].tolist())
            return Seen.from_arrays(arrays) if is_related else Seen()
    except FileNotFoundError:
        return Seen()
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{folder.address(LEARNED)} is damaged, so the images that its model learned from are not known. "
            "Restore it, or delete it to have every image scored."
        ) from error


def new_among(seen: Seen, dataset: Dataset, together: bool = True) -> np.ndarray:
    """A mask of those that may be scored. With `together`, every process calls this, and all agree."""
    covered = seen.covers(dataset)
    # A host may know of an earlier run that the others have no record of.
    return ~(collectives.gather(covered).max(axis=0) if together else covered)


def refuse_if_none(new: np.ndarray, dataset: Dataset) -> None:
    if not new.any():
        raise ValueError(
            f"None of the {len(dataset):,} images to score, such as {escaped(dataset.source(0))}, is new to "
            "the model: it, an earlier run or a teacher learned from each, from its near-duplicate or from "
            f"its group. Score other images, train without any ({advice('val=None', '--validation=none')}), "
            f"or pass {option('score_seen', True)} to score these."
        )


def new_images(seen: Seen, dataset: Dataset, together: bool = True) -> np.ndarray:
    """`new_among`, which must leave some."""
    refuse_if_none(new := new_among(seen, dataset, together), dataset)
    return new


class Learning:
    """What a run teaches `model`, on top of what it knows. Every process makes one, before the run."""

    def __init__(
        self,
        model: keras.Model,
        data: Dataset | None,
        teacher: keras.Model | None = None,
        *joined: keras.Model,
    ) -> None:
        self._before = {mark for each in (model, *joined) for mark in lineage.marks(each.weights)}
        self._data = data
        self.inherited = seen_by(model, teacher, *joined, together=True) | (
            (data and data._taught_by) or Seen()
        )

    @functools.cached_property
    def seen(self) -> Seen:
        return self.inherited | Seen.of(self._data) if self._data else self.inherited

    def record(self, model: keras.Model) -> list[str]:
        """Tie the images to the weights that `model` has now, and return the marks of the new ones."""
        changed = frozenset(lineage.marks(model.weights)) - self._before
        _RUNS[changed] = self.seen
        return sorted(changed)

    def file(self, changed: list[str], folder: Folder) -> dict[str, bytes]:
        """What the run's `folder` keeps of this, by name."""
        lineage.register(folder.address(""), changed)
        return {LEARNED: as_npz({"marks": np.array(changed, str), **self.seen.to_arrays()})}
