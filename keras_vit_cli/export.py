"""Write a model for onnxruntime, LiteRT, OpenVINO or TensorFlow Serving, and check the result."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import sys
import warnings
from pathlib import Path

from keras_vit_cli import model_flags, output, zero_shot_flags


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
        help="photos to check the export on (default: random pictures)",
    )


def check(args: argparse.Namespace) -> None:
    model_flags.check_paths(args.images or [])


def run(args: argparse.Namespace) -> None:
    import keras_vit as kv

    kv.export.check_target(Path(args.out).expanduser(), args.format, args.quantize)
    warnings.filterwarnings("ignore", ".* has no usable head")
    model = model_flags.open_model(args)
    with contextlib.redirect_stdout(sys.stderr):  # The converters talk.
        done = kv.export_model(model, args.out, args.quantize, format=args.format, images=args.images)
    if args.json:
        output.print_json(dataclasses.asdict(done))
    else:
        print(
            f"Wrote {output.printable(done.path)}, {done.bytes / 1e6:.1f} MB. "
            f"Its output differs from the model's by {done.relative_error:.2g} of its size."
        )
