"""SavedModel and LiteRT, both traced on TensorFlow.

From another backend they run in a process of their own, on the saved model: Keras cannot make LiteRT from
JAX or a SavedModel from torch, and one made from JAX runs only where XLA does.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import keras

from keras_vit._utils.extras import import_tensorflow, require
from keras_vit.layers.backend_ops import textbook_forms
from keras_vit.models.graph.stock import refuse_own_layers
from keras_vit.models.novelty import with_unknown
from keras_vit.runtimes.description import FILE, UNKNOWN, Description

_WAY_OUT = "export it to ONNX, or from a program that runs with KERAS_BACKEND=tensorflow"


def write(model: keras.Model, description: Description, path: Path) -> None:
    """LiteRT if `path` ends in .tflite, and otherwise a SavedModel."""
    if litert := path.suffix.lower() == ".tflite":
        require("ai_edge_litert", "litert", "Checking a LiteRT file")
    if keras.backend.backend() != "tensorflow":
        return _on_tensorflow("litert" if litert else "saved_model", model, description, path)
    (_litert if litert else _saved_model)(model, description, path)


@textbook_forms()
def _saved_model(model: keras.Model, description: Description, path: Path) -> None:
    shape = (None, *description.input.size, description.input.channels)
    signature = [keras.InputSpec(shape=shape, dtype="float32", name="images")]
    if description.unknown:  # TensorFlow calls a single output output_0.
        view = with_unknown(model)
        model = keras.Model(view.inputs[0], dict(zip(("output_0", UNKNOWN), view.outputs, strict=True)))
    model.export(str(path), format="tf_saved_model", input_signature=signature, verbose=False)
    (path / "assets.extra").mkdir(exist_ok=True)
    (path / "assets.extra" / FILE).write_text(description.to_json(), "utf-8")


def _litert(model: keras.Model, description: Description, path: Path) -> None:
    import tensorflow as tf
    from ai_edge_litert import schema_py_generated

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        _saved_model(model, description, Path(folder, "model"))
        converter = tf.lite.TFLiteConverter.from_saved_model(
            f"{folder}/model", signature_keys=["serving_default"]
        )
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        converter.optimizations = [tf.lite.Optimize.DEFAULT] if description.quantize else []
        buffer = bytearray(converter.convert())
    if description.unknown:  # The converter shuffles the outputs, and programs take the first for the scores.
        graph = schema_py_generated.Model.GetRootAs(buffer).Subgraphs(0)
        outputs = graph.OutputsAsNumpy()
        outputs[:] = sorted(outputs, key=lambda index: -graph.Tensors(index).ShapeLength())
    path.write_bytes(buffer)
    # A zip after the graph is where LiteRT's own tools keep a model's files.
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(FILE, description.to_json())


def _on_tensorflow(format: str, model: keras.Model, description: Description, path: Path) -> None:
    refuse_own_layers(model, f"The process that writes {format} from this backend", _WAY_OUT)
    import_tensorflow(f"The format {format}, on any backend,")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        model.save(Path(folder, "model.keras"))
        Path(folder, FILE).write_text(description.to_json(), "utf-8")
        code = f"import sys; from {__name__} import _main; _main(*sys.argv[1:])"
        environment = {
            "KERAS_BACKEND": "tensorflow",
            "CUDA_VISIBLE_DEVICES": "-1",  # The GPUs are this process's.
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
            ),
        }
        done = subprocess.run(
            [sys.executable, "-P", "-c", code, folder, str(path)],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            errors="replace",
        )
    if done.returncode:
        cause = done.stderr.strip()[-400:]
        raise ValueError(f"TensorFlow could not export it: {cause} If it has layers of your own, {_WAY_OUT}.")


def _main(folder: str, path: str) -> None:
    model = keras.saving.load_model(Path(folder, "model.keras"), compile=False)
    write(model, Description.from_json(Path(folder, FILE).read_bytes(), path), Path(path))
