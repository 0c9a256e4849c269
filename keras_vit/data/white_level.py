"""The one white level of a set of images that have more than 8 bits."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data.images.decode import deep_values
from keras_vit.data.images.depth import level_holding, peak_of
from keras_vit.data.reading import Indexed, Source, map_images

# So many images, evenly spread, stand for a larger set.
SAMPLE = 4096


def find_white_level(images: Indexed | Iterable[tuple[Source, object]], channels: int) -> float | None:
    """The level that holds the brightest image; `None` if none needs one. A photo is not decoded."""

    def measure(_: int, raw: object) -> tuple[float, bool] | None:
        values = deep_values(raw, channels)
        return None if values is None else (peak_of(values), values.dtype.kind == "f")

    found = [(x[0], x[1], name) for name, x in map_images(measure, images) if isinstance(x, tuple)]
    if not found:
        return None
    peak, floats, name = max(found, key=lambda each: each[0])
    level, usual = level_holding(peak, floats), np.quantile([each[0] for each in found], 0.9, method="lower")
    if 0 < usual <= level / 16:
        raise ValueError(
            f"The values of {escaped(str(name))} reach {peak:g}, and most images stay below {usual:g}, "
            f"so they would turn black. Scale all images alike, or choose white with {option('pixel_max')}."
        )
    return level
