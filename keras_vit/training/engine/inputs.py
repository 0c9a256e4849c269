"""The data of one call of `train`: checked against the model, and opened as batches."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras

from keras_vit import data
from keras_vit.data import class_checks
from keras_vit.data.streams import Stream, is_stream
from keras_vit.devices import cluster
from keras_vit.models import ModelDescription, describe
from keras_vit.models.graph.classes import same_classes
from keras_vit.training.objectives.pseudo_labels import labelled_part
from keras_vit.training.recipes.recipe import Recipe

Part = data.Dataset | Stream

# A pipeline's sample for the probe is held in memory.
_PROBED_FROM_A_STREAM = 2048


def open_parts(
    given: Mapping[str, Any],
    model: ModelDescription,
    recipe: Recipe,
    teacher: keras.Model | None,
    class_weights: Any,
) -> dict[str, Part]:
    """`train` and any `val`, once it is clear that the run can use them."""
    classes = model.classes if recipe.objective == "labels" else 0
    if recipe.objective == "labels" and any(map(is_stream, given.values())):
        model.check_classifier()
    parts = {name: _open(name, part, model, classes) for name, part in given.items()}
    train, val = parts["train"], parts.get("val")
    if isinstance(train, Stream):
        if recipe.epochs and train.count is None:
            raise ValueError(
                "train repeats, or is too long to count, so epochs cannot be used; pass steps= instead."
            )
        if class_weights is not None:
            raise ValueError(
                "class_weights needs a keras_vit data set; let train give (images, labels, weights)."
            )
    if isinstance(val, Stream) and val.is_endless:
        raise ValueError("val never ends; take repeat() out of its pipeline.")
    if recipe.objective == "labels":
        _check_labels(train, val, model, teacher, class_weights)
    elif teacher is not None or class_weights is not None:
        raise ValueError(
            f"objective={recipe.objective!r} uses no labels; leave out teacher and class_weights."
        )
    return parts


def _open(name: str, part: Any, model: ModelDescription, classes: int) -> Part:
    if is_stream(part):
        return Stream(part, model.input, classes, name)
    if not isinstance(part, data.Dataset):
        raise ValueError(
            f"{name} must be one keras_vit data set, not a {type(part).__name__}. Make it with "
            "keras_vit.data.from_folder, from_csv, from_arrays or from_tfds, or pass a tf.data or grain "
            "data set or a torch DataLoader."
        )
    if not len(part):
        raise ValueError(f"{name} holds no images.")
    return part


def _check_labels(
    train: Part, val: Part | None, model: ModelDescription, teacher: keras.Model | None, class_weights: Any
) -> None:
    if not train.labelled and teacher is None:
        raise ValueError('train has no labels; pass teacher=, or use the recipe "masked_patches" or "mae".')
    if val is not None and not val.labelled:
        raise ValueError("val has no labels to be scored on; pass labelled images or None.")
    named = [part for part in (train, val) if isinstance(part, data.Dataset)]
    if len(named) == 2 and train.labelled and not same_classes(named[1].class_names, named[0].class_names):
        raise ValueError("train and val have different classes; read val with class_names=train.class_names.")
    if class_weights is not None:
        named[0].sample_weights(class_weights)  # Fails now, and not after the probe.
    taught_by = None if teacher is None else describe(teacher)
    for part in named:
        if part.class_names:
            class_checks.check_classes(model, part)
            if taught_by:
                class_checks.check_classes(taught_by, part, "teacher")
    if train.multi_label and model.multi_label is False:
        raise ValueError(
            'train has several labels per image; build the model with classifier_activation="sigmoid".'
        )
    multi_label = bool(train.multi_label or model.multi_label)
    if val is not None and val.multi_label and not multi_label:
        raise ValueError("val is multi-label and train is not; read train with multi_label=True too.")
    if taught_by:
        class_checks.check_teacher(model, taught_by, multi_label)


def image_count(part: Part) -> int | None:
    return part.count if isinstance(part, Stream) else len(part)


def for_the_probe(train: Part, model: ModelDescription, recipe: Recipe) -> data.Dataset:
    if not isinstance(train, Stream):
        return labelled_part(train)
    names = model.class_names or map(str, range(model.classes))
    multi_label = bool(train.multi_label or model.multi_label)
    return train.sample(recipe.probe_images or _PROBED_FROM_A_STREAM, names, multi_label)


def training_batches(
    train: Part, spec: data.InputSpec, recipe: Recipe, **options: Any
) -> Callable[..., Iterable[Any]]:
    """What `resumable_fit.run` takes as `batches`. A pipeline of the user's does its own augmentation."""
    size = recipe.batch_size // recipe.accumulate
    if isinstance(train, Stream):
        return functools.partial(train.training_batches, batch_size=size)
    return functools.partial(
        data.training_batches, train, spec, batch_size=size, augmentation=recipe.augmentation, **options
    )


def validation_batches(
    val: Part, spec: data.InputSpec, recipe: Recipe, **options: Any
) -> Callable[..., Iterable[Any]]:
    size, replicas = recipe.batch_size // recipe.accumulate, cluster.current().replicas
    if isinstance(val, Stream):
        return functools.partial(val.evaluation_batches, batch_size=size)
    size = min(size, math.ceil(len(val) / replicas) * replicas)
    return functools.partial(data.evaluation_batches, val, spec, batch_size=size, **options)
