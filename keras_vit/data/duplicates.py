"""Finding near-duplicates: copies that were re-saved, turned or cropped, other exposures, bursts and clips.

Each image is laid over its nearest others. Two are joined if they are much closer than what is usual around
them, so photos that merely come from one camera and jig stay apart.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from keras_vit.data import likeness
from keras_vit.data.groups import components
from keras_vit.data.identity import hash_of
from keras_vit.data.images.decode import ImageError
from keras_vit.data.reading import Indexed, map_images
from keras_vit.storage.cache import Cache

# Of more images than this, and of records in a bucket, only exact copies are found.
_MAX_DECODED = 200_000
# What is usual around an image is the distance to its 24th neighbour, up to 0.65.
_RATIO, _NEIGHBOUR, _USUAL = 0.2, 24, 0.65
# In a clip that neighbour is another frame, so at least this counts as usual.
_LEAST_USUAL = 0.35
# Large sets are divided in several ways into cells, and only images in one cell are compared.
_CELL, _DIVISIONS = 512, 6
_AROUND = list(itertools.product((-1, 0, 1), repeat=2))
_VIEWS = np.array(
    [(1, 0, 0), (0.88, 0, 0), (0.76, 0, 0), (1, 0.08, 0), (1, 0, 0.08)]
    + [(scale, y * (1 - scale) / 2, x * (1 - scale) / 2) for scale in (0.84, 0.7) for y, x in _AROUND],
    np.float32,
)
# How many of them are tried: in the cells of a large set, in a small set, and where features suggest a pair.
_FEW_VIEWS, _MANY_VIEWS = 2, 14

# By digest. They show the outlines of the photos, so they are never cached on disk.
_SIGNATURES: dict[int, bytes] = {}


def signatures_of(images: Indexed, digests: np.ndarray) -> np.ndarray:
    """Each image's `likeness.signature`, or zeros if it is not read. One process decodes an image once."""
    blank, keys = np.zeros(likeness.SHAPE, np.int8), digests.tolist()
    if len(images) > _MAX_DECODED or images._is_remote:
        return np.broadcast_to(blank, (len(keys), *blank.shape))
    if len(_SIGNATURES) > 2 * _MAX_DECODED:
        _SIGNATURES.clear()
    missing = {key: row for row, key in enumerate(keys) if key and key not in _SIGNATURES}
    read = map_images(lambda _, row: likeness.signature(images.raw(row)), enumerate(missing.values()))
    shown = tqdm(read, "Looking for near-duplicates", len(missing), delay=5, disable=None)
    for (_, found), key in zip(shown, missing, strict=True):
        _SIGNATURES[key] = (blank if isinstance(found, ImageError) else found).tobytes()
    joined = b"".join(_SIGNATURES.get(key) or blank.tobytes() for key in keys)
    return np.frombuffer(joined, np.int8).reshape(-1, *blank.shape)


def remembered(compute: Callable[[], np.ndarray], *inputs: Any) -> np.ndarray:
    """Whole numbers that depend only on the `inputs`, from the cache if they are there."""
    key = bytes.fromhex(hash_of(*inputs))
    with Cache(None, "near-duplicates 2") as cache:
        if (found := dict(cache.get([key])).get(key)) is None:
            cache.put(key, found := compute().astype("<i8").tobytes())
    return np.frombuffer(found, "<i8").copy()


def duplicate_groups(
    digests: np.ndarray, signatures: np.ndarray, features: np.ndarray | None = None, start: int = 0
) -> np.ndarray:
    """A number for each image, counted from 0, which near-duplicates share.

    Args:
        digests: 0 for an image that could not be read.
        features: A backbone's, (images, width). They suggest pairs, and confirm those that fit less well.
        start: The images before it need not be joined to each other.
    """
    # Copies count once, so that any number of them is found.
    seen: dict[bytes | int, int] = {}
    detailed, first = np.asarray(signatures.any(axis=(1, 2))), np.arange(len(digests))
    for index, digest in enumerate(digests.tolist()):
        first[index] = seen.setdefault(digest or -1 - index, index)
        if detailed[index]:
            first[index] = seen.setdefault(signatures[index].tobytes(), first[index])
    roots, rows = np.arange(len(first)), np.unique(first[detailed])
    if len(rows := rows[detailed[rows]]) > 1:
        links = _links(signatures[rows], None if features is None else features[rows], rows >= start)
        roots[rows] = rows[_unchained(len(rows), *links)]
    return np.unique(roots[first], return_inverse=True)[1]


def _links(signatures: np.ndarray, features: np.ndarray | None, new: np.ndarray) -> tuple[np.ndarray, ...]:
    """Pairs that may be near-duplicates, and the distance of each as a share of what is usual."""
    count = len(signatures)
    views = _VIEWS[: _MANY_VIEWS if count <= _CELL * _DIVISIONS else _FEW_VIEWS]

    def distances(left: np.ndarray, right: np.ndarray, views: np.ndarray = views) -> np.ndarray:
        pairs = np.array_split(np.stack([left, right]), len(left) // 256 + 1, axis=1)
        return np.concatenate(
            [likeness.distances(signatures[x], signatures[y], views) if x.size else [] for x, y in pairs]
        )

    blocks = np.array_split(signatures, count // 1024 + 1)
    outlines = np.concatenate([[likeness.outlines(x, view) for view in views] for x in blocks], axis=1)
    even = outlines[0, :, ::2, ::2]  # With its transpose, the same in every orientation.
    even = even + even.swapaxes(1, 2)
    left, right, rough, far = _nearest(even, lambda rows: _compared(outlines[:, rows]), 0.2)
    left, right = (each[(rough < 0.8) & (new[left] | new[right])] for each in (left, right))
    found = distances(left, right)
    if features is not None:
        points = features - features.mean(axis=0)
        points /= np.linalg.norm(points, axis=1, keepdims=True) + 1e-9
        one, other, rough, _ = _nearest(points, lambda rows: points[rows] @ points[rows].T, 1e-6)
        one, other = one[rough < 0.15], other[rough < 0.15]
        one, other = np.append(one, other), np.append(other, one)
        left, right = np.append(left, one), np.append(right, other)
        found = np.append(found, distances(one, other, _VIEWS) / 1.5)
    left, right, found = (each[found < 2 * _RATIO * _USUAL] for each in (left, right, found))
    usual, rows = np.full(count, _USUAL), np.unique([left, right])
    if count >= 8 and len(rows):
        # Where nearly all images are alike, they are parts in one jig and not frames of clips.
        sample = np.random.default_rng(0).integers(count, size=(2, 64))
        least = np.quantile(distances(*sample), 0.75).clip(0.01, _LEAST_USUAL)
        usual[rows] = distances(rows, far[rows]).clip(least, _USUAL)
    # Things of one symmetric design match each other about as well as their own mirror images.
    for block in np.array_split(rows, len(rows) // 1024 + 1):
        usual[block] = np.minimum(usual[block], 2 * likeness.asymmetry(signatures[block]).clip(0.01))
    return left, right, 2 * found / (usual[left] + usual[right])


def _compared(outlines: np.ndarray) -> np.ndarray:
    """The best correlation of any view of each image with any orientation of each other."""
    views, best = outlines.reshape(*outlines.shape[:2], -1), np.full((outlines.shape[1],) * 2, -1, np.float32)
    for turned, view in itertools.product(likeness.orientations(outlines[0]), views):
        np.maximum(best, view @ turned.reshape(view.shape).T, out=best)
    return best


def _nearest(
    points: np.ndarray, compare: Callable[[np.ndarray], np.ndarray], least: float
) -> tuple[np.ndarray, ...]:
    """The pairs that connect each cell most closely, their share of the usual distance, and who sets that."""
    count = len(points)
    usual, far, found = np.full(count, np.inf), np.arange(count), []
    for rows in _cells(points.reshape(count, -1)):
        alike, rank = compare(rows), min(_NEIGHBOUR, len(rows) // 2)
        apart = 1 - np.maximum(alike, alike.T)
        neighbour = np.argpartition(apart, rank)[:, rank]
        nearer = (distance := apart[np.arange(len(rows)), neighbour]) < usual[rows]
        usual[rows[nearer]], far[rows[nearer]] = distance[nearer], rows[neighbour[nearer]]
        # In a single cell a second tree makes up for pairs that fail; several cells do that for each other.
        for _ in range(1 + (len(rows) == count)):
            one, other = _spanning_tree(apart.copy())
            whole, part = np.where(alike[one, other] < alike[other, one], [other, one], [one, other])
            found.append((rows[whole], rows[part], apart[one, other]))
            apart[one, other] = apart[other, one] = 2
    left, right, apart = map(np.concatenate, zip(*found, strict=True))
    once = np.unique(np.minimum(left, right) * count + np.maximum(left, right), return_index=True)[1]
    usual = usual.clip(least) if count >= 8 else np.full(count, _USUAL)
    return left[once], right[once], (apart / np.minimum(usual[left], usual[right]))[once], far


def _spanning_tree(apart: np.ndarray) -> np.ndarray:
    """Its ends, by Boruvka's method. A frame's nearest neighbours alone may all be from the same second."""
    roots, found = np.arange(len(apart)), [np.zeros((2, 0), int)]
    while roots.any():
        apart[roots[:, None] == roots] = np.inf
        order = np.argsort(apart.min(axis=1), kind="stable")
        one = order[np.unique(roots[order], return_index=True)[1]]
        found.append(np.stack([one, apart[one].argmin(axis=1)]))
        roots = components(len(roots), *roots[found[-1]])[roots]
    return np.concatenate(found, axis=1)


def _cells(points: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of rows, from halving along random directions. Close points are likely to share one."""
    everything, random = np.arange(len(points)), np.random.default_rng(0)
    if len(points) <= _CELL * _DIVISIONS:
        yield everything
        return
    # The frames of a clip mostly follow each other.
    pending = [everything] * _DIVISIONS + [everything[i : i + _CELL] for i in everything[:: _CELL * 7 // 8]]
    while pending:
        if len(rows := pending.pop()) <= _CELL:
            yield rows
        else:
            order = np.argsort(points[rows] @ random.standard_normal(points.shape[1], np.float32))
            pending += np.array_split(rows[order], 2)


def _unchained(count: int, left: np.ndarray, right: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """`components` of the close links, without chains of look-alikes.

    A clip ends somewhere. A large group that would go on growing under a wider limit gets a narrower one.
    """
    limits = np.full(count, _RATIO)
    while True:
        masks = ratios < limits[left], ratios < 2 * limits[left]
        roots, wider = (components(count, left[mask], right[mask]) for mask in masks)
        size = np.bincount(roots)[roots]
        chained = (size > _NEIGHBOUR) & (np.bincount(wider)[wider] > 1.1 * size) & (limits > _RATIO / 2)
        if not chained.any():
            return roots
        limits[chained] *= 0.7
