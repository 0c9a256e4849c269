"""From pooled features to scores.

Each role has its own class: a `.keras` file keys weights by class, so two plain `Dense` layers could load
into each other. They wrap `Dense` because `quantize` refuses its subclasses.
"""

from __future__ import annotations

from typing import Any

import keras

from keras_vit._utils.checks import whole_number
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
    """The hidden layer of the pre-training head: dense, then tanh.

    Args:
        width: The number of outputs.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        features: `(batch, features)`.

    Returns:
        `(batch, width)`, between -1 and 1.

    Example:
        ```python
        features = keras.Input((768,))
        kv.layers.PreLogits(width=768)(features)  # (None, 768)
        ```
    """

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = whole_number("width", width)
        self.dense = keras.layers.Dense(
            width, "tanh", kernel_initializer=initializers.lecun(), **self.part("dense")
        )


@keras.saving.register_keras_serializable(package="keras_vit")
class Projection(_WrappedDense):
    """CLIP's linear map, without a bias, into the space that images share with text.

    Args:
        width: The size of that space.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        features: `(batch, features)`.

    Returns:
        `(batch, width)`.

    Example:
        ```python
        features = keras.Input((768,))
        kv.layers.Projection(width=512)(features)  # (None, 512)
        ```
    """

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = whole_number("width", width)
        self.dense = keras.layers.Dense(
            width, use_bias=False, kernel_initializer=initializers.lecun(), **self.part("dense")
        )


@keras.saving.register_keras_serializable(package="keras_vit")
class ClassifierHead(_WrappedDense):
    """The dense layer that gives a logit for each class.

    Args:
        classes: The number of outputs.
        initial_bias: The value of every logit before training, since the kernel starts at zero.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        features: `(batch, features)`.

    Returns:
        Logits, `(batch, classes)`.

    Example:
        ```python
        features = keras.Input((768,))
        kv.layers.ClassifierHead(classes=10)(features)  # (None, 10)
        ```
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
    """DeiT's second `ClassifierHead`, which reads the distillation token.

    Args:
        classes: The number of outputs.
        initial_bias: The value of every logit before training, since the kernel starts at zero.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        features: `(batch, features)`.

    Returns:
        Logits, `(batch, classes)`.

    Example:
        ```python
        features = keras.Input((768,))
        kv.layers.DistillationHead(classes=10)(features)  # (None, 10)
        ```
    """


@keras.saving.register_keras_serializable(package="keras_vit")
class Predictions(keras.layers.Activation):
    """The activation after the head. Its class marks an output that the model's class names describe.

    Args:
        activation: `"softmax"`, `"sigmoid"` for several labels an image, or `"linear"` to keep the logits.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        inputs: Logits, `(batch, classes)`.

    Returns:
        Scores of the same shape.

    Example:
        ```python
        logits = keras.Input((10,))
        kv.layers.Predictions("softmax")(logits)  # (None, 10)
        ```
    """

    def __init__(self, activation: Any, **kwargs: Any) -> None:
        super().__init__(activation, **kwargs)
