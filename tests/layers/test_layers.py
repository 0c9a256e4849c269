import keras
import numpy as np
import pytest
from keras import ops

from keras_vit import layers
from tests.tiny import randomize, run

TOKENS = (5, 32)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def alone(layer, shape):
    x = keras.Input(shape)
    return randomize(keras.Model(x, layer(x)))


def test_a_block_of_width_32_has_8544_parameters():
    assert alone(layers.TransformerBlock(32, 4, 64), TOKENS).count_params() == 8544


def test_attention_equals_keras_own():
    ours, x = layers.Attention(32, 4), normal(2, *TOKENS)
    y = run(alone(ours, TOKENS), x)
    stock = keras.layers.MultiHeadAttention(4, 8)
    stock.build(x.shape, x.shape)
    stock.set_weights([w.reshape(v.shape) for w, v in zip(ours.get_weights(), stock.weights, strict=True)])
    expected, probabilities = stock(x, x, return_attention_scores=True)
    np.testing.assert_allclose(y, ops.convert_to_numpy(expected), atol=1e-5)
    found = ours.probabilities(ops.convert_to_tensor(x))
    np.testing.assert_allclose(ops.convert_to_numpy(found), ops.convert_to_numpy(probabilities), atol=1e-6)


def test_the_class_token_alone_equals_the_full_block():
    x = normal(2, *TOKENS)
    full = run(alone(layers.TransformerBlock(32, 4, 64), TOKENS), x)
    first = run(alone(layers.TransformerBlock(32, 4, 64, output_tokens=1), TOKENS), x)
    np.testing.assert_allclose(first, full[:, :1], atol=1e-5)


def test_stochastic_depth_drops_whole_samples_and_rescales_the_rest():
    keras.utils.set_random_seed(0)
    unit = layers.ResNetUnit(2, groups=2, drop_path_rate=0.25)
    model, x = alone(unit, (2, 2, 8)), np.repeat(normal(1, 2, 2, 8), 400, axis=0)
    branch = run(model, x) - x
    trained = ops.convert_to_numpy(model(x, training=True)) - x
    dropped = np.abs(trained).max(axis=(1, 2, 3)) == 0
    assert 0.18 < dropped.mean() < 0.32
    np.testing.assert_allclose(trained[~dropped], branch[~dropped] / 0.75, atol=1e-4)


@pytest.mark.parametrize("rate", ["dropout_rate", "attention_dropout_rate", "drop_path_rate"])
def test_each_dropout_acts_in_training_with_a_new_mask_every_call(rate):
    model, x = alone(layers.TransformerBlock(32, 4, 64, **{rate: 0.5}), TOKENS), normal(16, *TOKENS)
    first, second, plain = (ops.convert_to_numpy(model(x, training=t)) for t in (True, True, False))
    assert np.abs(first - second).max() > 0.01
    np.testing.assert_allclose(plain, run(alone(layers.TransformerBlock(32, 4, 64), TOKENS), x), atol=1e-5)


@pytest.mark.one_backend
@pytest.mark.oldest_keras
def test_frozen_quantised_and_keras_lora_sublayers_reload_as_they_were(tmp_path):
    block, x = layers.TransformerBlock(32, 4, 64), normal(2, *TOKENS)
    model = alone(block, TOKENS)
    block.attention.trainable = False
    block.attention.key.trainable = True
    block.mlp.hidden.quantize("int8")
    block.mlp.out.enable_lora(2)
    model.save(tmp_path / "block.keras")
    loaded = keras.saving.load_model(tmp_path / "block.keras")

    def state(m):
        return [(v.path.split("/")[-2:], v.dtype, v.trainable) for v in m.weights]

    assert state(loaded) == state(model)
    np.testing.assert_allclose(run(loaded, x), run(model, x), atol=1e-6)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.TransformerBlock(30, 4, 64), "multiple of heads=4"),
        (lambda: layers.TransformerBlock(32, 4, 64, dropout_rate=1), "dropout_rate=1"),
        (lambda: layers.PatchEmbedding(32, 5)(keras.Input((12, 10, 3))), "10x10 or 15x10"),
        (lambda: layers.PositionEmbedding(3)(keras.Input(TOKENS)), "make 10 tokens"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
