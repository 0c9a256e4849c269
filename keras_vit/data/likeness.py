"""How alike two pictures are, from their signatures: the cosine frequencies of their mid-sized grey detail.

A distance is 1 minus a correlation. A view is the (scale, down, right) of a window on a picture of side 1.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from keras_vit.data.images.decode import decode, to_pil

SHAPE, _SIDE = (14, 14), 32
_FREQUENCIES = np.arange(SHAPE[0], dtype=np.float32)
_GRID = (np.arange(16, dtype=np.float32) + 0.5) / 16
# Rounding a smooth picture to whole grey levels leaves less detail than this.
_FLAT = 150


def signature(raw: Any) -> np.ndarray:
    """Of an image as it is stored: int8 of `SHAPE`, which is all 0 if the picture is flat."""
    small = _thumbnail(raw)
    gains = _waves((np.arange(_SIDE, dtype=np.float32) + 0.5) / _SIDE) * _gain(_FREQUENCIES)
    detail = gains.T @ small @ gains * np.hypot(_FREQUENCIES, _FREQUENCIES[:, None]) ** 0.5
    peak = np.abs(detail).max()
    return np.round(detail * (127 / peak if peak > _FLAT else 0)).astype(np.int8)


def outlines(signatures: np.ndarray, view: np.ndarray) -> np.ndarray:
    """The coarser frequencies of a view, which a small shift changes little: (images, 10, 10) of length 1."""
    blur = np.exp(-((_FREQUENCIES / 9) ** 2))
    down, across = (_waves(0.5 + view[0] * (_GRID - 0.5) + shift) * blur for shift in view[1:])
    # The borders count less, since a shift changes them most.
    waves = _waves(_GRID)[:, :10] * np.sin(np.pi * _GRID[:, None]) ** 0.5
    return _unit(waves.T @ _softened(down @ signatures @ across.T) @ waves)


def orientations(frequencies: np.ndarray) -> np.ndarray:
    """The eight ways to turn and mirror, along a new first axis. Mirroring negates the odd frequencies."""
    signs = np.resize(np.array([1, -1], np.float32), frequencies.shape[-1])
    turned = frequencies, frequencies.swapaxes(1, 2)
    return np.stack(
        [x * across * down for x in turned for across in (1, signs) for down in (1, signs[:, None])]
    )


def distances(whole: np.ndarray, part: np.ndarray, views: np.ndarray) -> np.ndarray:
    """Between pairs of signatures, where each `part` fits its `whole` best.

    The best view and orientation is refined to an affine map by the steps of Lucas and Kanade (1981).
    """
    count, rows = len(whole), np.arange(len(whole))
    seen = np.stack([outlines(whole, view) for view in views])
    fits = np.einsum("vnyx,onyx->nvo", seen, orientations(outlines(part, views[0])))
    view, orientation = np.divmod(fits.reshape(count, -1).argmax(axis=1), 8)
    part = orientations(part)[orientation, rows]
    maps = np.concatenate(
        [views[view, 1:, None], views[view, :1, None] * np.eye(2, dtype=np.float32)], axis=2
    )
    points = np.stack(np.meshgrid(np.float32(1), _GRID - 0.5, _GRID - 0.5, indexing="ij")).reshape(3, -1)
    waves, slopes = _waves(_GRID), -np.pi * _FREQUENCIES * np.sin(np.pi * _GRID[:, None] * _FREQUENCIES)
    value, down, across = (
        (y @ part @ x.T).reshape(count, 1, -1) for y, x in ((waves, waves), (slopes, waves), (waves, slopes))
    )
    basis = np.concatenate([value, down * points, across * points], axis=1)
    for _ in range(5):
        places = maps @ points
        weights = (_inside(places) * _inside(points[1:])).prod(axis=1, keepdims=True)
        warped = np.einsum("npk,npk->np", _waves(places[:, 0] + 0.5) @ whole, _waves(places[:, 1] + 0.5))
        normal = basis * weights @ basis.swapaxes(1, 2) + np.eye(7, dtype=np.float32)
        step = np.linalg.solve(normal, basis * weights @ warped[..., None])
        maps -= (step[:, 1:] / step[:, :1].clip(0.3)).reshape(count, 2, 3).clip(-0.08, 0.08)
    # A crop shows finer detail than the whole, and has lost more of the coarse.
    scales = np.abs(maps[:, [0, 1], [1, 2]]).T.clip(0.5)[..., None, None]
    kept = (SHAPE[0] * scales - _FREQUENCIES).clip(0, 1)
    y, x = waves * kept * _gain(_FREQUENCIES / scales) / _gain(_FREQUENCIES)
    pair = warped, y @ part @ x.swapaxes(1, 2)
    first, second = (_unit(_softened(each.reshape(weights.shape)) * weights**0.5) for each in pair)
    # Even so it fits less well, by about its scale.
    return (1 - (first * second).sum(axis=(1, 2))) * views[view, 0]


def asymmetry(signatures: np.ndarray) -> np.ndarray:
    """The distance of each picture from its mirror image, about the upright or level axis that fits best."""
    pictures = _unit(_waves(_GRID) @ signatures @ _waves(_GRID).T)
    spectra = (np.fft.rfft(x, 32) for x in (pictures, pictures.swapaxes(1, 2)))
    return 1 - 8 * np.max([np.fft.irfft((x**2).sum(axis=1), 8 * 32) for x in spectra], axis=(0, 2))


def _thumbnail(raw: Any) -> np.ndarray:
    pixels = decode(raw, None, min_side=4 * _SIDE, pixel_max="own")
    if isinstance(pixels, np.ndarray):
        pixels = pixels if pixels.shape[-1] == 3 else pixels.mean(axis=-1, keepdims=True, dtype=np.float32)
    grey = to_pil(pixels).convert("L")
    # Pictures of a few pixels match by chance, so they count as flat.
    grey = grey if min(grey.size) >= 8 else grey.resize((1, 1))
    return np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))


def _waves(places: np.ndarray) -> np.ndarray:
    return np.cos(places[..., None] * (np.pi * _FREQUENCIES))


def _gain(frequencies: np.ndarray) -> np.ndarray:
    """Along both axes in turn, this removes what parts on one line share: light, straight edges, stripes."""
    return 1 - np.exp(-((frequencies / 3) ** 2)) + 1e-9


def _inside(places: np.ndarray) -> np.ndarray:
    """The borders count less, since a crop changes the filtered detail there."""
    return (1.5 - 3 * np.abs(places)).clip(0, 1)


def _softened(pictures: np.ndarray) -> np.ndarray:
    """The root keeps one bright corner from deciding."""
    return np.sign(pictures) * np.sqrt(np.abs(pictures))


def _unit(pictures: np.ndarray) -> np.ndarray:
    return pictures / (np.linalg.norm(pictures, axis=(1, 2), keepdims=True) + 1e-9)
