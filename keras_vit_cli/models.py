"""List the variants and their released weights."""

from __future__ import annotations

import argparse
import dataclasses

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
        output.print_json(
            [
                {
                    "variant": name,
                    **dataclasses.asdict(cost),
                    "releases": [dataclasses.asdict(release) for release in kv.list_pretrained(name)],
                }
                for name, cost in costs.items()
            ]
        )
    elif args.variant and (releases := kv.list_pretrained(args.variant)):
        output.print_table(
            ("weights", "size", "classes", "top-1", "verified", "licence", "source"),
            (
                (
                    r.tag,
                    r.image_size,
                    r.classes,
                    r.accuracy or "",
                    "yes" if r.verified else "no",
                    r.license + _RESTRICTED * r.restricted,
                    r.source,
                )
                for r in releases
            ),
        )
    else:
        tags = {
            name: " ".join(r.tag + _RESTRICTED * r.restricted for r in kv.list_pretrained(name))
            or "(none released)"
            for name in costs
        }
        output.print_table(
            ("variant", "parameters", "GFLOPs", "weights"),
            (
                (name, f"{c.parameters / 1e6:.1f}M", f"{c.flops / 1e9:.1f}", tags[name])
                for name, c in costs.items()
            ),
        )
