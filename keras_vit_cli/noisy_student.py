"""Improve a classifier with unlabelled images, by rounds of Noisy Student."""

from __future__ import annotations

import argparse

from keras_vit_cli import data_flags, model_flags, training_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_arguments(parser, weights="i21k")
    training_flags.add_arguments(parser, "quick")
    purpose = "--unlabelled is required. Without --teacher, the first teacher is trained on DATA."
    data_flags.add_flags(
        parser.add_argument_group("Noisy Student", purpose),
        rounds=(int, "the number of students, each of which teaches the next (default: 3)"),
        threshold=(float, "leave out images whose highest probability is below this (default: 0.3)"),
        soft=(bool, "learn the teacher's probabilities, not its decisions (default)"),
        balance=(bool, "give every class equally many unlabelled images (default)"),
        per_class=(int, "that number of images (default: the classes' mean)"),
        labelled_share=(float, "repeat DATA until it is at least this share of an epoch (default: 0.25)"),
    )


def check(args: argparse.Namespace) -> None:
    if not args.unlabelled:
        raise ValueError("Name the folder of unlabelled images with --unlabelled.")
    training_flags.check(args)


def run(args: argparse.Namespace) -> None:
    if not (done := training_flags.run_job(args, "noisy_student")).is_chief:
        return
    from keras_vit._utils.text import percent

    rounds = enumerate(done.result.accuracies if done.val else ())
    lines = [
        f"{f'Student {number}' if number else 'First teacher'}: {percent(score)}" for number, score in rounds
    ]
    training_flags.conclude(args, done, done.result.to_dict(), lines)
