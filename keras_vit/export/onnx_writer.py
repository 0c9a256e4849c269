"""ONNX from each backend, and OpenVINO from that."""

from __future__ import annotations

import logging
import shutil
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit.extras import require
from keras_vit.layers.backend_ops import textbook_forms
from keras_vit.runtimes.description import KEY, Description

# One ONNX file holds less than 2 GiB.
_MAX_BYTES = 2**31 - 2**25
_CONVERTERS = {"jax": "jax2onnx", "tensorflow": "tf2onnx", "torch": "onnxscript"}


@textbook_forms()
def write_onnx(model: keras.Model, description: Description, path: Path) -> None:
    backend = keras.backend.backend()
    onnx, *_ = (
        require(name, f"export-{backend}", f"ONNX from {backend}")
        for name in ("onnx", "onnxruntime", _CONVERTERS[backend])
    )
    if 4 * model.count_params() > _MAX_BYTES:
        raise ValueError(
            f"{model.count_params():,} weights exceed the 2 GiB of an ONNX file; export a SavedModel."
        )
    shape = (*description.input.size, description.input.channels)
    if backend == "torch":
        _from_torch(model, shape, path)
    else:
        model(np.zeros((1, *shape), "float32"))  # Keras refuses a model that was never called.
        signature = [keras.InputSpec(shape=(None, *shape), dtype="float32", name="images")]
        model.export(str(path), format="onnx", input_signature=signature, verbose=False)
    if description.quantize:
        _quantize(path)
    graph = onnx.load(path)
    graph.metadata_props.add(key=KEY, value=description.to_json())
    onnx.save(graph, path)
    # JAX's converter puts large weights in a second file. They are in the first now, as the check will show.
    for other in set(path.parent.iterdir()) - {path}:
        other.unlink()


def _from_torch(model: keras.Model, shape: tuple[int, ...], path: Path) -> None:
    """Given a dynamic batch, Keras picks torch's old exporter, which fails on layer norms."""
    import torch

    class Inference(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, images: Any) -> Any:
            return self.model(images, training=False)

    # torch would take a batch of 1 for a constant.
    sample, batch = keras.ops.zeros((2, *shape)), {0: torch.export.Dim("batch")}
    program = torch.onnx.export(
        Inference().eval(),
        (sample,),
        dynamo=True,
        dynamic_shapes=(batch,),
        input_names=["images"],
        verbose=False,
    )
    program.save(path, external_data=False)


def _quantize(path: Path) -> None:
    from onnxruntime import quantization

    exact = path.with_name(f"float32_{path.name}")
    shutil.move(path, exact)
    # The quantiser logs a line for each tensor, and advice that does not apply, to the root logger.
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        # The reduced range keeps CPUs without VNNI from overflowing. Integer convolutions are slower.
        quantization.quantize_dynamic(
            exact, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True
        )
    finally:
        logging.disable(level)
    exact.unlink()


def write_openvino(model: keras.Model, description: Description, path: Path) -> None:
    openvino = require("openvino", "openvino", "OpenVINO")
    write_onnx(model, description, source := path.with_suffix(".onnx"))
    converted = openvino.Core().read_model(str(source))
    converted.set_rt_info(description.to_json(), [KEY])
    openvino.save_model(converted, str(path), compress_to_fp16=False)
    source.unlink()
