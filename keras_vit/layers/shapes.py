"""The weights' shapes and the work of a layer, without building it."""

from __future__ import annotations

import math
from typing import NamedTuple

Shapes = dict[str, tuple[int, ...]]


class Part(NamedTuple):
    """A layer's weights, its multiply-adds on one image and, for a block, the width of its output."""

    shapes: Shapes
    macs: int = 0
    width: int = 0

    @classmethod
    def applied(cls, shapes: Shapes, places: int = 1, more: int = 0, width: int = 0) -> Part:
        """A layer that applies each of its kernels at that many places, and does `more` beside."""
        kernels = sum(math.prod(shape) for path, shape in shapes.items() if path.endswith("kernel"))
        return cls(shapes, places * kernels + more, width)


Parts = dict[str, Part]


def nested(name: str, shapes: Shapes) -> Shapes:
    return {f"{name}/{path}": shape for path, shape in shapes.items()}


def norm_shapes(name: str, width: int) -> Shapes:
    return nested(name, norm_part(width).shapes)


def norm_part(width: int) -> Part:
    return Part({"gamma": (width,), "beta": (width,)})


def dense_shapes(name: str, inputs: int, units: int, bias: bool = True) -> Shapes:
    return nested(name, {"kernel": (inputs, units)} | ({"bias": (units,)} if bias else {}))
