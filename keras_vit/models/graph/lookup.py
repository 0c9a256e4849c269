"""Finding our layers in a model, which may be a user's own with ours nested inside."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import Any

import keras

from keras_vit import layers
from keras_vit.config.classifier import JOINED
from keras_vit.config.metadata import Metadata
from keras_vit.layers.base import overrides
from keras_vit.layers.residual import ResidualBlock
from keras_vit.models.graph.calls import steps_of

_FEATURES = (
    *(ResidualBlock, layers.ResNetRoot, layers.ConvNorm, layers.PatchGrid),
    *(layers.TokenPooling, layers.AttentionPooling, layers.Projection, layers.PreLogits),
)
# After these, features are still features.
_NO_HEAD = (
    *(keras.layers.LayerNormalization, keras.layers.GroupNormalization, keras.layers.UnitNormalization),
    *(keras.layers.GlobalAveragePooling1D, keras.layers.GlobalAveragePooling2D),
    *(keras.layers.GlobalMaxPooling1D, keras.layers.GlobalMaxPooling2D),
    *(keras.layers.ReLU, keras.layers.Dropout, keras.layers.Flatten),
)


def find_layers(model: keras.Model, kind: type | tuple[type, ...] = keras.Layer) -> Iterator[Any]:
    """The layers of a class in `model` and in the models nested in it, in order."""
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"model must be a Keras model, such as keras_vit.ViTB16(), not {type(model).__name__}."
        )
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from find_layers(layer, kind)
        elif isinstance(layer, kind):
            yield layer


def has_layer(model: keras.Model, kind: type | tuple[type, ...]) -> bool:
    return next(find_layers(model, kind), None) is not None


def own_preprocessor(model: keras.Model) -> Any:
    """The `Preprocessor` among the model's own layers, not those of a nested model; or `None`."""
    return next((layer for layer in model.layers if isinstance(layer, layers.Preprocessor)), None)


def find_metadata(model: keras.Model) -> Metadata | None:
    """`metadata_of`, or `None` for a model that holds none of ours."""
    return next((layer.metadata for layer in find_layers(model, layers.Preprocessor)), None)


def metadata_of(model: keras.Model) -> Metadata:
    """Read what a model knows about itself. It survives saving, loading and nesting in another model.

    Args:
        model: A keras_vit model, or a Keras model that contains one. Of several, the first is read.

    Returns:
        A record with the `config`, the `preprocessing`, the `class_names`, the `provenance` of the weights,
        and the `options` that the model was built with.

    Example:

    ```python
    kv.metadata_of(kv.ViTB16()).config.image_size  # (224, 224)
    ```
    """
    if metadata := find_metadata(model):
        return metadata
    raise ValueError(
        f"The model {model.name!r} was not built by keras_vit and holds no model that was; pass one such as "
        "keras_vit.ViTB16()."
    )


def policy_of(model: keras.Model) -> keras.DTypePolicy:
    """The dtype policy of a model's blocks or, if it has none of ours, of its last layer."""
    body = blocks_of(model) or list(find_layers(model, layers.PatchEmbedding))
    return (body or model.layers)[-1].dtype_policy


def blocks_of(model: keras.Model) -> list[ResidualBlock]:
    """List a model's residual blocks.

    Args:
        model: A keras_vit model, or a Keras model that contains one.

    Returns:
        The layers in order: a ViT's transformer blocks, a ResNet's units or an EfficientNet's blocks. A
        hybrid has its ResNet's units and then its transformer blocks, and a `joined` backbone's come last.

    Example:

    ```python
    for block in kv.models.blocks_of(kv.ViTB16())[:6]:
        block.trainable = False
    ```
    """
    return sorted(find_layers(model, ResidualBlock), key=lambda block: is_joined(block, model))


def is_joined(layer: Any, model: keras.Model) -> bool:
    """Whether it belongs to a joined model's second backbone. In other models such a name is a user's own."""
    firsts = find_layers(model, layers.Preprocessor)
    return layer.name.startswith(JOINED) and any(each.metadata.config.joined for each in firsts)


def main_blocks(model: keras.Model) -> list[ResidualBlock]:
    """The blocks by which depth is counted: a hybrid's ResNet is part of its embedding."""
    blocks = blocks_of(model)
    return [each for each in blocks if isinstance(each, layers.TransformerBlock)] or blocks


def last_step(model: keras.Model, nested: bool = True) -> Any:
    """The step that gives a model's one output, inside nested models too; `None` if there is no such step."""
    steps = steps_of(model)
    if not steps or (isinstance(model, keras.Function) and len(model.outputs) != 1):
        return None
    return last_step(steps[-1]) if nested and isinstance(steps[-1], keras.Model) else steps[-1]


def last_model(model: keras.Model) -> keras.Model:
    """The innermost model that `model` ends in, or itself."""
    last = last_step(model, nested=False)
    return last_model(last) if isinstance(last, keras.Model) else model


def _steps_backwards(model: keras.Model) -> Iterator[Any]:
    if last_step(model, nested=False) is None:
        yield model
        return
    for step in reversed(steps_of(model)):
        yield from _steps_backwards(step) if isinstance(step, keras.Model) else [step]


def expects_standardized_input(model: keras.Model) -> bool:
    """Whether nothing in the model rescales pixels: not our first layer, and no step of the user's."""
    if metadata_of(model).options.include_preprocessing:
        return False
    if has_layer(model, (keras.layers.Rescaling, keras.layers.Normalization)):
        return False
    # Arithmetic on the input is how `preprocess_input` functions look in a graph.
    first = next(iter(steps_of(model)), model)
    return isinstance(first, keras.layers.Layer) and not isinstance(first, keras.layers.Lambda)


def head_metadata(model: keras.Model) -> Metadata | None:
    """The metadata of the keras_vit classifier whose head gives the model's output, if one does."""
    last = last_step(model)
    if isinstance(last, layers.Predictions) or (isinstance(last, layers.ClassifierHead) and last.activation):
        first = own_preprocessor(last_model(model))
        return first.metadata if first and first.metadata.config.classes == last.output.shape[-1] else None
    return None


def has_own_head(model: keras.Model) -> bool:
    """Whether the model ends in a keras_vit head, so that `metadata_of` describes its output."""
    return head_metadata(model) is not None


def is_headless(model: keras.Model) -> bool:
    """Whether the model ends in a keras_vit backbone's features, with no head of ours or of a user's."""
    steps = (step for step in _steps_backwards(model) if not isinstance(step, _NO_HEAD))
    return isinstance(next(steps, None), _FEATURES)


def name_holder(model: keras.Model) -> Any:
    """The last head or layer with a kernel, where a user's classifier keeps its class names; or `None`."""
    for layer in reversed(model.layers):
        layer = name_holder(layer) if isinstance(layer, keras.Model) else layer
        if isinstance(layer, layers.ClassifierHead) or hasattr(layer, "kernel_initializer"):
            return layer
    return None


def output_activation(model: keras.Model) -> str | None:
    """`"softmax"` or `"sigmoid"` if that is the last step of the graph, or else `None`."""
    return name if (name := activation_name(last_step(model))) in ("softmax", "sigmoid") else None


def activation_name(step: Any) -> str:
    """The name of a layer's activation or, if it has none, of the step's own class, such as `"softmax"`."""
    if isinstance(activation := getattr(step, "activation", None), str):
        return activation
    return getattr(activation, "__name__", type(step).__name__.lower())


def is_activation_step(step: Any) -> bool:
    """Whether a layer or a `keras.ops` call is a softmax or a sigmoid, and nothing more."""
    bare = isinstance(step, keras.layers.Activation) or not hasattr(step, "activation")
    return bare and activation_name(step) in ("softmax", "sigmoid")


def declared_output(model: keras.Model) -> str | None:
    """`"features"`, `"logits"`, `"softmax"` or `"sigmoid"`, if the graph shows which. See `describe`."""
    last = last_step(model)
    if isinstance(last, keras.layers.Dense | layers.Predictions | layers.ClassifierHead):
        if overrides(last):  # Its `call` may end in anything.
            return None
        if last.activation is None or activation_name(last) == "linear":
            return "logits"
    return output_activation(model) or ("features" if is_headless(model) else None)


def named_weights(model: keras.Model) -> dict[str, keras.Variable]:
    """A model's variables by path, without those of nested models, such as a user's stem."""
    named = {}
    for layer in (each for each in model.layers if not isinstance(each, keras.Model)):
        numbers: dict[str, list[str]] = collections.defaultdict(list)
        for variable in layer.weights:
            # A layer built inside another model's scope has that model's name in front.
            path, name = variable.path.split("/"), layer.name
            for part in path[path.index(name) + 1 :] if name in path else path:
                # Keras numbers unnamed layers and weights across the process, so a copy's would differ.
                stem = name + "/" + re.sub(r"_\d+$", "", part)
                numbers[stem] += [part] * (part not in numbers[stem])
                name = f"{stem}_{count}" if (count := numbers[stem].index(part)) else stem
            while name in named:
                name += "_"
            named[name] = variable
    return named
