"""The name and shape of every weight of a config, without building it."""

from __future__ import annotations

from keras_vit.config import Config
from keras_vit.layers.shapes import Shapes
from keras_vit.models.families import parts_of


def weight_shapes(config: Config) -> Shapes:
    return {f"{name}/{path}": x for name, part in parts_of(config).items() for path, x in part.shapes.items()}
