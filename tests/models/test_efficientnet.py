"""An EfficientNet goes wherever a BiT does. Its parity with timm and its training are tested beside those."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

import keras_vit as kv
from keras_vit.config import VARIANTS
from keras_vit.export import checking
from keras_vit.models.weights import snapshot
from keras_vit.training.workflows.memory import footprint
from keras_vit.training.workflows.table2 import _row_of
from tests.export.test_export import assert_classifies_alike, onnx  # noqa: F401
from tests.tiny import TINY_EFFICIENTNET, pixels, randomized, run

IMAGES = pixels((16, 16))


@pytest.fixture(scope="module")
def model():
    return randomized(TINY_EFFICIENTNET, class_names=["=1+1", "größe", "<c>", "d", "e"])


def test_any_size_and_each_kind_of_output(model):
    backbone = kv.load_pretrained(snapshot(model), include_top=False, input_shape=(None, None, 3))
    assert kv.models.describe(backbone).output == "features"
    np.testing.assert_allclose(run(backbone, IMAGES).mean((1, 2)), kv.embed(model, IMAGES), atol=1e-5)
    assert run(backbone, pixels((9, 22))).shape == (2, 3, 6, 128)
    assert kv.with_head(backbone, 3).output_shape == (None, 3)
    assert kv.with_features(model, [0, -1]).output_shape == [(None, 8, 8, 8), (None, 4, 4, 8)]


def test_onnx(model, onnx, tmp_path):  # noqa: F811
    assert_classifies_alike(kv.export_model(model, tmp_path / "a.onnx").path, model)


@pytest.mark.backends("torch")
def test_the_check_of_an_export_allows_for_a_backbone_in_mixed_precision(model):
    file = SimpleNamespace(description=SimpleNamespace(quantize=None, tuning=None))
    assert checking._limit(kv.with_config(model, dtype="mixed_bfloat16"), file) > checking._limit(model, file)


@pytest.mark.backends("torch")
def test_filters_and_refusals(model):
    assert kv.inspection.filter_components(model, 4).shape == (4, 3, 3, 3)
    for action, message in [
        (lambda: kv.with_token_merging(model, 2), "needs a ViT"),
        (lambda: kv.EfficientNet(TINY_EFFICIENTNET, include_top=False, pooling="token"), "needs tokens"),
        (lambda: kv.inspection.attention_rollout(model, IMAGES), "no keras_vit transformer"),
        (lambda: kv.training.train(model, kv.data.unlabelled(IMAGES), None, "mae"), "an EfficientNet"),
        (lambda: dataclasses.replace(TINY_EFFICIENTNET, stages=8), "stages=8"),
    ]:
        with pytest.raises(ValueError, match=message):
            action()


@pytest.mark.one_backend
def test_its_cost_memory_and_row_of_table_2(model, monkeypatch):
    # The paper's Table 2 (Tan and Le, 2019) calls multiply-adds FLOPs.
    for variant, billions in dict(EfficientNetB0=0.39, EfficientNetB3=1.8, EfficientNetB7=37).items():
        assert kv.models.cost(VARIANTS[variant]).macs / 1e9 == pytest.approx(billions, rel=0.03)
    recipe = kv.training.get_recipe("quick")
    plain, remat = (footprint(VARIANTS["EfficientNetB0"], recipe.replace(remat=r)) for r in (False, True))
    assert remat.per_image < plain.per_image
    monkeypatch.setattr("keras_vit.training.workflows.table2.variant_of", lambda _: "EfficientNetL2")
    assert _row_of(model) == "NoisyStudent"
