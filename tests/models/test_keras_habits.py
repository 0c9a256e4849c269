"""What a user of `keras.applications` does by habit gives the right answer, or an error."""

import dataclasses

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.models import describe
from tests.tiny import TINY_BIT, TINY_EFFICIENTNET, TINY_VIT, pixels, randomized, run

VIT, X = dataclasses.replace(TINY_VIT, depth=1, classes=2), pixels((16, 16), count=8)
layers = keras.layers
on_torch = pytest.mark.backends("torch")  # It compiles nothing.


@pytest.fixture
def backbone():
    return randomized(VIT, include_top=False, pooling="avg")


def pets():
    return kv.data.from_arrays(X.astype("uint8"), ["cat", "dog"] * 4)


@pytest.mark.parametrize(
    "front",
    [
        lambda x: layers.Rescaling(1 / 127.5, -1)(x),
        lambda x: layers.Normalization(mean=120.0, variance=3600.0, axis=None)(x),
        lambda x: layers.RandomFlip()(x / 255),
        lambda x: keras.Sequential([layers.RandomFlip(), layers.Rescaling(1 / 255)])(x),
        keras.applications.mobilenet_v2.preprocess_input,
    ],
)
def test_rescaling_in_front_is_refused_as_the_model_is_built(backbone, front):
    x = front(keras.Input((16, 16, 3)))
    for build in (backbone, lambda x: kv.VisionTransformer(VIT, input_tensor=x)):
        with pytest.raises(ValueError, match="rescales the pixels in front"):
            build(x)
    assert kv.VisionTransformer(VIT, include_preprocessing=False)(x).shape == (None, 2)


@on_torch
def test_rescaling_that_was_not_seen_then_is_refused_when_we_get_the_model(backbone):
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.backbone, self.dense = backbone, layers.Dense(2)

        def call(self, images):
            return self.dense(self.backbone(images / 255))

    for model in (Subclassed(), keras.Sequential([layers.Rescaling(1 / 255), backbone, layers.Dense(2)])):
        with pytest.raises(ValueError, match="rescales the pixels in front"):
            kv.classify(model, X)
        with pytest.raises(ValueError, match="rescales the pixels in front"):
            kv.training.fine_tune(model, pets(), verbose=0)


def test_steps_that_give_pixels_may_stand_in_front(backbone):
    for front in (layers.Rescaling(255.0), layers.RandomFlip(), layers.Conv2D(3, 1)):
        assert describe(keras.Sequential([keras.Input((16, 16, 3)), front, backbone])).output == "features"


@on_torch
def test_a_stem_that_rescales_needs_the_pixels_as_they_are():
    stem = keras.Sequential([keras.Input((16, 16, 3)), layers.Rescaling(1 / 255)])
    with pytest.raises(ValueError, match="include_preprocessing=False"):
        kv.VisionTransformer(VIT, stem=stem)
    assert not describe(kv.VisionTransformer(VIT, stem=stem, include_preprocessing=False)).input.rescale


@on_torch
@pytest.mark.parametrize(
    "config", [VIT, TINY_BIT, TINY_EFFICIENTNET, dataclasses.replace(VIT, distillation_token=True)]
)
def test_the_second_last_layer_gives_the_pooled_features(config):
    model, x = randomized(config), pixels(config.image_size)
    features = run(keras.Model(model.input, model.layers[-2].output), x)
    assert features.shape == (2, config.feature_width)
    if not config.is_distilled:
        np.testing.assert_allclose(features, kv.embed(model, x), atol=1e-5)


def test_another_size_is_refused_with_the_argument_that_allows_it(backbone):
    with pytest.raises(ValueError, match=r"input_shape=\(24, 24, 3\)"):
        backbone(keras.Input((24, 24, 3)))
    with pytest.raises(ValueError, match=r"input_shape=\(24, 24, 3\)"):
        backbone(pixels((24, 24)))


@on_torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recipe", ["quick", "auto"])
@pytest.mark.parametrize("head", ["ours", "dense", "by_hand"])
def test_training_names_the_classes_for_good(backbone, head, recipe, tmp_path):
    tops = {
        "dense": [layers.Dense(2, "softmax")],
        "by_hand": [kv.layers.ClassifierHead(2), kv.layers.Predictions("softmax")],
    }
    steps = [keras.Input((16, 16, 3)), backbone, *tops.get(head, [])]
    model = randomized(VIT) if head == "ours" else keras.Sequential(steps)
    train = kv.data.from_arrays(pixels((16, 16), count=24).astype("uint8"), ["cat", "dog"] * 12)
    for _ in range(2):  # The named model is still the one of this run.
        kv.training.fine_tune(model, train, recipe=recipe, run_dir=tmp_path, verbose=0)
    saved = kv.load_pretrained(tmp_path)
    assert describe(saved).class_names == ("cat", "dog")
    assert describe(kv.load_pretrained(tmp_path, classes=["cat", "dog"])).class_names == ("cat", "dog")
    with pytest.raises(ValueError, match="does not know the class 'wolf'"):
        kv.evaluation.report(
            saved, kv.data.from_arrays(X.astype("uint8"), ["dog", "wolf"] * 4), score_seen=True
        )


@on_torch
def test_a_hidden_sigmoid_is_not_trained_as_logits(backbone):
    steps = [keras.Input((16, 16, 3)), backbone, layers.Dense(2), layers.Lambda(keras.ops.sigmoid)]
    with pytest.raises(ValueError, match="logits cannot be found"):
        kv.training.fine_tune(keras.Sequential(steps), pets(), verbose=0)


@on_torch
def test_a_head_that_was_never_trained_gives_no_answers():
    model = kv.with_head(randomized(VIT), ["cat", "dog"])
    for use, given in (kv.classify, X), (kv.evaluation.report, pets()), (kv.inspection.class_map, X):
        with pytest.raises(ValueError, match=r"never trained.*fine_tune"):
            use(model, given)


@on_torch
def test_a_models_own_names_keep_its_head_in_any_order(tmp_path):
    model = randomized(dataclasses.replace(VIT, classes=3, distillation_token=True), class_names=list("abc"))
    model.save(tmp_path / "abc.keras")
    for order in ([0, 1, 2], [2, 0, 1]):
        opened = kv.load_pretrained(tmp_path / "abc.keras", classes=["abc"[i] for i in order])
        np.testing.assert_allclose(run(opened, X), run(model, X)[:, order], atol=1e-6)
    other = kv.load_pretrained(tmp_path / "abc.keras", classes=list("abd"))
    np.testing.assert_allclose(run(other, X), 1 / 3, atol=1e-6)
