"""Print a model's raw outputs, such as the values of a regression head."""

from __future__ import annotations

import argparse

from keras_vit_cli import image_flags, model_flags, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="image files or folders")
    image_flags.add_reading_arguments(parser)
    model_flags.add_merging_argument(parser)
    model_flags.add_model_arguments(parser)
    parser.set_defaults(needs_head=True)


def check(args: argparse.Namespace) -> None:
    image_flags.check_images(args)


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from keras_vit.inference import iter_predict

    model = model_flags.open_model_or_export(args)
    image_flags.say_images(args)
    results = image_flags.any_readable(
        iter_predict(
            model, args.images, batch_size=args.batch_size, on_error=args.on_error, progress=not args.quiet
        )
    )
    if args.json:
        output.print_json_list(output.vector_as_json(result, "values") for result in results)
        return
    for result in results:
        text = f"skipped: {result.error}" if result.error else " ".join(f"{x:.6g}" for x in result.values)
        tqdm.write(f"{output.printable(result.source)}\t{output.printable(text)}")
