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
            "has no split (default: the recipe's: 0.2 for quick; none for auto, or without labels)",
        ),
        score_seen=data_flags.SCORE_SEEN,
        unknown=(bool, "learn what the images look like, so that classify can call others unknown (default)"),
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
        metric=(_METRICS, "the score that compares the epochs (default: accuracy, or else the loss)"),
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
    add("--tensorboard", action="store_true", default=None, help="also write TensorBoard logs")
    add("--checkpoint_every", type=int, help="the steps between checkpoints (default: every five minutes)")
    add_flags(
        group := parser.add_argument_group("recipe", "A flag that is left out keeps the recipe's value."),
        epochs=(int, "passes over the training images"),
        steps=(int, "the number of updates, in place of --epochs"),
        batch_size=(int, "images in one update"),
        learning_rate=(float, "the peak learning rate"),
        crop=(bool, "crop the training images at random"),
        flip=(bool, "mirror half of the training images left to right (default: if that is harmless)"),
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


def train(args: argparse.Namespace) -> None:
    if not (done := run_job(args)).is_chief:
        return
    result, values = done.result, {"recipe": done.recipe and done.recipe.name} | done.result.choice
    history = {name: [x if math.isfinite(x) else None for x in row] for name, row in result.history.items()}
    lines = []
    if result.kept_probe:
        lines += ["Training validated worse than the probe that it began from, so the probe is kept."]
    elif done.recipe and (done.recipe.keep_best or done.recipe.patience) and len(result.epoch) > 1:
        lines += [f"Kept epoch {result.kept_epoch + 1} of {len(result.epoch)}."]
    lines += ["These images made that choice, so new ones may score a little lower."] * len(lines)
    beside_the_report = [done.recipe.metric] if done.recipe and done.recipe.metric in ("f1", "loss") else []
    for name in beside_the_report if result.report else ("accuracy", "mae", "loss"):
        if scores := result.history.get(f"val_{name}"):
            lines += [f"{name.capitalize()} on the held-out images: {scores[result.kept_epoch]:.4f}"]
    conclude(args, done, values | {"kept_epoch": result.kept_epoch, "history": history}, lines)


def conclude(args: argparse.Namespace, done: Any, values: dict[str, Any], lines: list[str]) -> None:
    """Print a run's report, with `lines` after it, or as JSON with `values`."""
    report, page = done.result.report, os.path.join(args.run_dir, "report.html")
    if args.json:
        values = {"model": done.model_path, "class_names": list(done.train.class_names), **values}
        values |= {"train_images": len(done.train), "val_images": len(done.val or ())}
        output.print_json(values | ({"report": page, **report.to_dict()} if report else {}))
        return
    if report:
        output.print_report(report, page)
    print(*lines, f"Saved {output.printable(done.model_path)}", sep="\n")
