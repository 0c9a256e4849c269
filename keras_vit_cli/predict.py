"""Print a model's raw outputs, such as the values of a regression head."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from typing import Any

from keras_vit_cli import image_flags, model_flags, output

check = image_flags.check_images


def add_image_arguments(parser: argparse.ArgumentParser, weights: str = "imagenet") -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="image files or folders")
    image_flags.add_reading_arguments(parser)
    model_flags.add_merging_argument(parser)
    model_flags.add_model_arguments(parser, weights=weights)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_image_arguments(parser)
    parser.set_defaults(needs_head=True)


def results_of(
    iterate: Callable[..., Any], args: argparse.Namespace, model: Any = None, **options: Any
) -> Iterator[Any]:
    """What `iter_predict`, `iter_classify` or `iter_embed` gives for the flags' model and images."""
    model = model or model_flags.open_model_or_export(args)
    image_flags.say_images(args)
    options |= dict(batch_size=args.batch_size, on_error=args.on_error, progress=not args.quiet)
    return image_flags.any_readable(iterate(model, args.images, **options))


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from keras_vit._utils.text import as_number
    from keras_vit.inference import iter_predict
    from keras_vit.models import describe

    described = describe(model := model_flags.open_model_or_export(args))
    names = described.class_names if described.output == "values" else None
    results = results_of(iter_predict, args, model)
    if args.json:
        named = {"names": names} if names else {}
        output.print_json_list(output.vector_as_json(result, "values") | named for result in results)
        return
    for result in results:
        if result.error:
            cells = [f"skipped: {result.error}"]
        elif names:
            cells = [f"{name}={as_number(x)}" for name, x in zip(names, result.values, strict=True)]
        else:
            cells = [" ".join(f"{x:.6g}" for x in result.values.flat)]
        tqdm.write("\t".join(map(output.printable, [result.source, *cells])))
