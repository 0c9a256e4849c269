"""The flags and the steps that `vtab` and `table2` share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

from keras_vit_cli import data_flags, model_flags, output, training_flags


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_arguments(parser, weights="i21k", image_size_default="the recipe's")
    add = parser.add_argument
    add(
        "--run_dir",
        required=True,
        help="the folder for results and logs; the same command continues a stopped suite",
    )
    add("--data_dir", help=data_flags.TEXT_OPTIONS["data_dir"])
    add(
        "--runs",
        type=int,
        default=3,
        help="the number of runs of each task, with consecutive seeds (default: %(default)s)",
    )
    add("--seed", type=int, default=0, help="the seed of the first run (default: %(default)s)")
    add("--test_images", type=int, help="score only this many test images, for a trial")
    add("--keep_models", action="store_true", help="keep the weights of finished runs")
    training_flags.add_recipe_arguments(parser)


def run_suite(
    args: argparse.Namespace, suite: Callable[..., Any], largest: str, *arguments: Any, **options: Any
) -> None:
    """`largest` is the suite's recipe that needs the most memory."""
    import keras_vit as kv
    from keras_vit.config import variant_of
    from keras_vit.devices import collectives

    overrides = training_flags.overrides(args)
    kv.training.get_recipe(largest, **overrides)  # A mistyped setting is reported before the download.
    training_flags.begin(args)
    model_flags.expect_no_head()
    shared = (
        "run_dir",
        "data_dir",
        "runs",
        "seed",
        "test_images",
        "keep_models",
        "checkpoint_every",
        "tensorboard",
        "processes",
    )
    options |= {name: getattr(args, name) for name in shared} | overrides
    model = model_flags.open_model(args)
    config = kv.metadata_of(model).config
    recipe = kv.training.get_recipe(largest, variant_of(config), **overrides)
    recipe = training_flags.for_device(args, recipe, recipe.configure(config))
    options |= {name: getattr(recipe, name) for name in ("accumulate", "precision", "tf32")}
    result = suite(model, *arguments, verbose=0 if args.quiet else "auto", **options)
    if collectives.is_chief():
        output.print_result(result, args.json)
