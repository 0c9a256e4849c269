"""The flags that choose a model, which most subcommands share."""

from __future__ import annotations

import argparse
import re
import warnings
from typing import Any

from keras_vit_cli import zero_shot_flags
from keras_vit_cli.data_flags import add_flags

LAYER = str, "the layer to read, such as block_5 (default: the head's input)"
_CHANGES = ("weights", "image_size", "resize", "pixel_max", "key", "heads", "pooling", "merge_tokens")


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
    listed = f"; with {several}, a list to choose from and join (default: ViTB16,DINOv2S14)"
    parser.add_argument(
        "--model",
        default=None if several else "ViTB16",
        help="a variant that keras-vit models lists, a run folder, a checkpoint or a Hugging Face Hub id "
        f"(default: ViTB16){listed if several else ''}",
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
    parser.add_argument(
        "--resize",
        choices=("squash", "pad", "crop"),
        help="how a photo gets the input's shape (default: squash for a new head, or else the model's rule)",
    )
    add_flags(
        parser.add_argument_group("settings that a checkpoint or an image file may not record"),
        key=(str, "which model to read from a PyTorch file that holds several, such as teacher"),
        heads=(int, "the number of attention heads, for a file that has no config"),
        pooling=(
            ("avg", "first", "token", "pooler"),
            "what the checkpoint's head reads: the mean or the first patch, the class token or the pooler",
        ),
        pixel_max=(float, "white in 16-bit or float files, such as 4095 (default: found in training)"),
    )


def add_merging_argument(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, merge_tokens=(int, "merge this many tokens in each block: faster, a bit less accurate"))


def open_model_or_export(args: argparse.Namespace, **options: Any) -> Any:
    """`open_model`, for the commands that only predict and so can run an exported file too."""
    from keras_vit import runtimes

    if not runtimes.format_of(args.model):
        return open_model(args, **options)
    if any(vars(args).get(name) for name in _CHANGES) or zero_shot_flags.wanted(args):
        raise ValueError(f"--model={args.model} is an export, and cannot be changed; export the model again.")
    return runtimes.load_exported(args.model)


def open_model(args: argparse.Namespace, **options: Any) -> Any:
    """The model that the flags name; `options` are constructor arguments."""
    from keras_vit import with_token_merging
    from keras_vit.training.workflows.named_model import NamedModel

    model = NamedModel.among(vars(args) | {"from_text": zero_shot_flags.maker(args)}).open(**options)
    merge = getattr(args, "merge_tokens", None)
    return model if merge is None else with_token_merging(model, merge)


def as_typed(args: argparse.Namespace, model: Any) -> list[str]:
    """The flags with which `classify` opens the same model."""
    from keras_vit._utils.text import as_csv
    from keras_vit.config.metadata import without_secrets
    from keras_vit.models import describe

    given = vars(args) | {"image_size": args.image_size and "{}x{}".format(*args.image_size)}
    values = {name: str(given[name]) for name in ("model", *_CHANGES) if given[name] is not None}
    flags = [f"--{name}={without_secrets(x) if '://' in x else x}" for name, x in values.items()]
    if zero_shot_flags.wanted(args):
        described, words = describe(model), dict(args.classes or ())
        names = [x if words.get(x, x) == x else f"{x}={words[x]}" for x in described.class_names or ()]
        listed = line if len(line := as_csv([names]).strip()) < 2000 else "CLASSES.txt"
        flags += [f"--classes={listed}", *["--sigmoid"] * bool(described.multi_label)]
        flags += [f"--template={each}" for each in args.template or ()]
    return flags


def expect_no_head() -> None:
    """For a command that reads no classes, a release without a head is no surprise."""
    warnings.filterwarnings("ignore", ".* has no usable head")
