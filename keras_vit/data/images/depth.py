"""Bringing pixels to 0..255. Files of more than 8 bits seldom say which value is white."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from keras_vit._utils.options import option

# A model's `pixel_max`. "own" takes each picture's own, and is never for a model's input.
White = float | Literal["own"] | None

_FULL = 65_535
# Filters overshoot a range of floats by up to this share.
_SLACK = 0.1


class DoubtfulLevel(ValueError):
    """A picture that needs `pixel_max`. It is no `ImageError`, since a valid file must not be skipped."""


def peak_of(values: np.ndarray) -> float:
    """The brightest value that two neighbours reach, which passes over hot pixels and bad columns."""
    values = _without_ceiling(values)
    pairs = np.minimum(values[:, 1:], values[:, :-1]) if values.shape[1] > 1 else values
    return float(pairs.max()) or float(values.max())


def level_holding(peak: float, floats: bool) -> float:
    """The white of the fewest bits that hold `peak`. For small floats it is 1, or else a power of two."""
    if not floats:
        return 2 ** max(int(peak), 0).bit_length() - 1 or _FULL
    if (peak := peak / (1 + _SLACK)) > 1:
        return 2 ** math.ceil(math.log2(peak + 1)) - 1
    return 2 ** math.ceil(math.log2(peak)) if 0 < peak <= 1 / 4 else 1


def scaled(values: np.ndarray, white: White) -> np.ndarray:
    """Deep values as floats on which `white` is 255. A picture that would turn black or blank is refused."""
    floats, peak = values.dtype.kind == "f", peak_of(values)
    own, usual = level_holding(peak, floats), 1 if floats else _FULL
    level = own if white == "own" else white or usual
    if white != "own" and (low := values.min()) < -_SLACK * (white or own):
        raise ValueError(f"its values run from {low:g} to {values.max():g}; shift them so that black is 0")
    if white is None and peak > 0 and not usual / 4 < own <= usual:
        dark = f", or {usual} if they are that dark" * (own < usual)
        raise DoubtfulLevel(
            f"its values reach {peak:g}, and it does not say which is white. Pass "
            f"{option('pixel_max', own)} if that holds all your images{dark}; training finds it by itself"
        )
    if peak > 2 * level and (_without_ceiling(values) > 2 * level).mean() > 1 / 4:
        raise ValueError(
            f"its values reach {peak:g}, so much of it would turn white at {option('pixel_max', level)}; "
            f"scale it like the model's other images, or raise {option('pixel_max')}"
        )
    return (values.astype(np.float32) * 255 / level).clip(0, 255)


def _without_ceiling(values: np.ndarray) -> np.ndarray:
    """An integer type's largest value marks text, borders and missing data, and is white at any level."""
    if values.dtype.kind == "f" or values.max() < (ceiling := np.iinfo(values.dtype).max):
        return values
    return np.where(values == ceiling, 0, values)


class ScaleCheck:
    """Refuses arrays that are not on the scale of 0 to 255. One normal image clears the whole set."""

    # A stream may never end, so its start has to speak for it.
    ENOUGH = 256
    # Standardised pixels stay within this, and a photo of 0..255 does not.
    _STANDARDISED = 4

    def __init__(self, name: str = "The images") -> None:
        self.name, self.settled = name, False
        self._since, self._low, self._high = 0, np.inf, -np.inf

    @property
    def in_doubt(self) -> bool:
        return bool(self._since) and not self.settled

    def add(self, image: Any) -> None:
        self._since += self.in_doubt
        kind = image.dtype.name if isinstance(image, np.ndarray) and image.size else ""
        if not self.settled and "float" in kind:
            low, high = float(image.min()), float(image.max())
            if 2 * 255 < high < np.inf:
                self._refuse(low, high, "scale them, or pass uint16 for pixels of 10 to 16 bits")
            if max(high, -low) > self._STANDARDISED:
                self.settled = True
            elif low < 0 or high > 0:  # Black is zero on either scale.
                self._since = self._since or 1
                self._low, self._high = min(self._low, low), max(self._high, high)
        if self._since >= self.ENOUGH:
            self.finish()

    def finish(self) -> None:
        if self.in_doubt:
            undo = "multiply 0..1 by 255" if self._low >= 0 else "undo the scaling"
            self._refuse(self._low, self._high, f"{undo}, or leave out steps such as ToTensor and Normalize")

    def _refuse(self, low: float, high: float, advice: str) -> None:
        raise ValueError(
            f"{self.name} hold floats from {low:.3g} to {high:.5g}, but pixels must be 0..255; {advice}."
        )
