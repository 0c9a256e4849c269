"""Choosing features and a penalty in closed form, and scoring that choice on images outside it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_vit.config.classifier import OWN_FEATURES
from keras_vit.inference.api import probabilities
from keras_vit.probes import calibration, values
from keras_vit.probes.novelty import unit_length
from keras_vit.probes.ridge import Targets, Values, blocks_of_rows, left_out_by_kernel
from keras_vit.probes.ridge import mean_and_deviation as moments

# For each standardised feature, so that they mean the same for any width. The paper's is 1.33 for B/16.
PENALTIES = (0.03, 0.3, 1.5)
# Choosing takes time in the cube of the images. More would hardly change the choice.
_MAX_COMPARED = 1024


@dataclass(frozen=True)
class Choice:
    """A backbone's position, the taps that are read, and one of `PENALTIES`."""

    backbone: int
    taps: tuple[str, ...]
    penalty: float


class _Part:
    """Some rows and columns of a matrix that may be larger than memory; it is read a block at a time."""

    def __init__(self, matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
        self._matrix, self._rows, self._columns = matrix, rows, columns

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self._matrix[self._rows[rows]].take(self._columns, axis=1)


class Search:
    """Ridge regressions from the features of some backbones to the labels, on any rows.

    Args:
        features: For each backbone, (images, width).
        columns, sets: For each backbone, where each tap lies, and the sets of taps to compare.
        rows: The training images. `targets`, `weights` and `groups` have an entry for each.
    """

    def __init__(
        self,
        features: Sequence[np.ndarray],
        columns: Sequence[Mapping[str, np.ndarray]],
        sets: Sequence[Sequence[tuple[str, ...]]],
        rows: np.ndarray,
        targets: Targets,
        weights: np.ndarray,
        groups: np.ndarray,
        multi_label: bool,
    ) -> None:
        self._features, self._columns, self._rows = features, columns, rows
        self.targets, self.weights, self._groups, self._multi_label = targets, weights, groups, multi_label
        self.sizes = calibration.class_sizes(targets, weights, groups)
        self._sample, self._kernels = _sample(targets, weights), {}
        # The kernels are shared by all folds. They know the scale of every image's features, and no label.
        for backbone, places in enumerate(columns):
            for taps in sets[backbone]:
                self._kernels[backbone, taps] = np.zeros((len(self._sample),) * 2)
            for tap in places:
                x = self._part(Choice(backbone, (tap,), 0), rows[self._sample])[:].astype(np.float64)
                deviation = x.std(axis=0)
                x = (x - x.mean(axis=0)) / (deviation.clip(calibration.least_deviation(deviation)) + 1e-5)
                kernel = x @ x.T
                for taps in (taps for taps in sets[backbone] if tap in taps):
                    self._kernels[backbone, taps] += kernel / sum(len(places[each]) for each in taps)

    def compare(self, among: np.ndarray) -> dict[Choice, float]:
        """The share of the targets' variance that each choice leaves unexplained, best first.

        Each group of the images `among`, a mask, is predicted from the others. The scores are then scaled, as
        calibration will. That is smoother than accuracy, so that a few images can tell the choices apart.
        """
        used = np.flatnonzero(among[self._sample])
        if len(used) < 2:
            return {Choice(*next(iter(self._kernels)), PENALTIES[1]): 1.0}
        (penalties, error), errors = self._judge(self._sample[used]), dict[Choice, float]()
        for key, kernel in self._kernels.items():
            kernel = kernel[np.ix_(used, used)]
            errors |= {Choice(*key, penalty): error(kernel / penalty) for penalty in penalties}
        return dict(sorted(errors.items(), key=lambda item: item[1]))

    def _judge(self, chosen: np.ndarray) -> tuple[Sequence[float], Callable[[np.ndarray], float]]:
        """The penalties to try on these images, and what gives the error of their penalised kernel."""
        everyone = np.arange(len(chosen))
        weights, targets = self.weights[chosen] / self.weights[chosen].mean(), self.targets.take(chosen)
        present, numbers = np.unique(targets.labels.values, return_inverse=True)
        targets = Targets(type(targets.labels)(targets.labels.offsets, numbers), len(present))
        groups = calibration.distinct_groups(self._groups[chosen], weights)
        base, root = calibration.base_left_out(targets, weights, groups, everyone), np.sqrt(weights)[:, None]
        wanted = root * (targets.wanted(everyone) - base)

        def error(kernel: np.ndarray) -> float:
            evidence = root * (left_out_by_kernel(kernel, targets, weights, groups) - base)
            total = np.vdot(evidence, evidence) * np.vdot(wanted, wanted)
            return float(1 - max(np.vdot(evidence, wanted), 0) ** 2 / max(total, 1e-30))

        return PENALTIES, error

    def fit(self, choice: Choice, among: np.ndarray) -> tuple[np.ndarray, ...]:
        """The features' mean and deviation, and the kernel and bias of calibrated logits."""
        used, part = np.flatnonzero(among), self._part(choice, self._rows[among])
        mean, deviation = moments(part)
        ends = np.cumsum([len(self._columns[choice.backbone][tap]) for tap in choice.taps])
        least = np.concatenate(
            [np.full(len(each), calibration.least_deviation(each)) for each in np.split(deviation, ends[:-1])]
        )
        return mean, np.maximum(deviation, least) + 1e-5, *self._head(part, used, choice.penalty, least)

    def _head(self, part: Any, used: np.ndarray, penalty: float, least: np.ndarray) -> Sequence[np.ndarray]:
        how = self.weights[used], self._multi_label, penalty * len(least), self._groups[used], least
        return calibration.calibrated_head(part, self.targets.take(used), *how, self.sizes)

    def _outputs(self, logits: np.ndarray) -> np.ndarray:
        return probabilities(logits, self._multi_label)

    def predict(
        self, choice: Choice, fitted: Sequence[np.ndarray], rows: np.ndarray, features: Any = None
    ) -> np.ndarray:
        """The probabilities, float32 (rows, classes), of rows of the features or of other `features`."""
        blocks = blocks_of_rows(self._part(choice, rows, features))
        logits = (block @ fitted[2] + fitted[3] for block in blocks)
        return np.concatenate([self._outputs(each).astype("float32") for each in logits])

    def points(
        self, choice: Choice, fitted: Sequence[np.ndarray], rows: np.ndarray, features: Any = None
    ) -> Any:
        """What `models.novelty.points_model` gives for that classifier."""
        if OWN_FEATURES in choice.taps:
            return unit_length(self._part(Choice(choice.backbone, (OWN_FEATURES,), 0), rows, features)[:])
        scale = 1 / fitted[1] / np.sqrt(len(choice.taps))
        return (self._part(choice, rows, features)[:] - fitted[0].astype("float32")) * scale.astype("float32")

    def answers(self, among: np.ndarray) -> np.ndarray:
        """The other training images' probabilities, from a choice, a fit and a calibration on `among`."""
        choice = next(iter(self.compare(among)))
        return self.predict(choice, self.fit(choice, among), self._rows[~among])

    def held_out(self, folds: np.ndarray) -> np.ndarray:
        """Each training image's probabilities, from the other folds."""
        found = np.empty((len(folds), self.targets.classes), "float32")
        for fold in np.unique(folds):
            found[folds == fold] = self.answers(folds != fold)
        return found

    def _part(self, choice: Choice, rows: np.ndarray, features: np.ndarray | None = None) -> Any:
        columns = np.concatenate([self._columns[choice.backbone][tap] for tap in choice.taps])
        return _Part(self._features[choice.backbone] if features is None else features, rows, columns)


class ValueSearch(Search):
    """The same for a regression's `labels`, (images, columns). Its answers are numbers."""

    def __init__(self, labels: np.ndarray, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._labels = labels

    def _judge(self, chosen: np.ndarray) -> tuple[Sequence[float], Callable[[np.ndarray], float]]:
        centred, weights = self._labels[chosen] - self._labels[chosen].mean(axis=0), self.weights[chosen]
        groups = calibration.distinct_groups(self._groups[chosen], weights)

        def error(kernel: np.ndarray) -> float:
            return values.scaled_error(
                left_out_by_kernel(kernel, Values(centred), weights, groups), centred, groups
            )[0]

        return values.PENALTIES, error

    def _head(self, part: Any, used: np.ndarray, penalty: float, least: np.ndarray) -> Sequence[np.ndarray]:
        return values.value_head(part, self._labels[used], self._groups[used], [penalty], least)

    def _outputs(self, logits: np.ndarray) -> np.ndarray:
        return logits


def _sample(targets: Targets, weights: np.ndarray) -> np.ndarray:
    """The images on which choices are compared. Of many classes it takes some, to have several of each."""
    random, rows = np.random.default_rng(0), np.flatnonzero(weights)
    if len(rows) > _MAX_COMPARED and targets.classes > (most := _MAX_COMPARED // 8):
        labels = targets.labels
        inside = np.isin(labels.values, random.permutation(np.unique(labels.values))[:most])
        first = np.isin(rows, labels.owners()[inside])
        return np.sort(np.concatenate([random.permutation(rows[first]), rows[~first]])[:_MAX_COMPARED])
    return np.sort(random.permutation(rows)[:_MAX_COMPARED])
