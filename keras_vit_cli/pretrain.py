"""Train a model from scratch, on labels, on a teacher's outputs, on masked patches or by MAE."""

from __future__ import annotations

import argparse
import os
from typing import Any

from keras_vit_cli import data_flags, model_flags, plan, training_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_arguments(parser, weights="none")
    training_flags.add_arguments(parser, recipe="imagenet", validation=0)


def run(args: argparse.Namespace) -> None:
    import keras_vit as kv

    name, overrides = args.recipe or "imagenet", training_flags.overrides(args)
    objective = kv.training.get_recipe(name, **overrides).objective
    training_flags.check(args)
    training_flags.begin(args)
    if objective != "labels":
        train, val = _images_alone(args)
        arguments: dict[str, Any] = {"include_top": False}
    else:
        train, val = training_flags.open_data(args)
        arguments = training_flags.head_arguments(train)
    if training_flags.talks(args):
        plan.say_data(train, val)
    model, recipe = model_and_recipe(args, name, overrides, **arguments)
    training_flags.train_and_report(args, model, train, val, recipe)


def model_and_recipe(
    args: argparse.Namespace, name: str, overrides: dict[str, Any], **arguments: Any
) -> tuple[Any, Any]:
    """The model that the flags name, as the recipe wants it, and the recipe for its variant."""
    import keras_vit as kv
    from keras_vit.config import VARIANTS, variant_of
    from keras_vit.models.constructors import construct

    variant = model_flags.variant_chosen(args)
    recipe = kv.training.get_recipe(name, variant, **overrides)
    if variant and (args.weights or args.default_weights).lower() == "none":
        # Built in its final form, because weights cannot follow every change of architecture.
        config = recipe.configure(VARIANTS[variant])
        model = construct(kv.models.Checkpoint(config, {}), pixel_max=args.pixel_max, **arguments)
    else:
        model = model_flags.open_model(args, **arguments)
        recipe = kv.training.get_recipe(name, variant_of(kv.metadata_of(model).config), **overrides)
        model = recipe.adapt(model)
    return model, recipe


def _images_alone(args: argparse.Namespace) -> tuple[Any, Any]:
    """A folder needs no class folders when no label is used."""
    import keras_vit as kv
    from keras_vit.data.readers.own_splits import own_splits
    from keras_vit.data.readers.tfds_prepare import is_prepared_folder

    def is_plain_folder(path: Any) -> bool:
        return isinstance(path, str) and os.path.isdir(path) and not is_prepared_folder(path)

    def read(path: str) -> Any:
        images = kv.data.unlabelled(path).with_groups(args.group_pattern)
        return images.readable() if args.on_error == "skip" else images

    if not is_plain_folder(args.data):
        return data_flags.open_for_training(vars(args))
    if args.group_column is not None:
        raise ValueError("--group_column is for a label file; for a folder, pass --group_pattern.")
    splits, validation = own_splits(args.data), data_flags.held_out(vars(args))
    images = read(splits.get("train", args.data))
    named = validation if isinstance(validation, str) else None
    if named and splits and os.path.isdir(inside := os.path.join(args.data, named)):
        named = inside
    # As for labelled data, a folder's own validation images take the place of a fraction.
    if held_out := named or splits.get("validation") or (not validation and splits.get("test")):
        return images, read(held_out)
    return images.split(validation, args.seed) if validation else (images, None)
