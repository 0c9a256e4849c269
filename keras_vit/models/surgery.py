"""Changing a model's size, head or layers. Each function returns a new model with its own weights."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_vit import layers
from keras_vit._utils.checks import height_and_width, whole_number
from keras_vit._utils.options import option
from keras_vit.config import Config, as_vit
from keras_vit.config.classifier import OWN_FEATURES
from keras_vit.config.fields import names_with_role
from keras_vit.config.metadata import Options
from keras_vit.layers.base import Composite
from keras_vit.models.adapt import adapt, join, with_new_head
from keras_vit.models.build import assemble
from keras_vit.models.constructors import (
    Classes,
    activation_name,
    choose_head,
    with_classifier_pooling,
    with_rule,
    with_stem,
)
from keras_vit.models.graph.lookup import (
    find_layers,
    metadata_of,
    named_weights,
    policy_of,
)
from keras_vit.models.graph.stock import refuse_own_layers
from keras_vit.models.shapes import weight_shapes
from keras_vit.models.weights import Checkpoint, check_whole, merge_adapters, weights_as_they_are


def with_resolution(model: keras.Model, size: int | tuple[int, int] | None) -> keras.Model:
    """Copy a model for images of another size. Its position embeddings are resized to fit.

    Args:
        model: A keras_vit model. It is left unchanged.
        size: The new `(height, width)`, one number for both, or `None` to accept any size.

    Returns:
        A new model.

    Example:

    ```python
    model = kv.with_resolution(kv.ViTB16(), (384, 384))
    ```
    """
    checkpoint, options = _take_apart(model)
    any_size = size is None or size == (None, None)
    changes = {} if any_size else {"image_size": height_and_width("size", size)}
    checkpoint = adapt(checkpoint, _changed(model, **changes))
    return _rebuild(model, checkpoint, dataclasses.replace(options, dynamic_size=any_size))


def with_head(
    model: keras.Model, classes: Classes, classifier_activation: Any = "auto", *, regression: bool = False
) -> keras.Model:
    """Copy a model and give it a new head, whose weights are zero.

    Any `pre_logits` layer is removed with the old head. A backbone that pools keeps its pooling. The head
    sees the whole photo, squashed, unless `resize` was chosen for the model.

    Args:
        model: A keras_vit model. It is left unchanged.
        classes: The number of classes, or a list of their names.
        classifier_activation: `"auto"` is a softmax, or a sigmoid for one class. `"sigmoid"` makes the head
            multi-label, and `None` gives logits.
        regression: The head predicts numbers, one for each of `classes`, and has no activation.

    Returns:
        A new model whose output is `(batch, classes)`.

    Example:

    ```python
    model = kv.with_head(kv.ViTB16(), ["cat", "dog"])
    ```
    """
    if classes is None:
        raise ValueError("classes must be a count or a list of names, not None.")
    checkpoint, options = _take_apart(model)
    activation = activation_name(classifier_activation)
    if regression and activation not in ("auto", None):
        raise ValueError(
            f"classifier_activation={activation!r} does not go with {option('regression', True)}; leave it "
            "out."
        )
    config, names, _ = choose_head(dataclasses.replace(checkpoint.config, classes=0), classes, activation)
    config = config.changed(regression=True, multi_label=False) if regression else config
    pooling = None if options.pooling == "tokens" else options.pooling
    config = with_classifier_pooling(config, pooling, pretrained=True, new_head=True)
    checkpoint = dataclasses.replace(with_new_head(checkpoint, config), class_names=names)
    options = dataclasses.replace(
        options, include_top=True, pooling=None, feature_blocks=(), classifier_activation=activation
    )
    new = _rebuild(model, checkpoint, options)
    for head in find_layers(new, layers.ClassifierHead):
        head.trainable = True
    return new


def with_features(model: keras.Model, blocks: Sequence[int | str]) -> keras.Model:
    """Copy a model as a backbone that gives the feature maps of chosen blocks, before the final norm.

    Args:
        model: A keras_vit model. It is left unchanged.
        blocks: Numbers or names of blocks. A number counts transformer blocks, or a convolutional model's
            blocks, from 0; a negative one counts from the end. A name such as `"stage_1_unit_3"` also reaches
            a hybrid's ResNet.

    Returns:
        A new model that gives a list of `(batch, rows, columns, width)` maps, or for one block its map alone.

    Example:

    ```python
    backbone = kv.with_features(kv.ViTB16(), [2, 5, 8, 11])  # four (batch, 14, 14, 768) maps
    ```
    """
    checkpoint, options = _take_apart(model)
    names = [layer.name for layer in model.layers if re.fullmatch(r"(block|stage_\d+_unit)_\d+", layer.name)]
    counted = [name for name in names if name.startswith("block")] or names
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
    return _rebuild(model, adapt(checkpoint, checkpoint.config.backbone()), options)


def with_taps(
    model: keras.Model, taps: Sequence[str], joined: tuple[keras.Model, Sequence[str]] | None = None
) -> keras.Model:
    """The classifier with a zero head that reads `taps` (see the config), and no blocks behind the last.

    `joined` is a second ViT and its taps.
    """
    new, options = _tapped(model, taps), metadata_of(model).options
    new = join(new, _tapped(*joined)) if joined else new
    merging = options.token_merging[: new.config.depth]
    new = dataclasses.replace(new, class_names=metadata_of(model).class_names)
    return _rebuild(model, new, dataclasses.replace(options, token_merging=merging))


def _tapped(model: keras.Model, taps: Sequence[str]) -> Checkpoint:
    checkpoint, last = _take_apart(model)[0], taps[-1].partition("/")[0]
    config = checkpoint.config.changed(taps=tuple(taps))
    config = config if last == OWN_FEATURES else config.ending_at(last)
    return adapt(checkpoint, config, new_head=True)


def with_lora(model: keras.Model, rank: int = 8, alpha: float | None = None) -> keras.Model:
    """Copy a model, freeze all of it but the head, and add low-rank adapters (LoRA) to train.

    The adapters sit on each query and value projection, on each convolution of a BiT unit's branch, or on the
    1x1 convolutions of an EfficientNet's blocks. They start at zero, so the outputs are unchanged.

    Args:
        model: A keras_vit model. It is left unchanged.
        rank: The rank of each adapter.
        alpha: The adapters are scaled by `alpha / rank`. By default the scale is 1.

    Returns:
        A new model. After training, `merge_lora` folds the adapters into its weights.

    Example:

    ```python
    model = kv.with_lora(kv.ViTB16(weights="i21k", classes=10), rank=8)
    ```
    """
    checkpoint, options = _take_apart(model)
    if options.lora_rank:
        raise ValueError("The model has LoRA adapters already; call merge_lora on it first.")
    if alpha is not None and not alpha > 0:
        raise ValueError(f"alpha={alpha!r} must be above 0.")
    options = dataclasses.replace(options, lora_rank=whole_number("rank", rank), lora_alpha=alpha)
    return _rebuild(model, checkpoint, options, keep_frozen=False)


def merge_lora(model: keras.Model) -> keras.Model:
    """Copy a model with its LoRA adapters folded into the weights.

    Args:
        model: A model from `with_lora`. It is left unchanged.

    Returns:
        A new, wholly trainable model with the same outputs and no adapters.

    Example:

    ```python
    adapted = kv.with_lora(kv.ViTB16(weights="i21k", classes=10))
    model = kv.merge_lora(adapted)
    ```
    """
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
    """Copy a ViT and make it faster, and slightly less accurate, by merging similar tokens (ToMe).

    The copy has the same weights and needs no training. A `joined` backbone keeps its tokens.

    Args:
        model: A keras_vit ViT or hybrid. It is left unchanged.
        r: How many tokens each block merges away, or a list with a count for each of the first blocks. A
            block merges at most half of its patches. 0 gives the exact model back.
        decreasing: Go from `2 * r` in the first block to 0 in the last, which is faster and less accurate.
        proportional_attention: Weigh each token by the number of patches in it. The authors turn this off for
            training.

    Returns:
        A new model.

    Example:

    ```python
    model = kv.with_token_merging(kv.ViTB16(), 13)  # 197 tokens become 54 by the last block
    ```
    """
    checkpoint, options = _take_apart(model)
    depth = as_vit(checkpoint.config, "Token merging").depth
    refuse_own_layers(model, "Token merging", "use a lower resolution instead", among=("block_", "pooling"))
    if not isinstance(r, Sequence | np.ndarray):
        r = whole_number("r", r, minimum=0)
        counts = [2 * r * (depth - 1 - i) // max(depth - 1, 1) if decreasing else r for i in range(depth)]
    elif len(r) > depth or decreasing:
        raise ValueError(
            f"r={r!r} must list at most the model's {depth} blocks, and a list cannot be combined with "
            "decreasing=True."
        )
    else:
        counts = [whole_number("r", count, minimum=0) for count in r] + [0] * (depth - len(r))
    options = dataclasses.replace(
        options,
        token_merging=tuple(counts) if any(counts) else (),
        proportional_attention=bool(proportional_attention),
    )
    return _rebuild(model, checkpoint, options)


def with_config(model: keras.Model, *, dtype: Any = None, **changes: Any) -> keras.Model:
    """Copy a model with another dtype policy, or with config changes that keep its weights usable.

    Args:
        model: A keras_vit model. It is left unchanged.
        dtype: A Keras dtype policy, such as `"mixed_bfloat16"`. By default it is the model's.
        **changes: Fields of the config that set the input, the head, the dropout rates or the numerics, and
            `resize` and `pixel_max`. Adding or removing `pre_logits` sets the head to zero. A model that is
            still untrained may also change its `pooling` and `positions`.

    Returns:
        A new model.

    Example:

    ```python
    model = kv.with_config(kv.ViTB16(), drop_path_rate=0.1, dtype="mixed_bfloat16")
    ```
    """
    checkpoint, options = _take_apart(model)
    rule = {name: changes.pop(name) for name in ("resize", "pixel_max") if name in changes}
    checkpoint = with_rule(checkpoint, **rule)
    old = checkpoint.config
    # Training moves every norm's scale off its initial 1.
    untrained = (checkpoint.arrays.get("encoder_norm/gamma", np.zeros(1)) == 1).all()
    allowed = names_with_role(old, "task", "training", "numerics")
    allowed += ["pooling", "positions"] if untrained else []
    for name, value in changes.items():
        if name not in allowed and (not hasattr(old, name) or getattr(old, name) != value):
            raise ValueError(
                f"{name}={value!r} cannot be changed without losing the weights; with_config can change "
                f"{', '.join(allowed)}."
            )
    config = _changed(model, **changes)
    if config.multi_label != old.multi_label and options.classifier_activation is not None:
        options = dataclasses.replace(options, classifier_activation="auto")
    new_head = config.has_pre_logits != old.has_pre_logits
    new_weights = set(weight_shapes(config)) - set(weight_shapes(old))
    partly = any(name.startswith(("class_token/", "position_embedding/", "pooling/")) for name in new_weights)
    if config.classes in (0, old.classes):
        names = checkpoint.class_names if config.classes else None
        new = dataclasses.replace(adapt(checkpoint, config, new_head, partly), class_names=names)
    else:
        new = with_new_head(checkpoint, config, partly)
    return _rebuild(model, new, options, dtype, partly=partly)


def _take_apart(model: keras.Model) -> tuple[Checkpoint, Options]:
    checkpoint, options = weights_as_they_are(model), metadata_of(model).options
    check_whole(model)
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
        # A user's own weights and sublayers are no parts.
        frozen = {name for name, variable in named_weights(model).items() if not variable.trainable}
        for name, variable in named_weights(new).items():
            if name in frozen and name.partition("/")[0] in checkpoint.own_layers:
                variable.trainable = False
    return new


def _layers_by_path(model: keras.Model) -> dict[str, keras.layers.Layer]:
    found = {}
    for layer in model.layers:
        found[layer.name] = layer
        if isinstance(layer, Composite):
            found |= {f"{layer.name}/{path}": part for path, part in layer.parts()}
    return found
