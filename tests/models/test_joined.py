"""A classifier on two backbones is an ordinary model."""

import dataclasses

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.inspection import heat_maps
from keras_vit.models.surgery import with_taps
from keras_vit.training.optim.layerwise import early_layers
from tests.tiny import LATER, TINY_VIT, pixels, randomize, randomized, run

OWN, OTHER = ("block_0/avg", "pre_logits"), ("block_0/token", "block_1/max", "pre_logits")
SECOND = dataclasses.replace(LATER["dinov2"], depth=3, width=16, patch_size=8, position_grid=None)
RULE = kv.Preprocessing(mean=(0.4, 0.5, 0.3), std=(0.2, 0.3, 0.25))
X = pixels((16, 16))


@pytest.fixture(scope="module")
def parts():
    first = randomized(TINY_VIT, classifier_activation=None, class_names=list("abcde"))
    return first, randomized(SECOND, 1, preprocessing=RULE)


@pytest.fixture(scope="module")
def joined(parts):
    model = with_taps(parts[0], OWN, (parts[1], OTHER))
    randomize(keras.Sequential([model.get_layer("head")]))
    return model


def test_the_head_reads_what_each_backbone_gives_alone(parts, joined, tmp_path):
    alone = np.hstack([kv.embed(with_taps(*each), X) for each in ((parts[1], OTHER), (parts[0], OWN))])
    kernel, bias = joined.get_layer("head").get_weights()
    joined.save(tmp_path / "model.keras")
    loaded = kv.load_pretrained(tmp_path / "model.keras")
    np.testing.assert_allclose(run(loaded, X), alone @ kernel + bias, atol=1e-4)
    assert kv.models.cost(kv.metadata_of(loaded).config).parameters == joined.count_params()
    assert kv.metadata_of(loaded).class_names == tuple("abcde")


@pytest.mark.backends("torch")
def test_surgery_reaches_both_backbones(parts, joined, tmp_path):
    larger = pixels((24, 24))
    alone = kv.embed(with_taps(kv.with_resolution(parts[1], 24), OTHER), larger)
    np.testing.assert_allclose(kv.embed(kv.with_resolution(joined, 24), larger)[:, :64], alone, atol=1e-5)
    joined.save(tmp_path / "model.keras")
    for new in (kv.load_pretrained(tmp_path / "model.keras", classes=["a", "b"]), kv.with_lora(joined, 2)):
        np.testing.assert_allclose(kv.embed(new, X), kv.embed(joined, X), atol=1e-5)
    assert sum("joined_block_2" in each.path for each in new.trainable_weights) == 4
    assert kv.models.blocks_of(kv.with_config(joined, dropout_rate=0.2))[-1].dropout_rate == 0.2
    np.testing.assert_array_equal(
        kv.embed(kv.with_token_merging(joined, 2), X)[:, :64], kv.embed(joined, X)[:, :64]
    )


@pytest.mark.backends("torch")
def test_named_layers_and_grids_are_the_first_backbones(parts, joined):
    for layer in ("patch_embedding", "block_0"):
        np.testing.assert_allclose(*(kv.embed(x, X, layer=layer) for x in (joined, parts[0])), atol=1e-5)
    np.testing.assert_allclose(*(run(kv.with_features(x, [-1]), X) for x in (joined, parts[0])), atol=1e-5)


@pytest.mark.one_backend
def test_depth_is_counted_in_each_backbone(joined):
    scales = kv.training.layer_rate_scales(joined, 0.5)
    names = ("head", "block_1", "joined_block_2", "joined_encoder_norm", "block_0", "joined_patch_embedding")
    assert [scales[name] for name in names] == [1, 0.5, 0.5, 1, 0.25, 0.5**4]
    frozen = {layer.name for layer in early_layers(joined, 1)}
    assert [x.name for x in kv.models.blocks_of(joined) if x.name not in frozen] == [
        "block_1",
        "joined_block_2",
    ]


@pytest.mark.backends("torch")
def test_each_backbone_can_be_inspected(parts, joined):
    for name, part in zip((None, "joined"), parts, strict=True):
        for function in (kv.inspection.attention_maps, kv.inspection.attention_distance):
            np.testing.assert_allclose(function(joined, X, vit=name), function(part, X), atol=1e-4)
        for function in (kv.inspection.position_similarity, kv.inspection.filter_components):
            np.testing.assert_allclose(function(joined, vit=name), function(part), atol=1e-4)
    assert kv.inspection.class_map(joined, X, vit="joined").shape == (2, 2, 2)
    with pytest.raises(ValueError, match="does not pick"):
        kv.inspection.attention_maps(parts[0], X, vit="joined")


@pytest.mark.backends("torch", "jax")
def test_a_heat_map_adds_up_both_backbones(parts, joined):
    kernel, bias = joined.get_layer("head").get_weights()
    maps = []
    for part, taps, rows in ((parts[0], OWN, kernel[64:]), (parts[1], OTHER, kernel[:64])):
        (alone := with_taps(part, taps)).get_layer("head").set_weights([rows, bias])
        maps.append(heat_maps.direct_effects(alone)(X[:1], np.eye(5, dtype="float32")[0]))
    found = heat_maps.direct_effects(joined)(X[:1], np.eye(5, dtype="float32")[0])
    rest = found - maps[0]
    np.testing.assert_allclose(4 * rest[::3, ::3], maps[1], atol=1e-4)
    assert rest.sum() == pytest.approx(maps[1].sum(), abs=1e-4)


def test_it_exports(joined, tmp_path):
    pytest.importorskip("onnxruntime")
    assert kv.export_model(joined, tmp_path / "model.onnx").relative_error < 1e-4


@pytest.mark.backends("tensorflow")
def test_it_exports_with_merged_tokens(joined, tmp_path):
    pytest.importorskip("onnxruntime")
    assert kv.export_model(kv.with_token_merging(joined, 3), tmp_path / "model.onnx").relative_error < 1e-4


@pytest.mark.one_backend
def test_a_joined_config_needs_taps():
    with pytest.raises(ValueError, match="needs taps in both"):
        dataclasses.replace(TINY_VIT, joined=SECOND)


@pytest.mark.one_backend
def test_a_users_layer_is_not_joined_by_its_name():
    backbone = randomized(TINY_VIT, include_top=False, pooling="token")
    own = keras.layers.Dense(3, name="joined_features")(backbone.output)
    model = keras.Model(backbone.input, keras.layers.Dense(2)(own))
    expected = run(keras.Model(backbone.input, own), X)
    np.testing.assert_allclose(kv.embed(model, X, layer="joined_features"), expected, atol=1e-5)
    assert kv.training.layer_rate_scales(model, 0.5)["joined_features"] == 1
