"""A model as a file for another runtime, checked against the model before it is put in place."""

from __future__ import annotations

import dataclasses
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from keras_vit import surgery
from keras_vit.checks import check_choice
from keras_vit.data.labels import check_class_names
from keras_vit.export import checking, onnx_writer, tensorflow_writer
from keras_vit.layers.base import Composite
from keras_vit.models import describe
from keras_vit.models.graph.lookup import find_layers, is_as_built, metadata_of, policy_of
from keras_vit.runtimes import SUFFIXES, Exported
from keras_vit.runtimes.description import FILE, Description

_WRITERS = {
    "onnx": onnx_writer.write_onnx,
    "openvino": onnx_writer.write_openvino,
    "litert": tensorflow_writer.write_litert,
    "saved_model": tensorflow_writer.write_saved_model,
}


@dataclass(frozen=True)
class Export:
    """What was written, and the root mean square of its difference from the model over that of the output."""

    path: str
    format: str
    bytes: int
    relative_error: float


def export_model(
    model: keras.Model,
    path: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    format: str | None = None,
    class_names: Any = None,
    images: Any = None,
) -> Export:
    """Write `model` for another runtime, with any batch size, its resize rule and its class names.

    The file is run and compared with the model first. If that fails, nothing is written or replaced.

    Args:
        path: Ends in `.onnx`, `.tflite` (LiteRT) or `.xml` (OpenVINO), or has no suffix (a SavedModel).
        quantize: `"int8"`, for ONNX and LiteRT: 8-bit weights, and activations scaled at run time.
        format: `"saved_model"`, for a folder whose name has a dot.
        class_names: For a head of your own, which carries none.
        images: Photos to check on, of which four are used; by default, random pictures.

    Example:
        export_model(with_token_merging(model, 13), "parts.onnx", quantize="int8")
    """
    path = Path(path).expanduser()
    format = check_target(path, format, quantize)
    model = _for_inference(model)
    described = describe(model)
    batch = checking.trial_batch(described.input, images)
    if class_names is not None:
        described = dataclasses.replace(described, class_names=_checked_names(class_names, described.classes))
    description = Description.of(described, quantize)

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", suffix=".partial", dir=path.parent) as folder:
        (staged := Path(folder, "new", path.name)).parent.mkdir()
        try:
            _WRITERS[format](model, description, staged)
        except (ImportError, OSError):
            raise
        except Exception as error:  # Each converter has errors of its own, and some print the whole graph.
            raise ValueError(f"The model could not be written as {format}: {str(error)[:600]}") from error
        difference = checking.compare(model, Exported(staged, format), batch)
        size = sum(each.stat().st_size for each in staged.parent.rglob("*") if each.is_file())
        if format == "openvino":
            os.replace(staged.with_suffix(".bin"), path.with_suffix(".bin"))
        if path.is_dir():  # A folder cannot replace another in one step.
            shutil.move(path, Path(folder, "old"))
        os.replace(staged, path)
    return Export(str(path), format, size, difference)


def check_target(path: Path, format: str | None, quantize: str | None) -> str:
    """The format to write, or an error if `path` cannot take it."""
    named = SUFFIXES.get(path.suffix.lower()) or (None if path.suffix else "saved_model")
    check_choice("quantize", quantize, (None, "int8"))
    check_choice("format", format, (None, *_WRITERS))
    format = format or named
    if format is None or format != (named or "saved_model") or not path.name:
        raise ValueError(
            f"{path} does not fit a format; end it in .onnx, .tflite or .xml, or name a SavedModel's folder."
        )
    if quantize and format not in ("onnx", "litert"):
        raise ValueError(
            f'quantize="int8" is for .onnx and .tflite files; {format} has no quantiser of its own.'
        )
    if format == "saved_model":
        theirs = (
            path.exists()
            and not (path / "assets.extra" / FILE).exists()
            and (path.is_file() or any(path.iterdir()))
        )
    else:
        theirs = path.is_dir()
    other = path.with_suffix(".bin") if format == "openvino" and not path.exists() else None
    if theirs or (other and other.exists()):
        raise FileExistsError(
            f"{other or path} is in the way, and is no earlier export; choose another path."
        )
    return format


def _for_inference(model: keras.Model) -> keras.Model:
    """The model in float32 and with adapters merged, if it is ours to rebuild."""
    for layer in find_layers(model, Composite):
        if any(getattr(part, "quantization_mode", None) for _, part in layer.parts()):
            raise ValueError('The model was quantised by Keras; export the float model with quantize="int8".')
    if not is_as_built(model):
        return model
    if metadata_of(model).options.lora_rank:
        model = surgery.merge_lora(model)
    if metadata_of(model).options.dynamic_size:
        model = surgery.with_resolution(model, metadata_of(model).config.image_size)
    return model if policy_of(model).name == "float32" else surgery.with_config(model, dtype="float32")


def _checked_names(class_names: Any, classes: int) -> tuple[str, ...]:
    if len(names := check_class_names(class_names)) != classes:
        raise ValueError(
            f"class_names has {len(names)} names, which the model's output does not; give one for each class."
        )
    return names
