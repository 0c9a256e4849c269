"""How well a classifier does on a labelled data set."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_vit.data import Dataset
from keras_vit.data.labels import preview
from keras_vit.inference import iter_scores
from keras_vit.models import describe
from keras_vit.models.graph.classes import match_classes
from keras_vit.tables import escaped

# The matrix of 21,843 classes would take 3.8 GB, and several times that as JSON.
_MOST_CLASSES_IN_A_MATRIX = 2000


@dataclass(frozen=True, eq=False)
class Report:
    """The result of `report`. Per-class arrays follow `class_names`, which are the model's.

    Attributes:
        accuracy: The share of images that are right; multi-label ones only if all their classes are.
        top5_accuracy: `None` for multi-label data.
        support: Images of each class.
        precision: Like `recall` and `f1`, 0 where there is nothing to divide by.
    """

    class_names: tuple[str, ...]
    multi_label: bool
    images: int
    accuracy: float
    top5_accuracy: float | None
    support: np.ndarray
    _predicted: np.ndarray = field(repr=False)
    _correct: np.ndarray = field(repr=False)
    _pairs: np.ndarray = field(repr=False)

    @property
    def precision(self) -> np.ndarray:
        return self._correct / self._predicted.clip(1)

    @property
    def recall(self) -> np.ndarray:
        return self._correct / self.support.clip(1)

    @property
    def f1(self) -> np.ndarray:
        return 2 * self._correct / (self._predicted + self.support).clip(1)

    @property
    def balanced_accuracy(self) -> float:
        """Mean recall over the classes that have images, so that a rare class counts as much as any."""
        return float(self.recall[self.support > 0].mean()) if self.support.any() else 0.0

    @property
    def confusion(self) -> np.ndarray:
        """Counts as `[true, predicted]`: `(classes, classes)`, or `(classes, 2, 2)` for multi-label data."""
        if self.multi_label:
            false_positive, missed = self._predicted - self._correct, self.support - self._correct
            absent = self.images - self.support - false_positive
            return np.stack([absent, false_positive, missed, self._correct], axis=1).reshape(-1, 2, 2)
        counts = np.zeros((len(self.class_names),) * 2, np.int64)
        np.add.at(counts, tuple(self._pairs.T), 1)
        return counts

    @property
    def confusion_counts(self) -> np.ndarray:
        """The cells of a single-label `confusion` that are not 0, as rows of true, predicted and count."""
        return np.column_stack(np.unique(self._pairs.reshape(-1, 2), axis=0, return_counts=True))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values. Above 2,000 single-label classes, `confusion_counts` replaces the matrix."""
        dense = self.multi_label or len(self.class_names) <= _MOST_CLASSES_IN_A_MATRIX
        totals = ("images", "multi_label", "accuracy", "top5_accuracy", "balanced_accuracy")
        columns = (
            self.class_names,
            self.precision.tolist(),
            self.recall.tolist(),
            self.f1.tolist(),
            self.support.tolist(),
        )
        keys = ("name", "precision", "recall", "f1", "support")
        classes = [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]
        return {
            **{name: getattr(self, name) for name in totals},
            "classes": classes,
            "confusion": self.confusion.tolist() if dense else None,
            **({} if dense else {"confusion_counts": self.confusion_counts.tolist()}),
        }

    def __str__(self) -> str:
        shown = np.flatnonzero(self.support + self._predicted)
        names = {i: escaped(self.class_names[i]) for i in shown}
        width = max(map(len, ("class", *names.values())))
        lines = [f"{'class':{width}}  precision  recall     f1  images"]
        precision, recall, f1 = self.precision, self.recall, self.f1
        for i in shown:
            figures = f"{precision[i]:9.3f}  {recall[i]:6.3f}  {f1[i]:5.3f}  {self.support[i]:6}"
            lines.append(f"{names[i]:{width}}  {figures}")
        top5 = (
            f", top-5 {self.top5_accuracy:.1%}"
            if self.top5_accuracy is not None and len(self.support) > 5
            else ""
        )
        total = f"accuracy {self.accuracy:.1%}{top5}, balanced {self.balanced_accuracy:.1%}"
        return "\n".join([*lines, "", f"{total}, on {self.images:,} images"])


def report(
    model: keras.Model,
    dataset: Dataset,
    *,
    threshold: float = 0.5,
    batch_size: int = 32,
    progress: bool = False,
) -> Report:
    """Score a classifier on a data set, with its own preprocessing. Classes are matched by name.

    `threshold` is the score from which a sigmoid's class counts as predicted. A lone sigmoid scores the
    class that it is named for, or else the second of two.

    Example:
        print(report(model, val))
    """
    if not isinstance(dataset, Dataset) or not dataset.labelled or not len(dataset):
        raise ValueError(f"report needs one labelled data set from keras_vit.data, not {dataset!r:.80}.")
    if not 0 < threshold < 1:
        raise ValueError(f"threshold={threshold!r} must be above 0 and below 1.")
    described = describe(model)
    described.check_classifier()
    if dataset.multi_label:
        if described.multi_label is False:
            raise ValueError(
                'The data is multi-label and the model is not; build it with classifier_activation="sigmoid".'
            )
        described = dataclasses.replace(described, multi_label=True)
    names, classes = described.class_names or (), described.classes
    if lone := classes == 1 and not dataset.multi_label:
        others = [name for name in dataset.class_names if name not in names]
        if names and len(others) != 1:
            raise ValueError(
                f"The model's one output scores {names[0]!r}, so the data needs that class and one other, "
                f"not {preview(dataset.class_names)}."
            )
        names, classes = (*others, *names) if names else (), 2
    columns = match_classes(dataset.class_names, names, classes)
    if not names:
        names = dataset.class_names if len(columns) == classes else tuple(map(str, range(classes)))

    right = in_top5 = 0
    pairs = []
    support, predicted, correct = np.zeros((3, classes), np.int64)
    for index, output in enumerate(iter_scores(model, described, dataset, batch_size, progress=progress)):
        assert output.values is not None
        # One sigmoid decides between two classes; the threshold moves the border between them.
        row = np.array([threshold, output.values[0]]) if lone else output.values
        truth = columns[np.flatnonzero(dataset.targets([index])[0])]
        guess = np.flatnonzero(row >= threshold) if dataset.multi_label else np.array([row.argmax()])
        hits = np.intersect1d(truth, guess)
        support[truth] += 1
        predicted[guess] += 1
        correct[hits] += 1
        right += len(hits) == len(truth) == len(guess)
        if not dataset.multi_label:
            pairs.append((truth[0], guess[0]))
            in_top5 += int((row > row[truth]).sum() + (row[: truth[0]] == row[truth]).sum()) < 5

    count = len(dataset)
    top5 = None if dataset.multi_label else in_top5 / count
    return Report(
        names,
        dataset.multi_label,
        count,
        right / count,
        top5,
        support,
        predicted,
        correct,
        np.array(pairs, np.int64),
    )
