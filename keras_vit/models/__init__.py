"""Building Keras models from configs, and asking about a config or a model. Nothing here uses files."""

from keras_vit.models.build import assemble
from keras_vit.models.constructors import BiT, EfficientNet, VisionTransformer
from keras_vit.models.costs import Cost, cost
from keras_vit.models.graph.description import ModelDescription, describe
from keras_vit.models.graph.lookup import (
    blocks_of,
    has_own_head,
    metadata_of,
    named_weights,
    output_activation,
)
from keras_vit.models.shapes import weight_shapes
from keras_vit.models.views import head_input_model
from keras_vit.models.weights import Checkpoint, snapshot

__all__ = [
    "BiT",
    "Checkpoint",
    "Cost",
    "EfficientNet",
    "ModelDescription",
    "VisionTransformer",
    "assemble",
    "blocks_of",
    "cost",
    "describe",
    "has_own_head",
    "head_input_model",
    "metadata_of",
    "named_weights",
    "output_activation",
    "snapshot",
    "weight_shapes",
]
