import dataclasses
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit._utils.tensors import to_numpy
from keras_vit.inspection import heat_maps, overlay
from tests.tiny import LATER, TINY_VIT, pixels, randomized, run

SHALLOW = dataclasses.replace(TINY_VIT, depth=1)


def test_direct_effects_equal_the_sum_written_out():
    config = dataclasses.replace(SHALLOW, final_norm=False, dropout_rate=0.1, attention_dropout_rate=0.2)
    model, x, weights = randomized(config), pixels((16, 16), 1), np.float32([1, 0, -2, 0, 0])
    block = model.get_layer("block_0")
    values = to_numpy(block.attention.value(block.attention_norm(keras.Model(model.input, block.input)(x))))
    wanted = to_numpy(block.attention.out.kernel) @ to_numpy(model.get_layer("head").weights[0]) @ weights
    attention = kv.inspection.attention_maps(model, x)[0, 0, :, 0]
    terms = np.einsum("hk,khd,hd->k", attention, values.reshape(17, 4, 8), wanted.reshape(4, 8))[1:]
    found = heat_maps.direct_effects(model)(x, weights)
    np.testing.assert_allclose(found.ravel(), terms - np.median(terms), atol=1e-5)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "config",
    [
        dataclasses.replace(TINY_VIT, taps=("block_0/token", "block_0/max", "block_1/avg")),
        dataclasses.replace(SHALLOW, pooling="avg"),
        dataclasses.replace(LATER["siglip_clip"], depth=1),
    ],
    ids=["taps", "mean after the norm", "attention pooling"],
)
def test_the_map_peaks_on_the_patch_that_moved_the_score(config, monkeypatch):
    monkeypatch.delattr(heat_maps, "occlusion")
    model = randomized(config, classifier_activation=None)
    for layer in model.layers:
        if isinstance(layer, kv.layers.PositionEmbedding):  # Or places differ as much as the spot does.
            layer.set_weights([each / 10 for each in layer.get_weights()])
    x = np.full((2, *config.image_size, 3), 30, "float32")
    x[0, 4:8, 8:12] = 255, 200, 0
    (found,) = heat_maps.heat_maps_of(model, x[:1], -np.diff(run(model, x), axis=0))
    assert found[1, 2] == 1 and np.sort(found, axis=None)[-2] < 0.5


@pytest.mark.one_backend
def test_a_convolutional_model_gets_grad_cam(monkeypatch):
    monkeypatch.delattr(heat_maps, "occlusion")
    steps = [keras.layers.Conv2D(4, 4, 4), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)]
    model, x = keras.Sequential([keras.Input((16, 16, 3)), *steps]), pixels((16, 16), 2)
    steps[0].set_weights([np.ones((4, 4, 3, 4)) / 1000, np.zeros(4)])
    steps[2].set_weights([np.tile([-1.0, 1.0], (4, 1)), np.zeros(2)])
    against, towards = heat_maps.heat_maps_of(model, x, np.eye(2))
    brightness = x[1].reshape(4, 4, 4, 4, 3).mean(axis=(1, 3, 4))
    np.testing.assert_allclose(towards, brightness / brightness.max(), atol=1e-4)
    assert not against.any()


@pytest.mark.one_backend
@pytest.mark.parametrize("activation", [None, "softmax", "sigmoid"])
def test_a_model_without_a_feature_map_gets_occlusion(activation):
    dense, kernel = keras.layers.Dense(2, activation), np.zeros((10, 10, 1, 2))
    model = keras.Sequential([keras.Input((10, 10, 1)), keras.layers.Flatten(), dense])
    x, kernel[:2, 8:, :, 1] = np.zeros((1, 10, 10, 1), "uint8"), 0.002
    x[0, :2, 8:] = 255
    dense.set_weights([kernel.reshape(100, 2), np.zeros(2)])
    expected = np.zeros((5, 5))
    expected[:2, 3:] = [[0.5, 1], [0.25, 0.5]]  # One square covers the corner; 1, 2 or 4 cover these cells.
    np.testing.assert_allclose(heat_maps.heat_maps_of(model, x, np.array([[-1, 1]]))[0], expected, atol=1e-4)


@pytest.mark.one_backend
def test_an_exported_file_gets_a_report_with_heat_maps(tmp_path):
    pytest.importorskip("onnxruntime")
    model = kv.load_exported(Path(__file__).parents[1] / "compatibility/format_1/vit.onnx")
    described, x = kv.models.describe(model), pixels((20, 30), 2).astype("uint8")
    data = kv.data.from_arrays(x, kv.predict(model, x).argmin(1), class_names=described.class_names)
    assert (
        kv.evaluation.report(model, data).save(tmp_path, model).read_text("utf-8").count("Its heat map") == 2
    )


@pytest.mark.one_backend
@pytest.mark.parametrize("grey", [0, 20, 128, 255])
def test_the_heat_shows_on_any_grey(grey):
    heat = np.float32([[0, 0.1, 0.2, np.nan]])
    picture = np.asarray(overlay.painted(Image.new("RGB", (4, 1), (grey,) * 3), heat), int)[0]
    cold, warm, hot, cropped = np.ptp(picture, axis=1)
    assert cold == cropped == 0 and min(warm, hot) > 100 and picture[2].max() > 200
