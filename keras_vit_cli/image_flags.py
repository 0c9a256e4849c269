"""The flags that name images and say how they are read, and the checks of them."""

from __future__ import annotations

import argparse
import glob
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from keras_vit_cli import messages
from keras_vit_cli.data_flags import add_flags


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, batch_size=(int, "the most images to run at once (default: %(default)s)"))
    parser.set_defaults(batch_size=32)
    add_error_argument(parser)


def add_error_argument(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, on_error=(("raise", "skip"), "stop at an unreadable image (the default), or skip it"))
    parser.set_defaults(on_error="raise")


def expand_wildcards(args: argparse.Namespace) -> None:
    """Windows' shells leave `*.jpg` to the program. No name there holds * or ?, but one may hold [."""
    for flag in ("images", "tune"):
        if sys.platform == "win32" and isinstance(paths := getattr(args, flag, None), list):
            found = (sorted(glob.glob(os.path.expanduser(x).replace("[", "[[]"))) or [x] for x in paths)
            setattr(args, flag, [path for each in found for path in each])


def check_paths(paths: list[str]) -> None:
    """Report a mistyped path now, not after the model has been downloaded."""
    for path in paths:
        if not os.path.exists(os.path.expanduser(path)):
            raise FileNotFoundError(f"There is no file or folder {path}; check the path.")


def check_images(args: argparse.Namespace) -> None:
    """`check_paths` for the images to predict. Under --on_error=skip, one that exists is enough."""
    if args.on_error == "raise" or not any(os.path.exists(os.path.expanduser(each)) for each in args.images):
        check_paths(args.images)


def say_images(args: argparse.Namespace) -> None:
    from keras_vit._utils.text import counted
    from keras_vit.data.any_images import count_images

    if not args.quiet:
        count = count_images(args.images)
        where = f" in {args.images[0]}" if len(args.images) == 1 and os.path.isdir(args.images[0]) else ""
        messages.say(f"Found {counted(count or 0, 'image')}{where}.")


def any_readable(results: Iterable[Any]) -> Iterator[Any]:
    """`results`, and then an error if every image was skipped."""
    read, count, first = False, 0, None
    for result in results:
        read, count, first = read or not result.error, count + 1, first or result.error
        yield result
    if not read:
        raise ValueError(f"No image could be read, of {count:,}. {first}")
