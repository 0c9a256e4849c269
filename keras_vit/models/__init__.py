"""Building Keras models from configs, and asking about a config or a model. Nothing here uses files."""

from keras_vit.models.constructors import BiT, EfficientNet, VisionTransformer
from keras_vit.models.costs import Cost, cost
from keras_vit.models.graph.description import ModelDescription, describe
from keras_vit.models.graph.lookup import blocks_of, metadata_of
from keras_vit.models.weights import Checkpoint

__all__ = [
    "BiT",
    "Checkpoint",
    "Cost",
    "EfficientNet",
    "ModelDescription",
    "VisionTransformer",
    "blocks_of",
    "cost",
    "describe",
    "metadata_of",
]
