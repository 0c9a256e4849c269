"""Each library's numerics and preprocessing, where its files do not state them."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from keras_vit.config import Preprocessing

# timm's and transformers' group norm and weight standardisation.
TORCH_RESNET: dict[str, Any] = dict(norm_epsilon=1e-5, kernel_epsilon=1e-8, kernel_epsilon_on_variance=True)

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

TIMM_FILTERS = {name: name for name in ("nearest", "bilinear", "bicubic", "lanczos")} | {"box": "area"}

GOOGLE = Preprocessing(antialias=False)
# As transformers' processors have them. SQUASHED is MAE's and DINOv3's.
SQUASHED = Preprocessing(mean=IMAGENET_MEAN, std=IMAGENET_STD)
DINO = dataclasses.replace(SQUASHED, keep_aspect=True, crop_fraction=0.875, interpolation="bicubic")
T2T = dataclasses.replace(DINO, crop_fraction=0.9, round_crop_offset=True)
SIGLIP = Preprocessing(interpolation="bicubic")
CLIP = Preprocessing(
    mean=(0.48145466, 0.4578275, 0.40821073),
    std=(0.26862954, 0.26130258, 0.27577711),
    keep_aspect=True,
    interpolation="bicubic",
)


def crop_fraction(size: int, resized: int) -> float:
    """The fraction for which `floor(size / fraction)` is `resized`, whichever way the division rounds."""
    fraction = size / resized
    while math.floor(size / fraction) < resized:
        fraction = math.nextafter(fraction, 0)
    return fraction


def big_vision(size: int) -> Preprocessing:
    fraction = crop_fraction(384, 448) if size == 384 else 0.875
    return Preprocessing(keep_aspect=True, crop_fraction=fraction, interpolation="area", round_long_side=True)


def timm_vit(size: int, deit: bool = False) -> Preprocessing:
    usual = Preprocessing(
        keep_aspect=True,
        crop_fraction=0.9 if size < 384 else 1.0,
        interpolation="bicubic",
        round_crop_offset=True,
    )
    return dataclasses.replace(usual, mean=IMAGENET_MEAN, std=IMAGENET_STD) if deit else usual


def torchvision(size: int) -> Preprocessing:
    """Its ImageNet weights at 224 px, and its SWAG weights at their larger sizes."""
    usual = Preprocessing(mean=IMAGENET_MEAN, std=IMAGENET_STD, keep_aspect=True, round_crop_offset=True)
    if size < 384:
        return dataclasses.replace(usual, crop_fraction=0.875)
    return dataclasses.replace(usual, interpolation="bicubic")


def timm_efficientnet(size: int) -> Preprocessing:
    """Google crops a margin of 32 pixels, and timm rounds the fractions."""
    fraction = {475: 0.936, 528: 0.942, 800: 0.96}.get(size, round(size / (size + 32), 3))
    return dataclasses.replace(timm_vit(size, deit=True), crop_fraction=fraction)


def timm_bit(size: int) -> Preprocessing:
    return Preprocessing(keep_aspect=True, crop_fraction=0.875 if size < 384 else 1.0, round_crop_offset=True)
