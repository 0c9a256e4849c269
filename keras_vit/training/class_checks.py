"""The output end of any Keras classifier: its logits, and whether its classes are those of the data."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit.data import Dataset, InputSpec
from keras_vit.data.labels import preview
from keras_vit.labels import imagenet_names, imagenet_wnids
from keras_vit.models import has_own_head, logits_model, metadata_of, output_activation
from keras_vit.models.graph.lookup import gives_logits, is_headless, is_multi_label, last_step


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


def activation_of(model: keras.Model) -> str | None:
    """`output_activation`, and also a softmax that only the values show, as in a subclassed model."""
    if (declared := output_activation(model)) or gives_logits(model):
        return declared
    scores = ops.convert_to_numpy(ops.cast(_trial_output(model), "float32"))
    if scores.min() >= 0 and np.allclose(scores.sum(axis=-1), 1, atol=0.01):
        return "softmax"
    # Sigmoids have no sum to be known by, and logits may lie in this range too.
    if scores.min() > 0 and scores.max() <= 1:
        warnings.warn(
            f"The outputs of {model.name!r} lie between 0 and 1 but are taken for logits, since its last "
            "step cannot be seen. If that is a sigmoid, leave it out, or end a Functional or Sequential "
            'model in keras.layers.Activation("sigmoid").',
            stacklevel=2,
        )
    return None


def logits_of(model: keras.Model) -> keras.Model:
    """A new model on the weights of any Keras classifier, which gives its logits, (batch, classes).

    Example:
        logits_of(model).compile(Momentum(0.01), SoftmaxCrossEntropy())
    """
    activation = activation_of(model)
    spec = InputSpec.of(model)
    images = keras.Input((*spec.size, spec.channels))
    if activation is None:
        # Compiling `model` itself would replace the user's optimiser and loss.
        return keras.Model(images, model(images))
    if output_activation(model):
        last = last_step(model, nested=False)
        if isinstance(last, keras.layers.Dense):
            return keras.Model(model.inputs[0], DenseLogits(last)(last.input))
        if has_own_head(model) or is_activation_step(last):
            return logits_model(model)
    return keras.Model(images, LogProbabilities(activation == "sigmoid")(model(images)))


def is_activation_step(step: Any) -> bool:
    """Whether a layer or a `keras.ops` call is a softmax or a sigmoid, and nothing more."""
    if isinstance(step, keras.layers.Activation):
        return step.activation in (keras.activations.softmax, keras.activations.sigmoid)
    is_op = not isinstance(step, keras.layers.Layer) and type(step).__name__ in ("Softmax", "Sigmoid")
    return is_op or isinstance(step, keras.layers.Softmax)


def is_single_label(model: keras.Model) -> bool:
    """Whether the model is known to choose one class; a user's head that gives logits may do either."""
    return not is_multi_label(model) and (has_own_head(model) or activation_of(model) == "softmax")


def check_classes(model: keras.Model, data: Dataset, role: str = "model") -> None:
    """Refuse data whose labels would mean something else to the model."""
    fix = f"Build the {role} with classes=train.class_names, or use keras_vit.with_head"
    if has_own_head(model):
        count, names = metadata_of(model).config.classes, metadata_of(model).class_names
    elif is_headless(model):
        raise ValueError(f"The {role} has no classification head. {fix}.")
    else:
        count, names = _trial_output(model).shape[-1], None
    if count != len(data.class_names):
        raise ValueError(
            f"The {role} has {count} classes and the data {len(data.class_names)}: "
            f"{preview(data.class_names)}. {fix}."
        )
    if names and not same_classes(names, data.class_names):
        index = next(i for i, name in enumerate(names) if name != data.class_names[i])
        raise ValueError(
            f"Class {index} is {names[index]!r} to the {role} but {data.class_names[index]!r} in the data. "
            f"{fix}; or read the data with class_names=keras_vit.metadata_of({role}).class_names."
        )
    if data.multi_label and is_single_label(model):
        raise ValueError(
            f"The data is multi-label, but the {role} gives one class an image. "
            'Build it with classifier_activation="sigmoid".'
        )


def check_teacher(student: keras.Model, teacher: keras.Model, multi_label: bool) -> None:
    """Refuse a teacher whose outputs would mean something else to the student, whatever the data says."""
    ours, theirs = (metadata_of(m).class_names if has_own_head(m) else None for m in (student, teacher))
    if ours and theirs and not same_classes(ours, theirs):
        raise ValueError(
            f"The model's classes are {preview(ours)} and the teacher's {preview(theirs)}. "
            "Build the model with classes=keras_vit.metadata_of(teacher).class_names."
        )
    if multi_label and is_single_label(teacher):
        raise ValueError(
            "The model is multi-label, but the teacher gives one class an image, and its logits mean nothing "
            "to a sigmoid. Use a multi-label teacher, or give the model a softmax head."
        )


def same_classes(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two lists name the same classes in one order. Bare indices match any names."""
    indices, spellings = tuple(map(str, range(len(first)))), {tuple(first), tuple(second)}
    if len(first) != len(second):
        return False
    # ImageNet's folders are named by WordNet id, and its models by words.
    return len(spellings) == 1 or indices in spellings or spellings == {imagenet_wnids(), imagenet_names()}


def _trial_output(model: keras.Model) -> Any:
    spec = InputSpec.of(model)
    images = np.random.default_rng(0).uniform(0, 255, (2, *spec.size, spec.channels)).astype("float32")
    scores = model(ops.convert_to_tensor(images), training=False)
    if not ops.is_tensor(scores) or len(scores.shape) != 2:
        shapes = keras.tree.map_structure(lambda output: tuple(output.shape), scores)
        raise ValueError(
            f"A classifier has one output of (batch, classes), but {model.name!r} gives {shapes} for two "
            "images; add pooling and a Dense layer, or use keras_vit.with_head."
        )
    return scores
