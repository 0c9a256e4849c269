"""A tensor whose shape is known and whose values are read on demand."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]

FLOATS: dict[str, np.dtype] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float64": np.dtype("<f8"),
}


@dataclass(frozen=True)
class Tensor:
    """`read_rows(start, stop)` gives that range of the first axis, in the stored dtype. A scalar is (1,)."""

    shape: Shape
    dtype: str
    read_rows: Callable[[int, int], np.ndarray]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, part: int = 0, parts: int = 1) -> np.ndarray:
        """The values in float32: all of them, or one of `parts` equal parts along the first axis."""
        if self.dtype not in FLOATS or not self.shape or not self.size:
            raise ValueError(
                f"a {self.dtype} tensor of shape {self.shape} is stored where weights are expected."
            )
        rows = self.shape[0] // parts
        # Casting a signalling NaN, or a float64 out of range, is no reason to print a warning.
        with np.errstate(all="ignore"):
            return self.read_rows(part * rows, (part + 1) * rows).astype(np.float32, copy=False)

    def changed(self, change: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        """With other values of the same shape. It keeps its dtype, which is yet to be checked."""
        return computed(self.shape, lambda: change(self.read()), self.dtype)


Tensors = dict[str, Tensor]


def computed(shape: Shape, compute: Callable[[], np.ndarray], dtype: str = "float32") -> Tensor:
    """A tensor that `compute` makes each time it is read. `dtype` is that of the stored one behind it."""
    return Tensor(shape, dtype, lambda start, stop: compute().reshape(shape)[start:stop])


def zeros(shape: Shape) -> Tensor:
    return computed(shape, lambda: np.zeros(shape, "float32"))


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def without(prefixes: str | tuple[str, ...], tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}


def renamed(tensors: Tensors, replacements: dict[str, str]) -> Tensors:
    """With each regular expression replaced in the names."""
    for pattern, replacement in replacements.items():
        count, tensors = len(tensors), {re.sub(pattern, replacement, name): x for name, x in tensors.items()}
        if len(tensors) != count:
            raise ValueError(f"two of its tensors both stand for {replacement}. It was edited or merged.")
    return tensors
