"""How well a classifier does on a labelled data set."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from keras_vit.checks import whole_number
from keras_vit.data import Dataset
from keras_vit.data.labels import preview
from keras_vit.data.streams import Stream, is_stream, opened
from keras_vit.inference import in_one_process, iter_outputs
from keras_vit.models import ModelDescription, describe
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
    dataset: Any,
    *,
    threshold: float = 0.5,
    batch_size: int = 32,
    progress: bool = False,
) -> Report:
    """Score a classifier on a data set, with its own preprocessing. Classes are matched by name.

    `dataset` may also be a `tf.data` or grain data set or a torch loader of 0..255 images and labels in
    the model's order. `threshold` is the score from which a sigmoid's class counts as predicted. A lone
    sigmoid scores the class that it is named for, or else the second of two.

    Example:
        print(report(model, val))
    """
    if not (is_stream(dataset) or (isinstance(dataset, Dataset) and dataset.labelled and len(dataset))):
        raise ValueError(
            "report needs one labelled data set from keras_vit.data, tf.data or grain, or a torch loader, "
            f"not {dataset!r:.80}."
        )
    if not 0 < threshold < 1:
        raise ValueError(f"threshold={threshold!r} must be above 0 and below 1.")
    described = describe(model)
    described.check_classifier()
    border = math.log(threshold / (1 - threshold)) if described.output == "logits" else threshold
    read = _from_dataset if isinstance(dataset, Dataset) else _from_stream
    names, kinds, rows = read(model, described, dataset, whole_number("batch_size", batch_size), progress)
    tallies = [
        _Tally(names, kind, border) for kind in kinds if not kind or described.multi_label is not False
    ]
    for row, truth in rows if tallies else ():
        # One sigmoid decides between two classes; the threshold moves the border between them.
        row = np.array([border, row[0]]) if len(row) < len(names) else row
        if not (tallies := [tally for tally in tallies if tally.multi_label or len(truth) == 1]):
            break
        for tally in tallies:
            tally.add(row, truth)
    if not tallies:
        raise ValueError(
            'The data is multi-label and the model is not; build it with classifier_activation="sigmoid".'
        )
    return tallies[0].result()


# The classes' names, whether the data may be multi-label, and each image's output and true classes.
_Read = tuple[tuple[str, ...], tuple[bool, ...], Iterator[tuple[Any, np.ndarray]]]


def _from_dataset(
    model: keras.Model, described: ModelDescription, dataset: Dataset, batch_size: int, progress: bool
) -> _Read:
    names, classes = described.class_names or (), described.classes
    if classes == 1 and not dataset.multi_label:
        others = [name for name in dataset.class_names if name not in names]
        if names and len(others) != 1:
            raise ValueError(
                f"The model's one output scores {names[0]!r}, so the data needs that class and one other, "
                f"not {preview(dataset.class_names)}."
            )
        names, classes = (*others, *names) if names else (), 2
    columns = match_classes(dataset.class_names, names, classes)
    names = names or (dataset.class_names if len(columns) == classes else tuple(map(str, range(classes))))
    outputs = enumerate(iter_outputs(model, described.input, dataset, batch_size, progress=progress))
    rows = ((output.values, columns[np.flatnonzero(dataset.targets([i])[0])]) for i, output in outputs)
    return names, (dataset.multi_label,), rows


def _from_stream(
    model: keras.Model, described: ModelDescription, source: Any, batch_size: int, progress: bool
) -> _Read:
    names = described.class_names or tuple(map(str, range(max(described.classes, 2))))
    names = (f"not {names[0]}", *names) if len(names) == 1 else names
    stream = Stream(source, described.input, len(names), "dataset")
    if stream.is_endless or not stream.labelled:
        raise ValueError("dataset must give (images, labels) and come to an end; leave out any repeat().")

    def rows() -> Iterator[tuple[Any, np.ndarray]]:
        with opened(stream.evaluation_batches(batch_size=batch_size)) as batches:
            for images, targets, weights in tqdm(batches, unit="batch", leave=False) if progress else batches:
                outputs = np.asarray(in_one_process(model, images.astype("float32"), batch_size), "float32")
                for output, target in zip(outputs[weights > 0], targets[weights > 0], strict=True):
                    if not np.isfinite(output).all():
                        raise ValueError(
                            "The model's output is not finite; check its weights and the images."
                        )
                    is_one = abs(target.sum() - 1) < 0.01  # Perhaps smoothed.
                    yield output, target.argmax(0, keepdims=True) if is_one else np.flatnonzero(target > 0.5)

    # Only a whole pass shows whether every image of a pipeline has one label.
    return names, (False, True), rows()


class _Tally:
    def __init__(self, names: tuple[str, ...], multi_label: bool, border: float) -> None:
        self.names, self.multi_label, self.border = names, multi_label, border
        self.images = self.right = self.in_top5 = 0
        self.support, self.predicted, self.correct = np.zeros((3, len(names)), np.int64)
        self.pairs: list[tuple[int, int]] = []

    def add(self, row: np.ndarray, truth: np.ndarray) -> None:
        guess = np.flatnonzero(row >= self.border) if self.multi_label else row.argmax(0, keepdims=True)
        hits = np.intersect1d(truth, guess)
        self.support[truth] += 1
        self.predicted[guess] += 1
        self.correct[hits] += 1
        self.images += 1
        self.right += len(hits) == len(truth) == len(guess)
        if not self.multi_label:
            self.pairs.append((truth[0], guess[0]))
            # Of equal scores, the earlier class ranks first.
            self.in_top5 += int((row > row[truth]).sum() + (row[: truth[0]] == row[truth]).sum()) < 5

    def result(self) -> Report:
        if not self.images:
            raise ValueError("Every image of the data has a sample weight of 0, so none was scored.")
        top5 = None if self.multi_label else self.in_top5 / self.images
        counts = self.support, self.predicted, self.correct, np.array(self.pairs, np.int64)
        return Report(self.names, self.multi_label, self.images, self.right / self.images, top5, *counts)
