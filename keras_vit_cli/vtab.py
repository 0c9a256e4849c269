"""Fine-tune and score a model on the 19 tasks of VTAB-1k."""

from __future__ import annotations

import argparse

from keras_vit_cli import training_flags

run = training_flags.run_suite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tasks", type=training_flags.names, help="the tasks, such as cifar100,clevr_count (default: all)")
    add("--tuning", action="store_true", help="train on 800 images and score on the other 200")
    add("--recipe", help="the name of a training recipe (default: finetune_vtab)")
    training_flags.add_suite_arguments(parser)
