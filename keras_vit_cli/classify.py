"""Print the most probable classes of images."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from keras_vit_cli import image_flags, messages, output, predict, zero_shot_flags

_HEADER = ("image", "rank", "prediction", "confidence", "error")
_MOST_LABELS = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    predict.add_image_arguments(parser)
    zero_shot_flags.add_arguments(parser)
    parser.set_defaults(needs_head=True)
    parser.add_argument(
        "--top",
        type=int,
        help="how many classes to show for each image (default: 5; in CSV, 1; with --threshold, all that "
        "reach it)",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        help="show only classes with at least this probability (default: 0.5 for a multi-label model)",
    )
    parser.add_argument(
        "--min_confidence",
        type=float,
        help="answer 'unsure' unless the whole answer is this probable; a report gives the value",
    )
    parser.add_argument(
        "--no_unknown",
        action="store_true",
        help="name a class even for an image that the model finds unknown",
    )
    parser.add_argument("--csv", action="store_true", help="print CSV, with a row for each image and class")
    parser.add_argument("--out", metavar="FILE.csv", help="write that CSV to a file")
    output.add_overwrite_argument(parser)


def check(args: argparse.Namespace) -> None:
    if args.out is not None and not args.out.lower().endswith(".csv"):
        raise ValueError(f"--out={args.out} must name a file that ends in .csv.")
    if (args.csv or args.out) and args.json:
        raise ValueError("CSV and --json are two forms of the same result; drop one of them.")
    image_flags.check_images(args)


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from keras_vit._utils.text import csv_file, percent
    from keras_vit.inference import iter_classify
    from keras_vit.models import describe
    from keras_vit.storage.outputs import Output

    out = args.out and Output.file(args.out, "classify", args.overwrite, args.images)
    as_csv = args.csv or args.out

    def classify(model: Any, images: Any, **options: Any) -> Iterator[Any]:
        top, threshold, described = args.top, args.threshold, describe(model)
        if top is None and threshold is None:
            # The sigmoids of ImageNet-21k and of zero-shot heads rank classes, and seldom reach one half.
            only_ranks = described.classes > _MOST_LABELS or zero_shot_flags.wanted(args)
            has_labels = described.multi_label and described.classes > 1 and not only_ranks
            top, threshold = (None, 0.5) if has_labels else (1 if as_csv else 5, None)
        results = iter_classify(model, images, top, threshold, min_confidence=args.min_confidence, **options)
        return (dataclasses.replace(each, unknown=False) for each in results) if args.no_unknown else results

    results = predict.results_of(classify, args)
    if out:
        with out.writing_file() as staged:
            staged.write_bytes(csv_file([_HEADER, *_rows(results)]))
        if not args.quiet:
            messages.say(f"Wrote {args.out}.")
        return
    if args.csv:
        output.print_csv(_HEADER, _rows(results))
        return
    if args.json:
        keys = ("index", "name", "score")
        output.print_json_list(
            {"source": r.source, "top": [dict(zip(keys, c, strict=True)) for c in r.top], "error": r.error}
            | ({} if r.distance is None else {"unknown": r.unknown, "distance": r.distance})
            | ({} if args.min_confidence is None else {"unsure": r.unsure, "confidence": r.confidence})
            for r in results
        )
        return
    for result in results:
        # A probability of 1 is float32's rounding.
        lines = [f"  {percent(min(score, 0.99999)):>6}  {name}" for _, name, score in result.top]
        if result.unsure:
            lines = [f"  unsure: its confidence is {result.confidence:.7g}, below {args.min_confidence}"]
        if result.unknown:
            lines = [f"  unknown: unlike the training images (distance {result.distance:.2f}, limit 1)"]
        nothing = f"  skipped: {result.error}" if result.error else "  no class reaches the threshold"
        tqdm.write("\n".join(map(output.printable, [result.source, *(lines or [nothing])])))


def _rows(results: Iterable[Any]) -> Iterator[Sequence[object]]:
    from keras_vit._utils.text import name_cell, path_cell

    for result in results:
        image = path_cell(result.source)
        # The label reader takes a row without an error for an image that has none of the classes.
        problem = "unknown" if result.unknown else "unsure" if result.unsure else result.error
        for rank, (_, name, score) in enumerate(() if problem else result.top, 1):
            yield image, rank, name_cell(name), float(f"{score:.6g}"), ""
        if problem or not result.top:
            yield image, "", "", "", name_cell(problem or "")
