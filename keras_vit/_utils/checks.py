"""Checks of single arguments, called or declared as types. An error names the argument and its value."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from keras_vit._utils.options import option


def check_choice(name: str, value: Any, choices: tuple[object, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"{option(name, value)} is not known; use one of {', '.join(map(repr, choices))}.")
    return value


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as a Python int, or raise a `ValueError` that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{option(name, value)} must be a whole number of at least {minimum}.")
    return int(value)


def check_rate(name: str, value: Any) -> Any:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(f"{option(name, value)} must be at least 0 and below 1.")
    return value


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


def check_positive(name: str, value: Any) -> Any:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{option(name, value)} must be a number above 0.")
    return value


def check_number(name: str, value: Any, most: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= most or math.isinf(value):
        limits = "of at least 0" if most == math.inf else f"from 0 to {most}"
        raise ValueError(f"{option(name, value)} must be a number {limits}.")
    return float(value)


def one_of(*choices: object) -> Any:
    """A check for `Annotated`, where a `Literal` would be too strict for the callers' types."""
    return functools.partial(check_choice, choices=choices)


def check_share(name: str, value: Any) -> Any:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(f"{option(name, value)} must be above 0 and below 1.")
    return value


Count = Annotated[int, whole_number]
Whole = Annotated[int, functools.partial(whole_number, minimum=0)]
Rate = Annotated[float, check_rate]
Share = Annotated[float, check_share]
Flag = Annotated[bool, one_of(True, False)]
Positive = Annotated[float, check_positive]
NonNegative = Annotated[float, check_number]
Fraction = Annotated[float, functools.partial(check_number, most=1)]
Size = Annotated[tuple[int, int], height_and_width]
_types_of = functools.cache(functools.partial(get_type_hints, include_extras=True))


def checked(owner: Any, values: dict[str, Any]) -> dict[str, Any]:
    """`values` as JSON can store them, each checked against the type that a class or function declares.

    The types that mean something are those above, a `Literal`, a tuple of one of them, and one `| None`.
    """
    return {name: _checked(name, value, _types_of(owner).get(name)) for name, value in values.items()}


def check_fields(record: Any) -> None:
    """For a dataclass's `__post_init__`."""
    vars(record).update(checked(type(record), vars(record)))


def _checked(name: str, value: Any, kind: Any) -> Any:
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return inner[1](name, value)
    if origin is Literal:
        return check_choice(name, value, inner)
    if origin is tuple:
        return tuple(_checked(name, each, inner[0]) for each in value)
    if inner[1:] == (type(None),) and value is not None:
        return _checked(name, value, inner[0])
    return value
