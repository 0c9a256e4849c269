"""The flags that make a classifier from class names alone."""

from __future__ import annotations

import argparse
import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any

NAMES = ("zero_shot", "classes", "template", "sigmoid")


def class_list(text: str) -> list[tuple[str, str]]:
    """Each class's name and its words, from a line of CSV or from a text file."""
    try:
        if text.lower().endswith(".txt"):
            lines = Path(text).expanduser().read_text("utf-8-sig").splitlines()
            entries = [line for line in lines if line.strip()]
        else:
            entries = next(csv.reader([text], skipinitialspace=True))
    except (OSError, UnicodeError, csv.Error) as error:
        raise argparse.ArgumentTypeError(
            f"give names separated by commas, or a UTF-8 .txt file with one on each line ({error})"
        ) from error
    pairs = [(entry.split("=", 1)[0].strip(), entry.split("=", 1)[-1].strip()) for entry in entries]
    seen: set[str] = set()
    for name, _ in pairs:
        if name in seen:
            raise argparse.ArgumentTypeError(f"{name!r} is listed twice")
        seen.add(name)
    return pairs


def add_arguments(parser: argparse.ArgumentParser, from_data: bool = False) -> None:
    add = parser.add_argument_group(
        "zero-shot",
        "Classify by class names alone, with no training. --model must be a SigLIP or CLIP; a variant then "
        "takes such weights by default.",
    ).add_argument
    if from_data:
        add("--zero_shot", action="store_true", help="make the head from the names of DATA's classes")
    add(
        "--classes",
        type=class_list,
        help="the class names, such as cat,dog, or a .txt file with one on each line; NAME=WORDS describes "
        "a class in other words",
    )
    add(
        "--template",
        action="append",
        help="a sentence with {} for the name; repeat it to average several (default: 'a photo of a {}.')",
    )
    add("--sigmoid", action="store_true", help="give SigLIP's own score for each class, not a softmax")


def wanted(args: argparse.Namespace) -> bool:
    """Whether the model is to be a zero-shot one."""
    if not hasattr(args, "template"):
        return False
    if args.classes is not None or getattr(args, "zero_shot", False):
        return True
    if args.template or args.sigmoid:
        flag = "--template" if args.template else "--sigmoid"
        other = " or --zero_shot" * ("zero_shot" in args)
        raise ValueError(f"{flag} is for a zero-shot classifier; add --classes{other}, or drop it.")
    return False


def maker(args: argparse.Namespace) -> Callable[..., Any] | None:
    """What makes the zero-shot model, if one is wanted. The `classes` that it gets are the data's."""
    from keras_vit import zero_shot

    def make(source: str, classes: Any = (), **options: Any) -> Any:
        if args.classes is not None:
            given = dict(args.classes)
            classes = {name: given[name] for name in classes} if set(classes) == set(given) else given
        if args.sigmoid:
            options["classifier_activation"] = "sigmoid"
        return zero_shot(source, classes, args.template, **options)

    return make if wanted(args) else None
