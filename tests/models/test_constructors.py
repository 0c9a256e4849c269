import dataclasses
import math

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.models.constructors import construct
from keras_vit.models.graph.lookup import named_weights, output_activation
from keras_vit.models.shapes import weight_shapes
from keras_vit.models.weights import snapshot
from tests.tiny import FAMILIES, TINY_BIT, TINY_HYBRID, TINY_VIT, pixels, randomize, randomized, run

X = pixels((16, 16))


@pytest.fixture(scope="module")
def start():
    """A pre-trained checkpoint: `pre_logits` and a multi-label head."""
    config = dataclasses.replace(TINY_VIT, pre_logits=True, multi_label=True, head_bias=-10)
    return snapshot(randomized(config, class_names=list("abcde")))


@pytest.mark.one_backend
def test_initial_values_follow_the_reference():
    keras.utils.set_random_seed(0)
    config = kv.ViTConfig(
        image_size=64, width=256, depth=1, heads=4, mlp_width=512, pre_logits=True, head_bias=-10
    )
    w = {name: v.numpy() for name, v in named_weights(kv.VisionTransformer(config)).items()}
    for name, fan_in in (("patch_embedding/kernel", 768), ("pre_logits/dense/kernel", 256)):
        assert w[name].std() == pytest.approx(fan_in**-0.5, rel=0.02)
        assert np.abs(w[name]).max() == pytest.approx(2 / 0.8796 * fan_in**-0.5, rel=0.01)
    for name, fans in (("attention/query", 512), ("attention/out", 512), ("mlp/hidden", 768)):
        assert np.abs(w[f"block_0/{name}/kernel"]).max() == pytest.approx(math.sqrt(6 / fans), rel=0.01)
    assert w["position_embedding/table"].std() == pytest.approx(0.02, rel=0.05)
    assert w["block_0/mlp/out/bias"].std() == pytest.approx(1e-6, rel=0.2)
    assert not w["class_token/token"].any() and not w["head/dense/kernel"].any()
    assert (w["head/dense/bias"] == -10).all()
    assert not np.array_equal(w["block_0/attention/query/kernel"], w["block_0/attention/key/kernel"])


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "changes",
    [
        {"pooling": "map", "positions": "learned_2d"},
        {"pooling": "avg", "class_token": True, "norm_after_pooling": True, "qkv_bias": False},
        {"distillation_token": True, "positions": "sincos2d"},
        {"pre_logits": True, "classes": 0, "channels": 5, "image_size": (8, 12)},
    ],
)
def test_weight_shapes_agree_with_the_built_model(changes):
    config = dataclasses.replace(TINY_VIT, **changes)
    assert {v.path: tuple(v.shape) for v in randomized(config).weights} == weight_shapes(config)


def test_backbone_outputs_are_views_of_the_whole_sequence(start):
    def output(pooling):
        return run(construct(start, include_top=False, pooling=pooling), X)

    tokens = output("tokens")
    assert tokens.shape == (2, 17, 32)
    np.testing.assert_allclose(output(None), tokens[:, 1:].reshape(2, 4, 4, 32), atol=1e-5)
    np.testing.assert_allclose(output("token"), tokens[:, 0], atol=1e-5)
    np.testing.assert_allclose(output("avg"), tokens[:, 1:].mean(axis=1), atol=1e-5)
    np.testing.assert_allclose(output("max"), tokens[:, 1:].max(axis=1), atol=1e-5)

    w, classifier = start.arrays, construct(start, classifier_activation=None)
    hidden = np.tanh(tokens[:, 0] @ w["pre_logits/dense/kernel"] + w["pre_logits/dense/bias"])
    np.testing.assert_allclose(
        run(classifier, X), hidden @ w["head/dense/kernel"] + w["head/dense/bias"], atol=1e-5
    )
    assert classifier.get_layer("block_1").output.shape == (None, 1, 32)


@pytest.mark.one_backend
def test_the_head_is_kept_for_its_own_count_and_replaced_otherwise(start):
    for classes in (None, 5, np.int64(5)):
        kept = construct(start, classes=classes)
        assert kv.metadata_of(kept).class_names == tuple("abcde")
        assert output_activation(kept) == "sigmoid"
        np.testing.assert_array_equal(
            kept.get_layer("head").get_weights()[0], start.arrays["head/dense/kernel"]
        )
    for classes, names in ((3, None), (list("vwxyz"), tuple("vwxyz")), (np.array(["p", "q"]), ("p", "q"))):
        new = construct(start, classes=classes)
        assert kv.metadata_of(new).class_names == names
        assert output_activation(new) == "softmax"
        assert "pre_logits" not in [layer.name for layer in new.layers]
        assert not any(w.any() for w in new.get_layer("head").get_weights())
    multi_label = construct(start, classes=3, classifier_activation=keras.activations.sigmoid)
    assert kv.metadata_of(multi_label).config.multi_label
    np.testing.assert_allclose(run(multi_label, X), 0.5)


@pytest.mark.one_backend
def test_rescaling_inside_equals_rescaling_outside(start):
    rule = kv.Preprocessing(mean=(0.4, 0.5, 0.6), std=(0.1, 0.2, 0.3))
    start = dataclasses.replace(start, preprocessing=rule)
    outside = run(
        construct(start, include_preprocessing=False), ((X / 255 - rule.mean) / rule.std).astype("float32")
    )
    np.testing.assert_allclose(run(construct(start), X.astype("uint8")), outside, atol=1e-5)


@pytest.mark.one_backend
def test_one_channel_equals_grey_on_three(start):
    grey = X[..., :1]
    expected = run(construct(start), np.repeat(grey, 3, axis=-1))
    np.testing.assert_allclose(run(construct(start, input_shape=(16, 16, 1)), grey), expected, atol=1e-5)


@pytest.mark.one_backend
@pytest.mark.parametrize("family", FAMILIES)
def test_extra_channels_start_without_effect(family):
    model = randomized(FAMILIES[family])
    x = pixels(FAMILIES[family].image_size, channels=5)
    wider = construct(snapshot(model), input_shape=x.shape[1:])
    np.testing.assert_allclose(run(wider, x), run(model, x[..., :3]), atol=2e-4)


@pytest.mark.parametrize("family", ["hybrid", "bit"])
def test_mixed_precision_keeps_float32_weights_and_scores(family):
    config = FAMILIES[family]
    model, x = randomized(config, dtype="mixed_bfloat16"), pixels(config.image_size)
    assert {v.dtype for v in model.weights} == {model.output.dtype} == {"float32"}
    assert model.get_layer("pooling").output.dtype == "bfloat16"
    assert 0 < np.abs(run(model, x) - run(randomized(config), x)).max() < 0.05


@pytest.mark.one_backend
def test_input_tensor_may_come_from_a_users_layer(start):
    images = keras.Input((16, 16, 3))
    model = construct(start, input_tensor=keras.layers.Rescaling(255)(images))
    np.testing.assert_allclose(run(model, X / 255), run(construct(start), X), atol=1e-5)


@pytest.mark.one_backend
def test_stochastic_depth_rises_from_zero():
    model = randomized(dataclasses.replace(TINY_VIT, depth=3), drop_path_rate=0.2, dropout_rate=0.1)
    assert [(b.drop_path_rate, b.dropout_rate) for b in kv.models.blocks_of(model)] == [
        (0, 0.1),
        (0.1, 0.1),
        (0.2, 0.1),
    ]


@pytest.mark.one_backend
def test_a_hybrid_takes_any_keras_stem(tmp_path):
    images = keras.Input((19, 19, 3))
    stem = keras.Model(
        images, keras.layers.BatchNormalization()(keras.layers.Conv2D(6, 3, 2)(images)), name="mine"
    )
    before = stem.get_weights()[0]
    model = kv.VisionTransformer(
        dataclasses.replace(TINY_VIT, patch_size=3, image_size=18), stem=stem, input_shape=(19, 19, 3)
    )
    np.testing.assert_array_equal(stem.get_weights()[0], before)
    randomize(model.get_layer("head"))
    assert model.get_layer("position_embedding").output.shape == (None, 10, 32)
    model.save(tmp_path / "hybrid.keras")
    x = pixels((19, 19))
    np.testing.assert_array_equal(run(kv.load_pretrained(tmp_path / "hybrid.keras"), x), run(model, x))
    x = pixels((25, 13))
    np.testing.assert_allclose(
        run(kv.with_resolution(model, (25, 13)), x), run(kv.with_resolution(model, None), x), atol=1e-5
    )
    with pytest.raises(ValueError, match="No checkpoint format holds the stem 'mine'"):
        snapshot(model)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_shape": (18, 16, 3)}, "18x16 .* use 16x16 or 20x16"),
        ({"input_shape": (2, 2, 3)}, "use 4x4 or 8x8"),
        ({"input_shape": (16, 16)}, r"must be \(height, width, channels\)"),
        ({"input_shape": (None, 16, 3)}, "None, None, 3"),
        ({"input_shape": (3, 16, 16)}, r"channels first; use \(16, 16, 3\)"),
        ({"input_shape": (16, 16, 2)}, "cannot be fitted to 2"),
        ({"include_top": False, "pooling": "mean"}, 'pooling="mean" is not known'),
        ({"pooling": "avg"}, "does not go with this head"),
        ({"classes": "cat"}, "list of names"),
        ({"classes": {"cat", "dog"}}, "in class order"),
        ({"classes": ["cat", "cat"]}, "'cat' more than once"),
        ({"classes": 0}, "classes=0"),
        ({"classes": 2.5}, "classes=2.5"),
        ({"classes": 1, "classifier_activation": "softmax"}, "softmax over one class"),
        ({"classifier_activation": "relu"}, 'classifier_activation="relu"'),
        ({"dropout_rate": 1.5}, "dropout_rate=1.5"),
    ],
)
def test_bad_arguments_are_named(start, arguments, message):
    with pytest.raises(ValueError, match=message):
        construct(start, **arguments)


@pytest.mark.one_backend
def test_token_pooling_needs_a_token():
    for config in (TINY_BIT, dataclasses.replace(TINY_HYBRID, pooling="avg")):
        with pytest.raises(ValueError, match="has none"):
            randomized(config, include_top=False, pooling="token")


@pytest.mark.one_backend
@pytest.mark.parametrize("dtype", ["float16", "mixed_float16"])
def test_dinov3_refuses_float16(dtype):
    with pytest.raises(ValueError, match="overflow in float16"):
        kv.DINOv3S16(weights=None, dtype=dtype)


def test_float16_gets_loss_scaling_from_a_plain_compile():
    model = kv.with_head(randomized(TINY_VIT, dtype="mixed_float16"), 2)
    model.compile("sgd", "sparse_categorical_crossentropy")
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert model.predict_on_batch(X).dtype == "float32"


@pytest.mark.parametrize("shape", [(19, 17, 3), (None, None, 3)])
def test_a_dropped_edge_is_ignored(shape):
    x, config = pixels((19, 17)), dataclasses.replace(TINY_VIT, image_size=(19, 17), drop_edge=True)
    expected = run(randomized(TINY_VIT), x[:, :16, :16])
    np.testing.assert_allclose(run(randomized(config, input_shape=shape), x), expected, atol=1e-6)


@pytest.mark.one_backend
def test_a_checkpoints_own_names_are_classes_although_two_are_equal():
    names = ["crane", "crane", *map(str, range(998))]
    assert kv.metadata_of(randomized(TINY_VIT, classes=names)).class_names == tuple(names)
    with pytest.raises(ValueError, match="more than once"):
        randomized(TINY_VIT, classes=["cat", "dog"] * 500)


@pytest.mark.one_backend
def test_a_regression_head_gives_values_until_it_is_replaced():
    config = dataclasses.replace(TINY_VIT, classes=1, regression=True)
    logits = randomized(dataclasses.replace(TINY_VIT, classes=1), classifier_activation=None)
    np.testing.assert_array_equal(
        run(model := randomized(config), pixels((16, 16))), run(logits, pixels((16, 16)))
    )
    assert kv.metadata_of(kv.with_head(model, 1)).activation == "sigmoid"
    with pytest.raises(ValueError, match="regression head"):
        randomized(config, classifier_activation="sigmoid")
