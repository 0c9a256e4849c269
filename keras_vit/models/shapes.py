"""The name and shape of every weight of a config, without building it."""

from __future__ import annotations

from keras_vit.config import Config
from keras_vit.layers.base import Shapes
from keras_vit.models.families import family_of


def weight_shapes(config: Config) -> Shapes:
    """Variable paths and shapes of the classifier that `config` describes.

    Example:
        weight_shapes(ViTConfig())["block_0/attention/query/kernel"]  # (768, 768)
    """
    return family_of(config).shapes(config)
