"""Run a row of the paper's Table 2, and print it beside the published one."""

from __future__ import annotations

import argparse

from keras_vit_cli import suite_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        type=suite_flags.names,
        help="the columns to run, from imagenet,real,cifar10,cifar100,pets,flowers,vtab (default: all)",
    )
    parser.add_argument("--row", help="the paper's row to show, such as H/14-JFT (default: the model's own)")
    suite_flags.add_arguments(parser)
    # The one row of Table 2 whose weights were released.
    parser.set_defaults(model="ViTL16")


def run(args: argparse.Namespace) -> None:
    from keras_vit.training.workflows import table2, transfer

    columns = transfer.chosen("--columns", args.columns, table2.COLUMNS)
    transfer.chosen("--row", args.row, list(table2.PUBLISHED))
    # One folder has one setting for all its columns, which may be run at different times.
    suite_flags.run_suite(args, table2.table2, "finetune_imagenet_polyak", columns, row=args.row)
