"""The graph of a BiT ResNet, whose trunk is also the stem of a hybrid."""

from __future__ import annotations

from typing import Any

import keras

from keras_vit import layers
from keras_vit.config import ResNetConfig
from keras_vit.layers.residual import seeded_dropout
from keras_vit.metadata import Metadata
from keras_vit.models import heads
from keras_vit.models.shapes import units_of


def feature_maps(x: Any, config: ResNetConfig, dtype: Any, **unit_options: Any) -> dict[str, Any]:
    """The outputs of the root and of every unit, by layer name, in order."""
    shared: dict[str, Any] = {
        "preactivation": config.preactivation,
        "groups": config.groups,
        "norm_epsilon": config.norm_epsilon,
        "kernel_epsilon": config.kernel_epsilon,
        "kernel_epsilon_on_variance": config.kernel_epsilon_on_variance,
        "dtype": dtype,
    }
    root = layers.ResNetRoot(
        config.root_channels, pool_pads_with_zeros=config.pool_pads_with_zeros, name="root", **shared
    )
    maps = {"root": (x := root(x))}
    units = list(units_of(config))
    for index, unit in enumerate(units):
        maps[unit.name] = x = layers.ResNetUnit(
            unit.width,
            stride=unit.stride,
            project=unit.project,
            drop_path_rate=config.drop_path_rate * index / max(len(units) - 1, 1),
            name=unit.name,
            **shared,
            **unit_options,
        )(x)
    return maps


def graph(x: Any, config: ResNetConfig, metadata: Metadata, dtype: Any) -> Any:
    """From rescaled images to what `metadata.options` asks for."""
    options = metadata.options
    maps = feature_maps(x, config, dtype, lora_rank=options.lora_rank, lora_scale=options.lora_scale)
    if options.feature_blocks:
        return [maps[name] for name in options.feature_blocks]

    x = list(maps.values())[-1]
    if config.preactivation:
        x = keras.layers.GroupNormalization(
            config.groups, epsilon=config.norm_epsilon, dtype=dtype, name="final_norm"
        )(x)
        x = keras.layers.ReLU(dtype=dtype, name="final_relu")(x)
    pooling = "avg" if options.include_top else options.pooling
    if pooling is None:
        return x
    pool = keras.layers.GlobalAveragePooling2D if pooling == "avg" else keras.layers.GlobalMaxPooling2D
    x = pool(data_format="channels_last", dtype=dtype, name="pooling")(x)
    if config.dropout_rate and config.classes:
        x = seeded_dropout(config.dropout_rate, dtype=dtype, name="head_dropout")(x)
    return heads.classify(x, metadata)
