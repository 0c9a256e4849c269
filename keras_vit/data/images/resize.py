"""Cropping and resampling, with the filters of the libraries that checkpoints come from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from keras_vit.data.images.decode import Pixels, size_of, to_array, to_pil

_PILLOW_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def crop(pixels: Pixels, box: Box) -> Pixels:
    """The part of an image inside `box`, which must lie within it."""
    if (box.height, box.width) == size_of(pixels):
        return pixels
    if isinstance(pixels, Image.Image):
        return pixels.crop((box.left, box.top, box.left + box.width, box.top + box.height))
    return pixels[box.top : box.top + box.height, box.left : box.left + box.width]


def pad(pixels: Pixels, box: Box, colour: Sequence[int] | int) -> np.ndarray:
    """The image on a ground that fills `box`, which must hold it."""
    array = to_array(pixels)
    height, width, channels = array.shape
    padded = np.full((box.height, box.width, channels), np.clip(colour, 0, 255), array.dtype)
    padded[-box.top : height - box.top, -box.left : width - box.left] = array
    return padded


def resize(pixels: Pixels, size: tuple[int, int], interpolation: str, antialias: bool = True) -> Pixels:
    """Resample to (height, width).

    Antialiased filters are Pillow's, as in timm and transformers, and keep uint8. Pillow has neither
    an area mean nor filters without antialiasing: those follow `tf.image.resize` and give float32.
    """
    if size_of(pixels) == size:
        return pixels
    if gives_floats(interpolation, antialias):
        return _within_range(_resize_by_taps(to_array(pixels), size, interpolation), pixels, interpolation)
    method = _PILLOW_FILTERS[interpolation]
    if isinstance(pixels, Image.Image) or (pixels.dtype == np.uint8 and pixels.shape[-1] in (1, 3)):
        return to_pil(pixels).resize(size[::-1], method)
    planes = [Image.fromarray(plane).resize(size[::-1], method) for plane in np.moveaxis(pixels, -1, 0)]
    return _within_range(np.stack([np.asarray(plane) for plane in planes], axis=-1), pixels, interpolation)


def gives_floats(interpolation: str, antialias: bool) -> bool:
    """Whether `resize` turns uint8 into float32."""
    return interpolation == "area" or (not antialias and interpolation != "nearest")


def _within_range(resized: np.ndarray, source: Pixels, interpolation: str) -> np.ndarray:
    """Cut the overshoot of filters with negative lobes, as rounding to uint8 does."""
    if interpolation not in ("bicubic", "lanczos") or resized.dtype == np.uint8:
        return resized
    values = to_array(source)
    return resized.clip(min(0.0, float(values.min())), max(255.0, float(values.max())))


def _resize_by_taps(array: np.ndarray, size: tuple[int, int], interpolation: str) -> np.ndarray:
    height, width, channels = array.shape
    rows = array.reshape(height, width * channels)
    indices, weights = _taps(height, size[0], interpolation)
    rows = np.add.reduce(
        [rows[index] * weight[:, None] for index, weight in zip(indices, weights, strict=True)]
    )
    # With the channels folded into the columns, NumPy's inner loops are long.
    indices, weights = _taps(width, size[1], interpolation)
    indices = (indices[..., None] * channels + np.arange(channels)).reshape(len(indices), -1)
    weights = weights.repeat(channels, axis=1)
    columns = [rows.take(index, axis=1) * weight for index, weight in zip(indices, weights, strict=True)]
    return np.add.reduce(columns).reshape(*size, channels)


def _taps(old: int, new: int, interpolation: str) -> tuple[np.ndarray, np.ndarray]:
    """Input positions and weights, each (taps, new), that make every output position."""
    scale = old / new
    if interpolation == "area":
        starts = np.arange(new) * scale
        indices = np.floor(starts) + np.arange(int(np.ceil(scale)) + 1)[:, None]
        weights = (np.minimum(indices + 1, starts + scale) - np.maximum(indices, starts)).clip(0)
    else:
        radius = {"bilinear": 1, "bicubic": 2, "lanczos": 3}[interpolation]
        centres = (np.arange(new) + 0.5) * scale - 0.5
        indices = np.floor(centres) + np.arange(1 - radius, radius + 1)[:, None]
        x = np.abs(indices - centres)
        if interpolation == "bilinear":
            weights = 1 - x
        elif interpolation == "bicubic":
            weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)
        else:
            weights = np.sinc(x) * np.sinc(x / radius)
    weights = weights * ((indices >= 0) & (indices < old))
    return indices.clip(0, old - 1).astype(np.intp), (weights / weights.sum(axis=0)).astype(np.float32)
