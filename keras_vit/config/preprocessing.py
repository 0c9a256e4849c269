"""`Preprocessing`: how a photo becomes a model's input."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal

from keras_vit._utils.checks import Positive, check_fields

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "area"]
Resize = Literal["squash", "pad", "crop"]


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How a photo is resized, cropped and rescaled for a model. The size comes from the model's config.

    The photo is resized to `floor(size / crop_fraction)` and then cropped at its centre. The model itself
    computes `(pixels / 255 - mean) / std`.

    Args:
        mean: One value for each channel, on a scale of 0 to 1.
        std: One standard deviation for each channel, on the same scale.
        keep_aspect: Resize the short side and keep the photo's proportions, in place of squashing it.
        crop_fraction: The share of the resized side that the crop keeps.
        interpolation: `"nearest"`, `"bilinear"`, `"bicubic"`, `"lanczos"` or `"area"`.
        antialias: Smooth a photo as it is made smaller.
        round_crop_offset: Round the crop's offset to the nearest pixel, as timm does, in place of down.
        round_long_side: Round the resized long side to the nearest pixel, as big_vision does, in place of
            down.
        pixel_max: The value that is white in files of more than 8 bits, such as 4095 for 12-bit pictures.
        resize: Your own choice, which a new head keeps. `"squash"` and `"pad"` show the whole photo, and
            `"crop"` its centre. It sets `keep_aspect`, and for the first two a `crop_fraction` of 1.

    Example:

    ```python
    preprocessing = kv.Preprocessing(keep_aspect=True, crop_fraction=0.875, interpolation="bicubic")
    model = kv.VisionTransformer(kv.ViTConfig(depth=4), preprocessing=preprocessing)
    ```
    """

    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[Positive, ...] = (0.5, 0.5, 0.5)
    keep_aspect: bool = False
    crop_fraction: float = 1.0
    interpolation: Interpolation = "bilinear"
    antialias: bool = True
    round_crop_offset: bool = False
    round_long_side: bool = False
    pixel_max: Positive | None = None
    resize: Resize | None = None

    def __post_init__(self) -> None:
        vars(self).update(mean=tuple(map(float, self.mean)), std=tuple(map(float, self.std)))
        check_fields(self)
        if not self.mean or len(self.mean) != len(self.std):
            raise ValueError(f"mean={self.mean} and std={self.std} need one value per channel each.")
        if not 0 < self.crop_fraction <= 1:
            raise ValueError(f"crop_fraction={self.crop_fraction!r} must be above 0 and at most 1.")
        if self.pixel_max is not None:
            object.__setattr__(self, "pixel_max", (float if self.pixel_max % 1 else int)(self.pixel_max))
        if self.resize:
            object.__setattr__(self, "keep_aspect", self.resize != "squash")
            object.__setattr__(self, "crop_fraction", self.crop_fraction if self.resize == "crop" else 1.0)

    def for_new_head(self) -> Preprocessing:
        """The whole photo, unless `resize` was chosen: a user's subject may be anywhere in it."""
        return self if self.resize else dataclasses.replace(self, keep_aspect=False, crop_fraction=1.0)

    def for_channels(self, channels: int) -> Preprocessing:
        """The same rule for another channel count; new channels take the average statistics."""
        if channels == len(self.mean):
            return self

        def fit(values: tuple[float, ...]) -> tuple[float, ...]:
            kept = values if channels > len(values) else ()
            return kept + (sum(values) / len(values),) * (channels - len(kept))

        return dataclasses.replace(self, mean=fit(self.mean), std=fit(self.std))
