"""A model as a file for another runtime, checked against the model before it is put in place."""

from __future__ import annotations

import dataclasses
import numbers
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from keras_vit._utils.checks import check_choice
from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data.labels import check_class_names
from keras_vit.data.learned import seen_by
from keras_vit.export import checking, onnx_writer, tensorflow_writer, tuning
from keras_vit.export.agreement import Agreement
from keras_vit.export.tuning_result import Tuning
from keras_vit.layers.base import Composite
from keras_vit.models import describe, surgery
from keras_vit.models.graph.lookup import find_layers, metadata_of, policy_of
from keras_vit.models.graph.stock import can_rebuild, refuse_own_layers
from keras_vit.models.novelty import familiar_of
from keras_vit.runtimes.description import FILE, Description
from keras_vit.runtimes.exported import SUFFIXES, Exported
from keras_vit.storage import lineage
from keras_vit.storage.outputs import Output

_ONNX = ("onnx", "openvino")
_SAVED_MODEL = (
    *("saved_model.pb", "fingerprint.pb", f"assets.extra/{FILE}"),
    *("variables/variables.index", "variables/variables.data-00000-of-00001"),
)
_COMPARED_PHOTOS = 256


@dataclass(frozen=True)
class Export:
    """What was written. It prints as a few plain sentences, after the table of any tuning.

    Attributes:
        path: The file, or a SavedModel's folder.
        format: `"onnx"`, `"openvino"`, `"litert"` or `"saved_model"`.
        bytes: The size of all that was written.
        relative_error: The root mean square of its difference from the model, divided by that of the
            model's output, on four images.
        agreement: How many answers changed on `images`, or else on the photos that tuning compared.
            `None` if neither was given.
        tuning: What tuning tried and chose; `None` without `tune`.

    Example:
        ```python
        done = kv.export_model(kv.ViTB16(), "b16.onnx", quantize="int8", images="photos/")
        done.bytes, done.agreement.changed
        ```
    """

    path: str
    format: str
    bytes: int
    relative_error: float
    agreement: Agreement | None = None
    tuning: Tuning | None = None

    def __str__(self) -> str:
        check = self.agreement or (
            f"On random pictures its output differs from the model's by {self.relative_error:.2g} of its "
            f"size; give {option('images')} to learn how many predictions change."
        )
        wrote = f"Wrote {escaped(self.path)}, {self.bytes / 1e6:.1f} MB. {check}"
        return f"{self.tuning}\n{wrote}" if self.tuning else wrote

    def to_dict(self) -> dict[str, Any]:
        """Every attribute as plain values, for JSON."""
        return dataclasses.asdict(self)


def export_model(
    model: keras.Model,
    path: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    format: str | None = None,
    class_names: Any = None,
    images: Any = None,
    tune: Any = None,
    agreement: float | None = None,
    progress: bool = True,
    overwrite: bool = False,
) -> Export:
    """Write `model` for another runtime, with any batch size, its resize rule and its class names.

    The file is run and compared with the model first. If that fails, nothing is written or replaced.
    A classifier that has learned what its images look like gets a second output, `unknown`.

    Args:
        model: A `keras_vit` model, or any Keras model that takes `(batch, height, width, channels)` images.
        path: Where to write it. The suffix chooses the format: `.onnx`, `.tflite` (LiteRT), `.xml`
            (OpenVINO), or none for a SavedModel's folder.
        quantize: `"int8"` stores the weights in 8 bits and scales the activations at run time. It is for
            ONNX and LiteRT. `None` keeps float32.
        format: Needed only as `"saved_model"`, for a folder whose name has a dot.
        class_names: The names of the outputs, for a head of your own, which carries none. Without them, a
            last linear layer's outputs are compared as values.
        images: Photos on which to count the changed predictions, in any form that `classify` takes.
            Up to 256 are used.
        tune: Unlabelled photos to tune an ONNX or OpenVINO file on; up to 1,024 are used. Quantisation and
            token merging are tried and timed on this machine, and the fastest export that keeps the
            `agreement` is written. Photos that a run taught the model are left out.
        agreement: The share of new photos whose answer must stay the model's, with 90% confidence; 0.95 by
            default. For a model that gives features, a photo's answer is its nearest neighbour.
        progress: Whether to report each step of tuning on standard error.
        overwrite: Replace files that are no earlier export's, or that have changed since.

    Returns:
        An `Export`, which prints what was written and how many predictions changed. Its attributes are
        `path`, `format`, `bytes`, `relative_error`, `agreement` and `tuning`.

    Raises:
        ValueError: If the head was never trained, the model cannot be converted, or the file differs too
            much from it.
        FileExistsError: If such a file is in the way, at `path` or as its companion.

    Example:
        ```python
        model = kv.ViTB16()
        kv.export_model(model, "exact.onnx")
        print(kv.export_model(model, "fast.xml", tune="photos/", agreement=0.95))
        ```
    """
    path = Path(path).expanduser()
    format, output = claim(path, quantize, format, tune, agreement, overwrite)
    target = 0.95 if agreement is None else float(agreement)
    describe(model).check_trained()
    if tune is not None:
        refuse_own_layers(model, "Tuning", f"export it with {option('quantize', 'int8')} instead")
    seen = None if tune is None else seen_by(model)
    model = _for_inference(model)
    described = describe(model)
    spec, found = described.input, None
    if class_names is not None:
        described = dataclasses.replace(described, class_names=_checked_names(class_names, described.classes))
    description = dataclasses.replace(
        Description.of(described, quantize), marks=lineage.head_marks(model), unknown=bool(familiar_of(model))
    )
    if described.output == "logits" and described.multi_label is None and not described.class_names:
        # A user's linear layer may give anything, and a best class would hide the errors of the rest.
        described = dataclasses.replace(described, output="values")
    photos = None if images is None else checking.read_photos("images", images, spec, _COMPARED_PHOTOS)
    trial = checking.random_pictures(spec) if photos is None else photos
    if tune is not None:
        trial = checking.read_photos("tune", tune, spec, tuning.MAX_PHOTOS, seen)
        trial = tuning.usable_photos(trial, target)

    with output.writing() as stage:
        staged = stage if format == "saved_model" else stage / path.name
        try:
            if tune is None:
                (onnx_writer if format in _ONNX else tensorflow_writer).write(model, description, staged)
            else:
                found = tuning.write(model, described, description, staged, trial, target, progress)
        except (ImportError, OSError):
            raise
        except Exception as error:  # Each converter has errors of its own, and some print the whole graph.
            raise ValueError(f"The model could not be written as {format}: {str(error)[:600]}") from error
        difference = checking.compare(model, file := Exported(staged, format), trial)
        changes = None if photos is None else checking.agreement_on(model, described, file, photos)
        size = sum(each.stat().st_size for each in stage.rglob("*") if each.is_file())
    return Export(
        str(path), format, size, difference, changes or (found.chosen.agreement if found else None), found
    )


def claim(
    path: Path, quantize: str | None, format: str | None, tune: Any, agreement: float | None, overwrite: bool
) -> tuple[str, Output]:
    """The format and its files, or an error if these arguments of `export_model` do not go together."""
    named = SUFFIXES.get(path.suffix.lower(), "saved_model")
    check_choice("quantize", quantize, (None, "int8"))
    check_choice("format", format, (None, *SUFFIXES.values(), "saved_model"))
    format = format or (None if path.suffix and named == "saved_model" else named)
    if format != named or not path.name:
        raise ValueError(
            f"{path} does not fit a format; end it in .onnx, .tflite or .xml, or name a SavedModel's folder."
        )
    if quantize and format not in ("onnx", "litert"):
        raise ValueError(
            f"{option('quantize', quantize)} is for .onnx and .tflite files; {format} has no quantiser of "
            "its own." + f" Pass {option('tune')} with some photos to calibrate it." * (format == "openvino")
        )
    if tune is not None and format not in _ONNX:
        raise ValueError(f"Tuning is for .onnx and .xml (OpenVINO) files, not {format}; end the path in one.")
    if tune is not None and quantize:
        raise ValueError(f"Tuning chooses the quantisation itself; leave out {option('quantize', quantize)}.")
    if agreement is not None and tune is None:
        raise ValueError(f"{option('agreement')} is the goal of tuning; pass {option('tune')} too.")
    if agreement is not None and not (
        isinstance(agreement, numbers.Real) and 0 < agreement <= tuning.MAX_AGREEMENT
    ):
        raise ValueError(
            f"{option('agreement', agreement)} must be a share such as 0.95. No photos can show one above "
            f"{tuning.MAX_AGREEMENT}; for the model's own answers, leave out {option('tune')}."
        )

    if named != "saved_model":
        names = [path.name, *[f"{path.stem}.bin"] * (named == "openvino")]
        return named, Output(path.parent, names, "an export", overwrite)
    output = Output(path, _SAVED_MODEL, "an export", overwrite)
    if not (overwrite or (path / _SAVED_MODEL[0]).exists()) and any(path.glob("[!.]*")):
        raise FileExistsError(
            f"{path} is in the way: it holds files, and is no earlier export. Name a new folder, or pass "
            f"{option('overwrite', True)} to write beside them."
        )
    return named, output


def _for_inference(model: keras.Model) -> keras.Model:
    """The model in float32 and with adapters merged, if it is ours to rebuild."""
    for layer in find_layers(model, Composite):
        if any(getattr(part, "quantization_mode", None) for _, part in layer.parts()):
            way_out = f"export the float model with {option('quantize', 'int8')}"
            raise ValueError(f"The model was quantised by Keras; {way_out}.")
    if not can_rebuild(model):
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
