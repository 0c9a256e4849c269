"""Smaller learning rates, or no training at all, for the layers that are far from the head."""

from __future__ import annotations

import collections

import keras

from keras_vit._utils.checks import whole_number
from keras_vit._utils.options import option
from keras_vit.models.graph.lookup import find_layers, is_joined, main_blocks


def layer_rate_scales(model: keras.Model, decay: float) -> dict[str, float]:
    """Compute the factors of layer-wise learning-rate decay, for an optimiser's `rate_scales`.

    The layers after the last block get 1. The last block gets `decay`, the one before it `decay ** 2`, and so
    on down to the embedding. A hybrid's ResNet counts as part of the embedding.

    Args:
        model: A keras_vit model, or a Keras model that contains one.
        decay: The factor for each block, above 0 and at most 1.

    Returns:
        A dict from each layer's name to the factor on its learning rate.

    Example:

    ```python
    model = kv.ViTB16(weights="i21k", classes=10)
    optimizer = kv.training.AdamW(1e-4, rate_scales=kv.training.layer_rate_scales(model, 0.75))
    ```
    """
    if not 0 < decay <= 1:
        raise ValueError(f"{option('layer_decay', decay)} must be above 0 and at most 1.")
    return {layer.name: decay**distance for layer, distance in _distances(model) if layer.weights}


def early_layers(model: keras.Model, last_blocks: int) -> list[keras.layers.Layer]:
    """The layers before the last blocks."""
    distances = _distances(model)
    blocks = max(collections.Counter(is_joined(each, model) for each in main_blocks(model)).values())
    if whole_number("last_blocks", last_blocks, minimum=0) > blocks:
        raise ValueError(
            f"{option('last_blocks', last_blocks)}, but the model has {blocks}; ask for at most that."
        )
    return [layer for layer, distance in distances if distance > last_blocks]


def freeze_all_but_last(model: keras.Model, blocks: int) -> None:
    """Freeze, in place, every layer before a model's last blocks. Call it before `compile`.

    Args:
        model: A keras_vit model, or a Keras model that contains one.
        blocks: How many transformer blocks, or blocks of a convolutional model, stay trainable. The layers
            after them, such as the head, always do.

    Example:

    ```python
    model = kv.ViTB16(weights="i21k", classes=10)
    kv.training.freeze_all_but_last(model, 4)
    ```
    """
    for layer in early_layers(model, blocks):
        layer.trainable = False


def _distances(model: keras.Model) -> list[tuple[keras.layers.Layer, int]]:
    if not (blocks := main_blocks(model)):
        raise ValueError(
            f"The model {model.name!r} has no keras_vit blocks to count layers by; leave out "
            f"{option('layer_decay')} and {option('last_blocks')}."
        )
    found = []
    for joined in (False, True):
        own = [block for block in blocks if is_joined(block, model) == joined]
        distance = len(own) + 1
        for layer in (each for each in find_layers(model) if is_joined(each, model) == joined):
            distance -= layer in own
            found.append((layer, distance))
            if layer in own[-1:]:
                distance = 0
    return found
