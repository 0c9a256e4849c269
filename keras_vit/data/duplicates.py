"""Finding near-duplicates: copies that were re-saved, resized, mirrored or trimmed, and other exposures.

Images are compared by the mid-sized detail of a grey thumbnail. Two are joined if they are much closer to
each other than to their other neighbours, so photos that merely come from one camera and jig stay apart.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from keras_vit.data.dataset import Dataset
from keras_vit.data.groups import components
from keras_vit.data.images.decode import ImageError, Pixels, decode, to_array, to_pil
from keras_vit.data.reading import map_images

_SIDE, _FREQUENCIES = 32, 12
THUMBNAIL_SHAPE = (_SIDE, _SIDE)
# Distance is 1 minus correlation. What is usual around an image is that to its 24th neighbour, up to 0.65.
_NEIGHBOUR, _USUAL = 24, 0.65
# Of images whose thumbnails differ. A larger group is a chain of look-alikes.
_LARGEST_GROUP = 24
# Large sets are divided in several random ways into cells, and only images in one cell are compared.
_CELL, _DIVISIONS = 512, 6
# Rounding a smooth picture to whole grey levels leaves less detail than this.
_FLAT = 0.6


def find_duplicates(dataset: Dataset) -> np.ndarray:
    """Find the images that are copies or other exposures of each other.

    It finds copies that were re-saved, resized, brightened, mirrored or trimmed by up to 5% a side. Colour
    is ignored, and flat or unreadable pictures match nothing. Time and memory grow about linearly.

    Args:
        dataset: The images, which need no labels. Each is decoded once.

    Returns:
        A number for each image, counted from 0, which near-duplicates share: int64 (images,).

    Example:

    ```python
    parts = kv.data.from_folder("parts/")
    train, val = parts.with_groups(kv.data.find_duplicates(parts)).split(0.2)
    ```
    """
    if not isinstance(dataset, Dataset):
        raise ValueError(
            f"dataset must be a keras_vit data set, not a {type(dataset).__name__}; "
            "make one of any images with keras_vit.data.unlabelled."
        )
    return duplicate_groups(thumbnails(dataset))


def thumbnail(pixels: Pixels) -> np.ndarray:
    """All that `duplicate_groups` needs of a decoded image of 0..255: uint8 of `THUMBNAIL_SHAPE`."""
    if not isinstance(pixels, Image.Image) and to_array(pixels).shape[-1] not in (1, 3):
        pixels = to_array(pixels).mean(axis=-1)
    return np.asarray(to_pil(pixels).convert("L").resize(THUMBNAIL_SHAPE, Image.Resampling.BILINEAR))


def thumbnails(dataset: Dataset, pixel_max: int | None = None) -> np.ndarray:
    """Each image's `thumbnail`, which is black if it cannot be read."""

    def one(_: int, raw: Any) -> np.ndarray:
        channels = raw.shape[-1] if getattr(raw, "ndim", 0) == 3 else 3
        return thumbnail(decode(raw, channels, min_side=4 * _SIDE, pixel_max=pixel_max, warn=False))

    result = np.zeros((len(dataset), *THUMBNAIL_SHAPE), np.uint8)
    for index, (_, small) in enumerate(map_images(one, dataset)):
        result[index] = 0 if isinstance(small, ImageError) else small
    return result


def duplicate_groups(thumbnails: np.ndarray, ratio: float = 0.4) -> np.ndarray:
    """A number for each thumbnail, counted from 0, which near-duplicates share.

    A pair is joined if its distance is below `ratio` times what is usual around both images.
    """
    pictures = np.asarray(thumbnails, np.uint8).reshape(-1, *THUMBNAIL_SHAPE)
    # Equal thumbnails count once, so that any number of exact copies is found.
    seen: dict[bytes | int, int] = {}
    varied = np.ptp(pictures, axis=(1, 2)) > 4
    first = np.array(
        [seen.setdefault(x.tobytes() if varied[i] else i, i) for i, x in enumerate(pictures)], int
    )
    rows = np.unique(first)
    detail, trimmed = _detail(pictures[rows], 1), _detail(pictures[rows], 0.9)
    kept = detail.any(axis=(1, 2))
    roots, rows = np.arange(len(pictures)), rows[kept]
    if len(rows):
        links = _links(detail[kept], trimmed[kept], ratio)
        roots[rows] = rows[_small_components(np.full(len(rows), ratio), *links)]
    return np.unique(roots[first], return_inverse=True)[1]


def _detail(pictures: np.ndarray, share: float) -> np.ndarray:
    """The low cosine frequencies of the band-passed middle `share` of each side: of length 1, or 0 if flat.

    The filter runs along both axes in turn, which removes lighting, straight edges and stripes. Those are
    what different parts on one production line have in common.
    """
    centres = (np.arange(_SIDE) + 0.5) / _SIDE
    offsets = (0.5 + share * (centres[:, None] - 0.5) - centres) * _SIDE / share
    narrow, wide = (np.exp(-0.5 * (offsets / width) ** 2) for width in (1.5, 3))
    # Rounded, because the tails would be denormal numbers, which are slow.
    band = (
        (narrow / narrow.sum(axis=1)[:, None] - wide / wide.sum(axis=1)[:, None]).round(8).astype(np.float32)
    )
    # The borders count less, since a small shift changes them most.
    waves = np.cos(np.pi * np.arange(_FREQUENCIES)[:, None] * centres) * np.sin(np.pi * centres) ** 0.5
    waves, blocks = waves.astype(np.float32), []
    for block in np.array_split(pictures, len(pictures) // 1024 + 1):
        passed = band @ block.astype(np.float32) @ band.T
        flat = np.linalg.norm(passed, axis=(1, 2), keepdims=True) < _FLAT
        # The root keeps one bright corner from deciding.
        detail = waves @ (np.sign(passed) * np.sqrt(np.abs(passed))) @ waves.T
        blocks.append(detail / np.where(flat, np.inf, np.linalg.norm(detail, axis=(1, 2), keepdims=True)))
    return np.concatenate(blocks)


def _links(detail: np.ndarray, trimmed: np.ndarray, ratio: float) -> tuple[np.ndarray, ...]:
    """The close pairs, and the distance of each as a share of what is usual around its two images."""
    signs = np.resize([1, -1], _FREQUENCIES).astype(np.float32)  # Mirroring negates the odd frequencies.
    usual, found = np.full(len(detail), _USUAL, np.float32), []
    for rows in _cells(detail[:, ::2, ::2].reshape(len(detail), -1)):
        own = detail[rows]
        plain = own.reshape(len(rows), -1)
        likeness = plain @ plain.T
        for view in (own * signs, own * signs[:, None], trimmed[rows]):
            np.maximum(likeness, view.reshape(plain.shape) @ plain.T, out=likeness)
        distances = (1 - likeness).clip(1e-4)
        if len(rows) >= 8:
            rank = min(_NEIGHBOUR, len(rows) // 2)
            usual[rows] = np.minimum(usual[rows], np.partition(distances, rank)[:, rank])
        left, right = np.nonzero(distances < ratio * usual[rows, None])
        found.append((rows[left], rows[right], distances[left, right]))
    left, right, distances = map(np.concatenate, zip(*found, strict=True))
    return left, right, distances / np.minimum(usual[left], usual[right])


def _cells(points: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of rows, from halving along random directions. Close points are likely to share one."""
    everything, random = np.arange(len(points)), np.random.default_rng(0)
    if len(points) <= _CELL * _DIVISIONS:
        yield everything
        return
    pending = [everything] * _DIVISIONS
    while pending:
        if len(rows := pending.pop()) <= _CELL:
            yield rows
        else:
            order = np.argsort(points[rows] @ random.standard_normal(points.shape[1], np.float32))
            pending += np.array_split(rows[order], 2)


def _small_components(
    limits: np.ndarray, left: np.ndarray, right: np.ndarray, ratios: np.ndarray
) -> np.ndarray:
    """`components` of the links below each image's limit, which falls until no component is too large."""
    while True:
        close = ratios < limits[left]
        roots = components(len(limits), left[close], right[close])
        if not (large := np.bincount(roots)[roots] > _LARGEST_GROUP).any():
            return roots
        limits[large] *= 0.7
