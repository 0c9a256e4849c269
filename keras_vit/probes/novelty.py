"""Learning what a classifier's images look like: a centre for each class, and how far its images stray."""

from __future__ import annotations

from statistics import NormalDist

import keras
import numpy as np

from keras_vit.data import Dataset
from keras_vit.layers.novelty import Familiar, squared_distances
from keras_vit.models import novelty
from keras_vit.probes import head
from keras_vit.probes.ridge import Targets, blocks_of_rows

# The share of a classifier's own images that should be called unknown.
_FALSE_ALARMS = 0.01
_FEWEST_GROUPS, _MOST_CENTRES, SAMPLE = 4, 1000, 1000


def fit(
    points: np.ndarray, targets: Targets, groups: np.ndarray | None
) -> tuple[Familiar | None, np.ndarray]:
    """With each image's distance from the centres of the other groups, in units of the limit.

    It is `None` if the groups are too few to show how far new ones stray.
    """
    groups = np.arange(len(points)) if groups is None else np.unique(groups, return_inverse=True)[1]
    classes = _one_class_each(targets)
    if groups.max() + 1 < _FEWEST_GROUPS:
        return None, np.zeros(len(groups))
    counts, sums = np.bincount(classes), np.zeros((classes.max() + 1, points.shape[1]))
    np.add.at(sums, classes, points)
    kept = np.argsort(-counts, kind="stable")[:_MOST_CENTRES]
    centres, distances = sums[kept] / counts[kept, None], np.empty(len(points))
    for rows in np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1]):
        changed = np.flatnonzero(np.isin(kept, classes[rows]))
        inside = classes[rows] == kept[changed, None]
        others = counts[kept[changed]] - inside.sum(axis=1)
        moved = (sums[kept[changed]] - inside @ points[rows])[others > 0] / others[others > 0, None]
        unchanged = np.delete(squared_distances(points[rows], centres), changed, axis=1)
        distances[rows] = np.hstack([unchanged, squared_distances(points[rows], moved)]).min(axis=1) ** 0.5
    # Rounding alone must make no image unknown.
    limit = max(
        _limit(distances, groups.max() + 1), 0.02 * float(np.linalg.norm(centres, axis=1).max()), 1e-6
    )
    return Familiar(centres.astype("float32"), limit), distances / limit


def learn(
    model: keras.Model, train: Dataset, val: Dataset | None, batch_size: int, *, has_trained: bool, talk: bool
) -> None:
    """Give `model` the `Familiar` of these images, in place. Every process calls this.

    Gradient steps, which it `has_trained` by, draw the training images closer to their centres than new ones.
    """
    view = novelty.points_model(model)
    train, points = head.outputs_on(view, model, train, batch_size, talk and "Unknown")
    targets = head.targets_of(train) if train.labelled else _answers(model, train, batch_size)
    familiar, _ = fit(points, targets, train.groups)
    if familiar and has_trained:
        if val and len(val) >= _FEWEST_GROUPS:
            limit = _limit(distances(head.outputs_on(view, model, val, batch_size)[1], familiar), len(val))
        else:  # An image between all the classes is only doubtful.
            limit = float(distances(familiar.centres.mean(axis=0, keepdims=True), familiar)[0])
        familiar = Familiar(familiar.centres, max(familiar.limit, limit))
    novelty.set_familiar(model, familiar)


def learn_from_probe(model: keras.Model, probe: head.Probe) -> None:
    """`learn` without another pass, for a model whose head was just fitted to its final features."""
    familiar, _ = fit(unit_length(probe.features), head.targets_of(probe.data), probe.data.groups)
    novelty.set_familiar(model, familiar)


def unit_length(features: np.ndarray) -> np.ndarray:
    return features / np.linalg.norm(features, axis=1, keepdims=True).clip(1e-12)


def distances(points: np.ndarray, familiar: Familiar) -> np.ndarray:
    """From the nearest centre."""
    squares = (squared_distances(block, familiar.centres).min(axis=1) for block in blocks_of_rows(points))
    return np.sqrt(np.concatenate(list(squares)))


def _limit(found: np.ndarray, groups: int) -> float:
    """The largest of a few distances falls short of the wanted quantile, by as much as a normal one would."""
    level, normal = 1 - _FALSE_ALARMS, NormalDist().inv_cdf
    median, high = np.quantile(found, [0.5, level])
    return float(median + (high - median) * normal(level) / normal((level * (groups - 1) + 1) / (groups + 1)))


def _one_class_each(targets: Targets) -> np.ndarray:
    """Each image's rarest class, numbered afresh. Images without any make a class of their own."""
    labels, found = targets.labels, np.full(len(targets.labels), -1)
    order = np.argsort(-np.bincount(labels.values)[labels.values], kind="stable")
    found[labels.owners()[order]] = labels.values[order]
    return np.unique(found, return_inverse=True)[1]


def _answers(model: keras.Model, images: Dataset, batch_size: int) -> Targets:
    outputs = head.outputs_on(model, model, images, batch_size)[1]
    return Targets.one_hot(outputs.argmax(axis=1), outputs.shape[1])
