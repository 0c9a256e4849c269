"""From pooled features to scores.

Each role has its own class: a `.keras` file keys weights by class, so two plain `Dense` layers could load
into each other. They wrap `Dense` because `quantize` refuses its subclasses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import keras

from keras_vit._utils.checks import Count
from keras_vit.layers import initializers
from keras_vit.layers.base import Composite, overrides


class _WrappedDense(Composite):
    calls_its_parts = True
    dense: keras.layers.Dense

    def build(self, input_shape: Any) -> None:
        self.build_parts(input_shape, "dense")

    def call(self, features: Any) -> Any:
        return self.dense(features)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.dense.compute_output_shape(input_shape)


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

    def __init__(self, width: Count, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())
        self.dense = keras.layers.Dense(
            width, "tanh", kernel_initializer=initializers.lecun(), **self.part("dense")
        )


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

    def __init__(self, width: Count, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())
        self.dense = keras.layers.Dense(
            width, use_bias=False, kernel_initializer=initializers.lecun(), **self.part("dense")
        )


class ClassifierHead(_WrappedDense):
    """The dense layer that gives a score for each class.

    Args:
        classes: The number of outputs.
        initial_bias: The value of every logit before training, since the kernel starts at zero.
        activation: `"softmax"`, `"sigmoid"` or `"linear"`. With one, the head gives the output that the
            model's class names describe. `None` gives logits for later layers.
        class_names: For a head in a model of your own. Training sets them.
        familiar: What the classifier's images look like, for telling unknown ones. Training sets it.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        features: `(batch, features)`.

    Returns:
        `(batch, classes)`.

    Example:
        ```python
        features = keras.Input((768,))
        kv.layers.ClassifierHead(classes=10)(features)  # (None, 10)
        ```
    """

    def __init__(
        self,
        classes: Count,
        initial_bias: float = 0.0,
        activation: str | None = None,
        class_names: Sequence[str] | None = None,
        familiar: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())
        self.class_names = tuple(class_names) if class_names else None
        bias = keras.initializers.Constant(initial_bias)
        self.dense = keras.layers.Dense(
            classes, kernel_initializer="zeros", bias_initializer=bias, **self.part("dense")
        )

    def call(self, features: Any) -> Any:
        return keras.activations.get(self.activation)(self.dense(features))

    def without_activation(self) -> Self:
        """A head that shares this one's weights and gives its logits."""
        if own := overrides(self):
            raise ValueError(f"The logits inside your own {own[0]} cannot be reached; use our head.")
        twin = type(self)(self.classes, name=self.name, dtype=self.dtype_policy, trainable=self.trainable)
        del twin.dense
        twin.dense, twin.built = self.dense, True
        return twin


class DistillationHead(ClassifierHead):
    """DeiT's second `ClassifierHead`, which reads the distillation token.

    Args:
        classes: The number of outputs.
        initial_bias: The value of every logit before training, since the kernel starts at zero.
        activation: `"softmax"`, `"sigmoid"` or `"linear"`. With one, the head gives the output that the
            model's class names describe. `None` gives logits for later layers.
        class_names: For a head in a model of your own. Training sets them.
        familiar: What the classifier's images look like, for telling unknown ones. Training sets it.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        features: `(batch, features)`.
        class_logits: The first head's, to average with this one's before the activation.

    Returns:
        `(batch, classes)`.

    Example:
        ```python
        features = keras.Input((768,))
        kv.layers.DistillationHead(classes=10)(features)  # (None, 10)
        ```
    """

    def call(self, features: Any, class_logits: Any = None) -> Any:
        own = self.dense(features)
        logits = own if class_logits is None else (class_logits + own) / 2
        return keras.activations.get(self.activation)(logits)

    def build(self, features_shape: Any) -> None:
        super().build(features_shape)

    def compute_output_shape(self, features_shape: Any) -> Any:
        return features_shape[0], self.classes


@keras.saving.register_keras_serializable(package="keras_vit")
class Predictions(keras.layers.Activation):
    """An activation after a head that has none. It marks an output that the model's class names describe.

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


@keras.saving.register_keras_serializable(package="keras_vit")
class HeadNotes(keras.initializers.Initializer):
    """The initialiser of a user's head, with what a `ClassifierHead` would hold beside its weights.

    A built model takes no new layer, and this is the one part of a layer's config that can hold those
    without changing what it computes.
    """

    def __init__(
        self, initializer: Any, class_names: Sequence[str] | None = None, familiar: str | None = None
    ) -> None:
        self.initializer, self.familiar = keras.initializers.get(initializer), familiar
        self.class_names = class_names and tuple(class_names)

    def __call__(self, shape: Any, dtype: Any = None) -> Any:
        return self.initializer(shape, dtype)

    def get_config(self) -> dict[str, Any]:
        return vars(self) | {"initializer": keras.initializers.serialize(self.initializer)}
