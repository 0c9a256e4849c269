"""Model to model. Each function returns a new model with its own weights and leaves its argument alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_vit import layers
from keras_vit.checks import height_and_width, whole_number
from keras_vit.config import Config, ViTConfig
from keras_vit.fields import names_with_role
from keras_vit.layers.base import Composite
from keras_vit.metadata import Options
from keras_vit.models.adapt import adapt, backbone_config
from keras_vit.models.build import assemble
from keras_vit.models.constructors import (
    Classes,
    activation_name,
    choose_head,
    with_classifier_pooling,
    with_pixel_max,
    with_stem,
)
from keras_vit.models.graph.lookup import (
    blocks_of,
    find_layers,
    is_as_built,
    metadata_of,
    policy_of,
)
from keras_vit.models.shapes import weight_shapes
from keras_vit.models.taps import tapped_config
from keras_vit.models.weights import Checkpoint, merge_adapters, weights_as_they_are


def with_resolution(model: keras.Model, size: int | tuple[int, int] | None) -> keras.Model:
    """The model for images of another `(height, width)`, or of any size with `None`; positions are resized.

    Example:
        with_resolution(model, (384, 384))
    """
    checkpoint, options = _take_apart(model)
    any_size = size is None or size == (None, None)
    changes = {} if any_size else {"image_size": height_and_width("size", size)}
    checkpoint = adapt(checkpoint, _changed(model, **changes))
    return _rebuild(model, checkpoint, dataclasses.replace(options, dynamic_size=any_size))


def with_head(model: keras.Model, classes: Classes, classifier_activation: Any = "auto") -> keras.Model:
    """The model with a new, zero head for a count or a list of names, and without `pre_logits`.

    `classifier_activation="sigmoid"` makes the head multi-label, and `None` gives logits. A backbone
    that pools keeps its pooling.

    Example:
        with_head(model, ["cat", "dog"])
    """
    if classes is None:
        raise ValueError("classes must be a count or a list of names.")
    checkpoint, options = _take_apart(model)
    activation = activation_name(classifier_activation)
    config, names, _ = choose_head(dataclasses.replace(checkpoint.config, classes=0), classes, activation)
    pooling = None if options.pooling == "tokens" else options.pooling
    config = with_classifier_pooling(config, pooling, pretrained=True, new_head=True)
    checkpoint = dataclasses.replace(adapt(checkpoint, config, new_head=True), class_names=names)
    options = dataclasses.replace(
        options, include_top=True, pooling=None, feature_blocks=(), classifier_activation=activation
    )
    new = _rebuild(model, checkpoint, options)
    for head in find_layers(new, layers.ClassifierHead):
        head.trainable = head.dense.trainable = True
    return new


def with_features(model: keras.Model, blocks: Sequence[int | str]) -> keras.Model:
    """A backbone that gives a list of `(batch, rows, columns, width)` maps, one for each of `blocks`.

    A number counts transformer blocks, or a ResNet's units, from 0 or from the end. A name such as
    `"stage_1_unit_3"` also reaches a hybrid's stem. The maps are taken before the final norm.
    For one block the output is its map, not a list.

    Example:
        with_features(model, [2, 5, 8, 11])  # four (batch, 14, 14, 768) maps of B/16
    """
    checkpoint, options = _take_apart(model)
    names = [block.name for block in blocks_of(model)]
    counted = [block.name for block in find_layers(model, layers.TransformerBlock)] or names
    if isinstance(blocks, int | str) or not len(blocks):
        raise ValueError(f"blocks={blocks!r} must be a list of block numbers or names, such as [-1].")
    for block in blocks:
        if block not in (*names, *range(-len(counted), len(counted))):
            raise ValueError(
                f"This model has no block {block!r}; use 0 to {len(counted) - 1}, "
                f"or a name from {names[0]!r} to {names[-1]!r}."
            )
    chosen = tuple(block if isinstance(block, str) else counted[block] for block in blocks)
    options = dataclasses.replace(options, include_top=False, pooling=None, feature_blocks=chosen)
    return _rebuild(model, adapt(checkpoint, backbone_config(checkpoint.config)), options)


def with_taps(model: keras.Model, taps: Sequence[str]) -> keras.Model:
    """The classifier with a zero head that reads `taps` (see the config), and no blocks behind the last."""
    checkpoint, options = _take_apart(model)
    config = tapped_config(checkpoint.config, taps)
    merging = options.token_merging[: getattr(config, "depth", 0)]
    new = dataclasses.replace(adapt(checkpoint, config, new_head=True), class_names=checkpoint.class_names)
    return _rebuild(model, new, dataclasses.replace(options, token_merging=merging))


def with_lora(model: keras.Model, rank: int = 8, alpha: float | None = None) -> keras.Model:
    """The model frozen, but for its head and new low-rank adapters scaled by `alpha / rank` (default 1).

    The adapters sit on each query and value projection, on each convolution of a BiT unit's branch, or on
    the 1x1 convolutions of an EfficientNet's blocks. They start at zero, so the outputs are unchanged.
    `merge_lora` folds them back in.

    Example:
        with_lora(keras_vit.ViTB16(weights="i21k", classes=10), rank=8)
    """
    checkpoint, options = _take_apart(model)
    if options.lora_rank:
        raise ValueError("The model has LoRA adapters already; call merge_lora on it first.")
    if alpha is not None and not alpha > 0:
        raise ValueError(f"alpha={alpha!r} must be above 0.")
    options = dataclasses.replace(options, lora_rank=whole_number("rank", rank), lora_alpha=alpha)
    return _rebuild(model, checkpoint, options, keep_frozen=False)


def merge_lora(model: keras.Model) -> keras.Model:
    """An ordinary, wholly trainable model with the same outputs as one made by `with_lora`."""
    checkpoint, options = _take_apart(model)
    if not options.lora_rank:
        raise ValueError("The model has no LoRA adapters to merge; with_lora adds them.")
    checkpoint = dataclasses.replace(checkpoint, arrays=merge_adapters(checkpoint.arrays, options.lora_scale))
    options = dataclasses.replace(options, lora_rank=0, lora_alpha=None)
    return _rebuild(model, checkpoint, options, keep_frozen=False)


def with_token_merging(
    model: keras.Model,
    r: int | Sequence[int],
    *,
    decreasing: bool = False,
    proportional_attention: bool = True,
) -> keras.Model:
    """A faster and slightly less accurate ViT, whose blocks each merge `r` tokens into their nearest (ToMe).

    It has the same weights and needs no training. `r=0` gives the exact model back.

    Args:
        r: A count, or one for each of the first blocks. A block merges at most half of its patches.
        decreasing: Go from `2 * r` in the first block to 0 in the last, which is faster and less accurate.
        proportional_attention: Weigh each token by its size; the authors turn this off for training.

    Example:
        with_token_merging(keras_vit.ViTB16(), 13)  # 197 tokens become 54 by the last block
    """
    checkpoint, options = _take_apart(model)
    if not isinstance(checkpoint.config, ViTConfig):
        raise ValueError("A ResNet or EfficientNet has no tokens to merge; pass a ViT or a hybrid.")
    depth = checkpoint.config.depth
    if not isinstance(r, Sequence | np.ndarray):
        r = whole_number("r", r, minimum=0)
        counts = [2 * r * (depth - 1 - i) // max(depth - 1, 1) if decreasing else r for i in range(depth)]
    elif len(r) > depth or decreasing:
        raise ValueError(
            f"r={r!r} must list at most the model's {depth} blocks, and then without decreasing=True."
        )
    else:
        counts = [*r, *[0] * (depth - len(r))]
    options = dataclasses.replace(
        options,
        token_merging=tuple(counts) if any(counts) else (),
        proportional_attention=bool(proportional_attention),
    )
    return _rebuild(model, checkpoint, options)


def with_config(model: keras.Model, *, dtype: Any = None, **changes: Any) -> keras.Model:
    """The model under another dtype policy, or with config changes that its weights can follow.

    Those are its input (`pixel_max` too), head, dropout rates and numerics. Adding or dropping `pre_logits`
    zeroes the head. A model that is still untrained may also change its `pooling` and `positions`.

    Example:
        with_config(model, drop_path_rate=0.1, dtype="mixed_bfloat16")
    """
    checkpoint, options = _take_apart(model)
    if "pixel_max" in changes:
        checkpoint = with_pixel_max(checkpoint, changes.pop("pixel_max"))
    old = checkpoint.config
    # Training moves every norm's scale off its initial 1.
    untrained = (checkpoint.arrays.get("encoder_norm/gamma", np.zeros(1)) == 1).all()
    allowed = names_with_role(old, "task", "training", "numerics") + ["pooling", "positions"] * bool(
        untrained
    )
    for name, value in changes.items():
        if name not in allowed and (not hasattr(old, name) or getattr(old, name) != value):
            raise ValueError(
                f"The weights cannot follow {name}={value!r}; they can follow {', '.join(allowed)}."
            )
    config = _changed(model, **changes)
    if config.multi_label != old.multi_label and options.classifier_activation is not None:
        options = dataclasses.replace(options, classifier_activation="auto")
    new_head = getattr(config, "pre_logits", None) != getattr(old, "pre_logits", None)
    new_weights = set(weight_shapes(config)) - set(weight_shapes(old))
    partly = any(name.startswith(("class_token/", "position_embedding/", "pooling/")) for name in new_weights)
    names = checkpoint.class_names if config.classes == old.classes else None
    new = dataclasses.replace(adapt(checkpoint, config, new_head, partly), class_names=names)
    return _rebuild(model, new, options, dtype, partly=partly)


def _take_apart(model: keras.Model) -> tuple[Checkpoint, Options]:
    checkpoint, options = weights_as_they_are(model), metadata_of(model).options
    if not is_as_built(model):
        raise ValueError(
            f"The model {model.name!r} was cut or has layers of its own at an end, and that would be lost; "
            "change the model as keras_vit built it, and add your own layers afterwards."
        )
    return checkpoint, options


def _changed(model: keras.Model, **changes: Any) -> Config:
    metadata = metadata_of(model)
    if metadata.options.stem_name and "image_size" in changes:
        changes["image_size"] = height_and_width("image_size", changes["image_size"])
        stem = _copy_stem(model, (*changes["image_size"], metadata.config.channels))
        return with_stem(metadata.config, stem, **changes)
    return dataclasses.replace(metadata.config, **changes)


def _copy_stem(model: keras.Model, shape: tuple[int | None, ...]) -> keras.Model:
    stem = model.get_layer(metadata_of(model).options.stem_name)
    is_graph = isinstance(stem, keras.Function | keras.Sequential)
    copy = keras.models.clone_model(stem, keras.Input(shape) if is_graph else None)
    copy(keras.Input(shape))
    copy.set_weights(stem.get_weights())
    return copy


def _rebuild(
    model: keras.Model,
    checkpoint: Checkpoint,
    options: Options,
    dtype: Any = None,
    keep_frozen: bool = True,
    partly: bool = False,
) -> keras.Model:
    config = checkpoint.config
    size = (None, None) if options.dynamic_size else config.image_size
    stem = _copy_stem(model, (*size, config.channels)) if options.stem_name else None
    if stem is not None and not keep_frozen:
        stem.trainable = True
    new = assemble(checkpoint, options, dtype or policy_of(model), partly=partly, stem=stem)
    if keep_frozen:
        was = _layers_by_path(model)
        for path, layer in _layers_by_path(new).items():
            if path in was and layer is not stem:
                layer.trainable = was[path].trainable
    return new


def _layers_by_path(model: keras.Model) -> dict[str, keras.layers.Layer]:
    found = {}
    for layer in model.layers:
        found[layer.name] = layer
        if isinstance(layer, Composite):
            found |= {f"{layer.name}/{path}": part for path, part in layer.parts()}
    return found
