"""Fine-tune a pretrained model on labelled images."""

from __future__ import annotations

import argparse

from keras_vit_cli import data_flags, model_flags, training_flags, zero_shot_flags

check = training_flags.check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_arguments(parser, weights="i21k", several="the recipe auto")
    zero_shot_flags.add_arguments(parser, from_data=True)
    training_flags.add_arguments(
        parser, "auto, which chooses a classifier by cross-validation; with a training setting, quick"
    )
    parser.add_argument(
        "--cache_dir", help="where the recipe auto keeps features (default: the user's cache)"
    )
    data_flags.add_flags(
        parser.add_argument_group("what is trained"),
        probe=(bool, "start the head from a linear classifier of the features; --epochs=0 stops there"),
        probe_images=(int, "fit the probe on a sample of about this many images"),
        last_blocks=(int, "train only this many blocks at the end, and the head"),
        lora_rank=(int, "train only the head and LoRA adapters of this rank"),
        layer_decay=(float, "multiply the learning rate by this for each earlier block"),
    )


def run(args: argparse.Namespace) -> None:
    from keras_vit.training import RECIPES

    if args.recipe in RECIPES and RECIPES[args.recipe].objective != "labels":
        raise ValueError(f"The recipe {args.recipe!r} uses no labels; run it with keras-vit pretrain.")
    training_flags.train(args)
