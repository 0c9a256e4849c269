"""The metrics that follow from a classifier's answers."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_vit._utils.checks import whole_number
from keras_vit._utils.text import escaped
from keras_vit.data import Dataset
from keras_vit.evaluation.answers import LEVEL, Allowance, Answers

# The matrix of 21,843 classes would take 3.8 GB, and several times that as JSON.
_MOST_CLASSES_IN_A_MATRIX = 2000


@dataclass(frozen=True, eq=False)
class Metrics:
    """The numbers of a `Report`, which describes the fields. Its files are written from these."""

    class_names: tuple[str, ...]
    multi_label: bool
    images: int
    accuracy: float
    top5_accuracy: float | None
    support: np.ndarray
    answers: Answers = field(repr=False)
    dataset: Dataset | None = field(default=None, repr=False)
    duplicates: np.ndarray | None = field(default=None, repr=False)
    allowance: Allowance = field(default=Allowance(), repr=False)
    left_out: int = 0
    distances: np.ndarray | None = field(default=None, repr=False)

    @functools.cached_property
    def groups(self) -> np.ndarray:
        """A number for each image, shared within the data set's groups and by known near-duplicates."""
        if self.dataset is not None and self.duplicates is not None:
            found = self.dataset.with_groups(self.duplicates, keep=True).groups
        else:
            found = self.duplicates if self.dataset is None else self.dataset.groups
        return np.arange(self.images) if found is None else found

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of `accuracy`, widened for groups and for cross-validation."""
        return self.allowance.interval(self.answers.right, self.groups)

    @property
    def unknown(self) -> float | None:
        """The share of the images that the model calls unknown; `None` if it cannot tell."""
        return None if self.distances is None else float(np.mean(self.distances > 1))

    @property
    def suspects(self) -> np.ndarray:
        """The positions of the images whose label the model disputes, least probable label first."""
        return self.answers.mistakes(self.answers.label_probability)

    @functools.cached_property
    def _predicted(self) -> np.ndarray:
        return np.bincount(self.answers.predictions.values, minlength=len(self.class_names))

    @functools.cached_property
    def _correct(self) -> np.ndarray:
        classes, both = len(self.class_names), (self.answers.labels, self.answers.predictions)
        hits = np.intersect1d(*(each.owners() * classes + each.values for each in both))
        return np.bincount(hits % classes, minlength=classes)

    @property
    def precision(self) -> np.ndarray:
        """For each class, the share of its predictions that are right; 0 if it was never predicted."""
        return self._correct / self._predicted.clip(1)

    @property
    def recall(self) -> np.ndarray:
        """For each class, the share of its images that were found; 0 if it has none."""
        return self._correct / self.support.clip(1)

    @property
    def f1(self) -> np.ndarray:
        """For each class, the harmonic mean of `precision` and `recall`; 0 if both are 0."""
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
        np.add.at(counts, (self.answers.labels.values, self.answers.predictions.values), 1)
        return counts

    @property
    def confusion_counts(self) -> np.ndarray:
        """The cells of a single-label `confusion` that are not 0, as rows of true, predicted and count."""
        if self.multi_label:
            return np.zeros((0, 3), np.int64)
        pairs = np.column_stack([self.answers.labels.values, self.answers.predictions.values])
        return np.column_stack(np.unique(pairs, axis=0, return_counts=True))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values. Above 2,000 single-label classes, `confusion_counts` replaces the matrix."""
        dense = self.multi_label or len(self.class_names) <= _MOST_CLASSES_IN_A_MATRIX
        totals = ("images", "left_out", "multi_label", "accuracy", "top5_accuracy", "balanced_accuracy")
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
            "interval": list(self.interval),
            "unknown": self.unknown,
            "classes": classes,
            "confusion": self.confusion.tolist() if dense else None,
            **({} if dense else {"confusion_counts": self.confusion_counts.tolist()}),
        }

    def summary(self, classes: int = 10) -> str:
        """A short table for a terminal, and the accuracy with its interval. `print` shows this too.

        Args:
            classes: Of more classes than this, those of the lowest F1 are shown.

        Returns:
            Lines of text.

        Example:

        ```python
        model, test = kv.load_pretrained("run/"), kv.data.from_folder("test_photos/")
        print(kv.evaluation.report(model, test).summary())
        ```
        """
        shown = np.flatnonzero(self.support)
        left_out = len(shown) - whole_number("classes", classes)
        if left_out > 0:
            shown = shown[np.argsort(self.f1[shown], kind="stable")[:classes]]
        names = {i: escaped(self.class_names[i]) for i in shown}
        width = max(map(len, ("class", *names.values())))
        lines = [f"{'class':{width}}  precision  recall     f1  images"]
        precision, recall, f1 = self.precision, self.recall, self.f1
        for i, name in names.items():
            metrics = f"{precision[i]:9.3f}  {recall[i]:6.3f}  {f1[i]:5.3f}  {self.support[i]:6}"
            lines.append(f"{name:{width}}  {metrics}")
        lines += [f"and {left_out:,} more, none with a lower f1"] * (left_out > 0)
        (low, high), groups = self.interval, len(np.unique(self.groups))
        total = f"accuracy {self.accuracy:.1%} ({LEVEL:.0%} interval {low:.1%} to {high:.1%})"
        if self.top5_accuracy is not None and len(self.class_names) > 5:
            total += f", top-5 {self.top5_accuracy:.1%}"
        grouped = f" in {groups:,} group{'s' * (groups > 1)}" * (groups < self.images)
        total += f", balanced {self.balanced_accuracy:.1%}, on {self.images:,} images{grouped}"
        unscored = f"left out: {self.left_out:,} that the model learned from, or their twins or groups"
        lines += ["", *[unscored] * bool(self.left_out)]
        if self.distances is not None:
            lines += [f"called unknown: {np.sum(self.distances > 1):,} ({self.unknown:.1%})"]
        return "\n".join([*lines, total])

    def __str__(self) -> str:
        return self.summary()
