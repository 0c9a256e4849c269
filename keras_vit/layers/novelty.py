"""How unlike a classifier's own images an image is."""

from __future__ import annotations

import base64
import dataclasses
import json
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit._utils.tensors import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Familiar:
    """What a classifier's images look like. Its head keeps it as text: a built layer takes no weight.

    Attributes:
        centres: The mean feature vector of each class, `(centres, width)`.
        limit: An image that is further than this from every centre is unknown.
        task, body: Hashes of the head and the input's geometry, and of the weights. If either has
            changed, the centres are those of another model.
    """

    centres: np.ndarray
    limit: float
    task: str = ""
    body: str = ""

    def to_text(self) -> str:
        values = base64.b64encode(self.centres.astype("<f2").tobytes()).decode()
        return json.dumps(vars(self) | {"centres": values, "count": len(self.centres)})

    @classmethod
    def from_text(cls, text: str) -> Familiar:
        values = json.loads(text)
        centres = np.frombuffer(base64.b64decode(values.pop("centres")), "<f2").astype("float32")
        return cls(centres.reshape(values.pop("count"), -1), **values)


def squared_distances(points: Any, centres: Any, library: Any = np) -> Any:
    """`(points, centres)`, by NumPy or `keras.ops`."""
    lengths = library.sum(points * points, axis=1, keepdims=True) + library.sum(centres * centres, axis=1)
    return library.maximum(lengths - 2 * library.matmul(points, library.transpose(centres)), 0.0)


class Novelty(keras.layers.Layer):
    """From features to the distance of the nearest centre, in units of the limit: `(batch, 1)`."""

    def __init__(self, familiar: Familiar, **kwargs: Any) -> None:
        super().__init__(name="novelty", dtype="float32", **kwargs)
        self.familiar = familiar

    def call(self, features: Tensor) -> Tensor:
        squares = squared_distances(features, ops.convert_to_tensor(self.familiar.centres), ops)
        return ops.sqrt(ops.min(squares, axis=1, keepdims=True)) / self.familiar.limit

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0], 1


class Unknown(Novelty):
    """An export's second output, `(batch,)`: the distance if it is above 1, and otherwise 0."""

    def call(self, features: Tensor) -> Tensor:
        # No matrix product, since that is what every quantiser rounds.
        offsets = ops.expand_dims(features, 1) - ops.convert_to_tensor(self.familiar.centres)
        distances = ops.sqrt(ops.min(ops.sum(offsets * offsets, axis=2), axis=1)) / self.familiar.limit
        return distances * ops.cast(distances > 1, "float32")

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[:1]
