"""The flags and the steps that `finetune` and `pretrain` share."""

from __future__ import annotations

import argparse
import ast
import math
import os
from typing import Any

from keras_vit_cli import output

_RECIPE_FLAGS = (
    *("epochs", "steps", "batch_size", "accumulate", "learning_rate", "image_size", "crop", "flip"),
    *("probe", "probe_images", "last_blocks", "lora_rank", "layer_decay", "remat", "precision"),
)


def add_switch(parser: Any, name: str, help: str) -> None:
    """`--name` and `--no_name`; with neither the value is `None`."""
    parser.add_argument(f"--{name}", action="store_true", default=None, help=help)
    parser.add_argument(f"--no_{name}", f"--no-{name}", dest=name, action="store_false", default=None)


def _validation(text: str) -> float | str | None:
    try:
        return float(text) or None
    except ValueError:
        return None if text.lower() == "none" else text


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE, such as weight_decay=0.05")
    words = {"true": True, "false": False, "none": None}
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, words.get(value.lower(), value)


def add_arguments(parser: argparse.ArgumentParser, recipe: str, validation: float) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a folder of class folders, a CSV file or a TFDS name")
    add("--run_dir", required=True, help="for the model, log and checkpoints; a killed run continues from it")
    add(
        "--validation",
        type=_validation,
        default=validation or None,
        help="a folder, a CSV file, none, or the fraction to hold out if DATA has no split of its own "
        f"(default: {validation or 'none'})",
    )
    add_switch(parser, "multi_label", "an image may have any number of classes (default: as DATA shows)")
    add("--class_weights", choices=["balanced"], help="give rare classes as much weight as common ones")
    add("--on_error", choices=("raise", "skip"), default="raise", help="what an unreadable image does")
    add("--teacher", help="a run folder or checkpoint to distil from")
    add("--seed", type=int, default=0, help="of the split, the batches and new weights (default: 0)")
    add("--recipe", help=f"(default: {recipe})")
    add_recipe_arguments(parser)


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("recipe", "A flag that is left out keeps the recipe's value.")
    add = group.add_argument
    add("--epochs", type=int, help="passes over the training images")
    add("--steps", type=int, help="updates, in place of --epochs")
    add("--batch_size", type=int, help="images in one update")
    add("--learning_rate", type=float)
    add_switch(group, "crop", "crop the training images at random")
    add_switch(group, "flip", "mirror half of the training images")
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other field of the recipe, such as weight_decay=0.05; may be repeated",
    )

    add = parser.add_argument_group("memory and devices").add_argument
    add("--accumulate", type=int, help="cut each batch into this many, to save memory")
    add("--remat", action="store_true", default=None, help="recompute blocks in the backward pass")
    add("--precision", choices=("float32", "mixed_bfloat16", "mixed_float16"))
    add("--layout", choices=("data", "sharded", "tensor"), help="use every device present, in this way")
    add("--tpu", help="local, or the name of a TPU slice")
    add("--checkpoint_every", type=int, help="steps (default: every five minutes)")
    add("--tensorboard", action="store_true", help="also write TensorBoard logs")


def overrides(args: argparse.Namespace) -> dict[str, Any]:
    """The recipe's fields that the flags change."""
    from keras_vit.data import RandAugment

    given = {name: getattr(args, name, None) for name in _RECIPE_FLAGS}
    changes = {name: value for name, value in given.items() if value is not None} | dict(args.set)
    if (policy := changes.get("randaugment")) is not None:
        if not isinstance(policy, tuple | list) or len(policy) not in (2, 3):
            raise ValueError(f"--set randaugment={policy} must be LAYERS,MAGNITUDE, such as 2,15, or none.")
        changes["randaugment"] = RandAugment(*policy)
    return changes


def begin(args: argparse.Namespace) -> None:
    """Seed and distribute; both must come before a model is built."""
    import keras_vit as kv
    from keras_vit.checks import whole_number

    # isort: split
    import keras

    if args.layout or args.tpu:
        kv.training.distribute(args.layout or "data", tpu=args.tpu, verbose=not args.quiet)
    keras.utils.set_random_seed(whole_number("--seed", args.seed, minimum=0))


def open_data(args: argparse.Namespace, **options: Any) -> tuple[Any, Any]:
    import keras_vit as kv

    return kv.data.open_source(
        args.data, args.validation, args.seed, multi_label=args.multi_label, on_error=args.on_error, **options
    )


def head_arguments(train: Any) -> dict[str, Any]:
    """The constructor's arguments for a new head on the data's classes."""
    return {"classes": train.class_names, "classifier_activation": "sigmoid" if train.multi_label else "auto"}


def train_and_report(args: argparse.Namespace, model: Any, train: Any, val: Any, recipe: Any) -> None:
    import keras_vit as kv
    from keras_vit.training.distributed import collectives

    history = kv.training.train(
        model,
        train,
        val,
        recipe,
        run_dir=args.run_dir,
        seed=args.seed,
        class_weights=args.class_weights,
        teacher=kv.load_pretrained(args.teacher) if args.teacher else None,
        checkpoint_every=args.checkpoint_every,
        tensorboard=args.tensorboard,
        verbose=0 if args.quiet else "auto",
    ).history
    if not collectives.is_chief():
        return
    path = os.path.join(args.run_dir, "model.keras")
    if args.json:
        output.print_json(
            {
                "model": path,
                "recipe": recipe.name,
                "class_names": list(train.class_names),
                "train_images": len(train),
                "val_images": 0 if val is None else len(val),
                "history": {k: [x if math.isfinite(x) else None for x in v] for k, v in history.items()},
            }
        )
        return
    if val is not None:
        print(f"Accuracy on {len(val):,} held-out images: {history['val_accuracy'][-1]:.1%}")
    print(f"Saved {output.printable(path)}")
