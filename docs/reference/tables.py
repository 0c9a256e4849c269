"""The macros that write the reference's pages of weights, recipes and commands from the code."""

import argparse
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import keras_vit as kv
from keras_vit_cli.main import build_parser


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(str(cell).replace('|', '&#124;') for cell in line)} |" for line in lines)


def _release(release: kv.checkpoints.Release) -> list[object]:
    rule, size = release.preprocessing, release.image_size
    resize = f"short side to {int(size / rule.crop_fraction)}" if rule.keep_aspect else "squashed"
    return [
        f"`{release.tag}`",
        f"{size} ({resize}, {rule.interpolation})",
        release.classes or "no head",
        release.accuracy or "",
        f"**{release.license}**" if release.restricted else release.license,
        "yes" if release.verified else "no",
        f"`{release.source}`",
    ]


def weights() -> str:
    parts, header = [], ("Tag", "Pixels", "Classes", "Top-1", "Licence", "Checked", "Source")
    for name, config in kv.config.VARIANTS.items():
        cost, releases = kv.models.cost(config), kv.list_pretrained(name)
        parts += [
            f"## {name}",
            f"{cost.parameters / 1e6:.1f} million parameters, and {cost.flops / 1e9:.1f} GFLOPs for an image "
            f"of {config.image_size[0]} pixels.",
            _table(header, map(_release, releases)) if releases else "No weights were released.",
        ]
    return "\n\n".join(parts)


def _settings(recipe: kv.training.Recipe) -> dict[str, Any]:
    fields = dataclasses.asdict(recipe) | {"architecture": dict(recipe.architecture)}
    return {**fields.pop("augmentation"), **fields}


def recipes() -> str:
    parts, usual = [], _settings(kv.training.Recipe(steps=1, augmentation=kv.data.Augmentation()))
    always = ("batch_size", "optimizer", "learning_rate", "decay")
    for name, recipe in kv.training.RECIPES.items():
        rows = [
            (f"`{key}`", f"`{value!r}`")
            for key, value in _settings(recipe).items()
            if key in always or (value != usual[key] and key != "name" and (key, value) != ("steps", None))
        ]
        parts += [f"## {name}", _table(("Setting", "Value"), rows)]
    return "\n\n".join(parts)


def _flag(action: argparse.Action) -> tuple[str, str]:
    names = ", ".join(f"`{name}`" for name in action.option_strings or [action.dest.upper()])
    text = action.help % vars(action) if action.help else f"the opposite of `--{action.dest}`"
    return names, text + (f"; one of {', '.join(map(str, action.choices))}" if action.choices else "")


def commands() -> str:
    (subparsers,) = (each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    parts = []
    for name, parser in subparsers.choices.items():
        # absl adds hidden flags of its own.
        shown = [x for x in parser._actions if argparse.SUPPRESS not in (x.help, x.default)]
        parts += [f"## {name}", parser.description, _table(("Argument", "Meaning"), map(_flag, shown))]
    return "\n\n".join(parts)


def define_env(env: Any) -> None:
    for macro in (weights, recipes, commands):
        env.macro(macro)
