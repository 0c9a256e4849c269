"""Layer scale (Touvron et al., 2021)."""

from __future__ import annotations

from typing import Any

import keras

from keras_vit._utils.checks import Positive
from keras_vit._utils.tensors import Tensor
from keras_vit.layers.base import Composite


class LayerScale(Composite):
    """Multiplies each channel by a learned factor.

    Args:
        initial_value: Every factor's value before training; above zero.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        x: `(..., width)`.

    Returns:
        A tensor of the input's shape.

    Example:
        ```python
        tokens = keras.Input((197, 768))
        kv.layers.LayerScale(1e-5)(tokens)  # (None, 197, 768)
        ```
    """

    def __init__(self, initial_value: Positive = 1e-5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())

    def build(self, input_shape: Any) -> None:
        initializer = keras.initializers.Constant(self.initial_value)
        self.gamma = self.add_weight(name="gamma", shape=(input_shape[-1],), initializer=initializer)

    def call(self, x: Tensor) -> Tensor:
        return keras.ops.multiply(x, self.gamma)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape
