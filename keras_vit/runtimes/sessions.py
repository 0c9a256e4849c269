"""Opening each kind of export in its own runtime. Each gives a function on batches, and the stored text."""

from __future__ import annotations

import importlib
import os
import threading
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np

from keras_vit._utils.extras import import_tensorflow, require
from keras_vit.runtimes.description import FILE, KEY, UNKNOWN, Description

Run = Callable[[np.ndarray], list[np.ndarray]]
Opened = tuple[Run, str | bytes | None]

_EXTRAS = {
    "onnxruntime": ("export", "Running ONNX"),
    "openvino": ("openvino", "OpenVINO"),
    "nncf": ("tune", "Tuning for OpenVINO"),
}


def import_runtime(name: str) -> ModuleType:
    """Import one of these with its usage statistics off. Each would send some as it is imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # NNCF's go through OpenVINO's package.
    return require(name, *_EXTRAS[name])


def has_bfloat16() -> bool:
    """Whether OpenVINO would choose it for this CPU. Where it is emulated, it is slower than float32."""
    openvino = import_runtime("openvino")
    return openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT") == openvino.Type.bf16


def int8_may_overflow() -> bool:
    """Without VNNI, x86 adds pairs of 8-bit products in 16 bits, which hold them only if weights have 7."""
    features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return bool(features.get("SSE2") and not features.get("AVX512VNNI"))


def onnx(path: Path) -> Opened:
    runtime = import_runtime("onnxruntime")
    settings = runtime.SessionOptions()
    # For earlier releases' 8-bit weights: where their sums could overflow, this takes a slower kernel.
    settings.add_session_config_entry("session.x64quantprecision", "1")
    session = runtime.InferenceSession(str(path), settings, ["CPUExecutionProvider"])
    name, text = session.get_inputs()[0].name, session.get_modelmeta().custom_metadata_map.get(KEY)
    return lambda batch: session.run(None, {name: batch}), text


def openvino(path: Path) -> Opened:
    core = import_runtime("openvino").Core()
    core.set_property({"ENABLE_MMAP": False})  # Windows cannot move or replace a mapped file.
    model = core.read_model(str(path))
    text = model.get_rt_info([KEY]).astype(str) if model.has_rt_info([KEY]) else None
    # On a CPU with bfloat16, OpenVINO would choose that by itself.
    halves = text and Description.from_json(text, path).bfloat16 and has_bfloat16()
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "bf16" if halves else "f32"})
    return _one_at_a_time(lambda batch: list(compiled(batch).to_tuple())), text


def litert(path: Path) -> Opened:
    runtime = require("ai_edge_litert.interpreter", "litert", "LiteRT")
    interpreter = runtime.Interpreter(model_content=path.read_bytes())  # From a path, it would map the file.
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
        outputs = _in_order(outputs) if isinstance(outputs, dict) else outputs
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
    """They are called output_0, output_1 and so on, and `unknown` comes last."""
    return [outputs[name] for name in sorted(outputs, key=lambda name: (name == UNKNOWN, len(name), name))]


RUNTIMES = {"onnx": onnx, "openvino": openvino, "litert": litert, "saved_model": saved_model}
