"""transformers' `preprocessor_config.json`, to and from `Preprocessing`."""

from __future__ import annotations

import math
from typing import Any

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.formats.content import PREPROCESSOR
from keras_vit.checkpoints.formats.conventions import crop_fraction
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.config import Preprocessing

# Pillow's numbers for its filters.
_RESAMPLE = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "area"}

# What each processor class assumes for a key that its file leaves out.
_HALF = dict(image_mean=0.5, image_std=0.5, crop_size=224)
_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": dict(_HALF, size=224, resample=2, do_center_crop=False),
    "deit": dict(_HALF, size=256, resample=3, do_center_crop=True),
    "bit": dict(
        image_mean=[0.48145466, 0.4578275, 0.40821073],
        image_std=[0.26862954, 0.26130258, 0.27577711],
        crop_size=224,
        size=224,
        resample=3,
        do_center_crop=True,
    ),
}


def _size(settings: Settings, key: str, number_is_short_side: bool = False) -> tuple[tuple[int, int], bool]:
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


def read_processor(
    settings: Settings, model_type: str, channels: int
) -> tuple[Preprocessing, tuple[int, int]]:
    """The preprocessing, and the size of the images it gives."""
    name = settings.get("image_processor_type", str) or settings.get("feature_extractor_type", str, "")
    kind = next((kind for kind in _DEFAULTS if name.lower().startswith(kind)), None if name else model_type)
    if kind is None:
        raise ValueError(
            f"{settings.name} is for {name[:80]}; only the ViT, DeiT and BiT processors are supported."
        )
    stated = {key: value for key, value in settings.values.items() if value is not None}
    settings = Settings(settings.name, _DEFAULTS[kind] | stated)

    resized, keep_aspect = _size(settings, "size", number_is_short_side=kind == "bit")
    size = _size(settings, "crop_size")[0] if settings.get("do_center_crop", bool) else resized
    fraction = 1.0
    if settings.get("do_resize", bool, True):
        fraction = crop_fraction(min(size), min(resized))
        if fraction > 1:
            raise settings.refuse("crop_size", "no larger than size")

    mean, std = (0.0,) * channels, (1.0,) * channels
    if settings.get("do_normalize", bool, True):
        mean, std = (settings.several(key, float, repeat=channels) for key in ("image_mean", "image_std"))
    # (x * factor - mean) / std, rewritten for the model's fixed division by 255.
    gain = 255 * (
        settings.get("rescale_factor", float, 1 / 255) if settings.get("do_rescale", bool, True) else 1
    )
    if not 1e-6 < gain < 1e6:
        raise settings.refuse("rescale_factor", "a positive factor such as 1/255")
    if not math.isclose(gain, 1):
        mean, std = tuple(value / gain for value in mean), tuple(value / gain for value in std)
    preprocessing = Preprocessing(
        mean=mean,
        std=std,
        keep_aspect=keep_aspect,
        crop_fraction=fraction,
        interpolation=settings.choice("resample", _RESAMPLE, None),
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
