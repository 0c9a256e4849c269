"""Giving a trained model the names of its classes, in a way that `model.save` keeps."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import keras

from keras_vit import layers
from keras_vit.layers.heads import NamedClasses
from keras_vit.models.graph.description import describe
from keras_vit.models.graph.lookup import has_own_head, last_model, name_holder


def name_classes(model: keras.Model, class_names: Sequence[str]) -> None:
    """Name the classes of a classifier that has no names, in place. Its layers and outputs stay."""
    described = describe(model)
    if described.class_names or described.classes != len(class_names):
        return
    if has_own_head(model):
        first = next(layer for layer in last_model(model).layers if isinstance(layer, layers.Preprocessor))
        first.metadata = dataclasses.replace(first.metadata, class_names=tuple(class_names))
    elif (holder := name_holder(model)) is not None:
        holder.kernel_initializer = NamedClasses(holder.kernel_initializer, class_names)
