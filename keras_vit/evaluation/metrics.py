"""The metrics that follow from a classifier's answers."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_vit._utils.checks import whole_number
from keras_vit._utils.text import counted, escaped, percent
from keras_vit.data import Dataset
from keras_vit.evaluation import thresholds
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
    threshold: float | None = None
    min_confidence: float | None = None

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

    @property
    def known(self) -> np.ndarray:
        """A mask of the images that the model does not call unknown."""
        return np.ones(self.images, bool) if self.distances is None else self.distances <= 1

    def _counts(self, kept: np.ndarray) -> list[np.ndarray]:
        """For each class, among the images of that mask: its labels, its predictions, and those of both."""
        classes, both = len(self.class_names), (self.answers.labels, self.answers.predictions)
        pairs = [(each.owners() * classes + each.values)[kept[each.owners()]] for each in both]
        return [np.bincount(each % classes, minlength=classes) for each in (*pairs, np.intersect1d(*pairs))]

    @functools.cached_property
    def _found(self) -> list[np.ndarray]:
        """Each class's predictions, and the right ones."""
        return self._counts(np.ones(self.images, bool))[1:]

    def _share(self, count: np.ndarray, of: np.ndarray) -> np.ndarray:
        return np.where(self.support > 0, count / of.clip(1), np.nan)

    @property
    def precision(self) -> np.ndarray:
        """For each class, the share of its predictions that are right: 0 without any, NaN without images."""
        return self._share(self._found[1], self._found[0])

    @property
    def recall(self) -> np.ndarray:
        """For each class, the share of its images that were found; NaN if it has none."""
        return self._share(self._found[1], self.support)

    @property
    def f1(self) -> np.ndarray:
        """For each class, the harmonic mean of `precision` and `recall`; NaN if it has no images."""
        return self._share(2 * self._found[1], self._found[0] + self.support)

    @property
    def balanced_accuracy(self) -> float | None:
        """Mean recall over the classes that have images, so that a rare class counts as much as any."""
        return float(np.nanmean(self.recall)) if self.support.any() else None

    def _when_sure(self, min_confidence: float | None) -> dict[str, Any]:
        """The figures of the answers that `classify` gives with that `min_confidence`; of none for `None`."""
        least = np.inf if min_confidence is None else min_confidence
        kept = self.known & (self.answers.confidence >= least)
        right, (labels, predictions, hits) = self.answers.right[kept], self._counts(kept)
        return {
            "min_confidence": min_confidence,
            "answered": len(right),
            "right": int(right.sum()),
            "accuracy": float(right.mean()) if len(right) else None,
            "interval": list(self.allowance.interval(right, self.groups[kept])) if len(right) else None,
            "missed": (labels - hits).tolist(),
            "false_alarms": (predictions - hits).tolist(),
        }

    @property
    def thresholds(self) -> list[dict[str, Any]]:
        """For a `goal` of 90, 95 and 99% accuracy: the lowest `min_confidence` for it, with counts."""
        confidence, right = self.answers.confidence[self.known], self.answers.right[self.known]
        return [
            {"goal": goal} | self._when_sure(thresholds.for_accuracy(confidence, right, goal))
            for goal in thresholds.GOALS
        ]

    def _trade_off(self, index: int) -> list[dict[str, Any]]:
        """The misses and false alarms of a class, if it is named from a probability of its own."""
        labels, scores = self.answers.labels, self.answers.probabilities
        is_unnamed = index == 0 and self.threshold and not self.multi_label  # A lone sigmoid's other class.
        if is_unnamed or not scores.size:
            return []
        has = np.isin(np.arange(self.images), labels.owners()[labels.values == index])[self.known]
        return [
            thresholds.for_recall(scores[self.known, index], has, x) for x in thresholds.GOALS if has.any()
        ]

    @property
    def confusion(self) -> np.ndarray:
        """Counts as `[true, predicted]`: `(classes, classes)`, or `(classes, 2, 2)` for multi-label data."""
        if self.multi_label:
            false_positive, missed = self._found[0] - self._found[1], self.support - self._found[1]
            absent = self.images - self.support - false_positive
            return np.stack([absent, false_positive, missed, self._found[1]], axis=1).reshape(-1, 2, 2)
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
        predicted, correct = self._found
        shares = {key: getattr(self, key) for key in ("precision", "recall", "f1")}
        counts = {"support": self.support, "missed": self.support - correct}
        counts["false_alarms"] = predicted - correct
        classes = [
            {"name": name}
            | {key: float(each[i]) if self.support[i] else None for key, each in shares.items()}
            | {key: int(each[i]) for key, each in counts.items()}
            | {"thresholds": self._trade_off(i)}
            for i, name in enumerate(self.class_names)
        ]
        return {
            **{name: getattr(self, name) for name in totals},
            "interval": list(self.interval),
            "unknown": self.unknown,
            "when_sure": None if self.min_confidence is None else self._when_sure(self.min_confidence),
            "thresholds": self.thresholds,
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
        lines = [f"{'class':{width}}  precision  recall      f1  images"]
        for i, name in names.items():
            precision, recall, f1 = (percent(each[i]) for each in (self.precision, self.recall, self.f1))
            lines.append(f"{name:{width}}  {precision:>9}  {recall:>6}  {f1:>6}  {self.support[i]:6}")
        lines += [f"and {left_out:,} more, none with a lower f1"] * (left_out > 0)
        total = _accuracy(self.accuracy, self.interval)
        if self.top5_accuracy is not None and len(self.class_names) > 5:
            total += f", top-5 {percent(self.top5_accuracy)}"
        total += "" if self.balanced_accuracy is None else f", balanced {percent(self.balanced_accuracy)}"
        total += f", {on_images(self.groups)}"
        notes = left_out_line(self.left_out)
        if self.unknown is not None:
            notes += f"called unknown: {np.sum(~self.known):,} ({percent(self.unknown)})\n"
        if self.min_confidence is not None:
            sure = self._when_sure(self.min_confidence)
            total += f"\nat least {self.min_confidence} sure: {sure['right']:,} right of {sure['answered']:,}"
            total += f", {_accuracy(sure['accuracy'], sure['interval'])}" if sure["answered"] else ""
        return "\n".join([*lines, "", notes + total])

    def __str__(self) -> str:
        return self.summary()


def on_images(groups: np.ndarray) -> str:
    count = len(np.unique(groups))
    return f"on {len(groups):,} images" + f" in {counted(count, 'group')}" * (count < len(groups))


def left_out_line(count: int) -> str:
    return f"left out: {count:,} that the model learned from, or their twins or groups\n" * bool(count)


def _accuracy(share: float, interval: Any) -> str:
    low, high = map(percent, interval)
    return f"accuracy {percent(share)} ({LEVEL:.0%} interval {low} to {high})"
