"""Giving a trained model the names of its classes and the like, in a way that `model.save` keeps."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from keras_vit.layers.heads import HeadNotes
from keras_vit.models.graph.description import describe
from keras_vit.models.graph.lookup import has_own_head, last_model, name_holder, own_preprocessor


def name_classes(model: keras.Model, class_names: Sequence[str]) -> None:
    """Name the classes of a classifier that has no names, in place. Its layers and outputs stay."""
    described, class_names = describe(model), tuple(class_names)
    # From 11 on, even numbers say something: that 2 comes before 10.
    are_numbers = class_names == tuple("0123456789"[: len(class_names)])
    if described.class_names or described.classes != len(class_names) or are_numbers:
        return
    if has_own_head(model):
        first = own_preprocessor(last_model(model))
        first.metadata = dataclasses.replace(first.metadata, class_names=class_names)
    else:
        keep_in_head(model, class_names=class_names)


def keep_in_head(model: keras.Model, **values: Any) -> None:
    """Set some of `HeadNotes`, if the model has a layer that can hold them."""
    holder = name_holder(model)
    if hasattr(holder, "kernel_initializer"):
        if not isinstance(holder.kernel_initializer, HeadNotes):
            holder.kernel_initializer = HeadNotes(holder.kernel_initializer)
        holder = holder.kernel_initializer
    for name, value in values.items() if holder else ():
        setattr(holder, name, value)


def kept_in_head(model: keras.Model, name: str) -> Any:
    """Of a head that is one of the model's own layers, and not of one that is nested in it."""
    holder = name_holder(model)
    return (
        getattr(getattr(holder, "kernel_initializer", holder), name, None) if holder in model.layers else None
    )
