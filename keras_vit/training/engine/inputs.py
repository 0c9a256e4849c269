"""The data of one call of `train`, checked against the model and the recipe."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras

from keras_vit import data
from keras_vit._utils.options import advice, option
from keras_vit.data import class_checks
from keras_vit.data.labels import match_columns
from keras_vit.data.source import DatasetSource, Source
from keras_vit.data.streams import Stream, is_stream
from keras_vit.models import ModelDescription, describe
from keras_vit.models.graph.classes import same_classes
from keras_vit.training.recipes.recipe import Recipe

_DISTILLING = ("distillation", "distillation_weight", "temperature")
_AUGMENTING = ("augmentation", *(field.name for field in dataclasses.fields(data.Augmentation)))


def open_sources(
    train: Any, val: Any, model: ModelDescription, recipe: Recipe, teacher: Any, overrides: Mapping[str, Any]
) -> dict[str, Source]:
    """`train` and any `val`, once it is clear that the run can use them."""
    _check_teacher(teacher, recipe)
    given = {"train": train} if val is None else {"train": train, "val": val}
    sources = {name: _open(name, part, model, recipe) for name, part in given.items()}
    train, val = sources["train"], sources.get("val")
    if recipe.epochs and train.count is None:
        raise ValueError(
            f"train repeats, or is too long to count, so epochs cannot be used; pass {option('steps')}."
        )
    if not train.dataset and (names := [name for name in _AUGMENTING if overrides.get(name)]):
        raise ValueError(
            f"{names[0]}={overrides[names[0]]!r} has no effect on a pipeline of your own, which does its own "
            "augmentation. Leave it out, or read the images with keras_vit.data."
        )
    if val and val.is_endless:
        raise ValueError("val never ends; take repeat() out of its pipeline.")
    if recipe.objective == "labels" and any(x.dataset and x.dataset.regression for x in sources.values()):
        check_regression(given["train"], given.get("val"), recipe, teacher)
        for part in given.values():
            class_checks.check_classes(model, part)
    elif recipe.objective == "labels":
        _check_labels(train, val, model, teacher)
    if not val and (recipe.keep_best or recipe.patience):
        raise ValueError(
            f"{option('keep_best')} and patience compare epochs on validation images; hold some out."
        )
    return sources


def _open(name: str, part: Any, model: ModelDescription, recipe: Recipe) -> Source:
    if is_stream(part):
        if recipe.objective != "labels":
            return Stream(part, model.input, 0, name)
        model.check_classifier()
        return Stream(part, model.input, model.classes, name)
    if not isinstance(part, data.Dataset):
        raise ValueError(
            f"{name} must be one keras_vit data set, not a {type(part).__name__}. Make it with "
            "keras_vit.data.from_folder, from_csv, from_arrays or from_tfds, or pass a tf.data or grain "
            "data set or a torch DataLoader."
        )
    if not len(part):
        raise ValueError(f"{name} holds no images.")
    return DatasetSource(part, model.input, name)


def check_regression(train: Any, val: Any, recipe: Recipe, teacher: Any) -> None:
    """Refuse what cannot go with labels that are numbers."""
    if not all(getattr(part, "regression", False) for part in (train, train if val is None else val)):
        raise ValueError(
            f"Only one of train and val has numbers; read both with {option('regression', True)}."
        )
    in_order = list(range(len(train.class_names)))
    if val is not None and match_columns(val.class_names, train.class_names) != in_order:
        raise ValueError("train and val have their columns in different orders; read both alike.")
    for_classes = {
        "teacher": teacher is not None,
        "mixup": recipe.augmentation.mixup,
        "cutmix": recipe.augmentation.cutmix,
        "label_smoothing": recipe.label_smoothing,
        "loss": recipe.loss != "auto",
        "metric": recipe.metric not in ("auto", "loss"),
    }
    if names := [name for name, is_set in for_classes.items() if is_set]:
        raise ValueError(
            f"A regression cannot use {', '.join(map(option, names))}, which classes need; leave out or turn "
            f"off each, also if the recipe {recipe.name!r} sets it."
        )
    for name, column in zip(train.class_names, train.values.T, strict=True):
        if column.min() == column.max():
            raise ValueError(
                f"Every training image has {column[0]:g} for {name!r}, so there is nothing to learn."
            )


def _check_teacher(teacher: Any, recipe: Recipe) -> None:
    if teacher is not None:
        if not isinstance(teacher, keras.Model):
            raise ValueError(
                f"teacher must be a Keras model, not a {type(teacher).__name__}; "
                "open a checkpoint with keras_vit.load_pretrained."
            )
        if recipe.objective != "labels":
            raise ValueError(
                f"{option('objective', recipe.objective)} uses no labels; leave out the teacher."
            )
    elif recipe.architecture.get("distillation_token"):
        raise ValueError(f"The recipe {recipe.name!r} distils; give it a teacher, or use the recipe 'deit'.")
    elif unused := [name for name in _DISTILLING if getattr(recipe, name) != getattr(Recipe, name)]:
        raise ValueError(f"{unused[0]} says how to learn from a teacher; give one, or leave it out.")


def _check_labels(
    train: Source, val: Source | None, model: ModelDescription, teacher: keras.Model | None
) -> None:
    if not train.labelled and teacher is None:
        raise ValueError(
            f'train has no labels; pass a {option("teacher")}, or use the recipe "masked_patches" or "mae".'
        )
    if val is not None and not val.labelled:
        raise ValueError("val has no labels to be scored on; pass labelled images or None.")
    named = [part.dataset for part in (train, val) if part and part.dataset]
    if len(named) == 2 and train.labelled and not same_classes(named[1].class_names, named[0].class_names):
        raise ValueError(
            "train and val have different classes; "
            + advice("read val with class_names=train.class_names.", "pass --class_names.")
        )
    taught_by = None if teacher is None else describe(teacher)
    for part in named:
        if part.class_names:
            class_checks.check_classes(model, part)
            if taught_by:
                class_checks.check_classes(taught_by, part, "teacher")
    if train.multi_label and model.multi_label is False:
        raise ValueError(
            "train has several labels per image; build the model "
            + advice('with classifier_activation="sigmoid".', "with keras-vit finetune --multi_label.")
        )
    multi_label = bool(train.multi_label or model.multi_label)
    if val is not None and val.multi_label and not multi_label:
        raise ValueError(
            f"val is multi-label and train is not; read train with {option('multi_label', True)} too."
        )
    if taught_by:
        class_checks.check_teacher(model, taught_by, multi_label)
