"""Running an exported file, so that `classify`, `embed` and `report` take it in place of a model."""

from __future__ import annotations

import copy
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.models.graph.description import ModelDescription, try_out
from keras_vit.runtimes.description import Description
from keras_vit.runtimes.sessions import RUNTIMES, int8_may_overflow
from keras_vit.storage import lineage

SUFFIXES = {".onnx": "onnx", ".xml": "openvino", ".tflite": "litert"}


def format_of(path: str | os.PathLike[str]) -> str | None:
    """The kind of export that a path names, if any."""
    path = Path(path).expanduser()
    return "saved_model" if (path / "saved_model.pb").is_file() else SUFFIXES.get(path.suffix.lower())


class Exported:
    """An exported model in its own runtime, on the CPU. `load_exported` makes one.

    Args:
        path: The file, or a SavedModel's folder.
        format: `"onnx"`, `"openvino"`, `"litert"` or `"saved_model"`.

    Attributes:
        description: What the file says about its input, its output and any tuning.

    Example:
        ```python
        file = kv.load_exported("b16.onnx")
        scores = file.predict_on_batch(kv.prepare(file, ["cat.jpg"]))  # (1, classes)
        ```
    """

    def __init__(self, path: Path, format: str) -> None:
        try:
            self._run, text = RUNTIMES[format](path)
        except ImportError:
            raise
        except Exception as error:  # Each runtime has errors of its own.
            raise ValueError(
                f"{path} cannot be opened as {format} ({error}); copy or export it again."
            ) from error
        self.name, self.description = str(path), Description.from_json(text, path)
        self.image_input, self._measuring = self.description.input, False
        lineage.notice(path)
        if format == "openvino" and self.description.needs_vnni and int8_may_overflow():
            raise ValueError(
                f"{path} was tuned on a CPU with AVX-512 VNNI. This one lacks it, so its int8 sums could "
                "overflow and give wrong answers; tune the model again on this machine."
            )

    def predict_on_batch(self, images: np.ndarray) -> Any:
        """Run the file on one batch.

        Args:
            images: `(batch, height, width, channels)`, as `prepare` gives them.

        Returns:
            The model's output as an array, or a list of arrays if it has several. The file's `unknown`
            is left out; `classify` gives it.
        """
        outputs = self._run(np.ascontiguousarray(images, "float32"))
        if self.description.unknown:
            return np.column_stack(outputs) if self._measuring else outputs[0]
        return outputs[0] if len(outputs) == 1 else outputs

    def with_distance(self) -> Exported:
        """The same session, with the file's `unknown`, if it has one, as a last column of the output."""
        view = copy.copy(self)
        view._measuring = True
        return view

    @functools.cached_property
    def model_description(self) -> ModelDescription:
        """What `describe` gives. A trial shows how many classes there are, and whether scores sum to 1."""
        stored = self.description
        output: Any = stored.output
        if output in ("features", "maps"):
            return ModelDescription(self.name, stored.input, output)
        found, width = try_out(self.predict_on_batch, stored.input)
        if not width:
            return ModelDescription(self.name, stored.input, "features")
        if output == "scores":
            output = "sigmoid" if stored.multi_label and found != "logits" else found
        multi_label = False if output == "softmax" else stored.multi_label
        return ModelDescription(self.name, stored.input, output, width, stored.class_names, multi_label)


def load_exported(path: str | os.PathLike[str]) -> Exported:
    """Open what `export_model` wrote. A SavedModel is a program: open only one that you trust.

    Args:
        path: An `.onnx`, `.xml` or `.tflite` file, or a SavedModel's folder.

    Returns:
        The file in its runtime, which `classify`, `predict`, `embed` and `report` take in place of a model.

    Example:
        ```python
        kv.export_model(kv.ViTB16(), "b16.onnx")
        kv.classify(kv.load_exported("b16.onnx"), "photos/")
        ```
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}; check the path.")
    if (format := format_of(path)) is None:
        raise ValueError(f"{path} is no .onnx, .xml or .tflite file and no SavedModel; try load_pretrained.")
    return Exported(path, format)
