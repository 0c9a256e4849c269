"""Improve a classifier with unlabelled images, by rounds of Noisy Student."""

from __future__ import annotations

import argparse
import os

from keras_vit_cli import data_flags, image_flags, model_flags, output, plan, pretrain, training_flags

_OWN = ("rounds", "threshold", "soft", "balance", "per_class", "labelled_share")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_arguments(parser, weights="i21k")
    training_flags.add_arguments(parser, recipe="quick", validation=0.2)
    group = parser.add_argument_group(
        "Noisy Student", "--unlabelled is required. Without --teacher, the first teacher is trained on DATA."
    )
    add = group.add_argument
    add("--rounds", type=int, help="the number of students, each of which teaches the next (default: 3)")
    add(
        "--threshold",
        type=float,
        help="leave out images whose highest probability from the teacher is below this (default: 0.3)",
    )
    data_flags.add_switch(group, "soft", "learn the teacher's probabilities, not its decisions (default)")
    data_flags.add_switch(group, "balance", "give every class equally many unlabelled images (default)")
    add("--per_class", type=int, help="that number of images (default: the classes' mean)")
    add(
        "--labelled_share",
        type=float,
        help="repeat DATA until it is at least this share of an epoch (default: 0.25)",
    )


def check(args: argparse.Namespace) -> None:
    if not args.unlabelled:
        raise ValueError("Name the folder of unlabelled images with --unlabelled.")
    image_flags.check_paths([args.unlabelled])


def run(args: argparse.Namespace) -> None:
    import keras_vit as kv
    from keras_vit.devices import collectives
    from keras_vit.training.workflows.noisy_student import NOISE

    overrides = training_flags.overrides(args)
    noise = {name: overrides.pop(name) for name in NOISE if name in overrides}
    name = args.recipe or ("quick" if overrides.get("probe", True) else "quick_zero_head")
    kv.training.get_recipe(name, **overrides, **noise)  # A mistyped setting is reported before the download.
    training_flags.begin(args)
    train, val = data_flags.open_for_training(vars(args))
    if training_flags.talks(args):
        plan.say_data(train, val)
    model, recipe = pretrain.model_and_recipe(args, name, overrides, **training_flags.head_arguments(train))
    recipe = training_flags.for_device(args, recipe, kv.metadata_of(model).config)
    if training_flags.talks(args):
        plan.say_recipe(recipe, len(train), model, args.run_dir, args.processes)
    own = {flag: getattr(args, flag) for flag in _OWN if getattr(args, flag) is not None}
    rounds = kv.training.noisy_student(
        model, train, args.unlabelled, val, recipe, **own, **noise, **training_flags.run_options(args)
    )
    if not collectives.is_chief():
        return
    path = os.path.join(args.run_dir, "model.keras")
    if args.json:
        sizes = {"train_images": len(train), "val_images": len(val or ())}
        output.print_json(
            {"model": path, "class_names": list(train.class_names), **sizes, **rounds.to_dict()}
        )
        return
    for number, accuracy in enumerate(rounds.accuracies if val else ()):
        who = f"Student {number}" if number else "First teacher"
        print(f"{who}: {accuracy:.1%} on {len(val):,} held-out images")
    print(f"Saved {output.printable(path)}")
