"""The flags and the steps that `finetune` and `pretrain` share."""

from __future__ import annotations

import argparse
import ast
import contextlib
import math
import os
from pathlib import Path
from typing import Any

from keras_vit_cli import backends, data_flags, image_flags, messages, output, plan
from keras_vit_cli.data_flags import add_switch

_RECIPE_FLAGS = (
    *("epochs", "steps", "batch_size", "accumulate", "learning_rate", "image_size", "crop", "flip"),
    *("probe", "probe_images", "last_blocks", "lora_rank", "layer_decay", "remat", "precision", "tf32"),
    *("vertical_flip", "quarter_turns", "keep_best", "patience", "metric", "frozen_statistics"),
)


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
    add(
        "--run_dir",
        required=True,
        help="the folder for the model, the log and the checkpoints; the same command continues a stopped "
        "run",
    )
    add(
        "--validation",
        type=data_flags.validation,
        default=validation or None,
        help="the validation images: a folder, a CSV file, a split, none, or the fraction to hold out if "
        f"DATA has no split (default: {validation or 'none'})",
    )
    add("--split", help="the split of a TFDS data set to train on, such as 'train[:90%%]'")
    add("--class_weights", choices=["balanced"], help="give rare classes as much weight as common ones")
    add(
        "--on_error",
        choices=("raise", "skip"),
        default="raise",
        help="stop at an unreadable image (the default), or skip it",
    )
    add("--teacher", help="the run folder or checkpoint of a classifier to distil from")
    add("--unlabelled", "--unlabeled", metavar="FOLDER", help="more images, which the teacher labels")
    add("--seed", type=int, default=0, help="the seed of the split, the batches and new weights (default: 0)")
    add("--recipe", help=f"the name of a training recipe (default: {recipe})")
    data_flags.add_arguments(parser)
    add_recipe_arguments(parser)
    group = parser.add_argument_group("the best epoch", "It is chosen on the held-out images.")
    add_switch(group, "keep_best", "save the best epoch's weights, and not the last one's")
    group.add_argument("--patience", type=int, help="also stop after this many epochs without a better one")
    group.add_argument(
        "--metric",
        choices=("accuracy", "balanced_accuracy", "f1", "loss"),
        help="the score that compares the epochs (default: accuracy, or the loss for MAE)",
    )


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("recipe", "A flag that is left out keeps the recipe's value.")
    add = group.add_argument
    add("--epochs", type=int, help="passes over the training images")
    add("--steps", type=int, help="the number of updates, in place of --epochs")
    add("--batch_size", type=int, help="images in one update")
    add("--learning_rate", type=float, help="the peak learning rate")
    add_switch(group, "crop", "crop the training images at random")
    add_switch(group, "flip", "mirror half of the training images left to right")
    add_switch(group, "vertical_flip", "mirror half of them top to bottom")
    add_switch(group, "quarter_turns", "turn them by 0, 90, 180 or 270 degrees")
    add_switch(group, "frozen_statistics", "keep an EfficientNet's batch-norm statistics, for small batches")
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other field of the recipe, such as weight_decay=0.05; may be repeated",
    )

    group = parser.add_argument_group("memory and devices")
    add = group.add_argument
    add(
        "--accumulate",
        type=int,
        help="cut each batch into this many smaller ones, to save memory (default: the fewest that fit the "
        "device)",
    )
    add(
        "--remat",
        action="store_true",
        default=None,
        help="recompute blocks in the backward pass, to save memory",
    )
    add(
        "--precision",
        choices=("float32", "mixed_bfloat16", "mixed_float16"),
        help="the dtype policy to train in (default: float32)",
    )
    add_switch(group, "tf32", "let float32 products use TF32 (default: the backend's setting)")
    add(
        "--layout",
        choices=("data", "sharded", "tensor"),
        help="use every device present: data copies the weights to each, sharded divides them, and tensor "
        "splits each block's work",
    )
    add(
        "--tensor_devices",
        type=int,
        default=2,
        help="the number of devices that share each block under --layout=tensor (default: 2)",
    )
    add(
        "--processes",
        type=int,
        default=0,
        help="worker processes that prepare images (default: threads only)",
    )
    add(
        "--tpu",
        help="local for this machine's TPU, pod for all the hosts of a slice, or a TPU's name on TensorFlow",
    )
    add(
        "--checkpoint_every", type=int, help="the steps between checkpoints (default: one every five minutes)"
    )
    add("--tensorboard", action="store_true", help="also write TensorBoard logs")
    parser.set_defaults(trains=True)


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
    from keras_vit._utils.checks import whole_number

    # isort: split
    import keras

    if args.layout or args.tpu:
        kv.training.distribute(
            args.layout or "data", tpu=args.tpu, tensor_devices=args.tensor_devices, verbose=not args.quiet
        )
    keras.utils.set_random_seed(whole_number("--seed", args.seed, minimum=0))


def talks(args: argparse.Namespace) -> bool:
    from keras_vit.devices import collectives

    return not args.quiet and collectives.is_chief()


def for_device(args: argparse.Namespace, recipe: Any, config: Any, teacher: Any = None) -> Any:
    """`recipe` with batches that fit the device, or with the precision and batches of the stored run."""
    from keras_vit.devices import cluster
    from keras_vit.training.engine import continuing
    from keras_vit.training.workflows import defaults

    if talks(args) and (where := cluster.current()).platform == "cpu":
        messages.say(backends.why_on_cpu(where.backend))
    stored = continuing.stored_recipe(args.run_dir)
    return defaults.for_device(recipe, config, given=overrides(args), stored=stored, teacher=teacher)


def head_arguments(train: Any) -> dict[str, Any]:
    """The constructor's arguments for a new head on the data's classes."""
    return {"classes": train.class_names, "classifier_activation": "sigmoid" if train.multi_label else "auto"}


def check(args: argparse.Namespace) -> None:
    if args.unlabelled:
        image_flags.check_paths([args.unlabelled])
        if not args.teacher:
            raise ValueError(
                "--unlabelled needs a --teacher to label the images; keras-vit noisy_student trains one."
            )


def teacher_of(args: argparse.Namespace) -> Any:
    """The model that --teacher names, or `None`. It is loaded once."""
    import keras_vit as kv

    if not hasattr(args, "loaded_teacher"):
        args.loaded_teacher = kv.load_pretrained(args.teacher) if args.teacher else None
    return args.loaded_teacher


def open_data(args: argparse.Namespace) -> tuple[Any, Any]:
    """The training and held-out images. With a teacher, DATA may lack labels and then has its classes."""
    import keras_vit as kv

    check(args)
    path = os.path.expanduser(args.data)
    if not (args.teacher and os.path.isdir(path) and (_is_data(args) or _has_only_images(path))):
        return data_flags.open_for_training(vars(args))
    teacher = kv.models.describe(teacher_of(args))
    teacher.check_classifier("teacher")
    names = teacher.class_names or [str(index) for index in range(teacher.classes)]
    train = kv.data.unlabelled(path, names)
    train.multi_label = bool(teacher.multi_label)  # It decides the student's head.
    # A fraction of images without labels could not be scored.
    if not isinstance(args.validation, str):
        return train, None
    options: dict[str, Any] = data_flags.reader_options(vars(args)) | {"class_names": names}
    return train, kv.data.open_test_set(args.validation, **options)


def _is_data(args: argparse.Namespace) -> bool:
    """Whether --unlabelled names DATA itself, whose folders are then no classes."""
    paths = [os.path.realpath(os.path.expanduser(path)) for path in (args.data, args.unlabelled) if path]
    return paths[1:] == paths[:1]


def _has_only_images(folder: str) -> bool:
    """Whether it has neither class folders nor a file that may hold labels."""
    files = (".csv", ".tsv", ".txt", ".json", ".jsonl")
    visible = (entry for entry in Path(folder).iterdir() if not entry.name.startswith("."))
    return not any(entry.is_dir() or entry.suffix.lower() in files for entry in visible)


def run_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `train` among the flags."""
    names = ("run_dir", "seed", "class_weights", "checkpoint_every", "tensorboard", "processes", "on_error")
    options = {name: getattr(args, name) for name in names}
    return options | {"teacher": teacher_of(args), "verbose": 0 if args.quiet else "auto"}


def train_and_report(args: argparse.Namespace, model: Any, train: Any, val: Any, recipe: Any) -> None:
    import keras_vit as kv
    from keras_vit.devices import collectives

    teacher, teacher_config = teacher_of(args), None
    with contextlib.suppress(ValueError):  # A teacher may be any Keras model.
        teacher_config = kv.metadata_of(teacher).config if teacher else None
    recipe = for_device(args, recipe, kv.metadata_of(model).config, teacher_config)
    if args.unlabelled and not _is_data(args):
        labelled, cache = len(train), os.path.join(args.run_dir, "labels")
        how = {"verbose": talks(args), "on_error": args.on_error, "cache_dir": cache}
        train = kv.training.with_pseudo_labels(train, args.unlabelled, teacher, **how)
        if talks(args):
            messages.say(f"The teacher labelled {messages.count(len(train) - labelled, 'more image')}.")
    if talks(args):
        plan.say_recipe(recipe, len(train), model, args.run_dir, args.processes)
    if collectives.is_chief():
        plan.warn_if_too_long(recipe, len(train))
    trained = kv.training.train(model, train, val, recipe, **run_options(args))
    history, kept = trained.history, trained.kept_epoch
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
                "kept_epoch": kept,
                "history": {k: [x if math.isfinite(x) else None for x in v] for k, v in history.items()},
            }
        )
        return
    if val is not None:
        for name in dict.fromkeys(("loss" if recipe.objective == "mae" else "accuracy", recipe.metric)):
            if values := history.get(f"val_{name}"):
                score = format(values[kept], ".4f" if name == "loss" else ".1%")
                print(f"{name.replace('_', ' ').capitalize()} on {len(val):,} held-out images: {score}")
    if (recipe.keep_best or recipe.patience) and len(trained.epoch) > 1:
        print(
            f"Kept epoch {kept + 1} of {len(trained.epoch)}. It was chosen on these images, so new ones may "
            "score lower."
        )
    print(f"Saved {output.printable(path)}")
