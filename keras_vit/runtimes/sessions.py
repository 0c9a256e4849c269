"""Opening each kind of export in its own runtime. Each gives a function on batches, and the stored text."""

from __future__ import annotations

import importlib
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.runtimes.description import FILE, KEY

Opened = tuple[Callable[[np.ndarray], list[np.ndarray]], str | bytes | None]


def require(module: str, purpose: str, install: str) -> Any:
    """Import an optional package, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        where = " in the clone of keras_vit" if "[" in install else ""
        raise ImportError(f"{purpose} needs {module} ({error}); run pip install {install}{where}.") from error


def onnx(path: Path) -> Opened:
    runtime = require("onnxruntime", "Running ONNX", '".[export]"')
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda batch: session.run(None, {name: batch}), session.get_modelmeta().custom_metadata_map.get(
        KEY
    )


def openvino(path: Path) -> Opened:
    core = require("openvino", "OpenVINO", "openvino").Core()
    model = core.read_model(str(path))
    text = model.get_rt_info([KEY]).astype(str) if model.has_rt_info([KEY]) else None
    # On a CPU with bfloat16, OpenVINO would choose that by itself.
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda batch: list(compiled(batch).to_tuple()), text


def litert(path: Path) -> Opened:
    interpreter = require("ai_edge_litert.interpreter", "LiteRT", "ai-edge-litert").Interpreter(str(path))
    run, text = interpreter.get_signature_runner(), None
    (name,) = run.get_input_details()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            text = archive.read(FILE) if FILE in archive.namelist() else None
    return lambda batch: _in_order(run(**{name: batch})), text


def saved_model(path: Path) -> Opened:
    loaded = require("tensorflow", "A SavedModel", '".[tensorflow]"').saved_model.load(str(path))
    stored = path / "assets.extra" / FILE

    def run(batch: np.ndarray) -> list[np.ndarray]:
        outputs = loaded.serve(batch)
        return [each.numpy() for each in (outputs if isinstance(outputs, list | tuple) else [outputs])]

    return run, stored.read_bytes() if stored.is_file() else None


def _in_order(outputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    """They are called output_0, output_1 and so on."""
    return [outputs[name] for name in sorted(outputs, key=lambda name: (len(name), name))]


RUNTIMES = {"onnx": onnx, "openvino": openvino, "litert": litert, "saved_model": saved_model}
