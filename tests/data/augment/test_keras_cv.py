import dataclasses
import itertools

import keras
import numpy as np
import pytest

from keras_vit.data import Augmentation, InputSpec, evaluation_batches, from_arrays, training_batches
from tests.tiny import TINY_VIT, randomized

pytestmark = pytest.mark.keras_cv

SHADES = np.array([10, 40, 210, 240])
DATA = from_arrays(np.broadcast_to(SHADES.reshape(4, 1, 1, 1), (4, 16, 16, 3)), range(4))


@pytest.fixture(scope="module")
def keras_cv():
    return pytest.importorskip("keras_cv")


def take(count, layers, data=DATA, **options):
    augmentation = Augmentation(crop=False, flip=False, layers=layers)
    batches = training_batches(data, InputSpec(16), batch_size=8, augmentation=augmentation, **options)
    return [np.concatenate(parts) for parts in zip(*itertools.islice(batches, count), strict=True)]


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_mixing_layers_change_images_and_targets_alike(keras_cv, name):
    images, targets, _ = take(2, [getattr(keras_cv.layers, name)(alpha=1.0)])
    assert (targets.max(axis=1) < 0.99).any()
    np.testing.assert_allclose(targets.sum(axis=1), 1, atol=1e-5)
    if name == "MixUp":
        np.testing.assert_allclose(images.mean(axis=(1, 2, 3)), targets @ SHADES, atol=0.01)
    else:  # Its CutMix gives shares that differ from the pasted areas, so only the classes are checked.
        assert all(set(np.unique(x)) <= set(SHADES[y > 0]) for x, y in zip(images, targets, strict=True))


@pytest.mark.backends("jax", "torch")
def test_layers_augment_and_replay_on_resuming(keras_cv):
    noise = from_arrays(np.random.default_rng(0).integers(0, 256, (1, 16, 16, 3)), [0])
    layers = [
        keras_cv.layers.RandomFlip(seed=1),
        keras_cv.layers.RandAugment((0, 255), augmentations_per_image=1),
        keras_cv.layers.RandomCutout(0.5, 0.5),
    ]
    images = take(2, layers, noise, workers=2)[0]
    assert len(np.unique(images, axis=0)) > 12
    np.testing.assert_array_equal(take(1, layers, noise, start_step=1, workers=0)[0], images[8:])


def test_our_backbone_trains_and_reloads_in_its_image_classifier(keras_cv, tmp_path):
    backbone = randomized(dataclasses.replace(TINY_VIT, depth=1), include_top=False)
    model = keras_cv.models.ImageClassifier(backbone=backbone, num_classes=2)
    model.compile(keras.optimizers.Adam(0.01), "categorical_crossentropy", weighted_metrics=["accuracy"])
    data = from_arrays([DATA.raw(index) for index in range(4)], [0, 0, 1, 1])
    augmentation = Augmentation(layers=[keras_cv.layers.RandomFlip()])
    before = backbone.get_weights()
    batches = training_batches(data, model, batch_size=4, augmentation=augmentation)
    model.fit(batches, steps_per_epoch=20, shuffle=False, verbose=0)
    assert all((old != new).any() for old, new in zip(before[:2], backbone.get_weights(), strict=False))
    model.save(tmp_path / "classifier.keras")
    images, targets, _ = next(iter(evaluation_batches(data, model, batch_size=4)))
    scores = keras.saving.load_model(tmp_path / "classifier.keras", compile=False).predict_on_batch(images)
    np.testing.assert_allclose(scores, model.predict_on_batch(images), atol=1e-6)
    assert (scores.argmax(axis=1) == targets.argmax(axis=1)).all()
