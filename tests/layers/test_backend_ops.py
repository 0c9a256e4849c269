"""Each backend's quick forms against the forms of the paper."""

import contextlib
import dataclasses

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.layers import backend_ops
from tests.tiny import TINY_VIT, pixels, randomized, run

X = pixels((16, 16))


def outputs_and_update(model):
    before, outputs = model.get_weights(), run(model, X)
    model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
    model.train_on_batch(X, np.arange(2))
    return [outputs, *map(np.subtract, model.get_weights(), before)]


@pytest.mark.filterwarnings("error:Gradients do not exist")
@pytest.mark.parametrize(
    ("changes", "merge"),
    [
        ({"gelu": "exact"}, 3),
        pytest.param({"qkv_bias": False, "pooling": "map", "depth": 1}, 0, marks=pytest.mark.one_backend),
    ],
)
def test_outputs_and_gradients_equal_the_textbooks(changes, merge):
    results = []
    for forms in (contextlib.nullcontext, backend_ops.textbook_forms):
        with forms():
            model = kv.with_token_merging(randomized(dataclasses.replace(TINY_VIT, **changes)), merge)
            results.append(outputs_and_update(model))
    assert not np.array_equal(results[0][0], results[1][0]), "Both runs took one path."
    for quick, textbook in zip(*results, strict=True):
        np.testing.assert_allclose(quick, textbook, atol=2e-5)


@pytest.mark.backends("jax")
def test_the_form_for_gpus_gives_the_same(monkeypatch):
    config = dataclasses.replace(TINY_VIT, depth=3)
    expected = run(kv.with_token_merging(randomized(config), 3), X)
    monkeypatch.setattr(backend_ops, "has_fused_attention", lambda _: True)
    np.testing.assert_allclose(run(kv.with_token_merging(randomized(config), 3), X), expected, atol=1e-5)


def test_a_model_quantised_by_keras_saves_and_reloads(tmp_path):
    exact, model = run(randomized(TINY_VIT), X), randomized(TINY_VIT)
    model.quantize("int8")
    quantised = run(model, X)
    assert 1e-5 < np.abs(quantised - exact).max() < 0.05
    model.save(tmp_path / "int8.keras")
    loaded = kv.load_pretrained(tmp_path / "int8.keras")
    assert loaded.get_layer("block_1").attention.key.quantization_mode == "int8"
    np.testing.assert_array_equal(run(loaded, X), quantised)


@pytest.mark.backends("tensorflow")
def test_xla_is_on_for_all_but_tiny_vits(tmp_path):
    with kv.layers.initializers.blank_weights():
        large = kv.VisionTransformer(dataclasses.replace(TINY_VIT, image_size=224, depth=1, pooling="avg"))
    assert large.jit_compile and not randomized(TINY_VIT).jit_compile
    large.save(tmp_path / "large.keras")
    assert kv.load_pretrained(tmp_path / "large.keras").jit_compile
