"""The logits of any Keras classifier."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from keras_vit import layers
from keras_vit.layers.base import overrides
from keras_vit.models.graph.calls import graph_of
from keras_vit.models.graph.description import describe
from keras_vit.models.graph.lookup import is_activation_step, last_step
from keras_vit.models.views import through_last_model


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
    described = describe(model)
    if described.output == "scores":
        raise ValueError(
            f"The outputs of {model.name!r} lie between 0 and 1, and its last step cannot be seen, so its "
            "logits cannot be found. End it in a Dense layer without an activation, or end a Functional or "
            'Sequential model in keras.layers.Activation("sigmoid") or "softmax".'
        )
    images = keras.Input((*described.input.size, described.input.channels))
    if described.output not in ("softmax", "sigmoid"):
        return keras.Model(images, model(images))
    if not model.built:
        model(images)
    if (view := _before_activation(model)) is not None:
        return view
    return keras.Model(images, LogProbabilities(described.output == "sigmoid")(model(images)))


def logits_of_each_head(model: keras.Model) -> keras.Model:
    """`logits_of`, but a distilled DeiT gives a list: its class head's logits, then its second head's."""
    heads = [layer for layer in model.layers if isinstance(layer, layers.ClassifierHead)]
    if len(heads) != 2:
        return logits_of(model)
    graph = graph_of(model)
    heads.sort(key=lambda head: isinstance(head, layers.DistillationHead))
    return graph.view([head.without_activation()(graph[head].inputs[-1]) for head in heads])


def _before_activation(model: keras.Model) -> keras.Model | None:
    last = last_step(model, nested=False)
    if isinstance(last, keras.Model):
        inner = _before_activation(last)
        return None if inner is None else through_last_model(model, inner, "logits")
    if last is None or overrides(last):
        return None
    graph = graph_of(model)
    inputs, name = graph[last].inputs, f"{model.name}_logits"
    if isinstance(last, layers.ClassifierHead):
        return graph.view(last.without_activation()(*reversed(inputs)), name)
    if isinstance(last, keras.layers.Dense) and not last.quantization_mode:
        return graph.view(DenseLogits(last)(*inputs), name)
    return graph.view(inputs[0], name) if is_activation_step(last) else None
