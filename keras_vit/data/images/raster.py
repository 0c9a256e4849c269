"""An image's values as they are stored, and the limits on their number."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from PIL import Image

# JPEG's own limit. Resizing a longer strip takes gigabytes, however few pixels it has.
MAX_SIDE = 65_535


class Raster(NamedTuple):
    """What Pillow cannot hold: more than 8 bits, or any number of bands.

    Attributes:
        values: (height, width, bands) of any type.
        alpha: (height, width), whose largest value is opaque, or `None`.
        inverted: Whether zero is white.
    """

    values: np.ndarray
    alpha: np.ndarray | None = None
    inverted: bool = False


def check_size(width: int, height: int, bands: int = 1) -> None:
    """Refuse a size that a header gives. A pixel of more than four bands counts as several."""
    if not 0 < min(width, height) <= max(width, height) <= MAX_SIDE:
        raise ValueError(f"it is {width}x{height} pixels, and each side must be 1 to {MAX_SIDE:,}")
    if Image.MAX_IMAGE_PIXELS and width * height * max(bands / 4, 1) > 2 * Image.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError


def upright(values: np.ndarray, orientation: object) -> np.ndarray:
    """Undo one of the eight orientations that EXIF and TIFF number alike."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
