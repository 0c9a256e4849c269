"""Name what is in photos."""

from __future__ import annotations

import argparse

from keras_vit_cli import model_flags, output, zero_shot_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="image files or folders")
    model_flags.add_reading_arguments(parser)
    model_flags.add_merging_argument(parser)
    model_flags.add_model_arguments(parser)
    zero_shot_flags.add_arguments(parser)
    parser.set_defaults(needs_head=True)
    parser.add_argument(
        "--top", type=int, help="classes to show for each image (default: 5, or all over --threshold)"
    )
    parser.add_argument("--threshold", type=float, help="show only classes that score at least this")


def check(args: argparse.Namespace) -> None:
    model_flags.check_images(args)


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from keras_vit.inference import iter_classify

    top = 5 if args.top is None and args.threshold is None else args.top
    model = model_flags.open_model_or_export(args)
    model_flags.say_images(args)
    results = model_flags.any_readable(
        iter_classify(model, args.images, top, args.threshold, args.batch_size, args.on_error, not args.quiet)
    )
    if args.json:
        keys = ("index", "name", "score")
        output.print_json_list(
            {"source": r.source, "top": [dict(zip(keys, c, strict=True)) for c in r.top], "error": r.error}
            for r in results
        )
        return
    for result in results:
        lines = [f"  {score:6.1%}  {name}" for _, name, score in result.top]
        nothing = f"  skipped: {result.error}" if result.error else "  no class reaches the threshold"
        tqdm.write("\n".join(map(output.printable, [result.source, *(lines or [nothing])])))
