"""The resize, and the centre crop or padding, that make a model's input from one image."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from keras_vit._utils.tensors import to_numpy
from keras_vit.config import Preprocessing
from keras_vit.data.images.decode import Pixels, decode, size_of, to_array
from keras_vit.data.images.depth import ScaleCheck
from keras_vit.data.images.resize import Box, crop, pad, resize
from keras_vit.models.graph.input_spec import InputSpec

# A thinner strip loses its ends first: scaled by its short side, it could fill the memory.
_MAX_ASPECT = 64


def prepare_image(image: Any, spec: InputSpec) -> np.ndarray:
    """Decode one image, and give it a model's size by that model's rule.

    Args:
        image: A path, an open file, encoded bytes, a PIL image or an array.
        spec: The model's `InputSpec`.

    Returns:
        A float32 array, (height, width, channels). Values are 0..255 unless `spec.rescale`.

    Raises:
        ImageError: If the image is missing, damaged or too large.

    Example:

    ```python
    pixels = kv.data.prepare_image("cat.jpg", kv.data.InputSpec.of(kv.ViTB16()))  # (224, 224, 3)
    ```
    """
    scale = ScaleCheck("The pixels")
    scale.add(to_numpy(image) if hasattr(image, "shape") else image)
    scale.finish()
    return prepare_one_of_many(image, spec)


def prepare_one_of_many(image: Any, spec: InputSpec) -> np.ndarray:
    """`prepare_image` in a set whose scale has been checked, and which may hold a nearly black image."""
    fitted = fit(decode(image, spec.channels, pixel_max=spec.preprocessing.pixel_max), spec)
    return rescale_in_place(to_array(fitted).astype(np.float32, order="C"), spec)


def fit(pixels: Pixels, spec: InputSpec) -> Pixels:
    """The model's own resize, and its centre crop or padding."""
    kept, scaled, window = _plan(size_of(pixels), spec)
    rule = spec.preprocessing
    resized = resize(crop(pixels, kept), scaled, rule.interpolation, rule.antialias)
    if rule.resize == "pad":  # The mean becomes zero when the model rescales it.
        return pad(resized, window, [round(255 * mean) for mean in rule.mean])
    return crop(resized, window)


def seen_part(size: tuple[int, int], spec: InputSpec) -> tuple[float, float, float, float]:
    """The top, left, height and width of what `fit` keeps of a photo of that size, in the photo's pixels."""
    kept, scaled, window = _plan(size, spec)
    y, x = kept.height / scaled[0], kept.width / scaled[1]
    return kept.top + window.top * y, kept.left + window.left * x, window.height * y, window.width * x


def _plan(size: tuple[int, int], spec: InputSpec) -> tuple[Box, tuple[int, int], Box]:
    """The part to resize, the size it gets, and the window that is cut from that."""
    rule, kept = spec.preprocessing, size
    if rule.resize == "pad":  # As timm's crop mode "border". The window is larger than the photo.
        ratio = max(size[0] / spec.size[0], size[1] / spec.size[1])
        height, width = (max(round(side / ratio), 1) for side in size)
        window = Box(-((spec.size[0] - height) // 2), -((spec.size[1] - width) // 2), *spec.size)
        return Box(0, 0, *size), (height, width), window
    scaled = (math.floor(spec.size[0] / rule.crop_fraction), math.floor(spec.size[1] / rule.crop_fraction))
    if rule.keep_aspect:
        kept = min(size[0], size[1] * _MAX_ASPECT), min(size[1], size[0] * _MAX_ASPECT)
        scaled = _covering_size(kept, scaled, rule.round_long_side)
    return _centre(size, kept, rule), scaled, _centre(scaled, spec.size, rule)


def rescale_in_place(images: np.ndarray, spec: InputSpec) -> np.ndarray:
    """Standardise float32 images of 0..255 if the model leaves that to its input."""
    if spec.rescale:
        # One value per column and channel keeps NumPy's inner loop long.
        rule, shape = spec.preprocessing, images.shape[-2:]
        images /= 255
        images -= np.broadcast_to(np.array(rule.mean, np.float32), shape).copy()
        images /= np.broadcast_to(np.array(rule.std, np.float32), shape).copy()
    return images


def _covering_size(size: tuple[int, int], target: tuple[int, int], round_long_side: bool) -> tuple[int, int]:
    """The smallest size of the same aspect that covers `target`, rounded as the checkpoint's library does."""
    height, width = size
    if round_long_side:
        # In float32, as big_vision does, which decides the sides that end in a half.
        factor = max(np.float32(new) / np.float32(old) for new, old in zip(target, size, strict=True))
        return round(np.float32(height) * factor), round(np.float32(width) * factor)
    if target[0] == target[1]:
        side = target[0]
        return (side, int(side * width / height)) if height <= width else (int(side * height / width), side)
    ratio = min(height / target[0], width / target[1])
    return round(height / ratio), round(width / ratio)


def _centre(whole: tuple[int, int], part: tuple[int, int], rule: Preprocessing) -> Box:
    to_int = round if rule.round_crop_offset else math.floor
    return Box(to_int((whole[0] - part[0]) / 2), to_int((whole[1] - part[1]) / 2), *part)
