"""Opening each kind of export in its own runtime. Each gives a function on batches, and the stored text."""

from __future__ import annotations

import threading
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from keras_vit.extras import require
from keras_vit.runtimes.description import FILE, KEY
from keras_vit.tensorflow_import import import_tensorflow

Run = Callable[[np.ndarray], list[np.ndarray]]
Opened = tuple[Run, str | bytes | None]


def onnx(path: Path) -> Opened:
    runtime = require("onnxruntime", "export", "Running ONNX")
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda batch: session.run(None, {name: batch}), session.get_modelmeta().custom_metadata_map.get(
        KEY
    )


def openvino(path: Path) -> Opened:
    core = require("openvino", "openvino", "OpenVINO").Core()
    model = core.read_model(str(path))
    text = model.get_rt_info([KEY]).astype(str) if model.has_rt_info([KEY]) else None
    # On a CPU with bfloat16, OpenVINO would choose that by itself.
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return _one_at_a_time(lambda batch: list(compiled(batch).to_tuple())), text


def litert(path: Path) -> Opened:
    interpreter = require("ai_edge_litert.interpreter", "litert", "LiteRT").Interpreter(str(path))
    run, text = interpreter.get_signature_runner(), None
    (name,) = run.get_input_details()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            text = archive.read(FILE) if FILE in archive.namelist() else None
    return _one_at_a_time(lambda batch: _in_order(run(**{name: batch}))), text


def saved_model(path: Path) -> Opened:
    loaded = import_tensorflow("A SavedModel").saved_model.load(str(path))
    stored = path / "assets.extra" / FILE

    def run(batch: np.ndarray) -> list[np.ndarray]:
        outputs = loaded.serve(batch)
        return [each.numpy() for each in (outputs if isinstance(outputs, list | tuple) else [outputs])]

    return run, stored.read_bytes() if stored.is_file() else None


def _one_at_a_time(run: Run) -> Run:
    """For a runtime that keeps one set of input and output buffers."""
    lock = threading.Lock()

    def locked(batch: np.ndarray) -> list[np.ndarray]:
        with lock:
            return run(batch)

    return locked


def _in_order(outputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    """They are called output_0, output_1 and so on."""
    return [outputs[name] for name in sorted(outputs, key=lambda name: (len(name), name))]


RUNTIMES = {"onnx": onnx, "openvino": openvino, "litert": litert, "saved_model": saved_model}
