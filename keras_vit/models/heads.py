"""The last layers of every classifier: pooling, the head and its activation."""

from __future__ import annotations

from typing import Any

import keras

from keras_vit import layers
from keras_vit.config import EfficientNetConfig, ResNetConfig
from keras_vit.config.metadata import Metadata
from keras_vit.layers.seeds import seeded_dropout


def pool_map(x: Any, config: ResNetConfig | EfficientNetConfig, metadata: Metadata, dtype: Any) -> Any:
    """From a convolutional network's last map to what `metadata.options` asks for."""
    options = metadata.options
    pooling = ("max" if config.max_pooling else "avg") if options.include_top else options.pooling
    if pooling is None:
        return x
    pool = keras.layers.GlobalAveragePooling2D if pooling == "avg" else keras.layers.GlobalMaxPooling2D
    x = pool(data_format="channels_last", dtype=dtype, name="pooling")(x)
    if config.dropout_rate and config.classes:
        x = seeded_dropout(config.dropout_rate, dtype=dtype, name="head_dropout")(x)
    return classify(x, metadata)


def classify(features: Any, metadata: Metadata, distillation_features: Any = None) -> Any:
    """Head and activation, in float32 under any policy: half precision ties close scores."""
    config = metadata.config
    if not config.classes:
        return features
    logits = layers.ClassifierHead(config.classes, config.head_bias, dtype="float32", name="head")(features)
    if distillation_features is not None:
        head = layers.DistillationHead(
            config.classes, config.head_bias, dtype="float32", name="distillation_head"
        )
        logits = keras.layers.Average(dtype="float32", name="logits")([logits, head(distillation_features)])
    return layers.Predictions(metadata.activation or "linear", dtype="float32", name="predictions")(logits)
