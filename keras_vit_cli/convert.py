"""Convert a model or checkpoint to Google's .npz, timm's or transformers' format, or .keras."""

from __future__ import annotations

import argparse
import dataclasses
import warnings
from pathlib import Path
from typing import Any

from keras_vit_cli import model_flags, zero_shot_flags
from keras_vit_cli.data_flags import add_flags
from keras_vit_cli.output import add_overwrite_argument, print_json, printable

_FORMATS = ("npz", "timm", "transformers", "keras")
_FORMAT_OF_SUFFIX = {".npz": "npz", ".keras": "keras"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="SOURCE", help="a checkpoint, a hub id, a run folder, or a variant such as ViTB16"
    )
    parser.add_argument("output", metavar="OUTPUT", help="a file for npz and keras, a folder for the others")
    add_flags(
        parser,
        format=(_FORMATS, "the format to write; not needed if OUTPUT ends in .npz or .keras"),
        weights=(str, "a variant's weights: a tag or a checkpoint (default: imagenet)"),
        image_size=(model_flags.image_size, "a new input size, such as 384 or 256x512"),
    )
    model_flags.add_checkpoint_arguments(parser)
    zero_shot_flags.add_arguments(parser)
    parser.add_argument("--drop_head", action="store_true", help="leave out the head and pre_logits")
    add_overwrite_argument(parser)
    parser.set_defaults(default_weights="imagenet")


def _output_and_format(args: argparse.Namespace) -> tuple[Path, Any]:
    output = Path(args.output).expanduser()
    return output, args.format or _FORMAT_OF_SUFFIX.get(output.suffix)


def check(args: argparse.Namespace) -> None:
    output, format = _output_and_format(args)
    if format is None:
        raise ValueError(f"{output} does not show a format; add --format=timm or --format=transformers.")


def run(args: argparse.Namespace) -> None:
    from keras_vit import checkpoints, models
    from keras_vit.config import variant_of
    from keras_vit.models.adapt import adapt
    from keras_vit.models.build import assemble
    from keras_vit.models.graph.lookup import policy_of
    from keras_vit.models.weights import snapshot

    output, format = _output_and_format(args)
    claimed = checkpoints.writing.claim(output, format, args.overwrite, [args.model, args.weights])
    args.needs_head = not args.drop_head
    with warnings.catch_warnings():
        model_flags.expect_no_head()
        model = model_flags.open_model(args)
    checkpoint = snapshot(model)
    if args.drop_head:
        checkpoint = adapt(checkpoint, checkpoint.config.without_head())
    if format == "keras" or args.drop_head:
        options = dataclasses.replace(models.metadata_of(model).options, lora_rank=0, lora_alpha=None)
        model = assemble(checkpoint, options, policy_of(model))
    if format == "keras":
        with claimed.writing_file() as staged:
            model.save(staged)
    else:
        checkpoints.save(model, output, format, overwrite=args.overwrite)

    variant, parameters = variant_of(checkpoint.config), models.cost(checkpoint.config).parameters
    if args.json:
        print_json({"output": str(output), "format": format, "variant": variant, "parameters": parameters})
    else:
        print(
            printable(f"Wrote {output}: {variant or 'a model'} with {parameters:,} parameters, as {format}.")
        )
