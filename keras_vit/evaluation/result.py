"""`Report`: the ways to make and save a classifier's metrics, and the counting behind them."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit._utils.checks import check_share, whole_number
from keras_vit.data import Dataset, find_duplicates
from keras_vit.data.labels import SparseLabels
from keras_vit.evaluation import report_files, report_page
from keras_vit.evaluation.answers import Answers
from keras_vit.evaluation.metrics import Metrics
from keras_vit.inference.api import confidence_in

_MOST_CLASSES_WITH_PROBABILITIES = 50


@dataclass(frozen=True, eq=False)
class Report(Metrics):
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
        allowance: What `interval` adds for a score that the recipe `auto` took from its training images.
        left_out: How many more images were not scored, because they were not new to the model.
        distances: Each image's distance, as `classify` gives it; `None` if the model cannot tell. Images that
            it calls unknown are scored by their best class, like any other.
        threshold: The probability from which a class counted as predicted; `None` if the best one did.
        min_confidence: If set, `summary` and `to_dict` add the figures of the answers that are this sure.

    Example:

    ```python
    model, test = kv.load_pretrained("run/"), kv.data.from_folder("test_photos/")
    result = kv.evaluation.report(model, test)
    print(result.accuracy, result.interval, dict(zip(result.class_names, result.recall)))
    ```
    """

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
        """The report of predictions that were made elsewhere, by a classifier that never saw these images.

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
        check_share("threshold", threshold)
        rows, shape = np.asarray(probabilities), (len(dataset), len(dataset.class_names))
        if rows.shape != shape:
            raise ValueError(f"probabilities has the shape {rows.shape}, but {dataset!r} needs {shape}.")
        if not (rows.min() >= 0 and rows.max() <= 1 + 1e-3):
            raise ValueError("probabilities must lie from 0 to 1; give logits a softmax or a sigmoid first.")
        tally = Tally(dataset.class_names, dataset.multi_label, threshold)
        for index, row in enumerate(rows):
            tally.add(row, row.astype("float64"), np.flatnonzero(dataset.targets([index])[0]))
        dataset = dataset if groups is None else dataset.with_groups(groups)
        result = tally.result(dataset, threshold if dataset.multi_label else None)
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

    def save(
        self,
        folder: str | os.PathLike[str],
        model: Any = None,
        *,
        heat_maps: int = 12,
        note: str = "",
        facts: Mapping[str, Any] | None = None,
        flags: Sequence[str] = ("--model", "MODEL"),
        overwrite: bool = False,
    ) -> Path:
        """Write `report.json`, `predictions.csv` and `report.html`, after `with_duplicates`.

        Args:
            folder: It is made if need be. An earlier `save`'s files are replaced, all three together.
            model: The classifier, for the heat maps. Without it the mistakes are plain pictures.
            heat_maps: How many of the most confident mistakes get a heat map.
            note: A sentence or two for the page, such as how the images were held out.
            facts: More JSON values for the top level of `report.json`. The page lists them too.
            flags: The words that name the model in the page's commands, such as `["--model", "run"]`.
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
        output, report = report_files.claim(folder, overwrite), self.with_duplicates()
        images = report_files.entries_of(report)
        values = report_files.values_of(report, images, note)
        page = functools.partial(report_page.render, report, values, images, model, heat_maps, flags)
        return report_files.write(output, values, facts or {}, report_files.rows_of(report, images), page)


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
            figures = confidence_in(guess, probabilities), plausible[disputed]
        else:
            guess, label = output.argmax(0, keepdims=True), truth[0]
            disputed, figures = guess[0], (probabilities[guess[0]], probabilities[label])
            # Of equal scores, the earlier class ranks first.
            self.in_top5 += int((output > output[label]).sum() + (output[:label] == output[label]).sum()) < 5
        right = given[guess].all() and len(truth) == len(guess)
        kept = probabilities if len(output) <= _MOST_CLASSES_WITH_PROBABILITIES else ()
        self.rows.append((np.flatnonzero(given), guess, right, *figures, disputed, kept))

    def result(self, dataset: Dataset | None, threshold: float | None) -> Report:
        if not (images := len(self.rows)):
            raise ValueError("Every image of the data has a sample weight of 0, so none was scored.")
        truths, guesses, *columns = zip(*self.rows, strict=True)
        labels, predictions = (
            SparseLabels.of_sizes(np.array([len(each) for each in sets]), np.concatenate(sets))
            for sets in (truths, guesses)
        )
        answers = Answers(labels, predictions, *map(np.array, columns))
        support = np.bincount(labels.values, minlength=len(self.names))
        top5 = None if self.multi_label else self.in_top5 / images
        scores = images, int(answers.right.sum()) / images, top5, support
        return Report(self.names, self.multi_label, *scores, answers, dataset, threshold=threshold)
