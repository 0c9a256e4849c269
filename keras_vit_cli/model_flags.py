"""The flags that choose a model, which most subcommands share."""

from __future__ import annotations

import argparse
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

from keras_vit_cli import zero_shot_flags


def image_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)(?:[x,]([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 384 or 256x512")
    return int(match[1]), int(match[2] or match[1])


def add_model_arguments(
    parser: argparse.ArgumentParser,
    weights: str = "imagenet",
    image_size_default: str = "the model's",
    several: str = "",
) -> None:
    listed = f"; with {several}, a list to choose from, such as ViTB16,DINOv2S14,ViTB16:siglip"
    parser.add_argument(
        "--model",
        default="ViTB16",
        help="a variant that keras-vit models lists, a run folder, a checkpoint or a Hugging Face Hub id "
        f"(default: %(default)s){listed if several else ''}",
    )
    parser.add_argument(
        "--weights",
        help="a variant's weights: a tag that keras-vit models lists, a checkpoint, or none for random ones "
        f"(default: {weights})",
    )
    parser.add_argument(
        "--image_size",
        type=image_size,
        help=f"the input size, such as 384, or 256x512 for height x width (default: {image_size_default})",
    )
    add_checkpoint_arguments(parser)
    parser.set_defaults(default_weights=weights)


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("settings that a checkpoint or an image file may not record").add_argument
    add("--key", help="which model to read from a PyTorch file that holds several, such as teacher")
    add("--heads", type=int, help="the number of attention heads, for a file that has no config")
    add(
        "--pooling",
        choices=("avg", "first", "token", "pooler"),
        help="the features that the checkpoint's head reads: the mean patch, the first patch, the class "
        "token or the pooler's output",
    )
    add(
        "--pixel_max",
        type=int,
        help="the value that is white in 16-bit files, such as 4095 for 12 bits (default: the model's)",
    )


def variant_named(text: str) -> str | None:
    """The variant that `text` spells: ViT-B/16, as the paper writes it, is ViTB16."""
    from keras_vit.config import VARIANTS

    return {name.lower(): name for name in VARIANTS}.get(re.sub(r"[-+/_]", "", text).lower())


def model_names(text: str) -> list[str]:
    """The models that --model lists. A path may have a comma of its own."""
    return [text] if os.path.exists(os.path.expanduser(text)) else [each.strip() for each in text.split(",")]


def each_model(args: argparse.Namespace) -> Iterator[argparse.Namespace]:
    """The flags, once for each of `model_names`. A variant may name its weights after a colon."""
    for name in model_names(args.model):
        variant, _, weights = name.partition(":")
        own = (
            {"model": variant, "weights": weights} if weights and variant_named(variant) else {"model": name}
        )
        yield argparse.Namespace(**vars(args) | own)


def variant_chosen(args: argparse.Namespace) -> str | None:
    """The variant that --model names. A file of that name wins, unless it is the variant's exact name."""
    spelled = variant_named(args.model)
    return spelled if args.model == spelled or not os.path.exists(args.model) else None


def open_model_or_export(args: argparse.Namespace, **options: Any) -> Any:
    """`open_model`, for the commands that only predict and so can run an exported file too."""
    from keras_vit import runtimes

    if not runtimes.format_of(args.model):
        return open_model(args, **options)
    if (
        args.weights
        or args.image_size
        or args.pixel_max
        or _reading(args)
        or getattr(args, "merge_tokens", None)
        or zero_shot_flags.wanted(args)
    ):
        raise ValueError(f"--model={args.model} is an export, and cannot be changed; export the model again.")
    return runtimes.load_exported(args.model)


def add_merging_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--merge_tokens",
        type=int,
        metavar="R",
        help="merge R tokens in each block: faster, a little less accurate",
    )


def _reading(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in ("key", "heads", "pooling") if (value := getattr(args, name)) is not None}


def open_model(args: argparse.Namespace, **options: Any) -> Any:
    """The model that the flags name; `options` are constructor arguments."""
    import keras_vit as kv

    if kv.runtimes.format_of(args.model):
        raise ValueError(
            f"--model={args.model} is an export, which only classify, embed, predict and evaluate can run."
        )
    if args.pixel_max is not None:
        options["pixel_max"] = args.pixel_max
    model = _zero_shot(args, options) if zero_shot_flags.wanted(args) else _open(args, **options)
    merge = getattr(args, "merge_tokens", None)
    return model if merge is None else kv.with_token_merging(model, merge)


def expect_no_head() -> None:
    """For a command that reads no classes, a release without a head is no surprise."""
    warnings.filterwarnings("ignore", ".* has no usable head")


def _zero_shot(args: argparse.Namespace, options: dict[str, Any]) -> Any:
    from keras_vit import zero_shot
    from keras_vit.checkpoints.sources.catalog import find_release

    variant = variant_chosen(args)
    if given := [*_reading(args), *["weights"] * bool(args.weights and not variant)]:
        raise ValueError(f"--{given[0]} does not go with zero-shot from --model={args.model}; drop it.")
    source = find_release(variant, args.weights).source if variant and args.weights else variant or args.model
    return zero_shot(source, **zero_shot_flags.arguments(args, options))


def _open(args: argparse.Namespace, **options: Any) -> Any:
    import keras_vit as kv
    from keras_vit.checkpoints.sources.catalog import default_tag

    constructors = kv.applications.CONSTRUCTORS
    if variant := variant_chosen(args):
        if _reading(args):
            raise ValueError(f"--{min(_reading(args))} is for a checkpoint; give the file itself as --model.")
        weights = args.weights or default_tag(variant, args.default_weights)
        if args.image_size:
            options["input_shape"] = (*args.image_size, 3)
        return constructors[variant](weights=None if weights.lower() == "none" else weights, **options)

    if not os.path.exists(os.path.expanduser(args.model)) and not set(args.model) & set("/\\."):
        raise ValueError(
            f"--model={args.model} is neither a file nor a variant; use one of {', '.join(constructors)}."
        )
    if args.weights:
        raise ValueError(f"--model={args.model} brings its own weights; drop --weights, or name a variant.")
    model = _load(args, options)
    return kv.with_resolution(model, args.image_size) if args.image_size else model


def _load(args: argparse.Namespace, options: dict[str, Any]) -> Any:
    import keras_vit as kv

    reading = _reading(args)
    try:
        return kv.load_pretrained(
            kv.checkpoints.read(args.model, **reading) if reading else args.model, **options
        )
    except kv.checkpoints.CheckpointError:
        if getattr(args, "needs_head", False) or kv.checkpoints.keras_file.find(args.model):
            raise
    # A head that cannot be rebuilt is no obstacle to a command that does not use it.
    return kv.load_pretrained(kv.checkpoints.read(args.model, include_top=False, **reading), **options)
