"""Fine-tune a pretrained model on labelled images."""

from __future__ import annotations

import argparse

from keras_vit_cli import data_flags, model_flags, plan, training_flags, zero_shot_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_arguments(parser, weights="i21k")
    zero_shot_flags.add_arguments(parser, from_data=True)
    training_flags.add_arguments(parser, recipe="quick", validation=0.2)
    group = parser.add_argument_group("what is trained")
    data_flags.add_switch(group, "probe", "start the head from a closed-form fit; --epochs=0 stops there")
    group.add_argument("--probe_images", type=int, help="fit the probe on a sample of about this many images")
    group.add_argument("--last_blocks", type=int, help="train only this many blocks and the head")
    group.add_argument("--lora_rank", type=int, help="train only the head and adapters of this rank")
    group.add_argument("--layer_decay", type=float, help="multiply the rate by this for each earlier block")


def run(args: argparse.Namespace) -> None:
    import keras_vit as kv
    from keras_vit.config import variant_of

    overrides = training_flags.overrides(args)
    name = args.recipe or ("quick" if overrides.get("probe", True) else "quick_zero_head")
    # A mistyped setting is reported now, and not after the download.
    if kv.training.get_recipe(name, **overrides).objective != "labels":
        raise ValueError(f"The recipe {name!r} uses no labels; run it with keras-vit pretrain.")
    training_flags.begin(args)
    train, val = data_flags.open_for_training(vars(args))
    if training_flags.talks(args):
        plan.say_data(train, val)
    model = model_flags.open_model(args, **training_flags.head_arguments(train))
    recipe = kv.training.get_recipe(name, variant_of(kv.metadata_of(model).config), **overrides)
    model = recipe.adapt(model)
    training_flags.train_and_report(args, model, train, val, recipe)
