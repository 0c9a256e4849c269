"""The name and shape of every weight of a config, without building it."""

from __future__ import annotations

from keras_vit.config import Config
from keras_vit.layers.base import Shapes
from keras_vit.models.families import family_of


def weight_shapes(config: Config) -> Shapes:
    """List the weights of a model without building it.

    Args:
        config: A `ViTConfig`, `ResNetConfig` or `EfficientNetConfig`.

    Returns:
        A dict from the path of each of the classifier's variables to its shape.
    """
    return family_of(config).shapes(config)
