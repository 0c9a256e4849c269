import dataclasses

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.models.graph.lookup import named_weights
from keras_vit.models.graph.stock import is_as_built
from keras_vit.models.shapes import weight_shapes
from keras_vit.models.views import head_input_model
from keras_vit.models.weights import snapshot
from tests.tiny import FAMILIES, TINY_BIT, TINY_HYBRID, TINY_VIT, pixels, randomized, run


def values(model):
    return {name: variable.numpy().copy() for name, variable in named_weights(model).items()}


def test_the_result_has_its_own_weights():
    model = randomized(TINY_VIT)
    before = values(model)
    for new in (kv.with_resolution(model, 16), kv.with_head(model, 3), kv.with_lora(model, 2)):
        for variable in new.weights:
            variable.assign_add(keras.ops.ones(variable.shape))
    np.testing.assert_equal(values(model), before)
    assert len(model.trainable_weights) == len(before)


@pytest.mark.one_backend
def test_surgery_keeps_names_dtype_and_frozen_layers():
    model = randomized(TINY_VIT, class_names=list("abcde"), dtype="mixed_bfloat16")
    model.get_layer("block_0").trainable = False
    model.get_layer("block_1").mlp.trainable = False
    new = kv.with_resolution(model, (8, 24))
    assert new.input_shape == (None, 8, 24, 3)
    assert kv.metadata_of(new).class_names == tuple("abcde")
    assert new.get_layer("block_1").dtype_policy.name == "mixed_bfloat16"
    assert [v.path for v in new.trainable_weights] == [v.path for v in model.trainable_weights]


@pytest.mark.one_backend
@pytest.mark.parametrize("family", FAMILIES)
def test_a_frozen_backbone_gets_a_trainable_zero_head(family):
    backbone = randomized(FAMILIES[family], include_top=False)
    backbone.trainable = False
    model = kv.with_head(backbone, ["cat", "dog"], "sigmoid")
    assert [v.path for v in model.trainable_weights] == ["head/dense/kernel", "head/dense/bias"]
    assert kv.metadata_of(model).config.multi_label
    after = values(model)
    assert not after.pop("head/dense/kernel").any() and not after.pop("head/dense/bias").any()
    np.testing.assert_equal(after, values(backbone))


@pytest.mark.one_backend
def test_a_head_of_the_same_size_is_still_new():
    model = kv.with_head(
        randomized(dataclasses.replace(TINY_VIT, pre_logits=True), class_names=list("abcde")), 5
    )
    assert kv.metadata_of(model).class_names is None
    assert not values(model)["head/dense/kernel"].any() and "pre_logits/dense/kernel" not in values(model)


@pytest.mark.parametrize("family", ["vit", "bit"])
@pytest.mark.oldest_keras
def test_lora_trains_adapters_and_head_then_reloads_and_merges(family, tmp_path):
    base = randomized(FAMILIES[family], classifier_activation=None)
    model, x = kv.with_lora(base, rank=2, alpha=6), pixels(FAMILIES[family].image_size)
    before = values(model)
    assert not any(v.any() for name, v in before.items() if name.endswith("lora/up"))
    model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x, np.array([0, 1]), epochs=2, verbose=0)
    changed = {name for name, value in values(model).items() if not np.array_equal(value, before[name])}
    assert changed == {name for name in before if "lora/" in name or name.startswith("head/")}

    model.save(tmp_path / "lora.keras")
    loaded = keras.saving.load_model(tmp_path / "lora.keras")
    np.testing.assert_equal(values(loaded), values(model))
    assert {v.path for v in loaded.trainable_weights} == changed
    merged = kv.merge_lora(loaded)
    assert len(merged.trainable_weights) == len(merged.weights) == len(base.weights)
    np.testing.assert_allclose(run(merged, x), run(model, x), atol=1e-4)
    np.testing.assert_equal(dict(snapshot(model).arrays), values(merged))


def test_features_are_the_blocks_outputs_as_grids():
    full = randomized(TINY_HYBRID, include_top=False, pooling="tokens", input_shape=(32, 48, 3))
    x, classifier = pixels((32, 48)), kv.with_head(full, 2)
    tapped = keras.Model(
        full.input, [full.get_layer(n).output for n in ("stage_0_unit_0", "block_0", "block_1")]
    )
    stem, *tokens = run(tapped, x)
    found = run(kv.with_resolution(kv.with_features(classifier, ["stage_0_unit_0", 0, -1]), None), x)
    for grid, expected in zip(found, [stem, *(t[:, 1:].reshape(2, 4, 6, 32) for t in tokens)], strict=True):
        np.testing.assert_allclose(grid, expected, atol=1e-4)


@pytest.mark.one_backend
def test_features_of_a_resnet_follow_its_strides():
    model = kv.with_features(randomized(TINY_BIT), [1, 2])
    assert model.output_shape == [(None, 8, 8, 32), (None, 4, 4, 64)]
    assert run(kv.with_features(model, [0]), pixels((32, 32))).shape == (2, 8, 8, 32)


@pytest.mark.one_backend
def test_with_config_adds_what_can_be_added():
    model = kv.with_config(randomized(TINY_VIT), pre_logits=True, dropout_rate=0.1)
    assert values(model)["pre_logits/dense/kernel"].std() == pytest.approx(32**-0.5, rel=0.1)
    assert model.get_layer("block_0").dropout_rate == 0.1
    assert not values(model)["head/dense/kernel"].any()


@pytest.mark.one_backend
def test_only_an_untrained_model_gives_up_its_class_token_and_positions():
    changes = {"pooling": "avg", "positions": "sincos2d"}
    new = kv.with_config(kv.VisionTransformer(TINY_VIT), **changes)
    assert values(new).keys() == weight_shapes(dataclasses.replace(TINY_VIT, **changes)).keys()
    with pytest.raises(ValueError, match="pooling='avg' cannot be changed"):
        kv.with_config(randomized(TINY_VIT), **changes)


@pytest.mark.one_backend
def test_a_new_head_sees_what_the_backbone_gave():
    backbone, x = randomized(TINY_VIT, include_top=False, pooling="avg"), pixels((16, 16))
    np.testing.assert_allclose(kv.embed(kv.with_head(backbone, 3), x), run(backbone, x), atol=1e-6)


def quantised(model):
    model.get_layer("head").dense.quantize("int8")
    return model


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: kv.with_resolution(m, 18), "use 16x16 or 20x20"),
        (lambda m: kv.with_features(m, [2]), "no block 2; use 0 to 1"),
        (lambda m: kv.with_features(m, 1), "must be a list"),
        (lambda m: kv.with_lora(m, 0), "rank=0"),
        (lambda m: kv.with_lora(kv.with_lora(m)), "merge_lora"),
        (kv.merge_lora, "no LoRA adapters"),
        (lambda m: kv.with_config(m, depth=3), "cannot be changed"),
        (lambda m: kv.with_config(m, heads=2), "heads=2 cannot be changed"),
        (lambda m: kv.with_config(m, dropout=0.1), "can change .*dropout_rate"),
        (lambda m: kv.with_head(keras.Model(m.input, m.output[:, 3:]), 2), "would be lost"),
        (lambda m: kv.with_head(randomized(TINY_VIT, input_tensor=m.input * 255), 2), "would be lost"),
        (lambda m: kv.with_head(kv.with_features(m, [0]), 2), "lack"),
        (lambda m: kv.with_head(quantised(m), 2), "quantised"),
        (lambda m: kv.with_head(keras.Sequential([keras.Input((16, 16, 3)), m]), 2), "nested"),
        (lambda m: kv.with_head(keras.Model(m.input, keras.layers.Dense(2)(m.output)), 2), "would be lost"),
        (
            lambda m: kv.with_head(keras.Model(m.input, keras.layers.Dropout(0.1)(m.output)), 2),
            "would be lost",
        ),
        (lambda m: kv.with_head(keras.Sequential([keras.Input((4,))]), 2), "not built by keras_vit"),
    ],
)
def test_what_cannot_be_done_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        change(randomized(TINY_VIT))


@pytest.mark.backends("torch")
@pytest.mark.parametrize(
    "config",
    [TINY_BIT, TINY_VIT, dataclasses.replace(TINY_VIT, pooling="avg", norm_after_pooling=True)],
)
def test_only_a_model_that_was_neither_cut_nor_extended_is_built_again(config):
    poolings = (None, "avg", "max", *(["tokens"] if config is not TINY_BIT else []))
    models = [randomized(config, include_top=False, pooling=pooling) for pooling in poolings]
    models += [randomized(config), randomized(dataclasses.replace(config, classes=0))]
    for model in [*models, kv.with_features(models[0], [0, 1])]:
        cut = keras.Model(model.input, model.layers[-2].output)
        extended = keras.Model(model.input, keras.layers.Identity()(model.outputs[-1]))
        assert [is_as_built(each) for each in (model, cut, extended)] == [
            True,
            False,
            False,
        ]


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("start", "changes"),
    [
        ({}, {"pooling": "avg"}),
        ({}, {"pooling": "map", "positions": "learned_2d"}),
        ({"pooling": "avg"}, {"pooling": "token"}),
        ({"pooling": "map", "positions": "sincos2d"}, {"pooling": "max", "positions": "learned"}),
    ],
)
def test_an_untrained_model_takes_any_pooling_and_positions(start, changes):
    model = kv.VisionTransformer(dataclasses.replace(TINY_VIT, **start))
    new = kv.with_config(model, **changes)
    assert kv.metadata_of(new).config == dataclasses.replace(TINY_VIT, **start | changes)
    before, after = (snapshot(each).arrays for each in (model, new))
    assert {name: after[name].shape for name in after} == weight_shapes(kv.metadata_of(new).config)
    for name in after:
        if name.endswith(("kernel", "table", "rows", "probe")) and not name.startswith("head"):
            assert after[name].any(), name
        if name in before:
            np.testing.assert_allclose(
                after[name][..., -16:, :] if "table" in name else after[name],
                before[name][..., -16:, :] if "table" in name else before[name],
                atol=1e-7,
            )


@pytest.mark.one_backend
@pytest.mark.parametrize("pooling", ["avg", "max"])
@pytest.mark.parametrize(
    "config", [TINY_VIT, dataclasses.replace(TINY_VIT, pooling="avg", norm_after_pooling=True), TINY_BIT]
)
def test_a_new_head_sees_what_the_pooled_backbone_gave(config, pooling, tmp_path):
    backbone, x = randomized(config, include_top=False, pooling=pooling), pixels(config.image_size)
    kv.with_head(backbone, 3).save(tmp_path / "model.keras")
    model = kv.with_config(kv.load_pretrained(tmp_path / "model.keras"), drop_path_rate=0.1)
    np.testing.assert_allclose(run(head_input_model(model), x), run(backbone, x), atol=1e-5)


@pytest.mark.one_backend
def test_the_pixel_range_stays_with_the_model():
    model = kv.with_head(randomized(TINY_VIT, pixel_max=4095), 2)
    assert kv.data.InputSpec.of(model).preprocessing.pixel_max == 4095
    assert kv.metadata_of(kv.with_config(model, pixel_max=None)).preprocessing == kv.Preprocessing()
