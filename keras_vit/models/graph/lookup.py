"""Finding our layers in a model, which may be a user's own with ours nested inside."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras

from keras_vit import layers
from keras_vit.layers.residual import ResidualBlock
from keras_vit.metadata import Metadata


def find_layers(model: keras.Model, kind: type | tuple[type, ...]) -> Iterator[Any]:
    """The layers of a class in `model` and in the models nested in it, in order."""
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"model must be a Keras model, such as keras_vit.ViTB16(), not {type(model).__name__}."
        )
    for layer in model.layers:
        if isinstance(layer, kind):
            yield layer
        elif isinstance(layer, keras.Model):
            yield from find_layers(layer, kind)


def metadata_of(model: keras.Model) -> Metadata:
    """The config, preprocessing, class names and provenance of a model, or of the first one nested in it.

    Example:
        metadata_of(model).class_names
    """
    for layer in find_layers(model, layers.Preprocessor):
        return layer.metadata
    raise ValueError(f"The model {model.name!r} was not built by keras_vit and holds no model that was.")


def policy_of(model: keras.Model) -> keras.DTypePolicy:
    """The dtype policy of a model's blocks or, if it has none of ours, of its last layer."""
    return (blocks_of(model) or model.layers)[-1].dtype_policy


def blocks_of(model: keras.Model) -> list[ResidualBlock]:
    """The residual blocks in order: a ResNet's units, a ViT's transformer blocks, or a hybrid's of both."""
    return list(find_layers(model, ResidualBlock))


def steps_of(model: keras.Model) -> list[Any]:
    """What a graph computes after its input, in order: layers, and the `keras.ops` that `layers` omits.

    Empty for a subclassed model, whose order cannot be known.
    """
    if isinstance(model, keras.Sequential):
        return list(model.layers)
    steps = model.operations if isinstance(model, keras.Function) else []
    return [step for step in steps if not isinstance(step, keras.layers.InputLayer)]


def last_step(model: keras.Model, nested: bool = True) -> Any:
    """The step that gives a model's one output, inside nested models too; `None` if there is no such step."""
    steps = steps_of(model)
    if not steps or (isinstance(model, keras.Function) and len(model.outputs) != 1):
        return None
    return last_step(steps[-1]) if nested and isinstance(steps[-1], keras.Model) else steps[-1]


def expects_standardized_input(model: keras.Model) -> bool:
    """Whether nothing in the model rescales pixels: not our first layer, and no step of the user's."""
    if metadata_of(model).options.include_preprocessing:
        return False
    if list(find_layers(model, (keras.layers.Rescaling, keras.layers.Normalization))):
        return False
    # Arithmetic on the input is how `preprocess_input` functions look in a graph.
    first = next(iter(steps_of(model)), model)
    return isinstance(first, keras.layers.Layer) and not isinstance(first, keras.layers.Lambda)


def has_own_head(model: keras.Model) -> bool:
    """Whether the model's output is that of a keras_vit head, so that the metadata describes it."""
    return isinstance(last_step(model), layers.Predictions)


def is_headless(model: keras.Model) -> bool:
    """Whether the model ends in a keras_vit backbone's features, with no head of ours or of a user's."""
    last = last_step(model)
    ends = (layers.PreLogits, layers.TokenPooling, layers.AttentionPooling, layers.PatchGrid)
    names = ("encoder_norm", "final_relu", "pooling")
    return isinstance(last, ends) or (
        last is not None and last.name in names and bool(list(find_layers(model, layers.Preprocessor)))
    )


def output_activation(model: keras.Model) -> str | None:
    """`"softmax"` or `"sigmoid"` if that is the last thing any Keras model computes, or else `None`."""
    last = last_step(model)
    name = getattr(getattr(last, "activation", None), "__name__", type(last).__name__.lower())
    return name if name in ("softmax", "sigmoid") else None


def gives_logits(model: keras.Model) -> bool:
    """Whether the model ends in a head or a `Dense` layer with no activation after it."""
    last = last_step(model)
    linear = getattr(last, "activation", None) is keras.activations.linear
    return isinstance(last, layers.ClassifierHead) or (
        linear and isinstance(last, keras.layers.Dense | layers.Predictions)
    )


def is_multi_label(model: keras.Model) -> bool:
    """Whether the model is known to score each class on its own."""
    return output_activation(model) == "sigmoid" or (
        has_own_head(model) and metadata_of(model).config.multi_label
    )


def named_weights(model: keras.Model) -> dict[str, keras.Variable]:
    """A flat model's weights by path, such as `"block_0/attention/query/kernel"`, without a user's stem."""
    named = {}
    for layer in model.layers:
        for variable in () if isinstance(layer, keras.Model) else layer.weights:
            # A layer built inside another model's scope has that model's name in front.
            path = variable.path.split("/")
            named["/".join(path[path.index(layer.name) :])] = variable
    return named
