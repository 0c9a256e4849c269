"""Choosing features and a penalty in closed form, and scoring that choice on images outside it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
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
# With no larger a share of mistakes, a slower model has too little to gain.
_FEW_MISTAKES = 0.005
# The penalties to try, and what gives each image's error and the share of mistakes from a penalised kernel.
Judge = tuple[Sequence[float], Callable[[np.ndarray], tuple[np.ndarray, float]]]
Read = tuple[int, tuple[str, ...]]


@dataclass(frozen=True)
class Choice:
    """A backbone's position, the taps that are read, one of `PENALTIES`, and any second backbone and taps."""

    backbone: int
    taps: tuple[str, ...]
    penalty: float
    joined: Read | None = None

    @property
    def reads(self) -> list[Read]:
        """In the order of the head's inputs."""
        return [*filter(None, [self.joined]), (self.backbone, self.taps)]


class _Part:
    """Some rows and columns of matrices that may be larger than memory; it is read a block at a time."""

    def __init__(self, matrices: Sequence[tuple[np.ndarray, np.ndarray]], rows: np.ndarray) -> None:
        self._matrices, self._rows = matrices, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return np.hstack([x[self._rows[rows]].take(columns, axis=1) for x, columns in self._matrices])


class Search:
    """Ridge regressions from the features of some backbones to the labels, on any rows.

    Args:
        features: For each backbone, (images, width).
        columns, sets: For each backbone, where each tap lies, and the sets of taps to compare.
        rows: The training images. `targets`, `weights` and `groups` have an entry for each.
        costs: Each backbone's work on an image. With a 0 among them, the best choice is taken.
        pairs: The positions of backbones that can be joined.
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
        costs: Sequence[float] = (0,),
        pairs: Sequence[tuple[int, int]] = (),
    ) -> None:
        self._features, self._columns, self._rows = features, columns, rows
        self._costs, self._pairs = costs, pairs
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
                    self._kernels[backbone, taps] += kernel

    def compare(self, among: np.ndarray) -> dict[Choice, float]:
        """The share of the targets' variance that each choice leaves unexplained.

        Each group of the images `among`, a mask, is predicted from the others. The scores are then scaled, as
        calibration will. That is smoother than accuracy, so that a few images can tell the choices apart.
        The first is to be taken: the best of the cheapest backbone or pair that no other clearly beats.
        """
        used = np.flatnonzero(among[self._sample])
        if len(used) < 2:
            return {Choice(*next(iter(self._kernels)), PENALTIES[1]): 1.0}
        (penalties, judge), groups = self._judge(self._sample[used]), self._groups[self._sample[used]]
        errors, mistakes = dict[Choice, np.ndarray](), dict[Choice, float]()

        def best_of(kinds: Iterable[Choice]) -> Choice:
            tried = []
            for kind in kinds:
                kernel: Any = sum(self._kernels[read][np.ix_(used, used)] for read in kind.reads)
                for each in (replace(kind, penalty=penalty) for penalty in penalties):
                    errors[each], mistakes[each] = judge(kernel / (each.penalty * sum(self._widths(each))))
                    tried.append(each)
            return min(tried, key=lambda each: errors[each].mean())

        def will_do(choice: Choice) -> bool:
            gains = errors[choice] - errors[finalists[0]]
            standard_error = np.linalg.norm(np.bincount(groups, gains - gains.mean())) / len(gains)
            return bool(gains.mean() <= standard_error or mistakes[choice] <= _FEW_MISTAKES)

        finalists = [
            best_of(Choice(*read, 0) for read in self._kernels if read[0] == backbone)
            for backbone in range(len(self._columns))
        ]
        finalists += [best_of([replace(finalists[a], joined=(b, finalists[b].taps))]) for a, b in self._pairs]
        finalists.sort(key=lambda each: errors[each].mean())
        chosen = min(filter(will_do, finalists), key=self._cost) if all(self._costs) else finalists[0]
        means = {choice: float(each.mean()) for choice, each in errors.items()}
        return dict(sorted(means.items(), key=lambda item: (item[0] != chosen, item[1])))

    def _cost(self, choice: Choice) -> float:
        return sum(self._costs[index] for index, _ in choice.reads)

    def _judge(self, chosen: np.ndarray) -> Judge:
        everyone = np.arange(len(chosen))
        weights, targets = self.weights[chosen] / self.weights[chosen].mean(), self.targets.take(chosen)
        present, numbers = np.unique(targets.labels.values, return_inverse=True)
        targets = Targets(type(targets.labels)(targets.labels.offsets, numbers), len(present))
        groups = calibration.distinct_groups(self._groups[chosen], weights)
        base, root = calibration.base_left_out(targets, weights, groups, everyone), np.sqrt(weights)[:, None]
        wanted, truth = root * (targets.wanted(everyone) - base), targets.dense(everyone)

        def judge(kernel: np.ndarray) -> tuple[np.ndarray, float]:
            scores = left_out_by_kernel(kernel, targets, weights, groups)
            evidence = root * (scores - base)
            slope = max(np.vdot(evidence, wanted), 0) / max(np.vdot(evidence, evidence), 1e-30)
            errors = np.square(wanted - slope * evidence).sum(axis=1) / max(np.square(wanted).sum(), 1e-30)
            answers = scores > 0 if self._multi_label else scores == scores.max(axis=1, keepdims=True)
            return errors * len(errors), float(weights @ (answers != truth).any(axis=1)) / len(errors)

        return PENALTIES, judge

    def fit(self, choice: Choice, among: np.ndarray) -> tuple[np.ndarray, ...]:
        """The features' mean and deviation, and the kernel and bias of calibrated logits."""
        used, part = np.flatnonzero(among), self._part(choice, self._rows[among])
        mean, deviation = moments(part)
        ends = np.cumsum(self._widths(choice))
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
        """The probabilities, float32 (rows, classes), of rows of the features or of others, by backbone."""
        blocks = blocks_of_rows(self._part(choice, rows, features))
        logits = (block @ fitted[2] + fitted[3] for block in blocks)
        return np.concatenate([self._outputs(each).astype("float32") for each in logits])

    def points(
        self, choice: Choice, fitted: Sequence[np.ndarray], rows: np.ndarray, features: Any = None
    ) -> Any:
        """What `models.novelty.points_model` gives for that classifier."""
        if OWN_FEATURES in choice.taps:
            return unit_length(self._part(Choice(choice.backbone, (OWN_FEATURES,), 0), rows, features)[:])
        scale = 1 / fitted[1] / np.sqrt(len(self._widths(choice)))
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

    def _widths(self, choice: Choice) -> list[int]:
        return [len(self._columns[index][tap]) for index, taps in choice.reads for tap in taps]

    def _part(self, choice: Choice, rows: np.ndarray, features: Any = None) -> Any:
        matrices = [
            ((features or self._features)[index], np.concatenate([self._columns[index][tap] for tap in taps]))
            for index, taps in choice.reads
        ]
        return _Part(matrices, rows)


class ValueSearch(Search):
    """The same for a regression's `labels`, (images, columns). Its answers are numbers."""

    def __init__(self, labels: np.ndarray, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._labels = labels

    def _judge(self, chosen: np.ndarray) -> Judge:
        centred, weights = self._labels[chosen] - self._labels[chosen].mean(axis=0), self.weights[chosen]
        groups = calibration.distinct_groups(self._groups[chosen], weights)

        def judge(kernel: np.ndarray) -> tuple[np.ndarray, float]:
            left_out = left_out_by_kernel(kernel, Values(centred), weights, groups)
            return values.scaled_error(left_out, centred, groups)[0], 1.0

        return values.PENALTIES, judge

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


def evening_weights(labels: np.ndarray) -> np.ndarray:
    """Each image's weight, such that the classes' sizes count only as far as chance cannot explain them.

    This is the James-Stein estimate of the classes' shares, drawn towards equal ones.
    """
    counts = np.bincount(labels)
    present = counts[counts > 0]
    unevenness = np.sum(np.square(present - present.mean()) / present.mean())
    chance = np.clip((len(present) - 3) / max(unevenness, 1e-9), 0, 1)
    return 1 - chance + chance * present.mean() / counts[labels]
