"""Scaling images of more than 8 bits to 0..255. Their files seldom say which value is white."""

from __future__ import annotations

import re
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from keras_vit._utils.options import option
from keras_vit._utils.text import escaped

_FULL = 65_535
_TWELVE_BITS = 4095
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

_WARNING_LOCK = threading.Lock()
# Python's own "once" goes by the text, which names a file. Each `catch_warnings` has new filters.
_warned_under: dict[str, object] = {}


class WhiteLevel:
    """Scales one picture to 0..255, and notes whether its values fit the range that was assumed."""

    def __init__(self, pixel_max: int | None) -> None:
        self.pixel_max = pixel_max
        self._brightest, self._assumed = 0.0, 0

    @property
    def doubt(self) -> bool:
        if self.pixel_max:
            return self._brightest > self.pixel_max
        return self._assumed == _FULL and 0 < self._brightest <= _TWELVE_BITS

    def warn_once(self, name: str) -> None:
        if self.pixel_max:
            problem = (
                f"and so exceed {option('pixel_max', self.pixel_max)}, which turns white; "
                f"raise {option('pixel_max')}"
            )
        else:
            problem = (
                f"of {_FULL:,}, so it is read as nearly black; pass {option('pixel_max', _TWELVE_BITS)} for "
                f"12-bit pictures, 1023 for 10-bit ones, or {_FULL} if they are that dark"
            )
        with _WARNING_LOCK:
            if _warned_under.get(problem) is not warnings.filters:
                text = f"The values of {escaped(name)} reach {self._brightest:,.0f} {problem}."
                warnings.warn(f"{text} Other such images are not reported.", stacklevel=4)
                _warned_under[problem] = warnings.filters

    def scale(self, values: np.ndarray, default: int = _FULL) -> np.ndarray:
        """Floats on which `pixel_max`, or else `default`, is 255."""
        self._assumed = self.pixel_max or default
        self._brightest = max(self._brightest, float(values.max()))
        return (values.astype(np.float32) * 255 / self._assumed).clip(0, 255)

    def grey_to_8_bits(self, image: Image.Image) -> Image.Image:
        """Scale deep greyscale, which Pillow's `convert` would clip to white."""
        values = np.asarray(image)
        # Floats and 32-bit integers do not say what white is: take the usual level that holds them.
        usual = {"F": (1, 255, _FULL), "I": (_FULL,) if image.format == "PPM" else (255, _FULL)}
        low, high = values.min(), values.max()
        slack = 0.1 if image.mode == "F" else 0.0
        fitting = [x for x in usual.get(image.mode, (_FULL,)) if -slack * x <= low <= high <= (1 + slack) * x]
        if not fitting and not (self.pixel_max and -slack * self.pixel_max <= low <= high < np.inf):
            raise ValueError(f"its values run from {low} to {high}; scale them to 0..255 and pass an array")
        scaled = np.rint(self.scale(values, *fitting[:1])).astype(np.uint8)
        if "transparency" in image.info:
            scaled[values == image.info["transparency"]] = 255
        return Image.fromarray(scaled)

    def load(self, image: Any, reopen: Callable[[], Any]) -> Image.Image:
        """Load an opened file. Of 16-bit colour Pillow keeps the high bytes, so the low ones are read too."""
        tiles = list(getattr(image, "tile", ()))
        image.load()
        if image.format == "PPM" and tiles[0][0] != "raw":  # It states its range, which Pillow has applied.
            self.pixel_max = self.pixel_max and _FULL
        if not tiles or not _DEEP_COLOUR.search(str(tiles[0][3])):
            return image
        high = np.array(image)
        if not self.pixel_max and high[..., :3].max() > _TWELVE_BITS >> 8:
            return image
        low = reopen()
        low.tile = [tile._replace(args=_with_other_byte(tile.args)) for tile in low.tile]
        scaled = self.scale(high[..., :3].astype(np.uint16) << 8 | np.asarray(low)[..., :3])
        if self.pixel_max:
            high[..., :3] = np.rint(scaled)
            image.paste(Image.fromarray(high))
        return image


def _with_other_byte(args: Any) -> Any:
    """A decoder's arguments, which start with the layout of the stored pixels."""
    if isinstance(args, tuple):
        return (_with_other_byte(args[0]), *args[1:])
    return _DEEP_COLOUR.sub(lambda match: match[1] + _OTHER_BYTE[match[2]], args)
