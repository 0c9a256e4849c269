"""A classifier's prediction for each image, the interval of its accuracy, and its calibration."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from keras_vit.data.labels import SparseLabels

LEVEL = 0.95
_Z = NormalDist().inv_cdf((1 + LEVEL) / 2)


@dataclass(frozen=True, eq=False)
class Answers:
    """One entry for each image, so that 21,843 classes cost no more than two.

    Attributes:
        confidence: The model's probability that its whole answer is right.
        label_probability: Its probability of the given label; of several, of the least likely yes or no.
        disputed: The predicted class; of several, the one that `label_probability` is about.
        probabilities: Of every class, but only if the classes are few.
    """

    labels: SparseLabels
    predictions: SparseLabels
    right: np.ndarray
    confidence: np.ndarray
    label_probability: np.ndarray
    disputed: np.ndarray
    probabilities: np.ndarray

    def mistakes(self, by: np.ndarray) -> np.ndarray:
        """The positions of the wrong answers, lowest `by` first."""
        wrong = np.flatnonzero(~self.right)
        return wrong[np.argsort(by[wrong], kind="stable")]

    def calibration(self) -> list[dict[str, float]]:
        """The mean confidence and the accuracy in each tenth of the confidence that holds an image."""
        tenths = (self.confidence * 10).astype(int).clip(0, 9)
        return [
            {"images": int(kept.sum()), "confidence": float(self.confidence[kept].mean())}
            | {"accuracy": float(self.right[kept].mean())}
            for kept in (tenths == tenth for tenth in np.unique(tenths))
        ]

    def coverage(self, known: np.ndarray) -> list[dict[str, float]]:
        """The accuracy on the `known` images of at least some confidence, for each twentieth or so."""
        cuts = np.quantile(self.confidence, np.arange(20) / 20, method="higher")
        return [
            {"min_confidence": float(cut), "answered": float(kept.mean())}
            | {"accuracy": float(self.right[kept].mean())}
            for cut in np.unique(cuts)
            if (kept := known & (self.confidence >= cut)).any()
        ]


@dataclass(frozen=True)
class Allowance:
    """What an interval must allow for if the answers came from other classifiers than the one it is about.

    Attributes:
        variance: How many times that of independent answers the accuracy's variance may be.
        gain: The most accuracy that the classifier has gained from the images which the others lacked.
        unscored: The share of the images that could not be scored. They may be all right, or all wrong.
    """

    variance: float = 1.0
    gain: float = 0.0
    unscored: float = 0.0

    def interval(self, right: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
        low, high = wilson_interval(float(right.mean()), effective_size(right, groups) / self.variance)
        return low * (1 - self.unscored), min(high + self.gain + self.unscored * (1 - high), 1.0)


def wilson_interval(share: float, images: float) -> tuple[float, float]:
    """Wilson's score interval for a share of that many independent images."""
    pull = _Z**2 / images
    centre, half = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = (centre - half) / (1 + pull), (centre + half) / (1 + pull)
    return low if share > 0 else 0.0, high if share < 1 else 1.0  # Exactly, whatever the rounding.


def effective_size(right: np.ndarray, groups: np.ndarray) -> float:
    """How many independent images would say as much about the accuracy as these groups do."""
    _, ids, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    images, share = len(right), right.mean()
    # If a group's images were always right or wrong together. Without mistakes, nothing shows otherwise.
    least = images**2 / float((sizes**2).sum())
    if len(sizes) in (1, images) or share in (0, 1):
        return least
    # A large group pulls the mean towards itself, which hides its deviation (Bell and McCaffrey, 2002).
    spread = ((np.bincount(ids, right) - share * sizes) ** 2 / (1 - sizes / images)).sum()
    variance, freedom = max(spread / (share * (1 - share) * images**2), 1 / images), max(least - 1, 1)
    # A few groups easily lack the rare one that fails whole, so one such is counted in.
    size = (freedom + 1) / (freedom * variance + 1 / least)
    # They also give a rough variance, so Korn and Graubard (1998) scale by Student's quantiles.
    return float(max(size * (student(images - 1) / student(freedom)) ** 2, least))


def student(freedom: float) -> float:
    """The first terms of the series for Student's quantile."""
    return _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
