"""Running an exported file, so that `classify`, `embed` and `report` take it in place of a model."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.models.graph.description import ModelDescription, try_out
from keras_vit.runtimes.description import Description
from keras_vit.runtimes.sessions import RUNTIMES

SUFFIXES = {".onnx": "onnx", ".xml": "openvino", ".tflite": "litert"}


def format_of(path: str | os.PathLike[str]) -> str | None:
    """The kind of export that a path names, if any."""
    path = Path(path).expanduser()
    return "saved_model" if (path / "saved_model.pb").is_file() else SUFFIXES.get(path.suffix.lower())


class Exported:
    """An exported model in its own runtime, on the CPU."""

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
        self.image_input = self.description.input

    def predict_on_batch(self, images: np.ndarray) -> Any:
        """The output for a batch from `prepare`; a list if there are several."""
        outputs = self._run(np.ascontiguousarray(images, "float32"))
        return outputs[0] if len(outputs) == 1 else outputs

    @functools.cached_property
    def model_description(self) -> ModelDescription:
        """What `describe` gives. The file stores neither its class count nor which activation it ends in."""
        stored = self.description
        output: Any = stored.output
        if output != "features":
            found, width = try_out(self.predict_on_batch, stored.input)
            if output == "scores":
                output = "sigmoid" if stored.multi_label and found != "logits" else found
            if width:
                # Only a keras_vit head, which most often has names, says that its logits choose one class.
                says = (
                    stored.multi_label or output == "softmax" or (output == "logits" and stored.class_names)
                )
                multi_label = stored.multi_label if says else None
                return ModelDescription(
                    self.name, stored.input, output, width, stored.class_names, multi_label
                )
        return ModelDescription(self.name, stored.input, "features")

    @property
    def output_shape(self) -> tuple[int | None, ...]:
        blank = np.zeros((1, *self.image_input.size, self.image_input.channels), "float32")
        return None, *self._run(blank)[0].shape[1:]


def load_exported(path: str | os.PathLike[str]) -> Exported:
    """Open what `export_model` wrote. A SavedModel is a program: open only one that you trust.

    Example:
        classify(load_exported("parts.onnx"), "photos/")
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}; check the path.")
    if (format := format_of(path)) is None:
        raise ValueError(f"{path} is no .onnx, .xml or .tflite file and no SavedModel; try load_pretrained.")
    return Exported(path, format)
