"""The paper's few-shot accuracy: of features, of a model, and during training."""

from __future__ import annotations

import itertools
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_vit._utils.checks import whole_number
from keras_vit._utils.options import option
from keras_vit.data import Dataset
from keras_vit.inference.api import embedding_view
from keras_vit.inference.cached import outputs_of
from keras_vit.probes.ridge import Ridge, Targets, blocks_of_rows, fit_ridge


def few_shot(
    features: Any,
    labels: Any,
    test_features: Any,
    test_labels: Any,
    shots: Sequence[int] = (1, 5, 10),
    seeds: int = 3,
) -> dict[int, list[float]]:
    """Score features by the paper's few-shot test: a linear classifier fitted to a few images per class.

    The arrays may be memory-mapped, since the test features are read a block at a time.

    Args:
        features: The training images' features, `(images, width)`, such as `embed` gives.
        labels: Their classes, `(images,)`.
        test_features: The test images' features, `(test images, width)`.
        test_labels: Their classes, `(test images,)`.
        shots: The numbers of training images per class to try.
        seeds: How many random samples of those images to try.

    Returns:
        A dict from each number of shots to the test accuracies, from 0 to 1, one for each seed.

    Example:

    ```python
    train, test = kv.data.from_folder("parts/", validation=0.2)
    model = kv.ViTB16(weights="i21k", include_top=False)
    features, test_features = kv.embed(model, train), kv.embed(model, test)
    kv.evaluation.few_shot(features, train.labels, test_features, test.labels, shots=[5])
    ```
    """
    features, labels = _checked("", features, labels)
    test_features, test_labels = _checked("test_", test_features, test_labels)
    if features.shape[1] != test_features.shape[1]:
        raise ValueError(
            f"features are {features.shape[1]} wide and test_features {test_features.shape[1]}; "
            "take both from one model and layer."
        )
    classes = np.unique(labels)
    if unseen := sorted(set(test_labels.tolist()) - set(classes.tolist())):
        raise ValueError(f"test_labels has the class {unseen[0]!r}, which labels lacks; add images of it.")
    supports = _support_sets(labels, shots, seeds)
    blocks = zip(blocks_of_rows(test_features), blocks_of_rows(test_labels), strict=True)
    return _score_probes(supports, features, labels, blocks)


def few_shot_transfer(
    model: keras.Model,
    train: Dataset,
    test: Dataset,
    shots: Sequence[int] = (1, 5, 10),
    seeds: int = 3,
    *,
    layer: str = "pre_logits",
    batch_size: int = 32,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> dict[int, list[float]]:
    """Run `few_shot` on a model's features. Of the training images, only those that are sampled are read.

    Args:
        model: A Keras classifier or backbone.
        train: A data set with one label for each image, from which the few images are sampled.
        test: The data set to score on.
        shots: The numbers of training images per class to try.
        seeds: How many random samples of those images to try.
        layer: The layer whose features are used, as for `embed`.
        batch_size: How many images the model gets at once.
        cache_dir: A folder that keeps each image's features, for later calls with the same model and layer.
        progress: Show a progress bar.

    Returns:
        A dict from each number of shots to the test accuracies, from 0 to 1, one for each seed.

    Example:

    ```python
    train, test = kv.data.from_folder("parts/", validation=0.2)
    kv.evaluation.few_shot_transfer(kv.ViTB16(), train, test, shots=[5])[5]  # three accuracies
    ```
    """
    test = _matched(train, test)
    supports = _support_sets(train.labels, shots, seeds)
    drawn = np.unique(np.concatenate([rows for sets in supports.values() for rows in sets]))
    supports = {k: [np.searchsorted(drawn, rows) for rows in sets] for k, sets in supports.items()}
    view = embedding_view(model, layer)

    def blocks(data: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some images' positions and features, in any order."""
        rows = outputs_of(model, view, f"layer {layer}", data, batch_size, cache_dir, progress=progress)
        while block := list(itertools.islice(rows, 64)):
            yield np.array([position for position, _ in block]), np.array([row for _, row in block])

    positions, features = map(np.concatenate, zip(*blocks(train.subset(drawn)), strict=True))
    truth = test.labels
    tested = ((block, truth[rows]) for rows, block in blocks(test))
    return _score_probes(supports, features[np.argsort(positions)], train.labels[drawn], tested)


class FewShotCallback(keras.callbacks.Callback):
    """A Keras callback that logs the few-shot accuracy of the model being trained.

    It adds `few_shot_5` and the like, the mean over the seeds, to the epoch's logs. It reads the backbone of
    a self-supervised model and the student of a `Distiller`. It runs in one process only.

    Args:
        train: A data set with one label for each image, from which the few images are sampled.
        test: The data set to score on.
        shots: The numbers of training images per class to try.
        seeds: How many random samples of those images to try.
        every: Measure once in this many epochs.
        layer: The layer whose features are used, as for `embed`.
        batch_size: How many images the model gets at once.

    Example:

    ```python
    train, test = kv.data.from_folder("parts/", validation=0.2)
    model = kv.ViTB16(weights="i21k", classes=train.class_names)
    callback = kv.evaluation.FewShotCallback(train, test)
    kv.training.fine_tune(model, train, callbacks=[callback]).history["few_shot_5"]
    ```
    """

    def __init__(
        self,
        train: Dataset,
        test: Dataset,
        shots: Sequence[int] = (5,),
        seeds: int = 3,
        *,
        every: int = 1,
        layer: str = "pre_logits",
        batch_size: int = 32,
    ) -> None:
        super().__init__()
        self._data, self._every = (train, _matched(train, test)), whole_number("every", every)
        _support_sets(train.labels, shots, seeds)  # Fails now, and not after an epoch.
        self._options: dict[str, Any] = dict(shots=shots, seeds=seeds, layer=layer, batch_size=batch_size)

    def on_train_begin(self, logs: Any = None) -> None:
        distribution = keras.distribution.distribution()
        if distribution and distribution.num_processes > 1:
            raise ValueError(
                "FewShotCallback runs in one process. Leave it out, and run keras-vit fewshot on the result."
            )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is None or (epoch + 1) % self._every:
            return
        model = getattr(self.model, "trainee", self.model)
        if not isinstance(model, keras.Function | keras.Sequential):
            model = getattr(model, "student", None) or getattr(model, "backbone", model)
        for k, accuracies in few_shot_transfer(model, *self._data, **self._options).items():
            logs[f"few_shot_{k}"] = statistics.fmean(accuracies)


def _matched(train: Dataset, test: Dataset) -> Dataset:
    """`test` with the classes of `train`."""
    for name, part in (("train", train), ("test", test)):
        if not isinstance(part, Dataset) or not part.labelled or part.multi_label or not len(part):
            raise ValueError(f"{name} must be a data set with one label for each image, not {part!r:.80}.")
    test = test.with_classes(train.class_names)
    if (unseen := np.flatnonzero((test.class_counts() > 0) & (train.class_counts() == 0))).size:
        raise ValueError(
            f"test has the class {train.class_names[unseen[0]]!r}, but train has no image of it; add some."
        )
    return test


def _support_sets(labels: np.ndarray, shots: Sequence[int], seeds: int) -> dict[int, list[np.ndarray]]:
    """For each number of shots and each seed, the rows that the reference would draw."""
    classes, counts = np.unique(labels, return_counts=True)
    shots = [whole_number("shots", k) for k in np.atleast_1d(shots).tolist()]
    supports: dict[int, list[np.ndarray]] = {k: [] for k in shots}
    if not supports:
        raise ValueError(f"{option('shots')} is empty; give the numbers of images per class to try.")
    if max(supports) > counts.min():
        raise ValueError(
            f"{option('shots', max(supports))} needs that many images of every class, but class "
            f"{classes[counts.argmin()].item()!r} has {counts.min()}; ask for fewer shots."
        )
    members = np.split(np.argsort(labels, kind="stable"), np.cumsum(counts)[:-1])
    for seed in range(whole_number("seeds", seeds)):
        rng = np.random.default_rng(seed)
        shuffled = [rng.permutation(rows) for rows in members]
        for k, sets in supports.items():
            sets.append(np.concatenate([rows[:k] for rows in shuffled]))
    return supports


def _score_probes(
    supports: dict[int, list[np.ndarray]],
    features: np.ndarray,
    labels: np.ndarray,
    tested: Iterable[tuple[np.ndarray, np.ndarray]],
) -> dict[int, list[float]]:
    """Fit a probe to each support set, and score them all in one pass over the test features and labels."""
    classes = np.unique(labels)

    def fitted(rows: np.ndarray) -> Ridge:
        targets = Targets.one_hot(np.searchsorted(classes, labels[rows]), len(classes))
        return fit_ridge(features[rows], targets, leave_out=rows[:0])

    ridges = {k: [fitted(rows) for rows in sets] for k, sets in supports.items()}
    right, seen = {k: np.zeros(len(sets), np.int64) for k, sets in supports.items()}, 0
    for block, truth in tested:
        seen += len(block)
        for k, probes in ridges.items():
            right[k] += [np.sum(classes[probe.scores(block).argmax(axis=1)] == truth) for probe in probes]
    return {k: (counts / seen).tolist() for k, counts in right.items()}


def _checked(prefix: str, features: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    features, labels = np.asarray(features), np.asarray(labels)
    if features.ndim != 2 or labels.shape != features.shape[:1] or not features.size:
        raise ValueError(
            f"{prefix}features has shape {features.shape} and {prefix}labels {labels.shape}; "
            "they must be (images, width) and (images,)."
        )
    if not all(np.isfinite(block).all() for block in blocks_of_rows(features)):
        raise ValueError(f"{prefix}features holds NaN or infinity; check the model and its input.")
    return features, labels
