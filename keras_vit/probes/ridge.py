"""Ridge regression from frozen features to targets of +1 and -1, or to numbers, with leave-one-out scores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from keras_vit.data.labels import SparseLabels

# The reference's values. The constant feature is large so that the penalty hardly touches the bias.
PENALTY = 1024.0
CONSTANT_FEATURE = 100.0
_BLOCK_ROWS = 512


@dataclass(frozen=True)
class Ridge:
    """A linear map whose scores are `features @ kernel + bias`.

    Attributes:
        left_out: The chosen rows' scores, each from the fit to all other rows or groups, (rows, classes).
    """

    kernel: np.ndarray
    bias: np.ndarray
    left_out: np.ndarray

    def scores(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


@dataclass(frozen=True)
class Targets:
    """One- or multi-hot targets, (rows, classes), of which only the ones are stored."""

    labels: SparseLabels
    classes: int

    @classmethod
    def of_blocks(cls, blocks: Iterable[np.ndarray]) -> Targets:
        found = [(np.count_nonzero(block, axis=1), block.nonzero()[1], block.shape[1]) for block in blocks]
        sizes, values, widths = zip(*found, strict=True)
        return cls(SparseLabels.of_sizes(np.concatenate(sizes), np.concatenate(values)), widths[0])

    @classmethod
    def one_hot(cls, labels: np.ndarray, classes: int) -> Targets:
        return cls(SparseLabels(np.arange(len(labels) + 1), labels), classes)

    def take(self, rows: np.ndarray) -> Targets:
        return Targets(self.labels.take(rows), self.classes)

    def dense(self, rows: np.ndarray) -> np.ndarray:
        chosen, targets = self.labels.take(rows), np.zeros((len(rows), self.classes))
        targets[chosen.owners(), chosen.values] = 1
        return targets

    def wanted(self, rows: np.ndarray) -> np.ndarray:
        return 2 * self.dense(rows) - 1


@dataclass(frozen=True)
class Values:
    """A regression's targets, (rows, classes), with the methods of `Targets`. Their mean should be near 0."""

    values: np.ndarray

    @property
    def classes(self) -> int:
        return self.values.shape[1]

    def take(self, rows: np.ndarray) -> Values:
        return Values(self.values[rows])

    def wanted(self, rows: np.ndarray) -> np.ndarray:
        return self.values[rows]


def fit_ridge(
    features: np.ndarray,
    targets: Targets | Values,
    weights: np.ndarray | None = None,
    min_deviation: float | np.ndarray = 0.0,
    leave_out: np.ndarray | None = None,
    penalty: float = PENALTY,
    groups: np.ndarray | None = None,
) -> Ridge:
    """Fit features (rows, width) to `Targets` or `Values` (rows, classes), with a weight for each row.

    Features are standardised by a deviation of at least `min_deviation`, and that is folded into the result.
    Nothing of rows by classes is formed, but `left_out` for the rows `leave_out`, which are all by default.
    Each is left out with all the rows that have its number in `groups`.
    """
    everything = np.arange(len(features))
    mean, deviation = mean_and_deviation(features)
    # Smaller features are a larger penalty that leaves the bias alone.
    deviation = (np.maximum(deviation, min_deviation) + 1e-5) * np.sqrt(penalty / PENALTY)
    weights = np.ones(len(features)) if weights is None else weights

    def design(rows: np.ndarray) -> np.ndarray:
        return np.pad((features[rows] - mean) / deviation, ((0, 0), (0, 1)), constant_values=CONSTANT_FEATURE)

    # What each row's target adds to the solution: one matrix by either formula. Invert the smaller.
    if len(features) >= (columns := len(mean) + 1):
        gram = np.diag(np.full(columns, PENALTY))
        for rows in blocks_of_rows(everything):
            x = design(rows) * np.sqrt(weights[rows, None])
            gram += x.T @ x
        inverse = np.linalg.inv(gram)
    else:
        x, inverse = design(everything), None
        solved = _residual_maker(x @ x.T / PENALTY, weights) @ x / PENALTY

    def influence(rows: np.ndarray) -> np.ndarray:
        return (solved[rows] if inverse is None else design(rows) @ inverse) * weights[rows, None]

    solution, total = np.zeros((targets.classes, columns)), np.zeros(columns)
    for rows in blocks_of_rows(everything):
        if isinstance(targets, Values):
            solution += targets.wanted(rows).T @ influence(rows)
            continue
        # The targets are -1, but for the few that are 2 more.
        shares, labels = influence(rows), targets.labels.take(rows)
        np.add.at(solution, labels.values, 2 * shares[labels.owners()])
        total += shares.sum(axis=0)
    solution -= total
    kernel = (solution[:, :-1] / deviation).T
    bias = CONSTANT_FEATURE * solution[:, -1] - mean @ kernel

    def left_out(members: np.ndarray) -> np.ndarray:
        """Of groups of one size, (groups, size, classes)."""
        x, shares, wanted = (
            each(members.ravel()).reshape(*members.shape, -1) for each in (design, influence, targets.wanted)
        )
        errors = x @ solution.T - wanted
        if (size := members.shape[1]) <= columns:
            return wanted + np.linalg.solve(np.eye(size) - x @ shares.mT, errors)
        return wanted + errors + x @ np.linalg.solve(np.eye(columns) - shares.mT @ x, shares.mT @ errors)

    rows = everything if leave_out is None else leave_out
    scores, place = np.empty((len(rows), targets.classes)), np.full(len(features), -1)
    place[rows] = np.arange(len(rows))
    groups = everything if groups is None else groups
    for members in _groups_by_size(groups, np.flatnonzero(np.isin(groups, groups[rows]))):
        wanted = place[members] >= 0
        scores[place[members][wanted]] = left_out(members)[wanted]
    return Ridge(kernel, bias, scores)


def left_out_by_kernel(
    kernel: np.ndarray, targets: Targets | Values, weights: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """`fit_ridge`'s `left_out` from the standardised features' products over the penalty, (rows, rows).

    Many fits can share those, and then take no time in the number of features.
    """
    everything = np.arange(len(kernel))
    maker = _residual_maker(kernel + CONSTANT_FEATURE**2 / PENALTY, weights)
    scores = targets.wanted(everything)
    residuals = maker @ scores
    for members in _groups_by_size(groups, everything):
        scores[members] -= np.linalg.solve(maker[members[:, :, None], members[:, None]], residuals[members])
    return scores


def _residual_maker(kernel: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The matrix that turns targets into what the fit leaves of them."""
    return np.linalg.inv(kernel * weights + np.eye(len(kernel)))


def _groups_by_size(groups: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """These rows in blocks of (groups, size), so that many small groups are solved in one call."""
    _, numbers, counts = np.unique(groups[rows], return_inverse=True, return_counts=True)
    order = np.argsort(numbers, kind="stable")
    for size in np.unique(counts):
        members = rows[order[counts[numbers[order]] == size]].reshape(-1, size)
        yield from np.array_split(members, min(len(members), -(-members.size // _BLOCK_ROWS)))


def mean_and_deviation(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each column, in float64, without a copy of all rows."""
    mean = sum(block.sum(axis=0, dtype=np.float64) for block in blocks_of_rows(features)) / len(features)
    squares = sum(np.square(block - mean).sum(axis=0) for block in blocks_of_rows(features))
    return np.asarray(mean), np.sqrt(squares / len(features))


def blocks_of_rows(array: np.ndarray) -> Iterable[np.ndarray]:
    return (array[start : start + _BLOCK_ROWS] for start in range(0, len(array), _BLOCK_ROWS))
