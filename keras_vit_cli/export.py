"""Write a model for onnxruntime, LiteRT, OpenVINO or TensorFlow Serving, and check the result."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path

from keras_vit_cli import image_flags, model_flags, output, zero_shot_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("out", metavar="OUT", help="an .onnx, .tflite or .xml (OpenVINO) file, or a folder for a SavedModel")
    model_flags.add_model_arguments(parser)
    zero_shot_flags.add_arguments(parser)
    parser.set_defaults(needs_head=True)
    model_flags.add_merging_argument(parser)
    add("--quantize", choices=["int8"], help="for .onnx and .tflite")
    add("--format", choices=["onnx", "litert", "openvino", "saved_model"], help="(default: by OUT's suffix)")
    add(
        "--images",
        nargs="+",
        metavar="IMAGE",
        help="photos on which to count the predictions that change",
    )
    add(
        "--tune",
        nargs="+",
        metavar="PHOTOS",
        help="unlabelled photos that the model was not trained on: write the fastest .xml or .onnx "
        "that answers on them as the model does",
    )
    add(
        "--agreement",
        type=float,
        metavar="SHARE",
        help="of the answers on new photos, for --tune (default: 0.95)",
    )
    output.add_overwrite_argument(parser)


def check(args: argparse.Namespace) -> None:
    image_flags.check_paths([*(args.images or []), *(args.tune or [])])
    if args.tune and args.merge_tokens:
        raise ValueError("--tune chooses how many tokens to merge; leave out --merge_tokens.")


def run(args: argparse.Namespace) -> None:
    import keras_vit as kv

    options = {name: getattr(args, name) for name in ("quantize", "format", "tune", "agreement", "overwrite")}
    kv.export.api.claim(Path(args.out).expanduser(), **options)
    model_flags.expect_no_head()
    model = model_flags.open_model(args)
    with contextlib.redirect_stdout(sys.stderr):  # The converters talk.
        done = kv.export_model(model, args.out, images=args.images, progress=not args.quiet, **options)
    output.print_result(done, args.json)
