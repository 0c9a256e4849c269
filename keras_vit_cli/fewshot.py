"""Score a model's features by a linear classifier fitted to a few images per class."""

from __future__ import annotations

import argparse
import os

from keras_vit_cli import data_flags, image_flags, messages, model_flags, output


def _numbers(text: str) -> list[int]:
    if not all(part.strip().isdecimal() and int(part) for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of counts such as 1,5,10")
    return [int(part) for part in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help=f"{data_flags.DATA}, from which the training images are sampled")
    add(
        "--test",
        help="the test images: a folder, a CSV file or a TFDS split (default: DATA's held-out split, or "
        "else a fifth of DATA)",
    )
    add("--shots", type=_numbers, default=[1, 5, 10], help="training images per class (default: 1,5,10)")
    add("--seeds", type=int, default=3, help="random samples for each number of shots (default: %(default)s)")
    data_flags.add_flags(parser, layer=model_flags.LAYER)
    add("--cache_dir", help="a folder that keeps the features for later runs")
    add("--split", help="the split of a TFDS data set to sample the training images from")
    model_flags.add_model_arguments(parser, weights="i21k")
    image_flags.add_reading_arguments(parser)
    data_flags.add_arguments(parser)
    parser.set_defaults(layer="pre_logits", renamed={"validation": "test"})


def run(args: argparse.Namespace) -> None:
    import keras_vit as kv
    from keras_vit.data.readers.any_source import is_tfds, open_train_and_test
    from keras_vit.training.workflows.job_data import reader_options
    from keras_vit.training.workflows.sweeps import Runs

    options = reader_options(vars(args))
    if not is_tfds(os.path.expanduser(args.data)):
        options.pop("data_dir", None)
    if args.data == "imagenet2012":  # As in the reference.
        options["split"], args.test = args.split or "train[:65000]", args.test or "validation"
    train, test = open_train_and_test(args.data, args.test or 0.2, **options)
    assert test is not None
    if not args.quiet:
        messages.say(f"Sampling training images from {train.summary()}.")
        messages.say(f"Scoring {test.summary()}.")
    model_flags.expect_no_head()
    scores = kv.evaluation.few_shot_transfer(
        model_flags.open_model(args),
        train,
        test,
        args.shots,
        args.seeds,
        layer=args.layer,
        batch_size=args.batch_size,
        cache_dir=args.cache_dir,
        progress=not args.quiet,
    )
    runs = {shots: Runs(tuple(accuracies)) for shots, accuracies in scores.items()}
    if args.json:
        output.print_json(
            {"test_images": len(test), "shots": {k: each.to_dict() for k, each in runs.items()}}
        )
    else:
        output.print_table(("shots", f"accuracy on {len(test):,} images, %"), runs.items())
