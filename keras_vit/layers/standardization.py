"""Bringing features of very different sizes to one scale."""

from __future__ import annotations

from typing import Any

from keras_vit.layers.base import Composite


class Standardization(Composite):
    """`(features - mean) * scale` on `(batch, ..., width)`, with a fixed value of each for every feature.

    They start at 0 and 1, and training leaves them alone. Folded into the head instead, they would leave it
    with inputs that neither gradient descent nor int8 can handle.

    Call arguments:
        features: `(batch, ..., width)`.

    Returns:
        A tensor of the same shape.

    Example:
        ```python
        features = keras.Input((768,))
        kv.layers.Standardization()(features)  # (None, 768)
        ```
    """

    def build(self, input_shape: Any) -> None:
        fixed = {"shape": (input_shape[-1],), "trainable": False}
        self.mean = self.add_weight(name="mean", initializer="zeros", **fixed)
        self.scale = self.add_weight(name="scale", initializer="ones", **fixed)

    def call(self, features: Any) -> Any:
        return (features - self.mean) * self.scale

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape
