"""The paper's linear few-shot evaluation: ridge regression from frozen features to targets of +1 and -1."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_vit.checks import whole_number

# The reference's values. The constant feature is large so that the penalty hardly touches the bias.
_PENALTY = 1024.0
_CONSTANT_FEATURE = 100.0
_BLOCK_ROWS = 512


@dataclass(frozen=True)
class Ridge:
    """A linear map whose scores are `features @ kernel + bias`.

    Attributes:
        left_out: Each training row's scores from the fit to all other rows, (rows, classes).
    """

    kernel: np.ndarray
    bias: np.ndarray
    left_out: np.ndarray

    def scores(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


def fit_ridge(
    features: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None, min_deviation: float = 0.0
) -> Ridge:
    """Fit features (rows, width) to one- or multi-hot targets (rows, classes), with a weight for each row.

    Features are standardised by a deviation of at least `min_deviation`, and that is folded into the result.
    """
    features = np.asarray(features, np.float64)
    mean, deviation = features.mean(axis=0), np.maximum(features.std(axis=0), min_deviation) + 1e-5
    x = np.pad((features - mean) / deviation, ((0, 0), (0, 1)), constant_values=_CONSTANT_FEATURE)
    y = 2 * np.asarray(targets, np.float64) - 1
    root = np.ones((len(x), 1)) if weights is None else np.sqrt(weights)[:, None]
    weighted = x * root
    rows, columns = x.shape
    # One matrix by either formula; invert the smaller.
    if rows >= columns:
        solver = np.linalg.solve(weighted.T @ weighted + _PENALTY * np.eye(columns), weighted.T)
    else:
        solver = np.linalg.solve(weighted @ weighted.T + _PENALTY * np.eye(rows), weighted).T
    solution = solver @ (y * root)
    leverage = np.einsum("rc,cr->r", weighted, solver)[:, None]
    kernel = solution[:-1] / deviation[:, None]
    bias = _CONSTANT_FEATURE * solution[-1] - mean @ kernel
    return Ridge(kernel, bias, left_out=(x @ solution - leverage * y) / (1 - leverage))


def few_shot(
    features: Any,
    labels: Any,
    test_features: Any,
    test_labels: Any,
    shots: Sequence[int] = (1, 5, 10),
    seeds: int = 3,
) -> dict[int, list[float]]:
    """Test accuracy, 0 to 1, of a linear classifier fitted to `shots` images a class, once for each seed.

    Features are (images, width), as `embed` gives them, and labels are (images,). They may be memory-mapped:
    test features are read a block at a time.

    Example:
        few_shot(kv.embed(model, train), train.labels, kv.embed(model, test), test.labels, shots=[5])[5]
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
    supports = support_sets(labels, shots, seeds)
    return score_probes(supports, features, labels, blocks_of_rows(test_features), test_labels)


def support_sets(labels: np.ndarray, shots: Sequence[int], seeds: int) -> dict[int, list[np.ndarray]]:
    """For each number of shots and each seed, the rows that the reference would draw."""
    classes, counts = np.unique(labels, return_counts=True)
    supports: dict[int, list[np.ndarray]] = {
        whole_number("shots", k): [] for k in np.atleast_1d(shots).tolist()
    }
    if not supports:
        raise ValueError("shots is empty; give the images a class to try, such as (1, 5, 10).")
    if max(supports) > counts.min():
        raise ValueError(
            f"shots={max(supports)} needs that many images of every class, but class "
            f"{classes[counts.argmin()].item()!r} has {counts.min()}; ask for fewer shots."
        )
    members = [np.flatnonzero(labels == label) for label in classes]
    for seed in range(whole_number("seeds", seeds)):
        rng = np.random.default_rng(seed)
        shuffled = [rng.permutation(rows) for rows in members]
        for k, sets in supports.items():
            sets.append(np.concatenate([rows[:k] for rows in shuffled]))
    return supports


def score_probes(
    supports: dict[int, list[np.ndarray]],
    features: np.ndarray,
    labels: np.ndarray,
    test_blocks: Iterable[np.ndarray],
    test_labels: np.ndarray,
) -> dict[int, list[float]]:
    """Fit a probe to each support set, and score them all in one pass over the test features."""
    classes = np.unique(labels)

    def fitted(rows: np.ndarray) -> Ridge:
        # At 25 shots of ImageNet, each probe's left-out scores would hold on to 200 MB.
        return dataclasses.replace(
            fit_ridge(features[rows], labels[rows, None] == classes), left_out=np.zeros(0)
        )

    ridges = {k: [fitted(rows) for rows in sets] for k, sets in supports.items()}
    right, seen = {k: np.zeros(len(sets), np.int64) for k, sets in supports.items()}, 0
    for block in test_blocks:
        truth = test_labels[seen : seen + len(block)]
        seen += len(block)
        for k, probes in ridges.items():
            right[k] += [np.sum(classes[probe.scores(block).argmax(axis=1)] == truth) for probe in probes]
    return {k: (counts / seen).tolist() for k, counts in right.items()}


def blocks_of_rows(array: np.ndarray) -> Iterable[np.ndarray]:
    return (array[start : start + _BLOCK_ROWS] for start in range(0, len(array), _BLOCK_ROWS))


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
