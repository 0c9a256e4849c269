"""Train a model from scratch, on labels, on a teacher's outputs, on masked patches or by MAE."""

from __future__ import annotations

import argparse

from keras_vit_cli import model_flags, training_flags

check, run = training_flags.check, training_flags.train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_arguments(parser, weights="none")
    training_flags.add_arguments(parser, "imagenet")
    parser.set_defaults(recipe="imagenet")
