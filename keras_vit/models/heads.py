"""The last layers of every classifier: pooling, and the head with its activation."""

from __future__ import annotations

from typing import Any

import keras

from keras_vit import layers
from keras_vit._utils.options import option
from keras_vit.config import Config, EfficientNetConfig, ResNetConfig
from keras_vit.config.metadata import Metadata
from keras_vit.layers.seeds import seeded_dropout
from keras_vit.layers.shapes import Part, Parts, dense_shapes
from keras_vit.models.maker import Maker

MAP_POOLINGS = {"avg": keras.layers.GlobalAveragePooling2D, "max": keras.layers.GlobalMaxPooling2D}


def pool_map(x: Any, config: ResNetConfig | EfficientNetConfig, metadata: Metadata, make: Maker) -> Any:
    """From a convolutional network's last map to what `metadata.options` asks for."""
    pooling = config.head_pooling if metadata.options.include_top else metadata.options.pooling
    if pooling is None:
        return x
    if pooling not in MAP_POOLINGS:
        raise ValueError(
            f'{option("pooling", pooling)} needs tokens, and {config.noun} has none; use "avg" or "max".'
        )
    x = make(MAP_POOLINGS[pooling], "pooling", data_format="channels_last")(x)
    if config.dropout_rate and config.classes:
        x = make(seeded_dropout, "head_dropout", config.dropout_rate)(x)
    return classify(x, metadata, make)


def classify(features: Any, metadata: Metadata, make: Maker, distillation_features: Any = None) -> Any:
    """The head, in float32 under any policy: half precision ties close scores."""
    config, activation = metadata.config, metadata.activation or "linear"
    if not config.classes:
        return features
    shared = {"classes": config.classes, "initial_bias": config.head_bias, "dtype": "float32"}
    if distillation_features is None:
        return make(layers.ClassifierHead, "head", activation=activation, **shared)(features)
    logits = make(layers.ClassifierHead, "head", **shared)(features)
    second = make(layers.DistillationHead, "distillation_head", activation=activation, **shared)
    # Keras orders layers by these names, which leaves pooled features in `layers[-2]`.
    return second(class_logits=logits, features=distillation_features)


def parts(width: int, config: Config) -> Parts:
    """The heads on features of that width."""
    names = ("head", "distillation_head") if config.is_distilled and not config.taps else ("head",)
    return {
        name: Part.applied(dense_shapes("dense", width, config.classes)) for name in names if config.classes
    }
