"""Laying a map of the model's input over the photo that the input was cropped from."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from PIL import Image, ImageOps

from keras_vit.data import InputSpec
from keras_vit.data.images.decode import decode, size_of
from keras_vit.data.images.preprocess import seen_part
from keras_vit.inspection.encoder import covered_size

# From crimson to pale yellow: no grey picture has them, and the brightest shows on black.
_COLOURS = np.array([(190, 20, 110), (235, 50, 35), (255, 150, 0), (255, 240, 90)])


def on_photo(model: keras.Model, photo: Any, grid: np.ndarray) -> np.ndarray:
    """Stretch a map of the model's input over the original photo, undoing the resize and the crop.

    Args:
        model: The model that the map came from.
        photo: A path, a PIL image or an array.
        grid: One image's map, `(rows, columns)`, such as `attention_rollout` or `class_map` gives.

    Returns:
        An array of the upright photo's `(height, width)`. It is NaN where the photo was cropped away.

    Example:

    ```python
    model = kv.ViTB16()
    heat = kv.inspection.on_photo(model, "cat.jpg", kv.inspection.attention_rollout(model, "cat.jpg")[0])
    ```
    """
    grid = np.asarray(grid, "float32")
    if grid.ndim != 2 or not grid.size:
        raise ValueError(f"grid has the shape {grid.shape}; pass one image's map, (rows, columns).")
    spec = InputSpec.of(model)
    size = size_of(decode(photo, spec.channels, pixel_max=spec.preprocessing.pixel_max))
    top, left, height, width = seen_part(size, spec)
    covered = covered_size(model, spec.size)
    height, width = height * (covered[0] / spec.size[0]), width * (covered[1] / spec.size[1])
    rows, columns = _spread(size[0], top, height, grid.shape[0]), _spread(size[1], left, width, grid.shape[1])
    return rows @ grid @ columns.T


def _spread(pixels: int, start: float, length: float, cells: int) -> np.ndarray:
    """`(pixels, cells)` weights that interpolate between the cells' centres; NaN outside the cells."""
    place = (np.arange(pixels) + 0.5 - start) / length * cells
    weights = (1 - np.abs(place.clip(0.5, cells - 0.5)[:, None] - (np.arange(cells) + 0.5))).clip(0)
    weights[(place < 0) | (place > cells)] = np.nan
    return weights.astype("float32")


def painted(photo: Image.Image, heat: np.ndarray) -> Image.Image:
    """The photo in grey with its contrast stretched, and in colour where its map from `on_photo` is high."""
    grey = np.asarray(ImageOps.autocontrast(photo.convert("L"), cutoff=1), "float32")[..., None] * 0.7 + 25
    level = np.nan_to_num(heat / (np.nanmax(heat, initial=0) or 1))
    colour = np.stack([np.interp(level, np.linspace(0, 1, len(_COLOURS)), each) for each in _COLOURS.T], -1)
    cover = 0.8 * (level[..., None] * 1.6).clip(0, 1)
    mixed = grey * (1 - cover) + colour * cover
    return Image.fromarray(np.where(np.isnan(heat)[..., None], grey * 0.4, mixed).astype("uint8"))
