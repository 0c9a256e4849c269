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
    described, class_names = describe(model), tuple(class_names)
    # From 11 on, even numbers say something: that 2 comes before 10.
    are_numbers = class_names == tuple("0123456789"[: len(class_names)])
    if described.class_names or described.classes != len(class_names) or are_numbers:
        return
    if has_own_head(model):
        first = next(layer for layer in last_model(model).layers if isinstance(layer, layers.Preprocessor))
        first.metadata = dataclasses.replace(first.metadata, class_names=class_names)
    elif isinstance(holder := name_holder(model), layers.ClassifierHead):
        holder.class_names = class_names
    elif holder is not None:
        holder.kernel_initializer = NamedClasses(holder.kernel_initializer, class_names)
