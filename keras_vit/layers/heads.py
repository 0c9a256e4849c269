"""From pooled features to scores.

Each role has its own class: a `.keras` file keys weights by class, so two plain `Dense` layers could load
into each other. They wrap `Dense` because `quantize` refuses its subclasses.
"""

from __future__ import annotations

from typing import Any

import keras

from keras_vit.checks import whole_number
from keras_vit.layers import initializers
from keras_vit.layers.base import Composite


class _WrappedDense(Composite):
    dense: keras.layers.Dense

    def build(self, input_shape: Any) -> None:
        self.dense.build(input_shape)

    def call(self, features: Any) -> Any:
        return self.dense(features)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.dense.compute_output_shape(input_shape)


@keras.saving.register_keras_serializable(package="keras_vit")
class PreLogits(_WrappedDense):
    """The hidden layer of the pre-training head, dense then tanh: `(batch, features)` to `(batch, width)`."""

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = whole_number("width", width)
        self.dense = keras.layers.Dense(
            width, "tanh", kernel_initializer=initializers.lecun(), **self.part("dense")
        )


@keras.saving.register_keras_serializable(package="keras_vit")
class Projection(_WrappedDense):
    """CLIP's map into its text's space: `(batch, features)` to `(batch, width)`, no bias."""

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = whole_number("width", width)
        self.dense = keras.layers.Dense(
            width, use_bias=False, kernel_initializer=initializers.lecun(), **self.part("dense")
        )


@keras.saving.register_keras_serializable(package="keras_vit")
class ClassifierHead(_WrappedDense):
    """`(batch, features)` to `(batch, classes)` logits, which all start at `initial_bias`.

    Example:
        ClassifierHead(classes=10)(features)
    """

    def __init__(self, classes: int, initial_bias: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classes = whole_number("classes", classes)
        self.initial_bias = initial_bias
        bias = keras.initializers.Constant(initial_bias)
        self.dense = keras.layers.Dense(
            classes, kernel_initializer="zeros", bias_initializer=bias, **self.part("dense")
        )


@keras.saving.register_keras_serializable(package="keras_vit")
class DistillationHead(ClassifierHead):
    """DeiT's head on the distillation token."""


@keras.saving.register_keras_serializable(package="keras_vit")
class Predictions(keras.layers.Activation):
    """The activation after the head. Its class marks an output that the model's class names describe."""
