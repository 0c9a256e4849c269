import dataclasses

import keras
import numpy as np
import pytest
from keras import ops

from keras_vit import layers
from keras_vit.layers.interpolation import interpolation_matrix
from keras_vit.models.graph.lookup import named_weights
from keras_vit.models.surgery import with_resolution
from tests.tiny import TINY_VIT, pixels, randomized, run

METHODS = ("aligned_bilinear", "bilinear", "bicubic", "bicubic_antialias")
RNG = np.random.default_rng(0)
SIZES = [(RNG.integers(1, 25, 2).tolist(), RNG.integers(1, 40, 2).tolist()) for _ in range(40)]


def resized(table, new, method):
    rows, columns = (interpolation_matrix(a, b, method) for a, b in zip(table.shape, new, strict=True))
    return rows @ table @ columns.T


@pytest.mark.one_backend
def test_aligned_corners_equal_scipy():
    ndimage = pytest.importorskip("scipy.ndimage")
    for old, new in SIZES:
        table = RNG.normal(size=old)
        # With its default mode, SciPy zeroes the last row for some sizes through rounding.
        expected = ndimage.zoom(table, np.divide(new, old), order=1, mode="nearest")
        np.testing.assert_allclose(resized(table, new, "aligned_bilinear"), expected, atol=1e-6)


@pytest.mark.one_backend
def test_aligned_bicubic_equals_torch():
    torch = pytest.importorskip("torch")
    for old, new in SIZES:
        table = RNG.normal(size=old)
        expected = torch.nn.functional.interpolate(
            torch.tensor(table)[None, None], new, mode="bicubic", align_corners=True
        )
        np.testing.assert_allclose(resized(table, new, "aligned_bicubic"), expected[0, 0], atol=1e-6)


@pytest.mark.one_backend
@pytest.mark.parametrize("method", METHODS[1:])
def test_half_pixel_resizing_equals_torch(method):
    torch = pytest.importorskip("torch")
    mode, _, antialias = method.partition("_")
    for old, new in SIZES:
        if new[1] == 1:  # Asked for one column, torch's antialiased kernel repeats its first row.
            old, new = old[::-1], new[::-1]
        table = RNG.normal(size=old)
        expected = torch.nn.functional.interpolate(
            torch.tensor(table)[None, None], new, mode=mode, antialias=bool(antialias)
        )
        np.testing.assert_allclose(resized(table, new, method), expected[0, 0], atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_a_size_known_only_at_run_time_gives_the_same_matrix(method):
    for old, new in ((4, 9), (9, 4), (3, 1)):
        found = ops.convert_to_numpy(interpolation_matrix(old, ops.convert_to_tensor(new), method))
        np.testing.assert_allclose(found, interpolation_matrix(old, new, method), atol=1e-5)


def added(layer, tokens, width):
    return ops.convert_to_numpy(layer(np.zeros((1, tokens, width), "float32")))[0]


def test_sincos_positions_follow_big_vision():
    found = added(layers.PositionEmbedding((2, 3), 1, "sincos2d"), 7, 16)
    w = 10_000.0 ** (-np.arange(4) / 3)
    patches = [
        np.r_[np.sin(x * w), np.cos(x * w), np.sin(y * w), np.cos(y * w)] for y in range(2) for x in range(3)
    ]
    np.testing.assert_allclose(found, [np.zeros(16), *patches], atol=1e-6)


def test_learned_2d_positions_join_a_column_and_a_row_vector():
    layer = layers.PositionEmbedding((2, 3), 0, "learned_2d")
    found = added(layer, 6, 8)
    rows, columns = layer.rows.numpy(), layer.columns.numpy()
    np.testing.assert_allclose(found, [np.r_[x, y] for y in rows for x in columns], atol=1e-7)


@pytest.mark.one_backend
def test_without_positions_the_order_of_patches_does_not_matter():
    model, x = randomized(dataclasses.replace(TINY_VIT, positions="none")), pixels((16, 16))
    assert not [name for name in named_weights(model) if "position" in name]
    np.testing.assert_allclose(run(model, np.roll(x, 4, axis=1)), run(model, x), atol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [{"position_resize": "bicubic_antialias"}, {"positions": "learned_2d"}, {"positions": "sincos2d"}],
)
def test_resizing_at_call_time_equals_resizing_the_weights(changes):
    model = randomized(dataclasses.replace(TINY_VIT, depth=1, **changes))
    x = pixels((8, 28))
    np.testing.assert_allclose(
        run(with_resolution(model, None), x), run(with_resolution(model, (8, 28)), x), atol=1e-5
    )


@pytest.mark.oldest_keras
def test_one_model_fits_and_predicts_at_three_sizes():
    config = dataclasses.replace(TINY_VIT, depth=1, dropout_rate=0.1, attention_dropout_rate=0.1)
    model = randomized(config, input_shape=(None, None, 3))
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    table = named_weights(model)["position_embedding/table"]
    for size in ((16, 16), (24, 32), (12, 8)):
        x, before = pixels(size), table.numpy().copy()
        model.fit(x, np.array([0, 1]), verbose=0)
        assert np.abs(table.numpy() - before)[0, 1:].max() > 1e-5
        assert model.predict(x, verbose=0).shape == (2, 5)
    np.testing.assert_allclose(model.predict(x, verbose=0), run(with_resolution(model, size), x), atol=1e-5)
    with pytest.raises(Exception, match=r"16x16 or 20x16|reshape"):
        model(pixels((18, 16)))
