"""The constructors for models of any size, and how their arguments become a config and build options."""

from __future__ import annotations

import collections
import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

import keras

from keras_vit._utils.checks import whole_number
from keras_vit._utils.options import advice, option
from keras_vit.config import Config, EfficientNetConfig, Preprocessing, ResNetConfig, ViTConfig, as_vit
from keras_vit.config.metadata import Metadata, Options
from keras_vit.config.preprocessing import Resize
from keras_vit.models.adapt import adapt, with_class_order, with_new_head
from keras_vit.models.build import assemble, build
from keras_vit.models.substitutes import LayerClass, with_slots
from keras_vit.models.weights import Checkpoint

Classes = int | Sequence[str] | None


class ModelArguments(TypedDict, total=False):
    """What every constructor takes besides `weights`; see `keras_vit.ViTB16`."""

    include_top: bool
    input_tensor: Any
    input_shape: Sequence[int | None] | None
    pooling: str | None
    classes: Classes
    classifier_activation: Any
    include_preprocessing: bool
    dropout_rate: float | None
    drop_path_rate: float | None
    dtype: Any
    name: str | None
    resize: Resize | None
    pixel_max: float | None
    block: LayerClass | None
    attention: LayerClass | None


def VisionTransformer(
    config: ViTConfig,
    *,
    stem: keras.Model | None = None,
    preprocessing: Preprocessing | None = None,
    class_names: Sequence[str] | None = None,
    **arguments: Unpack[ModelArguments],
) -> keras.Model:
    """Build a randomly initialised ViT or hybrid of any size.

    Args:
        config: The architecture.
        stem: Any Keras model from rescaled images to a `(batch, rows, columns, channels)` map, which makes
            this a hybrid. It keeps its weights, and `config.patch_size` counts cells of its output.
        preprocessing: How photos are resized and rescaled. By default they are squashed and mapped to -1..1.
        class_names: One name for each of `config.classes`.
        **arguments: Any argument of `kv.ViTB16` except `weights`.

    Returns:
        A Keras model from 0..255 images, `(batch, height, width, channels)`, to `(batch, classes)`.

    Example:

    ```python
    config = kv.ViTConfig(image_size=32, patch_size=4, width=64, depth=4, heads=4, mlp_width=256, classes=10)
    model = kv.VisionTransformer(config)
    ```
    """
    return construct(_untrained(config, ViTConfig, preprocessing, class_names), stem, **arguments)


def BiT(
    config: ResNetConfig,
    *,
    preprocessing: Preprocessing | None = None,
    class_names: Sequence[str] | None = None,
    **arguments: Unpack[ModelArguments],
) -> keras.Model:
    """Build a randomly initialised BiT ResNet of any size.

    Args:
        config: The architecture.
        preprocessing: How photos are resized and rescaled. By default they are squashed and mapped to -1..1.
        class_names: One name for each of `config.classes`.
        **arguments: Any argument of `kv.ViTB16` except `weights`.

    Returns:
        A Keras model from 0..255 images, `(batch, height, width, channels)`, to `(batch, classes)`.

    Example:

    ```python
    model = kv.BiT(kv.ResNetConfig(units=(2, 2, 2, 2), classes=10))
    ```
    """
    return construct(_untrained(config, ResNetConfig, preprocessing, class_names), **arguments)


def EfficientNet(
    config: EfficientNetConfig,
    *,
    preprocessing: Preprocessing | None = None,
    class_names: Sequence[str] | None = None,
    **arguments: Unpack[ModelArguments],
) -> keras.Model:
    """Build a randomly initialised EfficientNet of any size.

    Args:
        config: The architecture.
        preprocessing: How photos are resized and rescaled. By default they are squashed and mapped to -1..1.
        class_names: One name for each of `config.classes`.
        **arguments: Any argument of `kv.ViTB16` except `weights`.

    Returns:
        A Keras model from 0..255 images, `(batch, height, width, channels)`, to `(batch, classes)`.

    Example:

    ```python
    model = kv.EfficientNet(kv.EfficientNetConfig(width_factor=0.5, image_size=64, classes=10))
    ```
    """
    return construct(_untrained(config, EfficientNetConfig, preprocessing, class_names), **arguments)


def construct(
    start: Checkpoint,
    stem: keras.Model | None = None,
    *,
    include_top: bool = True,
    input_tensor: Any = None,
    input_shape: Sequence[int | None] | None = None,
    pooling: str | None = None,
    classes: Classes = None,
    classifier_activation: Any = "auto",
    include_preprocessing: bool = True,
    dropout_rate: float | None = None,
    drop_path_rate: float | None = None,
    dtype: Any = None,
    name: str | None = None,
    resize: Resize | None = None,
    pixel_max: float | None = None,
    block: LayerClass | None = None,
    attention: LayerClass | None = None,
) -> keras.Model:
    """The model that the arguments make of `start`; randomly initialised if that has no arrays."""
    pretrained = len(start.arrays) > 0
    rule = {"resize": resize, "pixel_max": pixel_max}
    start = with_rule(start, **{key: value for key, value in rule.items() if value is not None})
    changes, dynamic_size = _input_changes(input_shape, input_tensor)
    rates = {"dropout_rate": dropout_rate, "drop_path_rate": drop_path_rate}
    changes |= {key: rate for key, rate in rates.items() if rate is not None}
    options = Options(
        include_top=bool(include_top),
        pooling=None if include_top else pooling,
        classifier_activation=activation_name(classifier_activation),
        include_preprocessing=bool(include_preprocessing),
        dynamic_size=dynamic_size,
        stem_name=None if stem is None else stem.name,
    )
    config = start.config if stem is None else with_stem(start.config, stem, **changes)
    config = dataclasses.replace(config, **changes)

    names, new_head = None, False
    if include_top:
        if pretrained and (kept := _keeping_head(start, classes, pooling, options.classifier_activation)):
            start, classes = kept, None
        config, names, new_head = choose_head(config, classes, options.classifier_activation, pretrained)
        config = with_classifier_pooling(config, pooling, pretrained, new_head)
        names = names if new_head else start.class_names
    else:
        config = config.backbone()

    where: dict[str, Any] = {"input_tensor": input_tensor, "stem": stem, "name": name}
    own = with_slots(start.own_layers, config, block, attention)
    if not pretrained:
        metadata = Metadata(config, start.preprocessing, names, options=options)
        return build(metadata, dtype, own_layers=own, **where)
    start = with_new_head(start, config) if new_head else adapt(start, config)
    start = dataclasses.replace(start, class_names=names, own_layers=own)
    return assemble(start, options, dtype, **where)


def _keeping_head(start: Checkpoint, classes: Classes, pooling: Any, activation: Any) -> Checkpoint | None:
    """`start` in the order of `classes`, if those are its own names and the kind of head stays."""
    config = start.config
    same_kind = pooling in (None, config.head_pooling) and not (
        config.regression and activation in ("softmax", "sigmoid")
    )
    names = _class_names(classes)
    return with_class_order(start, names) if names and same_kind else None


def _class_names(classes: Classes) -> tuple[str, ...] | None:
    return None if isinstance(classes, numbers.Number) else _names(classes, "classes")


def with_rule(checkpoint: Checkpoint, **changes: Any) -> Checkpoint:
    rule = dataclasses.replace(checkpoint.preprocessing, **changes)
    return dataclasses.replace(checkpoint, preprocessing=rule)


def choose_head(
    config: Config, classes: Classes, activation: str | None, pretrained: bool = True
) -> tuple[Config, tuple[str, ...] | None, bool]:
    """The config, the class names, and whether the head is new, for a `classes` argument."""
    names = _class_names(classes)
    count = len(names) if names else config.classes if classes is None else whole_number("classes", classes)
    new_head = names is not None or count != config.classes
    changes: dict[str, Any] = {"classes": count}
    if new_head and pretrained:
        # Fine-tuning replaces the whole pre-training head (section 3.2 of the paper).
        changes |= {"multi_label": False, "head_bias": 0.0, "regression": False}
        # A zero head would learn slowly from features of length 1.
        changes |= {"pre_logits": False, "normalize_features": False}
    if changes.get("regression", config.regression):
        if activation not in ("auto", None):
            raise ValueError(
                f"classifier_activation={activation!r} does not go with a regression head's values;"
                " leave it out, or pass a list of names as classes= for a new head."
            )
    elif activation in ("softmax", "sigmoid"):
        changes["multi_label"] = activation == "sigmoid"
    if count == 1 and not changes.get("regression", config.regression):
        if activation == "softmax":
            raise ValueError('A softmax over one class is always 1; use two classes, or "sigmoid".')
        changes["multi_label"] = True
    return config.changed(**changes), names, new_head


def activation_name(activation: Any) -> Any:
    """Accept Keras's other spellings: `keras.activations.softmax`, and `"linear"` for `None`."""
    name = getattr(activation, "__name__", activation)
    return None if name == "linear" else name


def with_stem(config: Config, stem: keras.Model, **changes: Any) -> ViTConfig:
    """`config`, after `changes`, with the shape that a user's stem gives."""
    if not isinstance(stem, keras.Model):
        raise TypeError(
            f"stem must be a Keras model, not {type(stem).__name__}; wrap a layer in keras.Sequential."
        )
    shape = (*changes.get("image_size", config.image_size), changes.get("channels", config.channels))
    output: Any = getattr(stem(keras.Input(shape)), "shape", ())
    if len(output) != 4 or None in output[1:]:
        raise ValueError(
            f"stem must give one (batch, rows, columns, channels) map, but for images of {shape} it gives "
            f"{output or 'several outputs'}; build it with include_top=False and no pooling."
        )
    return dataclasses.replace(as_vit(config), **changes, stem=None, stem_output=output[1:])


def _untrained(
    config: Any, kind: type[Config], preprocessing: Preprocessing | None, class_names: Any
) -> Checkpoint:
    if not isinstance(config, kind):
        raise TypeError(f"config must be a keras_vit.{kind.__name__}, not {type(config).__name__}.")
    return Checkpoint(config, {}, preprocessing or Preprocessing(), _names(class_names))


def _names(names: Any, argument: str = "class_names") -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, str | bytes | set | frozenset | Mapping) or not len(names):
        raise ValueError(
            f"{argument}={names!r} must be a list of names in class order, such as ['cat', 'dog']."
        )
    names = tuple(map(str, names))
    repeated = [name for name, count in collections.Counter(names).items() if count > 1]
    # ImageNet's checkpoints repeat a few names, such as "crane". A label for each image repeats more.
    if repeated and (len(names) < 1000 or len(set(names)) < 0.8 * len(names)):
        raise ValueError(
            f"{argument} has {repeated[0]!r} more than once; list each class once, in class order."
        )
    return names


def _input_changes(input_shape: Any, input_tensor: Any) -> tuple[dict[str, Any], bool]:
    """The config fields that the input's shape sets, and whether its size is left open."""
    if input_tensor is not None:
        if not keras.backend.is_keras_tensor(input_tensor):
            raise ValueError("input_tensor must come from keras.Input or a layer, not be an array.")
        if input_shape is not None and tuple(input_shape) != tuple(input_tensor.shape[1:]):
            raise ValueError(
                f"input_shape={input_shape} is not input_tensor's, {input_tensor.shape[1:]}; pass only one."
            )
        input_shape = input_tensor.shape[1:]
    if input_shape is None:
        return {}, False
    shape = tuple(input_shape) if isinstance(input_shape, Sequence) else ()
    if len(shape) != 3 or shape[2] is None or (shape[0] is None) != (shape[1] is None):
        raise ValueError(
            f"input_shape={input_shape!r} must be (height, width, channels), such as (384, 384, 3), "
            "or (None, None, 3) for any size."
        )
    if shape[0] is None:
        return {"channels": shape[2]}, True
    if shape[0] in (1, 3) and shape[2] > 4:
        raise ValueError(f"input_shape={shape} has its channels first; use {(*shape[1:], shape[0])}.")
    return {"image_size": shape[:2], "channels": shape[2]}, False


def with_classifier_pooling(config: Config, pooling: Any, pretrained: bool, new_head: bool) -> Config:
    """`config` with a head that pools as asked."""
    own = config.head_pooling
    if pooling in (None, own):
        return config
    pooled = config.with_pooling(pooling, pretrained) if pooling in ("avg", "max", "token") else config
    if pooled.head_pooling != pooling or (pretrained and not new_head):
        raise ValueError(
            f"{option('pooling', pooling)} does not go with this head, which pools by {own!r}; "
            + advice(
                "pass include_top=False for pooled features, or add a head with classes=", "train a new head"
            )
            + ' and pooling "avg", "max" or a ViT\'s "token".'
        )
    return pooled
