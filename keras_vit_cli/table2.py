"""Run a row of the paper's Table 2, and print it beside the published one."""

from __future__ import annotations

import argparse

from keras_vit_cli import training_flags

run = training_flags.run_suite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        type=training_flags.names,
        help="the columns to run, from imagenet,real,cifar10,cifar100,pets,flowers,vtab (default: all)",
    )
    parser.add_argument("--row", help="the paper's row to show, such as H/14-JFT (default: the model's own)")
    training_flags.add_suite_arguments(parser)
    # The one row of Table 2 whose weights were released.
    parser.set_defaults(model="ViTL16")
