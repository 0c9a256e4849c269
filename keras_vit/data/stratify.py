"""A stratified split, for one label per image or several."""

from __future__ import annotations

import numpy as np

from keras_vit.data.labels import SparseLabels

_FREE, _TRAIN, _HELD_OUT = -1, 0, 1


def held_out(labels: SparseLabels, fraction: float, seed: int) -> np.ndarray:
    """A mask of the images to hold out: `fraction` of each class, and at least one on each side.

    Classes are dealt rarest first, as in iterative stratification (Sechidis et al., 2011), since the
    common ones can make up for what the rare ones decided. A class of one image stays in training.
    """
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    labels = labels.take(shuffled)
    counts = np.bincount(labels.values)
    members = np.split(labels.owners()[np.argsort(labels.values, kind="stable")], np.cumsum(counts)[:-1])
    side = np.full(len(labels), _FREE, np.int8)

    def deal(rows: np.ndarray) -> None:
        wanted = min(max(round(fraction * len(rows)), 1), len(rows) - 1)
        missing = max(wanted - int(np.sum(side[rows] == _HELD_OUT)), 0)
        free = rows[side[rows] == _FREE]
        side[free[:missing]], side[free[missing:]] = _HELD_OUT, _TRAIN

    for label in np.argsort(counts, kind="stable"):
        deal(members[label])
    deal(np.flatnonzero(side == _FREE))
    _mend(side, labels, members)
    mask = np.empty(len(side), bool)
    mask[shuffled] = side == _HELD_OUT
    return mask


def _mend(side: np.ndarray, labels: SparseLabels, members: list[np.ndarray]) -> None:
    """Move an image across for each class that rarer ones left on one side, if no other class needs it."""
    tally = np.zeros((2, len(members)), np.int64)
    np.add.at(tally, (side[labels.owners()], labels.values), 1)
    for empty, full in ((_TRAIN, _HELD_OUT), (_HELD_OUT, _TRAIN)):
        for label in np.flatnonzero((tally[empty] == 0) & (tally[full] > 0)):
            if tally[empty, label]:
                continue
            # A class that is never trained on is worse than one that is never scored.
            fallback = members[label][0] if empty == _TRAIN else None
            row = next((row for row in members[label] if (tally[full, labels.of(row)] > 1).all()), fallback)
            if row is not None:
                side[row] = empty
                tally[empty, labels.of(row)] += 1
                tally[full, labels.of(row)] -= 1
