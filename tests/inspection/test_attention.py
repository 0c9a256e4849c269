import dataclasses

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit import inspection
from keras_vit.inspection.attention import mean_distance
from tests.tiny import TINY_BIT, TINY_HYBRID, TINY_VIT, pixels, randomize, randomized, run

WIDE = dataclasses.replace(TINY_VIT, image_size=(8, 16))
IMAGES = pixels((8, 16), 2)


@pytest.fixture(scope="module")
def model():
    return randomized(WIDE, class_names=["a", "b, bee", "c", "d", "e"], classifier_activation=None)


@pytest.fixture(scope="module")
def maps(model):
    return inspection.attention_maps(model, IMAGES)


@pytest.fixture
def peer(model, tmp_path):
    """transformers' attention for IMAGES, still attached to its graph, and its logits."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    kv.checkpoints.save(model, tmp_path / "peer", format="transformers")
    theirs = transformers.ViTForImageClassification.from_pretrained(
        tmp_path / "peer", attn_implementation="eager"
    )
    return theirs(torch.tensor(IMAGES / 127.5 - 1).permute(0, 3, 1, 2), output_attentions=True)


def test_maps_and_the_class_map_equal_those_from_transformers(model, maps, peer):
    import torch

    assert maps.shape == (2, 2, 4, 9, 9)
    np.testing.assert_allclose(maps, torch.stack(peer.attentions, 1).detach(), atol=1e-5)
    np.testing.assert_allclose(maps.sum(-1), 1, atol=1e-5)
    gradients = torch.autograd.grad(peer.logits[0, 1] + peer.logits[1, 4], peer.attentions)
    relevance = torch.eye(9).repeat(2, 1, 1)
    for attention, gradient in zip(peer.attentions, gradients, strict=True):
        relevance = relevance + (attention * gradient).clamp(min=0).mean(1) @ relevance
    expected = relevance[:, 0, 1:].detach().numpy()
    ours = inspection.class_map(model, IMAGES, ["bee", 4])
    np.testing.assert_allclose(ours.reshape(2, 8), expected / expected.max(1, keepdims=True), atol=1e-4)


def rolled_out(maps):
    total = np.eye(maps.shape[-1])
    for layer in maps.mean(axis=2).swapaxes(0, 1):
        total = (layer + np.eye(maps.shape[-1])) / 2 @ total
    return total


def assert_proportional(grids, expected):
    expected = expected / expected.max(axis=1, keepdims=True)
    np.testing.assert_allclose(grids.reshape(expected.shape), expected, atol=1e-5)


@pytest.mark.backends("torch")
@pytest.mark.parametrize(
    ("changes", "rows", "prefix"),
    [({}, [0], 1), ({"distillation_token": True}, [0, 1], 2), ({"pooling": "avg"}, range(8), 0)],
)
def test_rollout_starts_from_what_the_head_reads(changes, rows, prefix):
    model = randomized(dataclasses.replace(WIDE, **changes))
    grids = inspection.attention_rollout(model, IMAGES)
    assert grids.shape == (2, 2, 4)
    assert_proportional(
        grids, rolled_out(inspection.attention_maps(model, IMAGES))[:, list(rows), prefix:].mean(1)
    )


@pytest.mark.backends("torch")
def test_rollout_starts_from_the_probe_of_attention_pooling():
    model = randomized(dataclasses.replace(WIDE, pooling="map"))
    tokens = run(keras.Model(model.input, model.get_layer("encoder_norm").output), IMAGES)
    start = keras.ops.convert_to_numpy(model.get_layer("pooling").attention_probabilities(tokens)).mean(1)
    expected = (start @ rolled_out(inspection.attention_maps(model, IMAGES)))[:, 0]
    assert_proportional(inspection.attention_rollout(model, IMAGES), expected)


@pytest.mark.backends("torch")
def test_distances_of_known_maps():
    assert mean_distance(np.eye(4), (2, 2), 16) == 0
    assert mean_distance(np.full((4, 4), 0.25), (2, 2), 16) == pytest.approx(13.657, abs=5e-4)
    with_token = np.full((5, 5), 0.2)
    assert mean_distance(with_token, (2, 2), 16) == pytest.approx(0.8 * 13.657, abs=5e-4)
    assert mean_distance(with_token, (2, 2), 16, renormalize=True) == pytest.approx(13.657, abs=5e-4)
    # On two rows of three, patch i + 3 lies below patch i.
    assert mean_distance(np.roll(np.eye(6), 3, axis=1), (2, 3), (10, 7)) == 10


@pytest.mark.backends("torch")
def test_distance_is_the_mean_over_images_whatever_the_batches(model):
    images = pixels((8, 16), 3)
    each = mean_distance(inspection.attention_maps(model, images, batch_size=2), (2, 4), 4, True)
    ours = inspection.attention_distance(model, iter(images), renormalize=True, batch_size=2)
    np.testing.assert_allclose(ours, each.mean(axis=0), rtol=1e-5)


def test_a_nested_and_reloaded_vit_gets_its_input_through_the_users_layers(maps, tmp_path):
    options = dict(include_top=False, pooling="token")
    first, second = randomized(WIDE, name="first", **options), randomized(WIDE, 1, name="second", **options)
    images = keras.Input((8, 16, 3))
    inverted = keras.layers.Rescaling(-1, 255)(images)
    joined = keras.layers.Concatenate()([keras.Sequential([first])(inverted), second(images)])
    keras.Model(images, keras.layers.Dense(3, "softmax")(joined)).save(tmp_path / "own.keras")
    own = keras.saving.load_model(tmp_path / "own.keras")
    before = run(own, IMAGES)
    np.testing.assert_allclose(inspection.attention_maps(own, 255 - IMAGES, vit="first"), maps, atol=1e-5)
    assert inspection.class_map(own, IMAGES, vit="second").max(axis=(1, 2)).tolist() == [1, 1]
    np.testing.assert_array_equal(
        inspection.position_similarity(own, vit="second"), inspection.position_similarity(second)
    )
    with pytest.raises(ValueError, match="use one of 'first', 'second'"):
        inspection.attention_rollout(own, IMAGES)
    np.testing.assert_allclose(keras.ops.convert_to_numpy(own(IMAGES)), before, atol=1e-6)


@pytest.mark.backends("torch")
def test_a_hybrid_of_any_size_measures_in_image_pixels():
    hybrid = kv.with_resolution(randomized(TINY_HYBRID), None)
    own, images = keras.Sequential([keras.Input((16, 32, 3)), hybrid]), pixels((16, 32), 1)
    each = mean_distance(inspection.attention_maps(own, images), (2, 4), 8)
    np.testing.assert_allclose(inspection.attention_distance(own, images), each[0], rtol=1e-5)


def test_a_resnets_class_map_is_its_head_applied_at_each_place():
    model, images = randomized(TINY_BIT), pixels((32, 32), 1)
    features = run(keras.Model(model.input, model.get_layer("final_relu").output), images)
    evidence = features @ model.get_layer("head").dense.kernel.numpy()
    best = int(evidence.max(axis=(0, 1, 2)).argmax())
    assert_proportional(inspection.class_map(model, images, best), evidence[..., best].clip(0).reshape(1, -1))
    with pytest.raises(ValueError, match="pass a ViT or a hybrid"):
        inspection.attention_maps(model, images)


@pytest.mark.backends("torch")
def test_the_default_class_is_the_best_and_wrong_ones_are_refused(model):
    best = run(model, IMAGES).argmax(axis=1)
    np.testing.assert_allclose(
        inspection.class_map(model, IMAGES), inspection.class_map(model, IMAGES, best), atol=1e-6
    )
    for classes, message in (("z", "not one of"), (5, "0 to 4"), ([0], "fewer"), ([0, 0, 0], "more")):
        with pytest.raises(ValueError, match=message):
            inspection.class_map(model, IMAGES, classes)
    assert model.get_layer("block_0").observer is None
    with pytest.raises(ValueError, match="no head"):
        inspection.class_map(randomized(WIDE, include_top=False), IMAGES)
    with pytest.raises(ValueError, match="empty"):
        inspection.attention_distance(model, [])


def test_a_confident_plain_model_has_the_class_map_of_its_logits():
    def plain(activation):
        steps = keras.layers.Conv2D(4, 4, 4), keras.layers.GlobalAveragePooling2D()
        return randomize(
            keras.Sequential([keras.Input((8, 16, 3)), *steps, keras.layers.Dense(2, activation)])
        )

    model = plain("softmax")
    before = keras.ops.convert_to_numpy(model(IMAGES))
    expected = np.stack([inspection.class_map(plain(None), IMAGES, index) for index in (0, 1)])
    assert expected.max() == 1
    np.testing.assert_allclose([inspection.class_map(model, IMAGES, i) for i in (0, 1)], expected, atol=1e-5)
    np.testing.assert_array_equal(keras.ops.convert_to_numpy(model(IMAGES)), before)


@pytest.mark.backends("torch")
def test_rollout_starts_from_what_a_users_head_reads(model, maps):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.backbone = randomized(WIDE, include_top=False)

        def call(self, images):
            return keras.ops.mean(self.backbone(images), axis=(1, 2))

    own, features = Own(), kv.with_features(model, [0, 1])
    assert_proportional(inspection.attention_rollout(own, IMAGES), rolled_out(maps)[:, 1:, 1:].mean(1))
    for bare in (own.backbone, features):
        assert_proportional(inspection.attention_rollout(bare, IMAGES), rolled_out(maps)[:, 0, 1:])
    with pytest.raises(ValueError, match="no head"):
        inspection.class_map(features, IMAGES)


@pytest.mark.one_backend
@pytest.mark.parametrize("positions", [True, False])
def test_a_vit_built_by_hand_is_inspected_as_ours_is(positions):
    ours = randomized(dataclasses.replace(WIDE, positions="learned" if positions else "none"))
    steps = [keras.layers.Rescaling(1 / 127.5, -1), kv.layers.PatchEmbedding(32, 4), kv.layers.ClassToken()]
    steps += [kv.layers.PositionEmbedding((2, 4))] * positions
    steps += [kv.layers.TransformerBlock(32, 4, 64) for _ in range(2)]
    images = keras.Input((8, 16, 3))
    tokens = keras.Sequential([*steps, keras.layers.LayerNormalization(epsilon=1e-6)])(images)
    own = keras.Model(images, keras.layers.Dense(5, "softmax")(tokens[:, 0]))
    own.set_weights(ours.get_weights())
    for name in ("attention_rollout", "class_map", "attention_distance"):
        inspect = getattr(inspection, name)
        np.testing.assert_allclose(inspect(own, IMAGES), inspect(ours, IMAGES), atol=1e-4)
    if positions:
        np.testing.assert_array_equal(
            inspection.position_similarity(own), inspection.position_similarity(ours)
        )
