"""A new head sees the whole photo, and every other model keeps its rule."""

import dataclasses
from random import Random

import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit.data.augment.augmentation import augment_image
from keras_vit.data.images.preprocess import seen_part
from keras_vit.runtimes.description import Description
from keras_vit_cli.main import build_parser, execute
from tests.tiny import TINY_VIT

pytestmark = pytest.mark.one_backend

CROP = kv.Preprocessing(keep_aspect=True, crop_fraction=0.875, interpolation="bicubic")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    path = tmp_path_factory.mktemp("released") / "model.keras"
    kv.VisionTransformer(TINY_VIT.changed(classes=2), preprocessing=CROP, class_names=["a", "b"]).save(path)
    return path


def rule_of(model):
    return kv.data.InputSpec.of(model).preprocessing


def test_a_new_head_squashes_and_the_rest_keep_their_rule(released):
    model = kv.load_pretrained(released)
    for new in (
        kv.with_head(model, 3),
        kv.with_config(model, classes=3),
        kv.load_pretrained(released, classes=3),
    ):
        assert rule_of(new) == kv.Preprocessing(interpolation="bicubic")
    for arguments in ({}, {"classes": ["b", "a"]}, {"include_top": False}):
        assert rule_of(kv.load_pretrained(released, **arguments)) == CROP


def test_a_choice_outlasts_a_new_head_and_reaches_an_export(released):
    backbone = kv.load_pretrained(released, include_top=False, resize="crop")
    assert rule_of(kv.with_head(backbone, 3)) == dataclasses.replace(CROP, resize="crop")
    padded = kv.with_head(kv.with_config(backbone, resize="pad"), 3)
    text = Description.of(kv.models.describe(padded)).to_json()
    assert Description.from_json(text, "file").input.preprocessing.resize == "pad"
    with pytest.raises(ValueError, match=r"resize=.fit"):
        kv.with_config(backbone, resize="fit")


def test_the_commands_take_the_choice(released, tmp_path):
    line = ["convert", str(released), str(tmp_path / "new.npz"), "--resize=squash", "--quiet"]
    execute(build_parser().parse_args(line))
    assert not kv.checkpoints.read(tmp_path / "new.npz").preprocessing.keep_aspect


@pytest.mark.parametrize("size", [(32, 32), (24, 56)])
def test_padding_equals_timm(size):
    rule = kv.Preprocessing(mean=(0.485, 0.456, 0.406), interpolation="bicubic", resize="pad")
    theirs = pytest.importorskip("timm.data").create_transform(
        (3, *size), interpolation="bicubic", crop_pct=1.0, crop_mode="border", mean=rule.mean, normalize=False
    )
    rng, spec = np.random.default_rng(0), kv.data.InputSpec(size, preprocessing=rule)
    for _ in range(20):
        photo = rng.integers(0, 256, (*rng.integers(9, 120, 2), 3), np.uint8)
        expected = theirs(Image.fromarray(photo)).permute(1, 2, 0).numpy()
        np.testing.assert_array_equal(kv.data.prepare_image(photo, spec), expected)
        top, left, height, width = seen_part(photo.shape[:2], spec)
        assert max(top, left) <= 0
        assert top + height >= photo.shape[0] - 1e-6
        assert left + width >= photo.shape[1] - 1e-6


@pytest.mark.parametrize("resize", ["squash", "pad"])
def test_the_default_crops_reach_the_ends_of_a_long_photo(resize):
    photo = np.zeros((40, 160, 3), np.uint8)
    photo[:, :24] = 255
    spec = kv.data.InputSpec((32, 32), preprocessing=kv.Preprocessing(resize=resize))
    augmentation = kv.training.get_recipe("quick").augmentation
    crops = np.array([augment_image(photo, spec, augmentation, Random(seed)) for seed in range(100)])
    assert (crops.max(axis=(1, 2, 3)) > 200).mean() > 0.7
    assert (crops[:, 0] == 128).all() == (resize == "pad")


def test_a_run_that_began_with_a_crop_continues_with_it(tmp_path):
    data = kv.data.from_arrays(
        np.random.default_rng(0).integers(0, 256, (4, 9, 18, 3), np.uint8), list("abab")
    )
    began = kv.VisionTransformer(TINY_VIT.changed(classes=2), preprocessing=CROP, class_names=["a", "b"])
    again = kv.VisionTransformer(
        TINY_VIT.changed(classes=2), preprocessing=CROP.for_new_head(), class_names=["a", "b"]
    )
    again.set_weights(began.get_weights())
    for model in (began, again):
        kv.training.train(model, data, None, "quick", epochs=0, run_dir=tmp_path, verbose=0)
        assert rule_of(model) == CROP
