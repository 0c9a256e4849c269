"""Masked patch prediction, the paper's self-supervised pre-training."""

from __future__ import annotations

import functools
from typing import Any

import keras
from keras import ops

from keras_vit._utils.checks import (
    Share,
    check_divisible,
)
from keras_vit.layers.backend_ops import constant
from keras_vit.layers.patch_masking import PatchMasking
from keras_vit.models import metadata_of
from keras_vit.training.objectives.base import PatchObjective

_LEVELS = 8
_CROSS_ENTROPY = functools.partial(keras.losses.SparseCategoricalCrossentropy, from_logits=True)


def patch_colours(images: Any, side: int) -> Any:
    """Each patch's mean colour at 3 bits a channel, `64 R + 8 G + B`: 0..255 images to (batch, patches)."""
    channels = images.shape[-1]
    patches = to_patches(ops.cast(images, "float32"), side)
    means = ops.mean(ops.reshape(patches, (-1, patches.shape[1], side * side, channels)), axis=2)
    levels = ops.cast(ops.clip(ops.floor(means * _LEVELS / 256), 0, _LEVELS - 1), "int32")
    return sum(levels[..., c] * _LEVELS ** (channels - 1 - c) for c in range(channels))


@keras.saving.register_keras_serializable(package="keras_vit")
class MaskedPatchPredictor(PatchObjective):
    """A Keras model that pre-trains a backbone, in place, to predict the mean colours of corrupted patches.

    It needs no labels and no loss. A ViT's patch embeddings are corrupted, as in the paper. In any other
    model the pixels are, since its stem would carry a patch's colour to the neighbours. The logged `accuracy`
    is that on the corrupted patches.

    Args:
        backbone: A keras_vit model of a fixed size, built with `include_top=False` and no pooling.
        mask_rate: The share of each image's patches that is selected for corruption.
        **kwargs: Arguments of `keras.Model`, such as `name`.

    Example:

    ```python
    backbone = kv.ViTTi16(weights=None, include_top=False)
    predictor = kv.training.MaskedPatchPredictor(backbone)
    predictor.compile(kv.training.AdamW(2e-4))
    predictor.fit(kv.prepare(backbone, "photos/"))
    classifier = kv.with_head(backbone, 10)
    ```
    """

    compared = _CROSS_ENTROPY, "colours", "logits"

    def __init__(self, backbone: keras.Model, mask_rate: Share = 0.5, **kwargs: Any) -> None:
        super().__init__(locals())
        self.check_backbone("Masked patch prediction")
        config = metadata_of(backbone).config
        if config.channels > 3:
            raise ValueError(
                "Masked patch prediction predicts colours of at most 3 channels, and the model takes "
                f'{config.channels}; use the recipe "mae".'
            )
        check_divisible(config.image_size, config.stride)
        self.network = _masking_network(backbone, mask_rate)
        self.colour_accuracy = keras.metrics.SparseCategoricalAccuracy(name="accuracy")
        self.built = True

    def call(self, images: Any, training: bool = False) -> Any:
        """`logits` (batch, patches, 512), and the true `colours` and `selected` flags, (batch, patches)."""
        logits, selected = self.network(images, training=training)
        metadata = metadata_of(self.backbone)
        if not metadata.options.include_preprocessing:
            rule = metadata.preprocessing
            mean, std = (constant(list(values)) for values in (rule.mean, rule.std))
            images = 255 * ops.add(ops.multiply(images, std), mean)
        return {
            "logits": logits,
            "colours": patch_colours(images, metadata.config.stride),
            "selected": selected,
        }

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        weights = self.patch_weights(y_pred, sample_weight)
        self.colour_accuracy.update_state(y_pred["colours"], y_pred["logits"], weights)
        return self.get_metrics_result()


def _masking_network(backbone: keras.Model, rate: float) -> keras.Model:
    config = metadata_of(backbone).config
    on_pixels = not config.patches_are_pixels
    masking, selected = PatchMasking(rate, dtype="float32", name="patch_masking"), []

    def call(layer: keras.layers.Layer, *args: Any, **kwargs: Any) -> Any:
        x = layer(*args, **kwargs)
        if layer.name != ("preprocessor" if on_pixels else "patch_embedding"):
            return x
        patches, flags = masking(to_patches(x, config.stride) if on_pixels else x)
        selected.append(flags)
        return _from_patches(patches, config.stride, x.shape) if on_pixels else patches

    encoder = keras.models.clone_model(backbone, clone_function=lambda layer: layer, call_function=call)
    _, rows, columns, width = encoder.output.shape
    head = keras.layers.Dense(
        _LEVELS**config.channels, kernel_initializer="zeros", dtype="float32", name="colour_head"
    )
    logits = head(ops.reshape(encoder.output, (-1, rows * columns, width)))
    return keras.Model(encoder.input, [logits, selected[-1]])


def to_patches(images: Any, side: int) -> Any:
    _, height, width, channels = images.shape
    rows, columns = height // side, width // side
    cut = ops.transpose(ops.reshape(images, (-1, rows, side, columns, side * channels)), (0, 1, 3, 2, 4))
    return ops.reshape(cut, (-1, rows * columns, side * side * channels))


def _from_patches(patches: Any, side: int, shape: tuple[Any, ...]) -> Any:
    _, height, width, channels = shape
    cut = ops.reshape(patches, (-1, height // side, width // side, side, side * channels))
    return ops.reshape(ops.transpose(cut, (0, 1, 3, 2, 4)), (-1, height, width, channels))
