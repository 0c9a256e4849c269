"""Score a classifier or a regression on labelled images."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_vit_cli import (
    data_flags,
    image_flags,
    messages,
    model_flags,
    output,
    zero_shot_flags,
)

_REAL_IN_TFDS = "imagenet2012_real"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        metavar="DATA",
        help="a folder of class folders, a CSV file or a TFDS name; its held-out split is scored if it has "
        "one",
    )
    model_flags.add_model_arguments(parser)
    zero_shot_flags.add_arguments(parser, from_data=True)
    parser.set_defaults(needs_head=True)
    add(
        "--threshold",
        type=float,
        default=0.5,
        help="for multi-label data, the probability from which a class counts as predicted (default: "
        "%(default)s)",
    )
    add("--min_confidence", type=float, help="also score the answers that classify keeps with this flag")
    add(
        "--split",
        help="the split to score: a folder in DATA, a value in its split column, or a TFDS split such as "
        "'test[:1000]'",
    )
    add(
        "--real",
        metavar="REAL_JSON",
        help="score ImageNet's validation folder by these ReaL labels; not needed if DATA is "
        f"{_REAL_IN_TFDS}",
    )
    add(
        "--out",
        metavar="DIR",
        help="the folder for the report (default: evaluation, in the model's run folder or else here)",
    )
    data_flags.add_flags(parser, score_seen=data_flags.SCORE_SEEN)
    output.add_overwrite_argument(parser)
    image_flags.add_reading_arguments(parser)
    model_flags.add_merging_argument(parser)
    data_flags.add_arguments(parser)
    parser.set_defaults(renamed={"validation": "split"})


def check(args: argparse.Namespace) -> None:
    if args.out == "":
        raise ValueError("--out= is empty; name a folder.")
    if (args.out or args.min_confidence) and _is_real(args):
        raise ValueError(
            f"ReaL has one score and no report; drop --{'out' if args.out else 'min_confidence'}."
        )


def _is_real(args: argparse.Namespace) -> bool:
    return bool(args.real) or _REAL_IN_TFDS in re.split(r"[:/\\]", args.data)  # Also a version or a folder.


def run(args: argparse.Namespace) -> None:
    import keras_vit as kv
    from keras_vit.config.metadata import without_secrets
    from keras_vit.evaluation import report_files
    from keras_vit.training.workflows.named_model import head_for

    if _is_real(args):
        _score_real(args)
        return
    local = Path(args.model).expanduser()
    out = args.out or (local if (local / "model.keras").is_file() else Path()) / "evaluation"
    try:
        report_files.claim(out, args.overwrite, [args.data])
    except OSError as error:
        if args.out:
            raise
        messages.say(f"{error} Without --out, only the scores are printed.")
        out = None
    if zero_shot_flags.wanted(args):
        dataset = _open_data(args, None if args.classes is None else list(dict(args.classes)))
        model = model_flags.open_model_or_export(args, **head_for(dataset))
    else:
        model = model_flags.open_model_or_export(args)
        described = kv.models.describe(model)
        if described.output == "values":
            args.regression, args.class_names = True, args.class_names or _named(described.class_names)
        dataset = _open_data(args, described.class_names)
    if not args.quiet:
        messages.say(f"Scoring {dataset.summary()}.")
    report = kv.evaluation.report(
        model,
        dataset,
        threshold=args.threshold,
        min_confidence=args.min_confidence,
        batch_size=args.batch_size,
        progress=not args.quiet,
        score_seen=bool(args.score_seen),
    )
    report = report.with_duplicates()
    if out is None:
        output.print_result(report, args.json)
        return
    name = local.resolve().name if local.exists() else without_secrets(args.model)
    how = {} if dataset.regression else {"flags": model_flags.as_typed(args, model)}
    page = report.save(out, model, facts={"data": args.data, "model": name}, overwrite=args.overwrite, **how)
    if args.json:
        output.print_json(report.to_dict() | {"report": str(page)})
    else:
        output.print_report(report, page)


def _named(columns: Sequence[str] | None) -> Sequence[str] | None:
    """Columns that had no header are only numbered."""
    return None if list(columns or ()) == [*map(str, range(len(columns or ())))] else columns


def _open_data(args: argparse.Namespace, model_classes: Sequence[str] | None) -> Any:
    import keras_vit as kv
    from keras_vit.training.workflows.job_data import reader_options

    options = reader_options(vars(args))
    try:
        return kv.data.open_test_set(args.data, **options)
    except ValueError as error:
        # Data of a single class, say, makes sense only beside the model's list of classes.
        try:
            options.setdefault("class_names", model_classes)
            return kv.data.open_test_set(args.data, **options)
        except ValueError:
            raise error from None


def _score_real(args: argparse.Namespace) -> None:
    import keras_vit as kv
    from keras_vit._utils.text import percent

    if not args.real:
        dataset = kv.data.open_test_set(args.data, args.split, data_dir=args.data_dir)
    elif args.split:
        raise ValueError("--split is for TFDS, and --real scores a folder; drop one of them.")
    else:
        dataset = kv.data.imagenet_real(args.data, args.real)
    dataset = kv.evaluation.real.labelled_images(dataset.readable() if args.on_error == "skip" else dataset)
    head = {"classes": dataset.class_names} if zero_shot_flags.wanted(args) else {}
    model = model_flags.open_model_or_export(args, **head)
    if not args.quiet:
        messages.say(f"Scoring {dataset.summary()}.")
    accuracy = kv.evaluation.real_accuracy(
        model, dataset, batch_size=args.batch_size, progress=not args.quiet
    )
    if args.json:
        output.print_json({"images": len(dataset), "real_accuracy": accuracy})
    else:
        print(f"ReaL accuracy {percent(accuracy, 2)}, on the {len(dataset):,} images that have a label")
