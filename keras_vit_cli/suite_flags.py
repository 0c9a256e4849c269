"""The flags and the steps that `vtab` and `table2` share."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable
from typing import Any

from keras_vit_cli import model_flags, output, training_flags


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_arguments(parser, weights="i21k", image_size_default="the recipe's")
    add = parser.add_argument
    add("--run_dir", required=True, help="for results and logs; the same command again does what is left")
    model_flags.add_data_dir_argument(parser)
    add("--runs", type=int, default=3, help="of each task, with consecutive seeds (default: %(default)s)")
    add("--seed", type=int, default=0, help="of the first run (default: %(default)s)")
    add("--test_images", type=int, help="score only the first so many, for a trial")
    add("--keep_models", action="store_true", help="keep the weights of finished runs")
    training_flags.add_recipe_arguments(parser)


def run_suite(args: argparse.Namespace, suite: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    import keras_vit as kv
    from keras_vit.training.distributed import collectives

    overrides = training_flags.overrides(args)
    kv.training.get_recipe(
        "finetune_vtab", **overrides
    )  # A mistyped setting is reported before the download.
    training_flags.begin(args)
    warnings.filterwarnings("ignore", ".* has no usable head")
    shared = (
        "run_dir",
        "data_dir",
        "runs",
        "seed",
        "test_images",
        "keep_models",
        "checkpoint_every",
        "tensorboard",
    )
    options |= {name: getattr(args, name) for name in shared} | overrides
    result = suite(model_flags.open_model(args), *arguments, verbose=0 if args.quiet else "auto", **options)
    if collectives.is_chief():
        output.print_result(result, args.json)
