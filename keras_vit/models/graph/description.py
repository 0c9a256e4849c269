"""`describe`: the input that a model takes and the kind of output that it gives."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import keras
import numpy as np

from keras_vit import layers
from keras_vit._utils.options import advice, option
from keras_vit._utils.tensors import to_numpy
from keras_vit.models.graph.input_spec import InputSpec
from keras_vit.models.graph.lookup import (
    declared_output,
    find_metadata,
    head_metadata,
    last_model,
    name_holder,
    output_activation,
)

OutputKind = Literal["features", "logits", "softmax", "sigmoid", "values", "scores", "maps"]

_TRIED: weakref.WeakKeyDictionary[keras.Model, tuple[int, OutputKind, int | None]] = (
    weakref.WeakKeyDictionary()
)
_TRYING = threading.Lock()  # A model's first call builds it.


@dataclass(frozen=True)
class ModelDescription:
    """The input and output of a Keras model or an exported file, as `describe` finds them.

    Attributes:
        name: The model's name.
        input: The `InputSpec` of the images that it takes.
        output: `"softmax"`, `"sigmoid"`, `"logits"`, `"values"` (of a regression head), `"scores"` (from 0 to
            1, by a last step that cannot be seen), `"maps"` (one output of `(batch, rows, columns, n)` from a
            head, as in segmentation) or `"features"`, which is anything else.
        classes: How many classes or values there are; 0 for features and maps.
        class_names: The names in a keras_vit head, or those that training gave to a head of your own.
        multi_label: Whether each class is scored on its own; `None` if the model does not say.

    Example:

    ```python
    description = kv.models.describe(kv.ViTB16())
    description.input.size, description.classes  # (224, 224), 1000
    ```
    """

    name: str
    input: InputSpec
    output: OutputKind
    classes: int = 0
    class_names: tuple[str, ...] | None = None
    multi_label: bool | None = None
    _head_kernels: tuple[Any, ...] = field(default=(), compare=False, repr=False)

    def check_trained(self, role: str = "model") -> None:
        """Raise a `ValueError` if the head is still all zeros. `role` is the message's word for the model."""
        if self._head_kernels and not any(to_numpy(kernel).any() for kernel in self._head_kernels):
            raise ValueError(
                f"The head of the {role} {self.name!r} was never trained: its weights are all zero, so every "
                "image gets the same answer. Train it first, with "
                f"{advice('keras_vit.training.fine_tune(model, data)', 'keras-vit finetune')}."
            )

    def check_classifier(self, role: str = "model") -> None:
        """Raise a `ValueError` if the outputs are not classes. `role` is the message's word for the model."""
        if self.output == "features":
            raise ValueError(
                f"The {role} {self.name!r} has no head, so it gives features, not classes. A classification "
                f"head has one output, of shape (batch, classes). Use embed, take "
                f"{option('weights', 'imagenet')}, or add a head with "
                + advice("classes= or keras_vit.with_head and fine-tune it.", "keras-vit finetune.")
            )
        read = advice("keras_vit.predict(model, images)", "keras-vit predict")
        if self.output == "maps":
            raise ValueError(
                f"The {role} {self.name!r} gives a map for each image, not classes. Read them with {read}."
            )
        if self.output == "values":
            raise ValueError(
                f"The {role} {self.name!r} has a regression head, so it gives values, not classes. Read them "
                f"with {read}, read its labels with {option('regression', True)}, or give it classes with "
                f"{advice('keras_vit.with_head', 'keras-vit finetune')}."
            )


def describe(model: Any) -> ModelDescription:
    """Find out what input a model takes and what kind of output it gives.

    A model whose graph does not show what it gives is run once, on two images of noise.

    Args:
        model: A keras_vit model, any Keras model of images, or the result of `load_exported`.

    Returns:
        A `ModelDescription`.

    Example:

    ```python
    kv.models.describe(kv.ViTB16()).output  # "softmax"
    ```
    """
    if isinstance(known := getattr(model, "model_description", model), ModelDescription):
        return known
    spec, head = InputSpec.of(model), head_metadata(model)
    output: Any = "values" if head and head.config.regression else declared_output(model)
    shape: Any = model.output_shape if model.built and hasattr(model, "output_shape") else None
    width = head.config.classes if head else _width(shape)
    if output != "features" and (shape is None or (width and not output)):
        with _TRYING:
            if _TRIED.get(model, (-1,))[0] != len(model.layers):  # A Sequential can grow.
                found, width = try_out(lambda x: model(keras.ops.convert_to_tensor(x), training=False), spec)
                if found != "logits":  # A subclass of a head, whose activation then ran.
                    output = output or output_activation(model)
                _TRIED[model] = len(model.layers), output or _traced(model, spec) or found, width
            _, output, width = _TRIED[model]
    if output == "features" or not width:
        is_map = output != "features" and isinstance(shape, tuple) and len(shape) == 4
        # Another library's backbone gives a map too, but a smaller one than the image.
        has_head = is_map and (output or find_metadata(model) or shape[1:3] == spec.size)
        return ModelDescription(model.name, spec, "maps" if has_head else "features")
    multi_label = {"softmax": False, "sigmoid": True}.get(output)
    if head:
        multi_label = bool(multi_label or head.config.multi_label)
    holder = head or name_holder(model)
    names = getattr(getattr(holder, "kernel_initializer", holder), "class_names", None)
    names = names if names and len(names) == width else None
    return ModelDescription(model.name, spec, output, width, names, multi_label, _head_kernels(model))


def _head_kernels(model: keras.Model) -> tuple[Any, ...]:
    """Those of our heads, or of a last dense layer, if no other weights follow."""
    weighted = [layer for layer in last_model(model).layers if layer.weights]
    if weighted and isinstance(weighted[-1], layers.ClassifierHead):
        weighted = [layer for layer in weighted if isinstance(layer, layers.ClassifierHead)]
    else:
        weighted = [layer for layer in weighted[-1:] if isinstance(layer, keras.layers.Dense)]
    return tuple(each for layer in weighted for each in layer.weights if len(each.shape) == 2)


def try_out(run: Callable[[np.ndarray], Any], spec: InputSpec) -> tuple[OutputKind, int | None]:
    """The kind and the width of an output, as far as its values show them."""
    images = np.random.default_rng(0).uniform(0, 255, (2, *spec.size, spec.channels)).astype("float32")
    outputs = run(images)
    if not (width := _width(tuple(getattr(outputs, "shape", ())))):
        return "features", None
    values = to_numpy(outputs, "float32")
    if not (values.any() and values.min() >= 0 and values.max() <= 1):
        return "logits", width
    # Sigmoids have no sum to be known by, and logits may lie in this range too.
    # Two untrained sigmoids sum to 1 as well.
    sums_to_one = np.allclose(values.sum(axis=1), 1, atol=0.01)
    return "softmax" if width > 1 and sums_to_one and abs(values - 0.5).max() > 0.02 else "scores", width


def _width(shape: Any) -> int | None:
    return shape[1] if isinstance(shape, tuple) and len(shape) == 2 and isinstance(shape[1], int) else None


def _traced(model: keras.Model, spec: InputSpec) -> Any:
    """What a subclassed model's `call` ends in, if it is made of Keras layers and operations."""
    if isinstance(model, keras.Function | keras.Sequential):
        return None
    images = keras.Input((*spec.size, spec.channels))
    try:
        return declared_output(keras.Model(images, model.call(images)))
    except Exception:  # A backend's own functions refuse symbolic tensors, each in its way.
        return None
