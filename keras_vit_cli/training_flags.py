"""The flags of the commands that train, the job that they describe, and what is printed at its end."""

from __future__ import annotations

import argparse
import ast
import math
import os
from typing import Any

from keras_vit_cli import data_flags, image_flags, model_flags, output, zero_shot_flags
from keras_vit_cli.data_flags import add_flags

_METRICS = ("accuracy", "balanced_accuracy", "f1", "loss")
_PRECISIONS = ("float32", "mixed_bfloat16", "mixed_float16")
# Every other flag is a field or an option of `Job`.
_NOT_FOR_THE_JOB = ("command", "run", "check", "flags", "json", "set", *zero_shot_flags.NAMES)


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE, such as weight_decay=0.05")
    words = {"true": True, "false": False, "none": None}
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, words.get(value.lower(), value)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser, recipe: str) -> None:
    parser.add_argument("data", metavar="DATA", help=data_flags.DATA)
    add_flags(
        parser,
        validation=(
            str,
            "the validation images: a folder, a CSV file, a split, none, or the fraction to hold out if DATA "
            "has no split (default: the recipe's, which is 0.2 for quick; none if it uses no labels)",
        ),
        split=(str, "the split of a TFDS data set to train on, such as 'train[:90%%]'"),
        class_weights=(["balanced"], "give rare classes as much weight as common ones"),
        teacher=(str, "the run folder or checkpoint of a classifier to distil from"),
        seed=(int, "the seed of the split, the batches and new weights (default: 0)"),
        recipe=(str, f"the name of a training recipe (default: {recipe})"),
    )
    parser.add_argument("--unlabelled", "--unlabeled", help="a folder of images for the teacher to label")
    image_flags.add_error_argument(parser)
    data_flags.add_arguments(parser)
    _add_run_arguments(parser)
    add_flags(
        parser.add_argument_group("the best epoch", "It is chosen on the held-out images."),
        keep_best=(bool, "save the best epoch's weights, and not the last one's"),
        patience=(int, "also stop after this many epochs without a better one"),
        metric=(_METRICS, "the score that compares the epochs (default: accuracy, or the loss for MAE)"),
    )


def add_suite_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_model_arguments(parser, weights="i21k", image_size_default="the recipe's")
    add_flags(
        parser,
        data_dir=data_flags.DATA_DIR,
        runs=(int, "the number of runs of each task, with consecutive seeds (default: 3)"),
        seed=(int, "the seed of the first run (default: 0)"),
        test_images=(int, "score only this many test images, for a trial"),
    )
    parser.add_argument("--keep_models", action="store_true", help="keep the weights of finished runs")
    _add_run_arguments(parser)


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--run_dir", required=True, help="the folder for results; the same command continues a stopped run")
    add("--overwrite", action="store_true", help="start afresh, even over another run or others' files")
    add("--tensorboard", action="store_true", help="also write TensorBoard logs")
    add("--checkpoint_every", type=int, help="the steps between checkpoints (default: every five minutes)")
    add_flags(
        group := parser.add_argument_group("recipe", "A flag that is left out keeps the recipe's value."),
        epochs=(int, "passes over the training images"),
        steps=(int, "the number of updates, in place of --epochs"),
        batch_size=(int, "images in one update"),
        learning_rate=(float, "the peak learning rate"),
        crop=(bool, "crop the training images at random"),
        flip=(bool, "mirror half of the training images left to right"),
        vertical_flip=(bool, "mirror half of them top to bottom"),
        quarter_turns=(bool, "turn them by 0, 90, 180 or 270 degrees"),
        frozen_statistics=(bool, "keep an EfficientNet's batch-norm statistics, for small batches"),
    )
    other = "any other field of the recipe, such as weight_decay=0.05; may be repeated"
    group.add_argument("--set", type=_setting, action="append", default=[], metavar="NAME=VALUE", help=other)
    add_flags(
        parser.add_argument_group("memory and devices"),
        accumulate=(int, "cut each batch into this many, to save memory (default: the fewest that fit)"),
        remat=(bool, "recompute blocks in the backward pass, to save memory"),
        precision=(_PRECISIONS, "the dtype policy to train in (default: mixed_bfloat16 where supported)"),
        tf32=(bool, "let float32 products use TF32 (default: if the GPU has it)"),
        layout=(
            ("data", "sharded", "tensor"),
            "use every device present: data copies the weights to each, sharded divides them, and tensor "
            "splits each block's work",
        ),
        tensor_devices=(int, "the devices that share each block under --layout=tensor (default: 2)"),
        processes=(int, "worker processes that prepare images; 0 for threads (default: by the cores)"),
        tpu=(str, "local for this machine's TPU, pod for all hosts of a slice, or a name on TensorFlow"),
    )


def check(args: argparse.Namespace) -> None:
    image_flags.check_paths([args.unlabelled] if args.unlabelled else [])


def run_job(args: argparse.Namespace, workflow: str = "train") -> Any:
    from keras_vit.training import Job

    flags = {name: value for name, value in vars(args).items() if name not in _NOT_FOR_THE_JOB}
    flags |= {"workflow": workflow, "from_text": zero_shot_flags.maker(args)}
    return Job.from_flags(flags, **dict(args.set)).run()


def run_suite(args: argparse.Namespace) -> None:
    model_flags.expect_no_head()
    if (done := run_job(args, args.command)).is_chief:
        output.print_result(done.result, args.json)


def facts(done: Any) -> dict[str, Any]:
    """What --json tells of every run."""
    sizes = {"train_images": len(done.train), "val_images": len(done.val or ())}
    return {"model": done.model_path, "class_names": list(done.train.class_names), **sizes}


def train(args: argparse.Namespace) -> None:
    if not (done := run_job(args)).is_chief:
        return
    result, recipe = done.result, done.recipe
    if recipe is None:  # That of `auto`, which has a report.
        page = os.path.join(args.run_dir, "report.html")
        if args.json:
            output.print_json(
                {"model": done.model_path, "report": page, **result.choice, **result.report.to_dict()}
            )
        else:
            output.print_report(result.report, page)
    elif args.json:
        history = {k: [x if math.isfinite(x) else None for x in v] for k, v in result.history.items()}
        output.print_json(
            facts(done) | {"recipe": recipe.name, "kept_epoch": result.kept_epoch, "history": history}
        )
    elif done.val is not None:
        _print_scores(result, recipe, len(done.val))
    if not args.json:
        print(f"Saved {output.printable(done.model_path)}")


def _print_scores(result: Any, recipe: Any, images: int) -> None:
    for name in dict.fromkeys(("loss" if recipe.objective == "mae" else "accuracy", recipe.metric)):
        if values := result.history.get(f"val_{name}"):
            score = format(values[result.kept_epoch], ".4f" if name == "loss" else ".1%")
            print(f"{name.replace('_', ' ').capitalize()} on {images:,} held-out images: {score}")
    if (recipe.keep_best or recipe.patience) and len(result.epoch) > 1:
        print(
            f"Kept epoch {result.kept_epoch + 1} of {len(result.epoch)}. It was chosen on these images, so "
            "new ones may score lower."
        )
