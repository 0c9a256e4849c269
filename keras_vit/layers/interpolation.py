"""Resizing of position tables by one matrix per axis.

Keras's bicubic resize differs between backends, fails under XLA on TensorFlow, and cannot align corners
as Google's code does. Matrices have none of these faults.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from keras import ops

from keras_vit.layers.backend_ops import constant


def _triangle(distance: Any, xp: Any) -> Any:
    return xp.maximum(1 - distance, 0.0)


def _cubic(d: Any, a: float, xp: Any) -> Any:
    """Keys' cubic convolution kernel at distance `d`."""
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = a * (((d - 5) * d + 8) * d - 4)
    return xp.where(d < 1, near, xp.where(d < 2, far, 0.0))


def interpolation_matrix(old: int, new: Any, method: str) -> Any:
    """The `(new, old)` weights that resize one axis: an array, or a tensor if `new` is one."""
    xp: Any = np if isinstance(new, int) else ops
    outputs = xp.arange(new, dtype="float64" if xp is np else "float32")[:, None]
    count = float(new) if xp is np else ops.cast(new, "float32")
    if method.startswith("aligned"):
        centres = outputs * (old - 1) / xp.maximum(count - 1, 1.0)
    else:
        centres = (outputs + 0.5) * old / count - 0.5

    if method == "bicubic_antialias":
        distances = xp.abs(xp.arange(old, dtype="float32") - centres) / xp.maximum(old / count, 1.0)
        weights = _cubic(distances, -0.5, xp)
        return weights / xp.sum(weights, axis=1, keepdims=True)

    taps = np.arange(-2, old + 2)
    distances = xp.abs(xp.subtract(taps.astype("float32"), centres))
    weights = _cubic(distances, -0.75, xp) if method.endswith("bicubic") else _triangle(distances, xp)
    # Taps beyond an edge read the edge.
    return xp.matmul(weights, np.eye(old, dtype="float32")[np.clip(taps, 0, old - 1)])


def cell_indices(count: Any) -> Any:
    """0 to `count - 1` in float32: a constant if the count is known, since JAX cannot export `arange`."""
    if isinstance(count, int):
        return constant(np.arange(count, dtype="float32"))
    return ops.cast(ops.arange(count), "float32")
