import dataclasses

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.models import describe
from keras_vit.models.graph.lookup import is_headless
from keras_vit.models.graph.stock import is_as_built
from tests.tiny import TINY_BIT, TINY_VIT, pixels, randomized, run

pytestmark = pytest.mark.one_backend

VIT, X = dataclasses.replace(TINY_VIT, depth=1), pixels((16, 16), count=3)
layers = keras.layers


@pytest.fixture(scope="module")
def backbone():
    return randomized(VIT, include_top=False, pooling="avg")


def facts(model):
    described = describe(model)
    return described.output, described.classes, described.class_names, described.multi_label


def test_our_own_heads_are_described_by_their_metadata():
    names = tuple("abcde")
    assert facts(randomized(VIT, class_names=names)) == ("softmax", 5, names, False)
    tagger = dataclasses.replace(VIT, multi_label=True)
    assert facts(randomized(tagger, classifier_activation=None)) == ("logits", 5, None, True)
    assert facts(randomized(dataclasses.replace(VIT, regression=True)))[:2] == ("values", 5)


def test_the_names_are_those_of_the_model_that_gives_the_output(backbone):
    images, last = keras.Input((16, 16, 3)), randomized(VIT, class_names=list("abcde"))
    gated = keras.Model(images, last(images + keras.ops.mean(backbone(images))))
    assert describe(gated).class_names == tuple("abcde")
    by_hand = keras.Sequential(
        [images, backbone, kv.layers.ClassifierHead(3), kv.layers.Predictions("softmax")]
    )
    assert facts(by_hand) == ("softmax", 3, None, False)


@pytest.mark.parametrize("name", ["pooling", "encoder_norm", "final_relu"])
def test_a_layers_name_says_nothing(backbone, name):
    dense = keras.Sequential([keras.Input((16, 16, 3)), backbone, layers.Dense(3, "softmax", name=name)])
    assert facts(dense) == ("softmax", 3, None, False)
    top = layers.Conv2D(3, 1), layers.GlobalAveragePooling2D(name=name)
    pooled = keras.Sequential([keras.Input((16, 16, 3)), randomized(VIT, include_top=False), *top])
    assert not is_headless(pooled)
    assert sum(score for _, _, score in kv.classify(pooled, X)[0].top) == pytest.approx(1)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (TINY_BIT, dict(include_top=False)),
        (TINY_BIT, dict(include_top=False, pooling="max")),
        (dataclasses.replace(TINY_BIT, classes=0), {}),
        (dataclasses.replace(TINY_BIT, classes=0, max_pooling=True), {}),
        (dataclasses.replace(VIT, classes=0, projection_width=8, normalize_features=True), {}),
        (VIT, dict(include_top=False)),
        (VIT, dict(include_top=False, pooling="tokens")),
        (dataclasses.replace(VIT, classes=0, pooling="avg", norm_after_pooling=True), {}),
        (dataclasses.replace(VIT, classes=0, pooling="map", pre_logits=True), {}),
    ],
)
def test_every_backbone_is_known_by_its_structure(config, options):
    model = randomized(config, **options)
    assert is_as_built(model) and describe(model).output == "features"
    cut = keras.Model(model.input, model.layers[-2].output)
    assert not is_as_built(cut)
    # A layer of the user's under the name of ours.
    swapped = keras.Model(model.input, layers.Dense(2, name=model.layers[-1].name)(cut.output))
    assert not is_as_built(swapped) and not is_headless(swapped)


class Subclassed(keras.Model):
    def __init__(self, backbone, activation, opaque=False):
        super().__init__()
        self.backbone, self.opaque = backbone, opaque
        self.dense = layers.Dense(3, activation, bias_initializer=keras.initializers.Constant([3, -2, 1]))

    def call(self, images):
        if self.opaque and not keras.ops.is_tensor(images):
            raise TypeError("As a backend's own function would.")
        return self.dense(self.backbone(images))


@pytest.mark.parametrize(
    ("activation", "opaque", "output"),
    [
        *((None, False, "logits"), ("softmax", False, "softmax"), ("sigmoid", False, "sigmoid")),
        *((None, True, "logits"), ("softmax", True, "softmax"), ("sigmoid", True, "scores")),
    ],
)
def test_a_subclassed_models_scores_are_probabilities(backbone, activation, opaque, output):
    model = Subclassed(backbone, activation, opaque)
    assert facts(model)[:2] == (output, 3)
    expected = run(model, X)[0]
    expected = expected if activation else np.exp(expected) / np.exp(expected).sum()
    np.testing.assert_allclose([s for _, _, s in sorted(kv.classify(model, X)[0].top)], expected, atol=1e-5)


def test_logits_are_reached_inside_a_nested_dense_layer(backbone):
    dense = layers.Dense(3, "softmax", bias_initializer=keras.initializers.Constant([200, 0, -200]))
    model = keras.Sequential([backbone, keras.Sequential([dense])])
    found = run(kv.training.logits_of(model), X)
    kernel, bias = dense.get_weights()
    np.testing.assert_allclose(found, run(backbone, X) @ kernel + bias, rtol=1e-5, atol=1e-5)
