"""The logits of any Keras classifier."""

from __future__ import annotations

import warnings
from typing import Any

import keras
from keras import ops

from keras_vit.models.graph.description import describe
from keras_vit.models.graph.input_spec import InputSpec
from keras_vit.models.graph.lookup import declared_output, is_activation_step, last_step
from keras_vit.models.views import through_last_model, view_of


@keras.saving.register_keras_serializable(package="keras_vit")
class DenseLogits(keras.layers.Layer):
    """A `Dense` layer without its activation, on the same weights."""

    def __init__(self, dense: keras.layers.Dense, **kwargs: Any) -> None:
        super().__init__(**({"dtype": "float32"} | kwargs))
        self.dense = dense

    def build(self, input_shape: Any) -> None:
        if not self.dense.built:
            self.dense.build(input_shape)

    def call(self, features: Any) -> Any:
        logits = ops.matmul(features, self.dense.kernel)
        return ops.add(logits, self.dense.bias) if self.dense.use_bias else logits

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"dense": keras.layers.serialize(self.dense)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> DenseLogits:
        return cls(**(config | {"dense": keras.layers.deserialize(config["dense"])}))


@keras.saving.register_keras_serializable(package="keras_vit")
class LogProbabilities(keras.layers.Layer):
    """Logits from softmax or sigmoid outputs, for a model that hides its own."""

    def __init__(self, sigmoid: bool, **kwargs: Any) -> None:
        super().__init__(**({"dtype": "float32"} | kwargs))
        self.sigmoid = sigmoid

    def call(self, probabilities: Any) -> Any:
        logits = ops.log(ops.maximum(probabilities, 1e-30))
        return logits - ops.log(ops.maximum(1 - probabilities, 1e-7)) if self.sigmoid else logits

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"sigmoid": self.sigmoid}


def logits_model(model: keras.Model) -> keras.Model:
    """Remove a classifier's final softmax or sigmoid.

    Args:
        model: Any Keras classifier of images.

    Returns:
        A model that shares its weights and gives logits, `(batch, classes)`. If `model` has no such last
        step, it is returned itself; `kv.training.logits_of` always makes a new one.

    Example:

    ```python
    model = kv.ViTB16()
    logits = kv.models.logits_model(model).predict(kv.prepare(model, "cat.jpg"))
    ```
    """
    output = declared_output(model) or describe(model).output
    if output == "scores":
        warnings.warn(
            f"The outputs of {model.name!r} lie between 0 and 1 but are taken for logits, since its last "
            "step cannot be seen. If that is a sigmoid, leave it out, or end a Functional or Sequential "
            'model in keras.layers.Activation("sigmoid").',
            stacklevel=2,
        )
    if output not in ("softmax", "sigmoid"):
        return model
    if not model.built:
        model(_images(model))
    if (view := _before_activation(model)) is not None:
        return view
    images = _images(model)
    return keras.Model(images, LogProbabilities(output == "sigmoid")(model(images)))


def logits_of(model: keras.Model) -> keras.Model:
    """Make a model that shares a classifier's weights and gives its logits, to train with a loss on logits.

    Training the result trains `model`. Compiling it leaves the optimiser and loss of `model` as they are.

    Args:
        model: Any Keras classifier of images.

    Returns:
        A new model whose output is `(batch, classes)`.

    Example:

    ```python
    model = kv.ViTB16(weights="i21k", classes=10)
    trainee = kv.training.logits_of(model)
    trainee.compile(kv.training.Momentum(0.01), kv.training.SoftmaxCrossEntropy())
    ```
    """
    if (view := logits_model(model)) is not model:
        return view
    # Compiling `model` itself would replace the user's optimiser and loss.
    images = _images(model)
    return keras.Model(images, model(images))


def _images(model: keras.Model) -> Any:
    spec = InputSpec.of(model)
    return keras.Input((*spec.size, spec.channels))


def _before_activation(model: keras.Model) -> keras.Model | None:
    last = last_step(model, nested=False)
    if isinstance(last, keras.Model):
        inner = _before_activation(last)
        return None if inner is None else through_last_model(model, inner, "logits")
    if isinstance(last, keras.layers.Dense) and not last.quantization_mode:
        return view_of(model, DenseLogits(last)(last.input), "logits")
    return view_of(model, last.input, "logits") if is_activation_step(last) else None
