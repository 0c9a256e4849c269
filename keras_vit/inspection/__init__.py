"""What a model has learned and where it looks, as arrays. `plots` draws them."""

from keras_vit.inspection import plots
from keras_vit.inspection.attention import (
    attention_distance,
    attention_maps,
    attention_rollout,
    iter_attention_maps,
)
from keras_vit.inspection.embeddings import filter_components, position_similarity
from keras_vit.inspection.overlay import on_photo
from keras_vit.inspection.relevance import class_map

__all__ = [
    "attention_distance",
    "attention_maps",
    "attention_rollout",
    "class_map",
    "filter_components",
    "iter_attention_maps",
    "on_photo",
    "plots",
    "position_similarity",
]
