"""transformers' `preprocessor_config.json`, to and from `Preprocessing`."""

from __future__ import annotations

import math
import re
from typing import Any

from keras_vit._utils.options import advice
from keras_vit.checkpoints import limits
from keras_vit.checkpoints.errors import brief
from keras_vit.checkpoints.formats.content import PREPROCESSOR
from keras_vit.checkpoints.formats.conventions import CLIP, IMAGENET_MEAN, IMAGENET_STD, crop_fraction
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.config import Config, Preprocessing

# Pillow's numbers for its filters.
_RESAMPLE = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "area"}
_HAMMING = 5

# What each processor class assumes for a key that its file leaves out.
_USUAL = dict(image_mean=0.5, image_std=0.5, size=224, crop_size=224, resample=3, default_to_square=True)
_SHORT_SIDE = dict(_USUAL, default_to_square=False, do_center_crop=True)
_CLIP = dict(_SHORT_SIDE, image_mean=CLIP.mean, image_std=CLIP.std)
_IMAGENET = dict(image_mean=IMAGENET_MEAN, image_std=IMAGENET_STD)
_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": dict(_USUAL, resample=2),
    "deit": dict(_USUAL, size=256, do_center_crop=True),
    "bit": _CLIP,
    "clip": _CLIP,
    "vithybrid": _CLIP,
    "beit": _USUAL,
    "siglip": dict(_USUAL, size=[224, 224], default_to_square=False),
    "mobilenetv1": dict(_SHORT_SIDE, size=256, resample=2),
    "mobilenetv2": dict(_SHORT_SIDE, size=256, resample=2),
    "segformer": dict(_USUAL, **_IMAGENET, size=512, resample=2),
    "efficientnet": dict(_USUAL, size=346, crop_size=289, include_top=True),
    "convnext": dict(_USUAL, size=384, default_to_square=False, crop_pct=0.875),
    "levit": dict(_SHORT_SIDE, **_IMAGENET),
    "poolformer": dict(_SHORT_SIDE, **_IMAGENET, crop_pct=0.9),
    "dinov3vit": dict(_USUAL, **_IMAGENET, resample=2),
}
# The processor that transformers takes for a model whose file names none, where their names differ.
_PROCESSOR_OF = {"vit_mae": "vit", "dinov2": "bit", "dinov2_with_registers": "bit", "dinov3_vit": "dinov3vit"}

Size = tuple[int, int]


def _size(settings: Settings, key: str, number_is_short_side: bool = False) -> tuple[Size, bool]:
    """A size, and whether it is that of the short side alone."""
    value = settings.values[key]
    if not isinstance(value, dict):
        sides, short = settings.pair(key, ()), number_is_short_side and isinstance(value, int)
    elif "shortest_edge" in (size := settings.section(key)):
        sides, short = size.pair("shortest_edge", ()), True
    else:
        sides, short = (size.count("height", 0), size.count("width", 0)), False
    limits.at_most("pixels on a side", max(sides), 4 * limits.IMAGE_SIDE)
    return sides, short


def _geometry(settings: Settings, kind: str, own: Size, lost: list[str]) -> tuple[Size, bool, Size]:
    """The size after the resize, whether that keeps the aspect, and the size after the crop."""
    crop = _size(settings, "crop_size")[0] if settings.get("do_center_crop", bool) else None
    if not settings.get("do_resize", bool, True):
        lost += ["a crop without a resize"] if crop else []
        return crop or own, bool(crop), crop or own
    bounds = settings.section("size") if isinstance(settings.values["size"], dict) else Settings("size")
    if bounded := [key for key in ("longest_edge", "max_height", "max_width") if key in bounds]:
        lost.append(f"size's {bounded[0]}")
        if "shortest_edge" not in bounds and "height" not in bounds:
            return crop or own, True, crop or own

    resized, keep_aspect = _size(settings, "size", not settings.get("default_to_square", bool))
    if kind == "convnext":
        crop, keep_aspect = resized, max(resized) < 384
    if kind == "levit" and keep_aspect:
        resized = (int(256 / 224 * resized[0]),) * 2
    elif kind == "poolformer" or (kind == "convnext" and keep_aspect):
        if not 0.1 <= (fraction := settings.get("crop_pct", float)) <= 10:
            raise settings.refuse("crop_pct", "a fraction such as 0.875")
        resized = int(resized[0] / fraction), int(resized[1] / fraction)
    return resized, keep_aspect, crop or resized


def _statistics(settings: Settings, kind: str, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """`(x * factor - mean) / std`, rewritten for the model's fixed division by 255."""
    mean, std = (0.0,) * channels, (1.0,) * channels
    if settings.get("do_normalize", bool, True):
        mean, std = (settings.several(key, float, repeat=channels) for key in ("image_mean", "image_std"))
    rescales = settings.get("do_rescale", bool, True)
    if kind == "efficientnet":
        mean = tuple(value + (rescales and settings.get("rescale_offset", bool, False)) for value in mean)
        if settings.get("include_top", bool):
            again = settings.several("image_std", float, repeat=channels)
            std = tuple(first * second for first, second in zip(std, again, strict=False))
    gain = 255 * (settings.get("rescale_factor", float, 1 / 255) if rescales else 1)
    if not 1e-6 < gain < 1e6:
        raise settings.refuse("rescale_factor", "a positive factor such as 1/255")
    if math.isclose(gain, 1):
        return mean, std
    return tuple(value / gain for value in mean), tuple(value / gain for value in std)


def read_processor(
    settings: Settings, model_type: str, config: Config, exact: bool
) -> tuple[Preprocessing, Size]:
    """The preprocessing, and the size of the images it gives. With `exact`, every step must be followed."""
    name = settings.get("image_processor_type", str) or settings.get("feature_extractor_type", str, "")
    kind, lost = re.sub(r"(imageprocessor|featureextractor).*", "", name[:200].lower()), []
    if kind not in _DEFAULTS:
        lost += [f"any step that only {brief(name)} has"] if kind not in ("", "auto") else []
        kind = _PROCESSOR_OF.get(model_type, model_type)
    stated = {key: value for key, value in settings.values.items() if value is not None}
    settings = Settings(settings.name, _DEFAULTS[kind] | stated)
    lost += [key for key in ("do_pad", "do_flip_channel_order", "use_square_size") if settings.get(key, bool)]

    resized, keep_aspect, size = _geometry(settings, kind, config.image_size, lost)
    fraction = min(crop_fraction(min(size), max(min(resized), 1)), 1.0)
    ours = [math.floor(side / fraction) for side in size]
    if ours != list(resized):
        lost.append(f"a resize to {resized} before a crop to {size}")
    if settings.values["resample"] == _HAMMING:
        lost.append("the Hamming filter")
    mean, std = _statistics(settings, kind, config.channels)
    preprocessing = Preprocessing(
        mean=mean,
        std=std,
        keep_aspect=keep_aspect,
        crop_fraction=fraction,
        interpolation=settings.choice("resample", _RESAMPLE | {_HAMMING: "bilinear"}, None),
    )
    if lost and exact:
        raise ValueError(
            f"in {settings.name}, {' and '.join(lost)} cannot be followed, so the model would get other "
            "pixels than it was trained on. Change that in the file"
            + advice(", or run the processor yourself and pass include_preprocessing=False.", ".")
        )
    return preprocessing, size


def write_processor(preprocessing: Preprocessing, size: tuple[int, int]) -> Settings:
    """Names the class that resizes and crops this way in every release of transformers."""
    height, width = (math.floor(side / preprocessing.crop_fraction) for side in size)
    crops = preprocessing.keep_aspect or (height, width) != size
    name = "Bit" if preprocessing.keep_aspect else "DeiT" if crops else "ViT"
    values: dict[str, Any] = {
        "image_processor_type": f"{name}ImageProcessor",
        "do_resize": True,
        "size": {"shortest_edge": max(height, width)}
        if name == "Bit"
        else {"height": height, "width": width},
        "resample": {name: number for number, name in _RESAMPLE.items()}[preprocessing.interpolation],
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": list(preprocessing.mean),
        "image_std": list(preprocessing.std),
    }
    if crops:
        values |= {"do_center_crop": True, "crop_size": {"height": size[0], "width": size[1]}}
    if name == "Bit":
        values["do_convert_rgb"] = len(preprocessing.mean) == 3
    return Settings(PREPROCESSOR, values)
