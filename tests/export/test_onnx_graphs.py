"""The blocks and merges that are written as ONNX, against the Keras layers."""

import dataclasses

import numpy as np
import pytest

import keras_vit as kv
from keras_vit.export import onnx_merging, onnx_writer, quantizing
from tests.tiny import LATER, TINY_VIT, pixels, randomized, run

pytestmark = pytest.mark.backends(
    "tensorflow"
)  # Its converter starts soonest; the nodes are the same on all.
CONFIGS = {
    "dinov2": dataclasses.replace(LATER["dinov2"], depth=3),
    "siglip_clip": dataclasses.replace(LATER["siglip_clip"], qk_scale=0.2, qkv_bias=False),
    "class_token": dataclasses.replace(TINY_VIT, depth=3),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_one_graph_gives_the_model_under_any_schedule(name, tmp_path):
    pytest.importorskip("tf2onnx")
    runtime = pytest.importorskip("onnxruntime")
    model = randomized(config := CONFIGS[name], classifier_activation=None)
    graph = onnx_writer.convert(model, kv.models.describe(model).input, tmp_path, fold=True)
    images = pixels(config.image_size, 3)
    for counts in ([0, 0, 0], [3, 0, 2], [99, 99, 99]):
        merged = onnx_merging.merged(graph, model, counts := counts[: config.depth])
        (found,) = runtime.InferenceSession(merged.SerializeToString()).run(None, {"images": images})
        expected = kv.with_token_merging(model, counts)(images)
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert np.abs(found - run(model, images)).max() > 1e-2


def test_guided_merging_spares_what_the_class_token_attends_to(tmp_path):
    pytest.importorskip("tf2onnx")
    runtime = pytest.importorskip("onnxruntime")
    model, images = randomized(TINY_VIT, classifier_activation=None), pixels((16, 16), 1)
    graph = onnx_writer.convert(model, kv.models.describe(model).input, tmp_path)
    merged = onnx_merging.merged(graph, model, [3, 0], guided=True)
    (ranking,) = (node for node in merged.graph.node if node.op_type == "TopK" and len(node.attribute) == 0)
    for name in (ranking.output[1], "block_0/key", "block_0/softmax"):
        merged.graph.output.add(name=name)
    _, order, keys, weights = runtime.InferenceSession(merged.SerializeToString()).run(
        None, {"images": images}
    )
    keys = keys[0].reshape(17, 4, -1).mean(axis=1)
    keys /= np.linalg.norm(keys, axis=1, keepdims=True)
    distance = 1.01 - (keys[2::2] @ keys[1::2].T).max(axis=1)
    assert order[0].tolist() == np.argsort(distance * weights[0, :, 0, 2::2].mean(axis=0)).tolist()
    assert order[0].tolist() != np.argsort(distance).tolist()


@pytest.mark.parametrize("config", [TINY_VIT, LATER["dinov3"]], ids=["written", "converted"])
def test_smoothing_keeps_the_output_and_lessens_the_rounding_error(config, tmp_path):
    pytest.importorskip("tf2onnx")
    runtime = pytest.importorskip("onnxruntime")
    model, images = randomized(config, classifier_activation=None), pixels((16, 16), 8)
    block, outlier = model.get_layer("block_0"), np.float32([100] + [1] * 31)
    block.mlp_norm.gamma.assign(block.mlp_norm.gamma * outlier)
    block.mlp.hidden.kernel.assign(block.mlp.hidden.kernel / outlier[:, None])
    graph = onnx_writer.convert(model, kv.models.describe(model).input, tmp_path, fold=True)
    smooth, products = quantizing.prepare(graph, images, convolutions=False)
    assert len(products) == 6 + 2  # The last block computes only keys and values for every token.

    def error(proto):
        (found,) = runtime.InferenceSession(proto.SerializeToString()).run(None, {"images": images})
        return np.abs(found - run(model, images)).mean()

    assert error(smooth) < 1e-5
    rounded = [error(quantizing.dynamic(each, tmp_path, products)) for each in (smooth, graph)]
    assert rounded[0] < rounded[1] / 3
