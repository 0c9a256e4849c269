"""The score of `auto`, from images that had no part in the classifier, and a note that says which."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from keras_vit.data.labels import preview
from keras_vit.data.leaks import Seen
from keras_vit.data.learned import new_images
from keras_vit.evaluation import Report
from keras_vit.evaluation.answers import Allowance
from keras_vit.training.workflows.auto.images import Images
from keras_vit.training.workflows.auto.search import Search
from keras_vit.training.workflows.auto.tuning import Trial

# Each fold's classifier lacks that fold, which costs accuracy where images are few.
_FEW_IMAGES, _FOLDS_OF_FEW, _FOLDS = 1000, 10, 5


def on_validation(val: Images, learned: Seen, answer: Callable[[], np.ndarray]) -> tuple[Report | None, str]:
    """Of the validation images that are new to the classifier; `None` if most are not."""
    note = "The validation images had no part in choosing, fitting or calibrating the model."
    unseen = ~learned.covers(val.data)
    if seen := [val.data.source(int(index)) for index in np.flatnonzero(~unseen)]:
        problem = (
            f"{len(seen):,} of {len(unseen):,} validation images have a near-duplicate or a group among "
            f"those that the model has learned from: {preview(seen)}."
        )
        if 2 * len(seen) > len(unseen):
            return None, f"{problem} The score comes from the training images instead. "
        note += f" {problem} They are left out of the score."
    return dataclasses.replace(val.report(answer()[unseen], unseen), left_out=len(seen)), note


def on_training(
    images: Images, search: Search, trial: Trial | None, seed: int, inherited: Seen
) -> tuple[Report, str]:
    """By cross-validation, or on the trial's images if its fine-tuning was kept.

    The images of `inherited`, which the backbone has learned from, are not scored.
    """
    (scorable, omissions), spread = _scorable(images, search), search.sizes[1]
    unscored = float(1 - scorable.mean())
    new = new_images(inherited, images.data.subset(scorable))
    scorable[np.flatnonzero(scorable)] = new
    count = _FOLDS_OF_FEW if len(scorable) <= _FEW_IMAGES else _FOLDS
    # The small classes of one fold are all weakened and restored, and so compete more than they should.
    folds = images.folds(count * (2 if np.sum((spread > 1) & (spread < 10)) > 20 else 1), seed)
    answers, scored = search.held_out(folds), scorable
    lacking = _lacking(folds, scorable)
    result = images.report(answers[scorable], scorable)
    if (labels := images.data.values) is None:
        score, (variance, early, early_share) = result.accuracy, _from_thirds(images, search, scorable, seed)
    else:
        score = _closeness(_distances(answers, labels)[scorable])
        variance, early, early_share = _values_from_thirds(images, search, scorable, seed)
    # A learning curve flattens, so its slope up to the folds' size bounds its slope from there on.
    slope = max(score - early, 0) / (1 - lacking - early_share)
    # Where classes are small, a fold takes far more of an image's own class than of all images.
    lacking = np.sqrt(lacking * max(_lacking_of_own_class(search, folds, scorable), lacking))
    note = (
        "Each image was scored by a model chosen, fitted and calibrated without it and its "
        f"group (nested {folds.max() + 1}-fold cross-validation)."
    )
    if trial:
        answers[trial.tested] = trial.answers
        if trial.kept and (scorable & trial.tested).any():
            scored, variance, lacking = scorable & trial.tested, 1.0, trial.tested.mean()
            note = "These images were held out of a trial of fine-tuning on the rest."
        note += " Whether the fine-tuned model answered an image was decided without that image."
        result = images.report(answers[scored], scored)
    allowance = Allowance(variance, float(slope * lacking), unscored)
    return dataclasses.replace(result, allowance=allowance, left_out=int((~new).sum())), note + omissions


def _scorable(images: Images, search: Search) -> tuple[np.ndarray, str]:
    """A mask of the images without whose group a comparable classifier remains, and a note on the others."""
    labels, groups, lone = search.targets.labels, images.groups, search.sizes[1] == 1
    omitted = np.bincount(groups)[groups] > 2 / 3 * len(groups)
    omitted[labels.owners()[lone[labels.values]]] = True
    classes = [images.data.class_names[index] for index in np.unique(labels.values[omitted[labels.owners()]])]
    problem = (
        f"{omitted.sum():,} of the {len(groups):,} images cannot be scored, such as "
        f"{preview([images.data.source(int(omitted.argmax()))])} (classes: {preview(classes)}). Without such "
        "an image's group and near-duplicates, nothing is left of its class, or under a third of all images."
    )
    allowed = " The interval allows for any accuracy on them."
    if images.data.regression:
        problem = (
            f"{omitted.sum():,} of the {len(groups):,} images are one group, too large to hold out and score."
        )
        allowed = ""
    if np.sum(~omitted) < 2:
        raise ValueError(f"{problem} Add other images, check the groups, or give validation images.")
    return ~omitted, f" {problem}{allowed}" if omitted.any() else ""


def _lacking(folds: np.ndarray, scored: np.ndarray) -> float:
    """The mean share of all images that lies in a scored image's fold."""
    return float(np.mean(np.bincount(folds)[folds[scored]]) / len(folds))


def _lacking_of_own_class(search: Search, folds: np.ndarray, scored: np.ndarray) -> float:
    """The mean share of a scored image's class that lies in its fold."""
    classes, owners = search.targets.labels.values, search.targets.labels.owners()
    _, pairs, counts = np.unique(
        classes * len(folds) + folds[owners], return_inverse=True, return_counts=True
    )
    shares = (counts[pairs] / np.bincount(classes)[classes])[scored[owners]]
    return float(shares.mean()) if shares.size else 0.0


def _from_thirds(images: Images, search: Search, scored: np.ndarray, seed: int) -> tuple[float, float, float]:
    """The factor on the score's variance; the accuracy, and the share of the images, of a third's classifier.

    An image sways the answers of those that sway its own. So the part of an answer's variance that comes from
    the training images counts twice. Two classifiers that share no image differ by twice that part.
    """
    thirds, right = images.folds(3, seed), np.zeros(len(scored))
    if np.bincount(thirds, search.weights > 0, 3).min() < 2:
        return 2.0, 0.0, 0.0
    for others in (thirds != third for third in range(3)):
        right[others] += images.report(search.answers(~others), others).answers.right
    accuracy, differing = right[scored].mean() / 2, np.mean(right[scored] == 1)
    part = min(differing / (2 * accuracy * (1 - accuracy)), 1) if 0 < accuracy < 1 else 1
    share = (1 - _lacking(thirds, scored)) / 2
    return float(1 + part), float(accuracy), float(share)


def _values_from_thirds(
    images: Images, search: Search, scored: np.ndarray, seed: int
) -> tuple[float, float, float]:
    """`_from_thirds` for a regression, with `_closeness` for the accuracy."""
    thirds, labels = images.folds(3, seed), np.asarray(images.data.values)
    if np.bincount(thirds, minlength=3).min() < 2:
        return 2.0, np.inf, 0.0
    answers = np.full((3, *labels.shape), np.nan)
    for third in range(3):
        answers[third, thirds != third] = search.answers(thirds == third)
    pairs = np.sort(_distances(answers, labels), axis=0)[:2, scored]
    part = min(pairs.var(axis=0, ddof=1).mean() / max(pairs.var(), 1e-30), 1)
    share = (1 - _lacking(thirds, scored)) / 2
    return float(1 + part), _closeness(pairs), float(share)


def _distances(answers: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each image's mean absolute error, in the columns' deviations."""
    return (abs(answers - labels) / labels.std(axis=0).clip(1e-300)).mean(axis=-1)


def _closeness(distances: np.ndarray) -> float:
    """A regression's `Allowance.gain` is on this scale."""
    return float(-np.log(max(distances.mean(), 1e-30)))
