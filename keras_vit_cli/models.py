"""List the variants and their released weights."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from keras_vit_cli import output

_RESTRICTED = " (restricted)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("variant", nargs="?", help="show each release of this variant, such as ViTB16")


def run(args: argparse.Namespace) -> None:
    import keras_vit as kv
    from keras_vit._utils.checks import check_choice
    from keras_vit.config import VARIANTS
    from keras_vit.training.workflows.named_model import variant_named

    if args.variant:
        args.variant = variant_named(args.variant) or args.variant
        check_choice("variant", args.variant, tuple(VARIANTS))
    costs = {name: kv.models.cost(VARIANTS[name]) for name in ([args.variant] if args.variant else VARIANTS)}
    if args.json:
        output.print_json([_as_json(name, cost, kv.list_pretrained(name)) for name, cost in costs.items()])
    elif args.variant and (releases := kv.list_pretrained(args.variant)):
        header = ("weights", "size", "classes", "top-1", "verified", "licence", "source")
        output.print_table(header, map(_release_row, releases))
    else:
        rows = (_variant_row(name, cost, kv.list_pretrained(name)) for name, cost in costs.items())
        output.print_table(("variant", "parameters", "GFLOPs", "weights"), rows)


def _as_json(name: str, cost: Any, releases: Any) -> dict[str, Any]:
    return {"variant": name, **dataclasses.asdict(cost), "releases": list(map(dataclasses.asdict, releases))}


def _release_row(r: Any) -> tuple[object, ...]:
    verified, licence = "yes" if r.verified else "no", r.license + _RESTRICTED * r.restricted
    return r.tag, r.image_size, r.classes, r.accuracy or "", verified, licence, r.source


def _variant_row(name: str, cost: Any, releases: Any) -> tuple[object, ...]:
    tags = " ".join(r.tag + _RESTRICTED * r.restricted for r in releases) or "(none released)"
    return name, f"{cost.parameters / 1e6:.1f}M", f"{cost.flops / 1e9:.1f}", tags
