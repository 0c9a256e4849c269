"""A ridge regression as a head: the scale and shifts that make its scores calibrated logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_vit._utils.options import option
from keras_vit.inference.api import probabilities
from keras_vit.probes.ridge import PENALTY, Targets, blocks_of_rows, fit_ridge, mean_and_deviation

_MIN_SCALE, _MAX_SCALE = 0.1, 1000.0
# Classes count as even while the largest is at most this many times the smallest.
_EVEN_CLASSES = 1.5
# Above this many images times classes, a sample of the images sets the scale.
_MAX_SCORES = 2**24


def calibrated_head(
    features: np.ndarray,
    targets: Targets,
    weights: np.ndarray | None = None,
    multi_label: bool = False,
    penalty: float = PENALTY,
    groups: np.ndarray | None = None,
    min_deviation: Any = None,
    whole: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The kernel (width, classes) and bias (classes,) of a ridge regression whose scores serve as logits.

    Ridge scores lie between -1 and 1, which as logits are far too timid; training would spend its first steps
    on that. One scale, and a shift for each class, minimise the cross-entropy of the leave-one-out scores.
    With `groups`, a number for each image, whole groups are left out. If the images are part of a data set
    with the `class_sizes` `whole`, as in cross-validation, no class is put behind for what it lacks here.
    """
    check_finite(features)
    count = len(features)
    weights = np.ones(count) if weights is None else np.asarray(weights, np.float64)
    if np.count_nonzero(weights) < 2:
        raise ValueError(
            "The probe needs at least two images with a weight above 0; add images, or pass "
            f"{option('probe', False)}."
        )
    weights = weights / weights.mean()
    classes, rows = targets.classes, np.arange(count)
    if sampled := count * classes > _MAX_SCORES:
        rows = np.random.default_rng(0).permutation(np.flatnonzero(weights))[
            : max(_MAX_SCORES // 4 // classes, 256)
        ]
    if min_deviation is None:
        min_deviation = least_deviation(mean_and_deviation(features)[1])
    groups = distinct_groups(groups, weights)
    ridge = fit_ridge(features, targets, weights, min_deviation, rows, penalty, groups)

    # Only what the features add to a class's base rate is scaled.
    positive, spread = sizes = class_sizes(targets, weights, groups)
    full, full_spread = sizes if whole is None else np.where(positive > 0, whole, 0)
    evidence = ridge.left_out - base_left_out(targets, weights, groups, rows)
    base, truth, weights = 2 * positive - 1, targets.dense(rows), weights[rows]
    if not (truth * (spread > 1)).any():
        evidence = np.where(truth.any(axis=1, keepdims=True), ridge.scores(features[rows]) - base, evidence)
    # Leaving out the only group of a class leaves no class, so it gets the lead that the others suggest.
    lead = _lead(evidence, truth, spread)
    evidence += truth * (spread == 1) * lead
    # For a class with the share p of the groups, the noise's variance grows as p (1 - p), and the odds of its
    # own images' score, from 0 to 1, as p (1 - p)². Gain and lift give both their size in the whole data set.
    here, there = ((each / max(each.sum(), 1)).clip(1e-9, 1 - 1e-9) for each in (spread, full_spread))
    noise, odds = (here / there * ((1 - here) / (1 - there)) ** power for power in (1, 2))
    growth = 1 / (odds + (1 - odds) * lead / 2)
    gain = growth * odds / np.sqrt(noise)
    evidence, lift = evidence * gain, (growth - gain) * lead * (1 - here)

    def smoothed(share: np.ndarray) -> np.ndarray:
        """Platt's prior: no mistake in n images is not certainty, and would ask for an infinite scale."""
        towards = (1 - 2 * share) / classes if multi_label else (1 - classes * share) / max(classes - 1, 1)
        return share + towards / (count + 2)

    smooth, rate, present = smoothed(truth), smoothed(positive), full[full > 0]
    mass = rate * weights.sum()

    def shifts(logits: np.ndarray) -> np.ndarray:
        # A sample lacks most classes, so there each keeps the shift of its base rate.
        if multi_label:
            shift, pooled = (np.log(rate / (1 - rate)), np.sum) if sampled else (0, np.asarray)
            logits = logits + shift
            reach, wanted = np.abs(logits).max() + 30, pooled(weights @ smooth)
            return shift + _root(
                lambda more: pooled(weights @ probabilities(logits + more, True)) - wanted, -reach, reach, 20
            )
        shift = np.log(mass)
        # Ridge favours common classes. Among even ones fitted shifts add only noise to the paper's probe.
        for _ in range(30 if not sampled and present.max() > _EVEN_CLASSES * present.min() else 0):
            shift += np.log(mass / np.maximum(weights @ probabilities(logits + shift, False), 1e-30))
        return shift - shift.mean()

    def slope(log_scale: np.ndarray) -> np.ndarray:
        logits = np.exp(log_scale) * evidence
        errors = probabilities(logits + shifts(logits), multi_label) - smooth
        return np.sum(weights @ (errors * evidence))

    # Ridge scores shrink with each class's share of the images.
    largest = _MAX_SCALE if classes <= 1000 else 10.0 * classes
    scale = np.exp(_root(slope, np.log(_MIN_SCALE), np.log(largest), halvings=12))
    bias = scale * (gain * (ridge.bias - base) + lift) + shifts(scale * evidence)
    return scale * gain * ridge.kernel, bias + np.log(smoothed(full) / rate)


def check_finite(features: np.ndarray) -> None:
    if not all(np.isfinite(block).all() for block in blocks_of_rows(features)):
        raise ValueError("The model's features hold NaN or infinity; check its weights and the images.")


def class_sizes(targets: Targets, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each class's share of the weight, and its number of groups: (2, classes)."""
    labels, classes = targets.labels, targets.classes
    shares = np.bincount(labels.values, weights[labels.owners()], classes) / weights.sum()
    return np.stack([shares, np.bincount(labels.merged(groups).values, minlength=classes)])


def _lead(evidence: np.ndarray, truth: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """How much more each class, of `spread` groups, scores on its own new images than on others: 0 to 2."""
    images, own = np.nonzero(truth * (spread > 1))
    others = ((1 - truth) * evidence).sum(axis=0) / (1 - truth).sum(axis=0).clip(1)
    # Classes of one size are pooled. Each image was left out, so it speaks for a class of one group fewer.
    learned, places, counts = np.unique(spread[own] - 1, return_inverse=True, return_counts=True)
    leads = np.bincount(places, evidence[images, own] - others[own]) / counts
    return np.interp(spread, [0, *learned], [0, *leads.clip(0, 2)])


def least_deviation(deviations: np.ndarray) -> float:
    """A nearly constant feature would get a huge weight, and throw the logits once training moved it."""
    return 0.1 * float(deviations.mean())


def distinct_groups(groups: np.ndarray | None, weights: np.ndarray) -> np.ndarray:
    """The groups numbered from 0. Each image is its own, unless at least two groups have a weight."""
    if groups is None or len(np.unique(groups[weights > 0])) < 2:
        return np.arange(len(weights))
    return np.unique(groups, return_inverse=True)[1]


def base_left_out(targets: Targets, weights: np.ndarray, groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each of `rows`, the mean target of +1 and -1 outside its group, (rows, classes)."""
    owners, values = targets.labels.owners(), targets.labels.values
    wanted, places = np.unique(groups[rows], return_inverse=True)
    inside, among = np.zeros((len(wanted), targets.classes)), np.isin(groups[owners], wanted)
    np.add.at(inside, (np.searchsorted(wanted, groups[owners[among]]), values[among]), weights[owners[among]])
    outside = np.bincount(values, weights[owners], targets.classes) - inside[places]
    return 2 * outside / (weights.sum() - np.bincount(groups, weights)[groups[rows], None]) - 1


def _root(rising: Callable[[np.ndarray], np.ndarray], low: Any, high: Any, halvings: int) -> np.ndarray:
    """Bisection, on each element if `rising` gives several."""
    for _ in range(halvings):
        middle = (low + high) / 2
        above = rising(middle) > 0
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return (low + high) / 2
