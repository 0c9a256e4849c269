"""`Report`: a classifier's metrics on labelled images, and the counting that makes one."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit._utils.checks import whole_number
from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data import Dataset, find_duplicates
from keras_vit.data.labels import SparseLabels
from keras_vit.evaluation import report_files
from keras_vit.evaluation.answers import LEVEL, Answers, effective_size, wilson_interval

# The matrix of 21,843 classes would take 3.8 GB, and several times that as JSON.
_MOST_CLASSES_IN_A_MATRIX = 2000


@dataclass(frozen=True, eq=False)
class Report:
    """A classifier's metrics on labelled images, from `report` or `Report.from_probabilities`.

    Arrays with a value for each class, `(classes,)`, follow the order of `class_names`.

    Attributes:
        class_names: The model's classes.
        multi_label: Whether an image may have any number of classes.
        images: The number of images that were scored.
        accuracy: The share of images that are right. A multi-label image is right only if all its classes
            are.
        top5_accuracy: The share whose label is among the five best classes; `None` for multi-label data.
        support: The number of images of each class.
        answers: Each image's labels, predictions and confidence.
        dataset: The images that were scored; `None` for a pipeline, which cannot be read by position.
        duplicates: A number for each image, shared by near-duplicates; `None` until they are looked for.

    Example:

    ```python
    model, test = kv.load_pretrained("run/"), kv.data.from_folder("test_photos/")
    result = kv.evaluation.report(model, test)
    print(result.accuracy, result.interval, dict(zip(result.class_names, result.recall)))
    ```
    """

    class_names: tuple[str, ...]
    multi_label: bool
    images: int
    accuracy: float
    top5_accuracy: float | None
    support: np.ndarray
    answers: Answers = field(repr=False)
    dataset: Dataset | None = field(default=None, repr=False)
    duplicates: np.ndarray | None = field(default=None, repr=False)

    @classmethod
    def from_probabilities(
        cls,
        probabilities: Any,
        dataset: Dataset,
        *,
        groups: Any = None,
        duplicates: Any = None,
        threshold: float = 0.5,
    ) -> Report:
        """The report of predictions that were made elsewhere, as by cross-validation.

        Args:
            probabilities: `(images, classes)`, from 0 to 1, in the order of the data set and its classes.
            dataset: The images and their labels.
            groups: A name or number for each image, in place of the data set's own groups.
            duplicates: The result of `find_duplicates`, if it is at hand.
            threshold: For multi-label data, the probability from which a class counts as predicted.

        Returns:
            A `Report`.

        Example:

        ```python
        model = kv.load_pretrained("run/")
        test = kv.data.from_folder("test_photos/", class_names=kv.metadata_of(model).class_names)
        result = kv.evaluation.Report.from_probabilities(kv.predict(model, test), test)
        ```
        """
        if not (isinstance(dataset, Dataset) and dataset.labelled and len(dataset)):
            raise ValueError(f"dataset must be a labelled data set from keras_vit.data, not {dataset!r:.80}.")
        check_threshold(threshold)
        rows, shape = np.asarray(probabilities), (len(dataset), len(dataset.class_names))
        if rows.shape != shape:
            raise ValueError(f"probabilities has the shape {rows.shape}, but {dataset!r} needs {shape}.")
        if not (rows.min() >= 0 and rows.max() <= 1 + 1e-3):
            raise ValueError("probabilities must lie from 0 to 1; give logits a softmax or a sigmoid first.")
        tally = Tally(dataset.class_names, dataset.multi_label, threshold)
        for index, row in enumerate(rows):
            tally.add(row, row.astype("float64"), np.flatnonzero(dataset.targets([index])[0]))
        result = tally.result(dataset if groups is None else dataset.with_groups(groups))
        return result if duplicates is None else result.with_duplicates(duplicates)

    def with_duplicates(self, duplicates: Any = None) -> Report:
        """This report with its near-duplicates known, so that `interval` treats each set as a group.

        Args:
            duplicates: The result of `find_duplicates`. By default they are looked for, unless known.

        Returns:
            A `Report`.

        Example:

        ```python
        model, test = kv.load_pretrained("run/"), kv.data.from_folder("test_photos/")
        low, high = kv.evaluation.report(model, test).with_duplicates().interval
        ```
        """
        if duplicates is None:
            if self.duplicates is not None or self.dataset is None:
                return self
            duplicates = find_duplicates(self.dataset)
        if np.shape(duplicates) != (self.images,):
            raise ValueError(
                f"duplicates has the shape {np.shape(duplicates)}; pass a number for each of the "
                f"{self.images:,} images."
            )
        return dataclasses.replace(self, duplicates=np.unique(duplicates, return_inverse=True)[1])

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
        """The 95% Wilson interval of `accuracy`, widened if a group's images are right or wrong together."""
        return wilson_interval(self.accuracy, effective_size(self.answers.right, self.groups))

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
            "interval": list(self.interval),
            "classes": classes,
            "confusion": self.confusion.tolist() if dense else None,
            **({} if dense else {"confusion_counts": self.confusion_counts.tolist()}),
        }

    def save(
        self,
        folder: str | os.PathLike[str],
        model: Any = None,
        *,
        heat_maps: int = 12,
        note: str = "",
        facts: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write `report.json`, `predictions.csv` and `report.html`, after `with_duplicates`.

        Args:
            folder: It is made if need be. An earlier `save`'s files are replaced, all three together.
            model: The classifier, for the heat maps. Without it the mistakes are plain pictures.
            heat_maps: How many of the most confident mistakes get a heat map.
            note: A sentence or two for the page, such as how the images were held out.
            facts: More JSON values for the top level of `report.json`. The page lists them too.
            overwrite: Replace files of those names that `save` did not write, or that have changed since.

        Returns:
            The path of the page, which needs no other file and no network.

        Example:

        ```python
        model, test = kv.load_pretrained("run/"), kv.data.from_folder("test_photos/")
        kv.evaluation.report(model, test).save("report", model)
        ```
        """
        heat_maps = whole_number("heat_maps", heat_maps, minimum=0)
        output = report_files.claim(folder, overwrite)
        return report_files.write(self.with_duplicates(), output, model, heat_maps, note, facts or {})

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
        return "\n".join([*lines, "", total])

    def __str__(self) -> str:
        return self.summary()


def check_threshold(threshold: float) -> None:
    if not 0 < threshold < 1:
        raise ValueError(f"{option('threshold', threshold)} must be above 0 and below 1.")


class Tally:
    """Counts image by image. A multi-label class is predicted if its output reaches `border`."""

    def __init__(self, names: tuple[str, ...], multi_label: bool, border: float) -> None:
        self.names, self.multi_label, self.border = names, multi_label, border
        self.in_top5 = 0
        self.rows: list[tuple[Any, ...]] = []

    def add(self, output: np.ndarray, probabilities: np.ndarray, truth: np.ndarray) -> None:
        """`output` decides, since two probabilities may be equal by rounding alone."""
        probabilities, given = probabilities.clip(0, 1), np.zeros(len(output), bool)
        given[truth] = True
        if self.multi_label:
            chosen = output >= self.border
            guess, plausible = np.flatnonzero(chosen), np.where(given, probabilities, 1 - probabilities)
            disputed = (plausible - (chosen != given)).argmin()  # A wrong class comes before any right one.
            figures = np.where(chosen, probabilities, 1 - probabilities).prod(), plausible[disputed]
        else:
            guess, label = output.argmax(0, keepdims=True), truth[0]
            disputed, figures = guess[0], (probabilities[guess[0]], probabilities[label])
            # Of equal scores, the earlier class ranks first.
            self.in_top5 += int((output > output[label]).sum() + (output[:label] == output[label]).sum()) < 5
        right = given[guess].all() and len(truth) == len(guess)
        self.rows.append((np.flatnonzero(given), guess, right, *figures, disputed))

    def result(self, dataset: Dataset | None) -> Report:
        if not (images := len(self.rows)):
            raise ValueError("Every image of the data has a sample weight of 0, so none was scored.")
        truths, guesses, *columns = zip(*self.rows, strict=True)
        labels, predictions = (
            SparseLabels.of_sizes(np.array([len(each) for each in sets]), np.concatenate(sets))
            for sets in (truths, guesses)
        )
        answers = Answers(labels, predictions, *map(np.array, columns))
        support = np.bincount(labels.values, minlength=len(self.names))
        accuracy, top5 = (
            int(answers.right.sum()) / images,
            None if self.multi_label else self.in_top5 / images,
        )
        return Report(self.names, self.multi_label, images, accuracy, top5, support, answers, dataset)
