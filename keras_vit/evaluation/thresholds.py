"""The thresholds that reach a goal, as numbers that a user can type and get the same counts with."""

from __future__ import annotations

from typing import Any

import numpy as np

GOALS = (0.9, 0.95, 0.99)
# Closer scores are not told apart, since float32 may order them otherwise in another run.
_LEAST_GAP = 2e-6


def for_accuracy(confidence: np.ndarray, right: np.ndarray, goal: float) -> float | None:
    """The lowest confidence from which that share of the answers is right, or `None` if there is none."""
    above, below, kept, hits = _cuts(confidence, right)
    if not len(good := np.flatnonzero(hits / kept >= goal)):
        return None
    return 0.0 if kept[good[-1]] == len(right) else _between(below[good[-1]], above[good[-1]])


def for_recall(scores: np.ndarray, has: np.ndarray, goal: float) -> dict[str, Any]:
    """The highest score from which that share of a class's images is found, and the errors that it makes."""
    above, below, kept, hits = _cuts(scores, has)
    i = np.argmax(hits / hits[-1] >= goal)
    errors = {"missed": int(hits[-1] - hits[i]), "false_alarms": int(kept[i] - hits[i])}
    return {"goal": goal, "threshold": _between(below[i], above[i]), **errors}


def _cuts(scores: np.ndarray, hits: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each gap, from the top: the scores above and below it, and the images and hits above it."""
    order = np.argsort(-scores)
    above = scores[order].astype("float64")
    below, kept = np.append(above[1:], 0), np.arange(1, len(above) + 1)
    usable = (above - below > _LEAST_GAP * above) | (kept == len(above))
    return above[usable], below[usable], kept[usable], np.cumsum(hits[order])[usable]


def _between(low: float, high: float) -> float:
    """The number of the fewest digits in the middle half of a gap."""
    middle = (low + high) / 2
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 18))
    return next(each for each in rounded if abs(each - middle) <= (high - low) / 4)
