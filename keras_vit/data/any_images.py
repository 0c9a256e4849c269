"""Turning paths, folders, arrays and data sets into one stream of single images."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from keras_vit._utils.tensors import to_numpy
from keras_vit._utils.text import escaped
from keras_vit.data.dataset import Dataset
from keras_vit.data.images.decode import is_encoded, name_of
from keras_vit.data.images.depth import ScaleCheck
from keras_vit.data.images.find import refuse_archive, walk_images


def iter_images(images: Any, channels: int = 3) -> Iterator[tuple[str | int, Any]]:
    """Go through any collection of images one by one, without decoding them.

    Args:
        images: A path, a folder, an open file, a PIL image, an array or tensor (one image or a batch), a
            `Dataset`, or an iterable of those.
        channels: The model's channels, which tell one image of many channels from a greyscale batch.

    Yields:
        Each image's path, or else its position, and the image in a form that `prepare_image` takes.

    Example:

    ```python
    spec = kv.data.InputSpec((224, 224))
    batch = [kv.data.prepare_image(x, spec) for _, x in kv.data.iter_images(["cat.jpg", "photos/"])]
    ```
    """
    if isinstance(images, Dataset):
        yield from ((images.source(index), images.raw(index)) for index in range(len(images)))
        return
    if isinstance(images, str | os.PathLike):
        refuse_archive(os.path.expanduser(images))
    scale, held = ScaleCheck(), []
    for position, image in enumerate(_flatten(images, channels)):
        scale.add(image)
        held.append((name_of(image) or position, image))
        if not scale.in_doubt:  # No answer may be given for an image that is refused later.
            yield from held
            held.clear()
    scale.finish()


def count_images(images: Any, channels: int = 3) -> int | None:
    """How many `iter_images` will yield, or `None` for a stream that counting would use up."""
    if isinstance(images, Dataset):
        return len(images)
    if _is_array(images):
        return len(images) if _is_batch(tuple(images.shape), channels) else 1
    if is_encoded(images) or isinstance(images, Image.Image):
        return sum(1 for _ in _flatten(images, channels))
    if not isinstance(images, list | tuple | set | frozenset | np.ndarray):
        return None
    counts = [count_images(item, channels) for item in images]
    return None if None in counts else sum(filter(None, counts))


def _flatten(images: Any, channels: int) -> Iterator[Any]:
    if isinstance(images, str | os.PathLike) and os.path.isdir(folder := os.path.expanduser(images)):
        paths = walk_images(folder)
        if (first := next(paths, None)) is None:
            raise ValueError(f"The folder {escaped(folder)} holds no images, at any depth.")
        yield first
        yield from paths
    elif is_encoded(images) or isinstance(images, Image.Image):
        yield images
    elif isinstance(images, Dataset):
        yield from map(images.raw, range(len(images)))
    elif _is_array(images):
        array = to_numpy(images)
        yield from array if _is_batch(array.shape, channels) else [array]
    elif isinstance(images, Iterable) and not isinstance(images, Mapping):
        for item in images:
            # A camera's stream may fill one array again, while threads still read the frame before.
            reused = isinstance(images, Iterator) and isinstance(item, np.ndarray)
            yield from _flatten(item.copy() if reused else item, channels)
    else:
        raise ValueError(
            f"Cannot take a value of type {type(images).__name__} as an image; pass a path, a folder, "
            "a PIL image, an array, a Dataset or a list of those, without labels."
        )


def _is_array(value: Any) -> bool:
    """Whether `value` holds numbers; arrays of paths or of images are lists here."""
    return hasattr(value, "shape") and getattr(getattr(value, "dtype", None), "kind", "f") not in "OUST"


def _is_batch(shape: tuple[int, ...], channels: int) -> bool:
    if len(shape) == 2 or (len(shape) == 3 and (shape[-1] <= 4 or shape[-1] == channels)):
        return False
    if len(shape) == 4 or (len(shape) == 3 and (channels == 1 or (channels == 3 and shape[0] != 3))):
        return True
    raise ValueError(
        f"Cannot take an array of shape {shape} as images; pass (height, width, {channels}) or "
        f"(images, height, width, {channels}), channels last and without labels."
    )
