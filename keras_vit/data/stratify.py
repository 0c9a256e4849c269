"""Stratified splits and folds, for one label per image or several, that keep groups whole."""

from __future__ import annotations

import numpy as np

from keras_vit.data.labels import SparseLabels

_FREE, _TRAIN, _HELD_OUT = -1, 0, 1


def held_out(
    labels: SparseLabels, fraction: float, seed: int, groups: np.ndarray | None = None
) -> np.ndarray:
    """A mask of the images to hold out: `fraction` of each class, and at least one on each side.

    Classes are dealt rarest first, as in iterative stratification (Sechidis et al., 2011), since the
    common ones can make up for what the rare ones decided. A class of one image stays in training.
    """
    if groups is not None and len(np.unique(groups)) < len(groups):
        return _groups_held_out(labels, fraction, seed, groups)
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    labels = labels.take(shuffled)
    counts, members = np.bincount(labels.values), _members(labels)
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


def deal_groups(labels: SparseLabels, groups: np.ndarray, shares: np.ndarray, seed: int) -> np.ndarray:
    """Each image's part, so that part `i` has about `shares[i]` of every class and no group is divided.

    The groups that hold most of a class go first, each to the part where it adds least to the squared
    distance from the shares. Small groups then even out what the large ones left.
    """
    groups, labels = np.unique(groups, return_inverse=True)[1], _with_common_class(labels)
    totals = np.bincount(labels.values)
    cells, counts = np.unique(groups[labels.owners()] * len(totals) + labels.values, return_counts=True)
    owners, classes = np.divmod(cells, len(totals))
    starts, portions = np.searchsorted(owners, np.arange(groups.max() + 2)), counts / totals[classes]
    # Without the noise, every seed would hold out the same large groups.
    sizes = np.maximum.reduceat(portions, starts[:-1])
    order = np.argsort(-sizes * np.random.default_rng(seed).uniform(0.3, 1, len(sizes)), kind="stable")
    filled, parts = np.zeros((len(totals), len(shares))), np.empty(len(sizes), np.int64)
    for group in order:
        own = slice(starts[group], starts[group + 1])
        portion = portions[own, None]
        parts[group] = ((portion * (2 * filled[classes[own]] + portion)).sum(axis=0) / shares).argmin()
        filled[classes[own], parts[group]] += portions[own]
    return parts[groups]


def _groups_held_out(labels: SparseLabels, fraction: float, seed: int, groups: np.ndarray) -> np.ndarray:
    dealt = deal_groups(labels, groups, np.array([1 - fraction, fraction]), seed)
    # Numbered by size, so that mending moves the smallest group that will do.
    _, first, groups, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(sizes)), sizes))
    side, groups = dealt[first[order]], np.argsort(order)[groups]
    merged = _with_common_class(labels).merged(groups)
    _mend(side, merged, _members(merged))
    return side[groups] == _HELD_OUT


def _with_common_class(labels: SparseLabels) -> SparseLabels:
    """With a last class that every image has. It balances the sizes, and places images without labels."""
    values = np.insert(labels.values, labels.offsets[1:], labels.values.max(initial=-1) + 1)
    return SparseLabels.of_sizes(labels.sizes() + 1, values)


def _members(labels: SparseLabels) -> list[np.ndarray]:
    ends = np.cumsum(np.bincount(labels.values))
    return np.split(labels.owners()[np.argsort(labels.values, kind="stable")], ends[:-1])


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
