"""RandAugment in Pillow, as big_vision and as DeiT (through timm) define it."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, Literal

from PIL import Image, ImageEnhance, ImageOps

from keras_vit._utils.checks import Whole, check_fields
from keras_vit._utils.options import option

_ENHANCERS: dict[str, Callable[[Image.Image], Any]] = {
    "Color": ImageEnhance.Color,
    "Contrast": ImageEnhance.Contrast,
    "Brightness": ImageEnhance.Brightness,
    "Sharpness": ImageEnhance.Sharpness,
}
_FIXED: dict[str, Callable[[Image.Image], Image.Image]] = {
    "AutoContrast": ImageOps.autocontrast,
    "Equalize": ImageOps.equalize,
    "Invert": ImageOps.invert,
}
_GEOMETRIC = ("Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY")
_SHARED = (*_FIXED, "Posterize", "Solarize", "SolarizeAdd", *_ENHANCERS, *_GEOMETRIC)
OPERATIONS = {"big_vision": (*_SHARED, "Cutout"), "deit": _SHARED}


@dataclass(frozen=True)
class RandAugment:
    """`layers` random operations on each image, at a `magnitude` where 10 is the reference strength.

    Args:
        layers: The number of operations that are drawn for an image.
        magnitude: From 0 to 30, or to 10 in DeiT's style.
        style: `"big_vision"` (AugReg) always applies each of its draws from 16 operations. `"deit"` is
            timm's `rand-m9-mstd0.5-inc1`: it applies each draw from 15 operations half of the time, with
            noise on the magnitude, and magnitude 0 is the mildest.

    Example:

    ```python
    kv.data.Augmentation(randaugment=kv.data.RandAugment(2, 15), mixup=0.2)
    ```
    """

    layers: Whole = 2
    magnitude: float = 10
    style: Literal["big_vision", "deit"] = "big_vision"

    def __post_init__(self) -> None:
        check_fields(self)
        limit = 10 if self.style == "deit" else 30
        if not isinstance(self.magnitude, numbers.Real) or not 0 <= self.magnitude <= limit:
            raise ValueError(
                f"{option('magnitude', self.magnitude)} must be from 0 to {limit} in the {self.style} style."
            )


def randaugment(image: Image.Image, policy: RandAugment, mean: tuple[float, ...], rng: Random) -> Image.Image:
    """Apply `policy` to an L or RGB image. `mean` is the model's, in 0..1; DeiT fills gaps with it."""
    for _ in range(policy.layers):
        name, magnitude = rng.choice(OPERATIONS[policy.style]), policy.magnitude
        if policy.style == "deit":
            if rng.random() < 0.5:
                continue
            magnitude = min(max(rng.gauss(magnitude, 0.5), 0), 10)
        image = apply_operation(image, name, magnitude / 10, policy.style, mean, rng)
    return image


def apply_operation(
    image: Image.Image, name: str, level: float, style: str, mean: tuple[float, ...], rng: Random
) -> Image.Image:
    """One operation at `level`, which is the magnitude over 10."""
    deit = style == "deit"
    signed = level if rng.random() < 0.5 else -level
    if name in _FIXED:
        return _FIXED[name](image)
    if name in _ENHANCERS:
        return _ENHANCERS[name](image).enhance(max(1 + 0.9 * signed, 0.1) if deit else 0.1 + 1.8 * level)
    if name == "Posterize":
        # TensorFlow shifts a byte by 7 bits at most, so big_vision keeps one bit.
        bits = 4 - int(4 * level) if deit else min(max(int(4 * level), 1), 8)
        return _look_up(image, [value >> (8 - bits) << (8 - bits) for value in range(256)])
    if name == "Solarize":
        threshold = 256 - int(256 * level) if deit else int(256 * level)
        return _look_up(image, [value if value < threshold else 255 - value for value in range(256)])
    if name == "SolarizeAdd":
        added = int(110 * level)
        return _look_up(image, [min(value + added, 255) if value < 128 else value for value in range(256)])

    fill = tuple(min(round(255 * value), 255) if deit else 128 for value in mean)
    resample = Image.Resampling.BICUBIC if deit else Image.Resampling.NEAREST
    # big_vision's distances are pixels of a 224-pixel image; they would blank a much smaller one.
    pixel = min(min(image.size) / 224, 1)
    if name == "Cutout":
        x, y, reach = rng.randrange(image.width), rng.randrange(image.height), int(40 * level * pixel)
        image = image.copy()
        image.paste(fill, (x - reach, y - reach, x + reach, y + reach))
        return image
    if name == "Rotate":
        return image.rotate(30 * signed, resample, fillcolor=fill)
    across, down = (0.45 * signed * side if deit else 100 * signed * pixel for side in image.size)
    matrix = {
        "ShearX": (1, 0.3 * signed, 0, 0, 1, 0),
        "ShearY": (1, 0, 0, 0.3 * signed, 1, 0),
        "TranslateX": (1, 0, across, 0, 1, 0),
        "TranslateY": (1, 0, 0, 0, 1, down),
    }[name]
    return image.transform(image.size, Image.Transform.AFFINE, matrix, resample, fillcolor=fill)


def _look_up(image: Image.Image, table: list[int]) -> Image.Image:
    return image.point(table * len(image.getbands()))
