"""Compute a feature vector for each image."""

from __future__ import annotations

import argparse
import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from keras_vit_cli import data_flags, image_flags, model_flags, output, predict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    predict.add_image_arguments(parser, weights="i21k")
    data_flags.add_flags(parser, layer=model_flags.LAYER)
    parser.set_defaults(layer="pre_logits")
    parser.add_argument("--grid", action="store_true", help="give a grid with a vector for each patch")
    parser.add_argument("--out", help="an .npz file for the arrays `features` and `sources`")
    output.add_overwrite_argument(parser)


def check(args: argparse.Namespace) -> None:
    if not (args.out or args.json):
        raise ValueError("Say where the features go: --out features.npz, or --json to print them.")
    if args.out and not args.out.endswith(".npz"):
        raise ValueError(f"--out={args.out} must name an .npz file, such as features.npz.")
    image_flags.check_images(args)


def run(args: argparse.Namespace) -> None:
    from keras_vit.inference import iter_embed
    from keras_vit.storage.outputs import Output

    inputs = [*args.images, args.model, args.weights]
    out = args.out and Output.file(args.out, "embed", args.overwrite, inputs)
    model_flags.expect_no_head()
    results = predict.results_of(iter_embed, args, layer=args.layer, grid=args.grid)
    if not args.out:
        output.print_json_list(output.vector_as_json(result, "features") for result in results)
        return
    with out.writing_file() as staged:
        images, (*grid, width) = _write(staged, results)
    if args.json:
        output.print_json(
            {"out": args.out, "images": images, "width": width} | ({"grid": grid} if grid else {})
        )
    else:
        what = f"grids of {grid[0]}x{grid[1]} vectors" if grid else "vectors"
        print(output.printable(f"Wrote {images:,} {what} of {width} values to {args.out}"))


def _write(path: Path, results: Iterable[Any]) -> tuple[int, tuple[int, ...]]:
    import numpy as np

    sources, shape = [], (0,)
    # The vectors wait on disk: an array's header needs their number, and they may not fit in memory.
    with tempfile.TemporaryFile(dir=path.parent) as rows:
        for result in results:
            if result.values is not None:
                rows.write(result.values.astype("<f4").tobytes())
                sources.append(result.source)
                shape = result.values.shape
        rows.seek(0)
        with zipfile.ZipFile(path, "w") as archive:
            with archive.open("features.npy", "w", force_zip64=True) as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": (len(sources), *shape)}
                np.lib.format.write_array_header_1_0(file, header)
                shutil.copyfileobj(rows, file)
            with archive.open("sources.npy", "w", force_zip64=True) as file:
                np.save(file, np.array(sources, str))
    return len(sources), shape
