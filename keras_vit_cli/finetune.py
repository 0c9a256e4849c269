"""Fine-tune a pretrained model on labelled images."""

from __future__ import annotations

import argparse
import os
from typing import Any

from keras_vit_cli import data_flags, messages, model_flags, output, plan, training_flags, zero_shot_flags

# Known by identity, so that `auto` can tell it from the same fraction typed by the user.
_DEFAULT_VALIDATION = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_arguments(parser, weights="i21k", several="--recipe=auto")
    zero_shot_flags.add_arguments(parser, from_data=True)
    training_flags.add_arguments(
        parser,
        recipe="quick; auto chooses a classifier by cross-validation and writes a report",
        validation=_DEFAULT_VALIDATION,
    )
    parser.add_argument("--cache_dir", help="where --recipe=auto keeps features (default: the user's cache)")
    group = parser.add_argument_group("what is trained")
    data_flags.add_switch(
        group,
        "probe",
        "start the head from a linear classifier fitted to the features; --epochs=0 stops there",
    )
    group.add_argument("--probe_images", type=int, help="fit the probe on a sample of about this many images")
    group.add_argument("--last_blocks", type=int, help="train only this many blocks at the end, and the head")
    group.add_argument("--lora_rank", type=int, help="train only the head and LoRA adapters of this rank")
    group.add_argument(
        "--layer_decay", type=float, help="multiply the learning rate by this for each earlier block"
    )


def run(args: argparse.Namespace) -> None:
    import keras_vit as kv
    from keras_vit.config import variant_of

    overrides = training_flags.overrides(args)
    if args.recipe == "auto":
        return _auto(args, overrides)
    if args.cache_dir or len(model_flags.model_names(args.model)) > 1:
        raise ValueError("Several models, and a cache_dir, are for --recipe=auto; add it, or name one model.")
    name = args.recipe or ("quick" if overrides.get("probe", True) else "quick_zero_head")
    # A mistyped setting is reported now, and not after the download.
    if kv.training.get_recipe(name, **overrides).objective != "labels":
        raise ValueError(f"The recipe {name!r} uses no labels; run it with keras-vit pretrain.")
    training_flags.begin(args)
    train, val = training_flags.open_data(args)
    if not (args.recipe or train.labelled):
        name = "quick_zero_head"
    if training_flags.talks(args):
        plan.say_data(train, val)
    model = model_flags.open_model(args, **training_flags.head_arguments(train))
    recipe = kv.training.get_recipe(name, variant_of(kv.metadata_of(model).config), **overrides)
    model = recipe.adapt(model)
    training_flags.train_and_report(args, model, train, val, recipe)


def _auto(args: argparse.Namespace, options: dict[str, Any]) -> None:
    import keras_vit as kv

    if args.unlabelled:
        raise ValueError("--recipe=auto takes no --unlabelled images; give its run as --teacher to a second.")
    options.pop("image_size", None)  # The models are built at that size.
    recipe = kv.training.get_recipe("quick", **options)
    training_flags.begin(args)
    train, val = _open_for_auto(args)
    if not args.quiet:
        messages.say(f"Training on {train.summary()}.")
        messages.say("Scoring by cross-validation." if val is None else f"Scoring on {val.summary()}.")
    models = [
        model_flags.open_model(each, **training_flags.head_arguments(train))
        for each in model_flags.each_model(args)
    ]
    if options.get("epochs") or options.get("steps"):
        largest = max(
            (kv.metadata_of(model).config for model in models), key=lambda each: kv.models.cost(each).macs
        )
        recipe = training_flags.for_device(args, recipe, largest)
        options |= {name: getattr(recipe, name) for name in ("accumulate", "precision", "tf32")}
    options |= training_flags.run_options(args)
    result = kv.training.fine_tune(models, train, val, "auto", cache_dir=args.cache_dir, **options)
    model, page = (os.path.join(args.run_dir, name) for name in ("model.keras", "report.html"))
    if args.json:
        output.print_json({"model": model, "report": page, **result.choice, **result.report.to_dict()})
    else:
        output.print_report(result.report, page)
        print(f"Saved {output.printable(model)}")


def _open_for_auto(args: argparse.Namespace) -> tuple[Any, Any]:
    """A fraction is held out only if it was typed, and then divides no set of near-duplicates."""
    import keras_vit as kv

    held_out = data_flags.held_out(vars(args))
    # Its split need not stay the same when a file goes bad, so there is no stored run to look at.
    changed = {"run_dir": None, "validation": None if isinstance(held_out, float) else args.validation}
    train, val = data_flags.open_for_training(vars(args) | changed)
    if val is not None or not isinstance(held_out, float) or held_out is _DEFAULT_VALIDATION:
        return train, val
    return train.with_groups(kv.data.find_duplicates(train), keep=True).split(held_out, args.seed)
