"""The end of every classifier's graph."""

from __future__ import annotations

from typing import Any

import keras

from keras_vit import layers
from keras_vit.metadata import Metadata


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
