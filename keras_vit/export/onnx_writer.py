"""ONNX from each backend, and OpenVINO from that."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit._utils.extras import require
from keras_vit.data import InputSpec
from keras_vit.export import onnx_blocks, onnx_merging, quantizing
from keras_vit.layers.backend_ops import textbook_forms
from keras_vit.models import surgery
from keras_vit.models.graph.lookup import metadata_of
from keras_vit.models.graph.stock import is_as_built
from keras_vit.models.novelty import with_unknown
from keras_vit.runtimes.description import KEY, UNKNOWN, Description
from keras_vit.runtimes.sessions import import_runtime

# One ONNX file holds less than 2 GiB.
_MAX_BYTES = 2**31 - 2**25
# onnxruntime has read these since 1.14.
_OPSET, _IR_VERSION = 18, 8


def write(model: keras.Model, description: Description, path: Path) -> None:
    if path.suffix.lower() == ".xml":
        import_runtime("openvino")  # If it is missing, say so before the work.
    graph = convert(model, description.input, path.parent)
    save(quantizing.dynamic(graph, path.parent) if description.quantize else graph, description, path)


def convert(model: keras.Model, spec: InputSpec, folder: Path, fold: bool = False) -> Any:
    """The model as a float32 graph. With `fold`, kernels that it computes, as BiT does, become constants."""
    backend = keras.backend.backend()
    onnx = require("onnx", f"export-{backend}", f"ONNX from {backend}")
    runtime = import_runtime("onnxruntime")
    package, converter = _CONVERTERS[backend]
    require(package, f"export-{backend}", f"ONNX from {backend}")
    if 4 * model.count_params() > _MAX_BYTES:
        raise ValueError(
            f"{model.count_params():,} weights exceed the 2 GiB of an ONNX file; export a SavedModel."
        )
    if is_as_built(model) and (options := metadata_of(model).options).token_merging:
        plain = surgery.with_token_merging(model, 0, proportional_attention=options.proportional_attention)
        if onnx_blocks.blocks_to_write(plain):
            return onnx_merging.merged(convert(plain, spec, folder, fold), plain, options.token_merging)
    blocks, view = onnx_blocks.blocks_to_write(model), with_unknown(model)
    rest = onnx_blocks.with_placeholders(view, blocks) if blocks else view
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with textbook_forms():
            rest(np.zeros((1, *spec.size, spec.channels), "float32"))  # It may never have been built.
            converter(rest, (*spec.size, spec.channels), path := Path(scratch, "model.onnx"))
        graph = onnx.load(path)
        if fold:
            settings = runtime.SessionOptions()
            settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            settings.optimized_model_filepath, settings.log_severity_level = f"{path}.folded", 3
            runtime.InferenceSession(
                str(path), settings, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
            )
            graph.graph.CopyFrom(onnx.load(f"{path}.folded", "protobuf").graph)
            for node in graph.graph.node:  # The quantisers choose nodes by name, which some lack.
                node.name = node.output[0]
    _strip_remarks(graph)
    _name_ends(graph.graph, unknown=view is not model)
    graph.ir_version = _IR_VERSION
    if blocks:
        onnx_blocks.fill_placeholders(graph, blocks)
    return graph


def _name_ends(graph: Any, unknown: bool) -> None:
    """As TensorFlow's formats name them. Each converter has names of its own."""
    names = {each.name: f"output_{index}" for index, each in enumerate(graph.output)}
    names |= {graph.output[-1].name: UNKNOWN} if unknown else {}
    for each in (*graph.output, *graph.value_info):
        each.name = names.get(each.name, each.name)
    for node in graph.node:
        for tensors in (node.input, node.output):
            tensors[:] = [names.get(name, name) for name in tensors]


def _strip_remarks(message: Any) -> None:
    """Converters put stack traces, and so this machine's paths, in these fields of nodes and tensors."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type and field.name != "type":
            value = getattr(message, field.name)
            for inner in value if isinstance(value, Sequence) else [value] * message.HasField(field.name):
                _strip_remarks(inner)


def save(graph: Any, description: Description, path: Path) -> None:
    """Write `graph` as OpenVINO's files if `path` ends in .xml, and otherwise as ONNX."""
    import onnx

    if path.suffix.lower() == ".xml":
        openvino = import_runtime("openvino")
        converted = openvino.Core().read_model(graph.SerializeToString())
        converted.set_rt_info(description.to_json(), [KEY])
        openvino.save_model(converted, str(path), compress_to_fp16=False)
    else:
        onnx.helper.set_model_props(graph, {KEY: description.to_json()})
        onnx.save(graph, path)


def _from_jax(model: keras.Model, shape: tuple[int, ...], path: Path) -> None:
    import jax
    import jax2onnx

    resize = jax.image.resize

    def predict(images: Any) -> Any:
        # While it traces, the converter swaps this for a function that needs a fixed batch size.
        jax.image.resize = resize
        return model(images, training=False)

    jax2onnx.to_onnx(
        predict,
        [("batch", *shape)],
        opset=_OPSET,
        input_names=["images"],
        return_mode="file",
        output_path=str(path),
    )


def _from_tensorflow(model: keras.Model, shape: tuple[int, ...], path: Path) -> None:
    signature = [keras.InputSpec(shape=(None, *shape), dtype="float32", name="images")]
    model.export(str(path), format="onnx", input_signature=signature, verbose=False, opset_version=_OPSET)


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
        opset_version=_OPSET,
        dynamic_shapes=(batch,),
        input_names=["images"],
        verbose=False,
    )
    program.save(path, external_data=False)


# Each backend's converter: its package, and how to call it.
_CONVERTERS = {
    "jax": ("jax2onnx", _from_jax),
    "tensorflow": ("tf2onnx", _from_tensorflow),
    "torch": ("onnxscript", _from_torch),
}
