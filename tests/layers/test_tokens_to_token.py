"""What is particular to T2T-ViT. `tests/test_families.py` has what it shares with every ViT."""

import dataclasses

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.checkpoints import CheckpointError
from keras_vit.models.graph.lookup import named_weights
from keras_vit.training import MaskedAutoencoder, MaskedPatchPredictor
from tests.numpy_vit import reference
from tests.tiny import T2T, pixels, randomize, randomized, run

PERFORMER = dataclasses.replace(T2T["performer"], depth=1)


def stem_of(model):
    return keras.Model(model.input, model.get_layer("patch_embedding").output)


@pytest.mark.backends("torch")
@pytest.mark.parametrize(("patch_size", "size"), [(8, (8, 24)), (16, (53, 39))])
def test_each_patch_size_on_an_oblong_image(patch_size, size):
    model = randomized(dataclasses.replace(PERFORMER, patch_size=patch_size, image_size=size, drop_edge=True))
    np.testing.assert_allclose(run(model, pixels(size)), reference(model, pixels(size)).scores, atol=1e-5)


def test_a_model_for_any_size():
    model, images = randomized(PERFORMER), pixels((20, 12))
    free = kv.with_resolution(model, None)
    np.testing.assert_allclose(run(free, images), reference(model, images).scores, atol=1e-4)


@pytest.fixture(scope="module")
def in_float16():
    """A model and its stem, which is compiled once."""
    model = randomized(dataclasses.replace(PERFORMER, token_width=64, image_size=8), dtype="mixed_float16")
    for name, kernel in named_weights(model).items():
        if name.startswith("patch_embedding/") and name.endswith(("query/kernel", "key/kernel")):
            kernel.assign(kernel.numpy() / 20)
    return model, stem_of(model)


@pytest.mark.parametrize("case", ["overflows", "near the epsilon"])
def test_the_performer_is_right_in_float16_at_both_ends_of_its_range(in_float16, case):
    (model, stem), images = in_float16, pixels((8, 8))
    weights = named_weights(model)
    # Queries and keys near a row of W give exp(16) each, and keys of this length make the 1e-8 count.
    rows = np.eye(32, 64, dtype="float32") * 32**0.5
    for layer in ("first", "second"):
        weights[f"patch_embedding/{layer}/random_features"].assign(rows)
        for part in ("query", "key"):
            bias = weights[f"patch_embedding/{layer}/{part}/bias"]
            bias.assign(rows[0] if case == "overflows" else 4.7 * np.eye(64, dtype="float32")[-1])
    expected = reference(model, images).patches.reshape(2, 4, 32)
    np.testing.assert_allclose(run(stem, images), expected, atol=0.02)


@pytest.mark.backends("torch")
def test_a_new_model_starts_as_the_authors_does():
    keras.utils.set_random_seed(0)
    model = kv.VisionTransformer(dataclasses.replace(PERFORMER, token_width=64, patch_size=16, image_size=32))
    weights = {name: each.numpy() for name, each in named_weights(model).items()}
    table = weights["position_embedding/fixed_table"][0]
    angles = np.arange(5)[:, None] / 10_000 ** (np.arange(0, 32, 2) / 32)
    np.testing.assert_allclose([table[:, ::2], table[:, 1::2]], [np.sin(angles), np.cos(angles)], atol=1e-6)
    random = weights["patch_embedding/second/random_features"]
    np.testing.assert_allclose(random @ random.T, 32 * np.eye(32), atol=1e-4)
    # Larger queries and keys would sink below the epsilon, and the attention would give nothing.
    before = reference(model, images := pixels((32, 32))).patches
    named_weights(model)["patch_embedding/second/out/kernel"].assign(np.zeros((64, 64), "float32"))
    assert np.abs(reference(model, images).patches - before).max() > 0.01


@pytest.mark.backends("torch")
@pytest.mark.parametrize(("kind", "drops"), [("performer", True), ("transformer", False)])
def test_only_the_performer_drops_out_and_only_in_training(kind, drops):
    stem, images = stem_of(randomized(dataclasses.replace(PERFORMER, tokens_to_token=kind))), pixels((16, 16))
    once, again, trained = (keras.ops.convert_to_numpy(stem(images, training=flag)) for flag in (0, 0, 1))
    assert (once == again).all() and (np.abs(trained - once).max() > 0.01) == drops


@pytest.mark.backends("torch")
def test_the_other_attention_scale_is_that_of_smaller_queries():
    model, images = randomized(dataclasses.replace(T2T["performer"], qk_scale=None)), pixels((16, 16))
    usual, other = run(model, images), run(kv.with_config(model, qk_scale=32**-0.5), images)
    for block in kv.models.blocks_of(model):
        block.attention.query.kernel.assign(block.attention.query.kernel.numpy() / 2)  # The root of 4 heads.
    np.testing.assert_allclose(other, run(model, images), atol=1e-5)
    assert np.abs(other - usual).max() > 1e-3


@pytest.mark.backends("torch")
def test_a_masked_patch_cannot_be_seen_through_its_neighbours():
    backbone = randomized(PERFORMER, include_top=False)
    predictor = randomize(MaskedPatchPredictor(backbone))
    shown = kv.layers.PatchMasking()(np.arange(1, 17, dtype="float32").reshape(1, 16, 1))[0]
    hidden = ~np.isin(np.arange(1, 17), keras.ops.convert_to_numpy(shown)).reshape(4, 4)
    where, image = np.kron(hidden, np.ones((4, 4), bool))[None, ..., None], pixels((16, 16), 1)
    first, second = (run(predictor, each)["logits"] for each in (image, np.where(where, 0, image)))
    assert hidden.any() and np.abs(first - second).max() < 1e-5
    with pytest.raises(ValueError, match="this is a T2T-ViT"):
        MaskedAutoencoder(backbone)


@pytest.mark.backends("torch")
def test_filters_are_those_of_the_first_windows_and_other_formats_refuse(tmp_path):
    model = randomized(dataclasses.replace(PERFORMER, patch_size=16))
    assert kv.inspection.filter_components(model, 4).shape == (4, 7, 7, 3)
    for format in ("npz", "timm", "transformers"):
        with pytest.raises(CheckpointError, match=r"no place for.*T2T-ViT.*\.keras file"):
            kv.checkpoints.save(model, tmp_path / "model", format)
    assert not list(tmp_path.iterdir())


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(tokens_to_token="convolution"), "use one of 'performer', 'transformer'"),
        (dict(patch_size=2), "patch_size of 4, 8 or 16"),
        (dict(image_size=18), "use 16x16 or 20x20"),
        (dict(stem=kv.hybrid_stem(())), "is a stem itself"),
        (dict(qk_scale=0), "qk_scale=0 must be a number above 0"),
    ],
)
def test_bad_configs_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(PERFORMER, **changes)
