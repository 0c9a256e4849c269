"""Finding near-duplicates from small grey thumbnails."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from keras_vit.data.dataset import Dataset
from keras_vit.data.groups import components
from keras_vit.data.images.decode import ImageError, Pixels, decode, to_array

THUMBNAIL_SHAPE = (32, 32)


def find_duplicates(dataset: Dataset) -> np.ndarray:
    """A number for each image, which near-duplicates share."""
    return duplicate_groups(thumbnails(dataset))


def thumbnail(pixels: Pixels) -> np.ndarray:
    """All that `duplicate_groups` needs of a decoded image of 0..255: uint8 of `THUMBNAIL_SHAPE`."""
    if not isinstance(pixels, Image.Image):
        array = to_array(pixels)
        pixels = Image.fromarray(array.mean(axis=-1, dtype=np.float32))
    return np.asarray(pixels.resize(THUMBNAIL_SHAPE, Image.Resampling.BOX).convert("L"))


def thumbnails(dataset: Dataset) -> np.ndarray:
    def one(index: int) -> np.ndarray:
        try:
            return thumbnail(decode(dataset.raw(index), min_side=64, warn=False))
        except ImageError:
            return np.zeros(THUMBNAIL_SHAPE, np.uint8)

    with ThreadPoolExecutor() as pool:
        return np.array(list(pool.map(one, range(len(dataset)))))


def duplicate_groups(thumbnails: np.ndarray) -> np.ndarray:
    """A number from 0 for each thumbnail, which near-duplicates share."""
    x = thumbnails.reshape(len(thumbnails), -1).astype(np.float32)
    x -= x.mean(axis=1, keepdims=True)
    x /= np.linalg.norm(x, axis=1, keepdims=True).clip(1e-6)
    pairs = [np.argwhere(x[i : i + 256] @ x.T > 0.97) + np.array([i, 0]) for i in range(0, len(x), 256)]
    return np.unique(components(len(x), *np.concatenate(pairs).T), return_inverse=True)[1]
