import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.layers.patch_masking import PatchMasking
from keras_vit.training import AdamW, MaskedPatchPredictor, fine_tune, train
from keras_vit.training.objectives.masked_patches import patch_colours
from tests.tiny import TINY_VIT, pixels, randomize, randomized
from tests.training.jobs import torch_operations
from tests.training.toys import NAMES, SHALLOW, changed, classifier, colours, weights_of


def as_numpy(tensors):
    return keras.tree.map_structure(keras.ops.convert_to_numpy, tensors)


def test_half_are_selected_and_of_those_80_10_10():
    keras.utils.set_random_seed(0)
    patches = np.arange(1, 1 + 500 * 16, dtype="float32").reshape(500, 16, 1)
    layer = PatchMasking()
    corrupted, selected = as_numpy(layer(patches, training=True))
    assert (selected.sum(axis=1) == 8).all()
    np.testing.assert_allclose(selected.mean(axis=0), 0.5, atol=0.08)
    masked, same = (corrupted == layer.embedding.numpy())[..., 0], (corrupted == patches)[..., 0]
    swapped = ~masked & ~same
    assert same[selected == 0].all()
    shares = [part[selected == 1].mean() for part in (masked, swapped, same)]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.02)
    assert ((corrupted[..., 0] - 1) // 16 == np.arange(500)[:, None])[swapped].all()

    assert not np.array_equal(as_numpy(layer(patches, training=True))[1], selected)
    np.testing.assert_array_equal(as_numpy(layer(patches))[0], as_numpy(layer(patches))[0])


def test_colours_are_three_bits_of_each_channels_mean():
    images = pixels((8, 12)) // 2 + np.array([127, 60, 0], "float32")
    expected = [
        [
            np.dot(image[r : r + 4, c : c + 4].mean(axis=(0, 1)) // 32, [64, 8, 1])
            for r in (0, 4)
            for c in (0, 4, 8)
        ]
        for image in images
    ]
    np.testing.assert_array_equal(as_numpy(patch_colours(images, 4)), expected)
    assert as_numpy(patch_colours(np.full((1, 4, 4, 3), 255), 4)) == 511


@pytest.mark.one_backend
@pytest.mark.parametrize("family", SHALLOW)
def test_a_masked_patch_cannot_be_seen_and_only_selected_patches_count(family):
    predictor = randomize(MaskedPatchPredictor(randomized(SHALLOW[family], include_top=False)))
    # The draw outside training is fixed, so the same layer shows which patches reach the encoder.
    shown, _ = as_numpy(PatchMasking()(np.arange(1, 17, dtype="float32").reshape(1, 16, 1)))
    hidden = np.kron(~np.isin(np.arange(1, 17), shown).reshape(4, 4), np.ones((4, 4), bool))[None, ..., None]
    image, other = pixels((16, 16), 1), pixels((16, 16), 1, seed=1)
    call = predictor.predict_on_batch
    first, second, third = (call(np.where(where, other, image)) for where in (False, hidden, ~hidden))
    assert hidden.any()
    np.testing.assert_allclose(second["logits"], first["logits"], atol=1e-5)
    assert np.abs(third["logits"] - first["logits"]).max() > 0.01

    losses = -np.take_along_axis(
        as_numpy(keras.ops.log_softmax(first["logits"])), first["colours"][..., None], 2
    )
    assert float(predictor.compute_loss(y_pred=first)) == pytest.approx(
        losses[first["selected"] > 0].mean(), abs=1e-5
    )


def test_plain_fit_learns_colours_from_the_other_patches_and_reloads(tmp_path):
    keras.utils.set_random_seed(0)
    images = np.tile(255 * np.eye(3, dtype="float32")[:, None, None], (8, 16, 16, 1))
    predictor = MaskedPatchPredictor(randomized(SHALLOW["vit"], include_top=False))
    predictor.compile(AdamW(0.02))
    history = predictor.fit(images, epochs=25, verbose=0).history
    assert history["loss"][0] == pytest.approx(np.log(512), abs=1e-4)
    assert history["accuracy"][-1] > 0.9
    predictor.save(tmp_path / "predictor.keras")
    loaded = keras.saving.load_model(tmp_path / "predictor.keras")
    for ours, theirs in zip(predictor.get_weights(), loaded.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.one_backend
def test_the_recipe_trains_a_classifiers_encoder_which_then_fine_tunes(tmp_path):
    model = classifier(SHALLOW["hybrid"])
    before, images = weights_of(model), kv.data.unlabelled(colours(12))
    options = dict(steps=4, warmup_steps=0, batch_size=6, run_dir=tmp_path, verbose=0)
    assert train(model, images, images, "masked_patches", **options).history["val_loss"][-1] < np.log(512)
    assert {"root/conv/kernel", "block_0/mlp/out/kernel"} <= changed(before, model)
    assert "head/dense/kernel" not in changed(before, model)

    reloaded = kv.load_pretrained(tmp_path, classes=NAMES)
    assert not changed(weights_of(model), reloaded)
    assert fine_tune(reloaded, colours(30), colours(9, seed=1), epochs=0, verbose=0).history[
        "val_accuracy"
    ] == [1]
    with pytest.raises(ValueError, match="include_top=False"):
        MaskedPatchPredictor(model)


@pytest.mark.backends("torch")
def test_the_loss_equals_keras_mean_and_copies_nothing_to_the_device():
    predictor = MaskedPatchPredictor(randomized(TINY_VIT, include_top=False))
    outputs = predictor(pixels((16, 16)))
    outputs["logits"] = keras.random.normal(outputs["logits"].shape, seed=0)
    with torch_operations() as seen:
        loss = predictor.compute_loss(y_pred=outputs)
    assert "lift_fresh" not in seen
    mean = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    assert loss.item() == pytest.approx(
        mean(outputs["colours"], outputs["logits"], 2 * outputs["selected"]).item()
    )
