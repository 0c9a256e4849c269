"""Checks of single arguments. Each error names the argument, its value and the way out."""

from __future__ import annotations

import math
import numbers
from typing import Any

from keras_vit._utils.options import option


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Raise a `ValueError` that lists `choices` unless `value` is one of them."""
    if value not in choices:
        raise ValueError(f"{option(name, value)} is not known; use one of {', '.join(map(repr, choices))}.")


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as a Python int, or raise a `ValueError` that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{option(name, value)} must be a whole number of at least {minimum}.")
    return int(value)


def check_rate(name: str, value: Any) -> None:
    """Raise a `ValueError` unless `value` is a probability below 1."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(f"{option(name, value)} must be at least 0 and below 1.")


def height_and_width(name: str, size: Any) -> tuple[int, int]:
    """Read `224` or `(224, 320)` as a (height, width) pair."""
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"{option(name, size)} must be one side or a (height, width) pair.")
    return whole_number(name, sides[0]), whole_number(name, sides[1])


def check_divisible(size: tuple[int, int], stride: int, what: str = "image size") -> None:
    """Refuse an image size that would leave a strip of pixels outside every patch."""
    if any(side % stride for side in size):
        below = tuple(max(side // stride, 1) * stride for side in size)
        above = tuple(math.ceil(side / stride) * stride for side in size)
        if above == below:
            above = tuple(side + stride for side in below)
        raise ValueError(
            f"The {what} {size[0]}x{size[1]} is not a multiple of the patch size, {stride}; "
            f"use {below[0]}x{below[1]} or {above[0]}x{above[1]}."
        )


def check_positive(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{option(name, value)} must be a number above 0.")
