"""An ONNX graph in 8 bits: by onnxruntime's dynamic quantiser, or calibrated on photos by NNCF.

Weights take 7 of the bits. With 8, their sums overflow on every x86 CPU that lacks VNNI.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import io
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from keras_vit.export.onnx_nodes import Nodes
from keras_vit.runtimes.sessions import import_runtime


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The quantisers log a line for each tensor and advice that does not apply, and NNCF prints its bars."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def prepare(graph: Any, photos: np.ndarray, convolutions: bool) -> tuple[Any, list[str]]:
    """A copy of `graph` that rounds well, and the names of the nodes that are worth quantising.

    Those multiply many tokens or pixels by a weight. The first layer, the head and a class token's own layers
    are cheap in float32 and costly to round, so they are left out.
    """
    runtime, proto = import_runtime("onnxruntime"), copy.deepcopy(graph)
    shapes = {each.name: each.dims for each in proto.graph.initializer}
    kinds = ("MatMul", "Conv") if convolutions else ("MatMul",)
    products = [node for node in proto.graph.node if node.op_type in kinds and node.input[1] in shapes][1:]
    if not (inputs := list(dict.fromkeys(node.input[0] for node in products))):
        return proto, []
    count, settings = len(proto.graph.output), runtime.SessionOptions()
    for name in inputs:
        proto.graph.output.add(name=name)
    settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = runtime.InferenceSession(proto.SerializeToString(), settings, ["CPUExecutionProvider"])
    del proto.graph.output[count:]
    peaks, sizes = dict[str, Any](), dict[str, int]()
    for photo in photos:
        values = session.run(inputs, {proto.graph.input[0].name: photo[None]})
        for name, x in zip(inputs, values, strict=True):
            peaks[name] = np.maximum(peaks.get(name, 0), abs(x).reshape(-1, x.shape[-1]).max(axis=0))
            sizes[name] = x.size
    products = [
        node for node in products if sizes[node.input[0]] > 2 * shapes[node.input[1]][node.op_type == "Conv"]
    ]
    _smooth(proto, [node for node in products if len(shapes[node.input[1]]) == 2], peaks)
    return proto, [node.name for node in products]


def _smooth(proto: Any, products: list[Any], peaks: dict[str, np.ndarray]) -> None:
    """SmoothQuant (Xiao et al., 2023) at strength 0.5: move half of each channel's range into the weights.

    It is only for layers that widen their input, which follow a layer norm. NNCF's own also takes those
    behind a GELU, where a few photos show too little of each channel's range.
    """
    from onnx import numpy_helper

    weights, n = {each.name: each for each in proto.graph.initializer}, Nodes(proto, "smoothing")
    readers = collections.Counter(name for node in proto.graph.node for name in node.input)
    scales, sources = dict[str, np.ndarray](), {node.output[0]: node for node in proto.graph.node}

    def multiply(name: str, factor: np.ndarray) -> None:
        weights[name].CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights[name]) * factor, name))

    for name, peak in peaks.items():
        group = [node for node in products if node.input[0] == name and readers[node.input[1]] == 1]
        if sum(weights[node.input[1]].dims[1] for node in group) <= len(peak):
            continue
        kernels = np.hstack([numpy_helper.to_array(weights[node.input[1]]) for node in group])
        largest = abs(kernels).max(axis=1)
        scale = np.sqrt(peak.clip(np.median(peak) / 2 + 1e-6) / largest.clip(np.median(largest) / 2 + 1e-6))
        for node in group:
            multiply(node.input[1], scale[:, None])
        norm = sources[name]
        own = all(each in weights and readers[each] == 1 for each in norm.input[1:])
        if norm.op_type == "LayerNormalization" and readers[name] == len(group) and own:
            for each in norm.input[1:]:
                multiply(each, 1 / scale)
        else:
            scales |= {node.name: scale for node in group}

    def visit(node: Any) -> None:
        if node.name in scales:
            node.input[0] = n.Mul(node.input[0], 1 / scales[node.name])

    n.rewrite(visit)


def dynamic(proto: Any, folder: Path, products: list[str] | None = None) -> Any:
    """With 8-bit weights, and activations scaled at run time. Integer convolutions would be slower."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    def infer_shapes(source: str, target: str) -> None:
        onnx.save(onnx.shape_inference.infer_shapes(onnx.load(source, load_external_data=False)), target)

    # On Windows, onnx's own cannot write to a path with an accent, such as many users' temporary folder.
    any_path = mock.patch.object(onnx.shape_inference, "infer_shapes_path", infer_shapes)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, _quietly(), any_path:
        onnx.save(proto, path := Path(scratch, "model.onnx"))
        quantize_dynamic(
            path,
            path,
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=products,
            per_channel=True,
            reduce_range=True,
        )
        return onnx.load(path)


def calibrated(proto: Any, photos: np.ndarray, products: list[str]) -> Any:
    """With 8-bit weights and activations in `products` alone, over the whole range that `photos` reach."""
    nncf = import_runtime("nncf")
    from nncf.quantization import advanced_parameters as advanced
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    others = [node.name for node in proto.graph.node if node.name not in products]
    with _quietly():
        return nncf.quantize(
            proto,
            nncf.Dataset(photos, lambda photo: {proto.graph.input[0].name: photo[None]}),
            subset_size=len(photos),
            preset=nncf.QuantizationPreset.MIXED,
            ignored_scope=nncf.IgnoredScope(names=others, validate=False),
            advanced_parameters=advanced.AdvancedQuantizationParameters(
                overflow_fix=advanced.OverflowFix.ENABLE,
                activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX,
                disable_bias_correction=True,
            ),
        )
