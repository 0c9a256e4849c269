"""Fine-tune and score a model on the 19 tasks of VTAB-1k."""

from __future__ import annotations

import argparse

from keras_vit_cli import suite_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tasks",
        type=suite_flags.names,
        help="the tasks to run, such as cifar100,clevr_count (default: all)",
    )
    parser.add_argument(
        "--tuning", action="store_true", help="train on 800 images and score on the other 200"
    )
    parser.add_argument(
        "--recipe", default="finetune_vtab", help="the name of a training recipe (default: %(default)s)"
    )
    suite_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    import keras_vit as kv

    tasks = kv.training.workflows.transfer.chosen("--tasks", args.tasks, list(kv.data.VTAB_TASKS))
    suite_flags.run_suite(args, kv.training.vtab, args.recipe, tasks, recipe=args.recipe, tuning=args.tuning)
