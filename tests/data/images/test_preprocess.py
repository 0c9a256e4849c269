import pickle

import keras
import numpy as np
import pytest
from PIL import Image

from keras_vit.config import Preprocessing
from keras_vit.data import InputSpec, prepare_image
from tests.tiny import TINY_VIT, randomized

pytestmark = pytest.mark.one_backend

IMAGENET = dict(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def noise(count=12, channels=3, seed=0):
    """Images of many shapes, smaller and larger than the targets, so that every rounding case occurs."""
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 256, (*rng.integers(9, 120, 2), channels), np.uint8) for _ in range(count)]


def timm_transform(size, rule, **options):
    data = pytest.importorskip("timm.data")
    return data.create_transform(
        (3, *size),
        interpolation=rule.interpolation,
        crop_pct=rule.crop_fraction,
        crop_mode="center" if rule.keep_aspect else "squash",
        mean=rule.mean,
        std=rule.std,
        **options,
    )


@pytest.mark.parametrize("size", [(32, 32), (24, 56), (48, 16)])
@pytest.mark.parametrize("keep_aspect", [True, False])
@pytest.mark.parametrize(
    ("crop_fraction", "interpolation"),
    [(0.9, "bicubic"), (1, "bilinear"), (0.875, "lanczos"), (0.95, "nearest")],
)
def test_pixels_equal_timm(size, keep_aspect, crop_fraction, interpolation):
    rule = Preprocessing(
        keep_aspect=keep_aspect,
        crop_fraction=crop_fraction,
        interpolation=interpolation,
        round_crop_offset=True,
    )
    theirs = timm_transform(size, rule, normalize=False)
    for image in noise():
        expected = theirs(Image.fromarray(image)).numpy().transpose(1, 2, 0)
        np.testing.assert_array_equal(prepare_image(image, InputSpec(size, 3, rule)), expected)


@pytest.mark.parametrize(
    ("processor", "options", "size", "rule"),
    [
        ("ViT", dict(size=dict(height=32, width=48)), (32, 48), Preprocessing()),
        (
            "DeiT",
            dict(size=dict(height=39, width=39), crop_size=dict(height=32, width=32)),
            32,
            Preprocessing(crop_fraction=0.82, interpolation="bicubic"),
        ),
        (
            "Bit",
            dict(size=dict(shortest_edge=32), crop_size=dict(height=28, width=28)),
            28,
            Preprocessing(keep_aspect=True, crop_fraction=0.875, interpolation="bicubic"),
        ),
    ],
)
def test_pixels_equal_transformers(processor, options, size, rule):
    transformers = pytest.importorskip("transformers")
    theirs = getattr(transformers, f"{processor}ImageProcessorPil")(
        do_rescale=False, do_normalize=False, **options
    )
    for image in noise(24):
        expected = np.asarray(theirs(Image.fromarray(image))["pixel_values"][0]).transpose(1, 2, 0)
        np.testing.assert_array_equal(prepare_image(image, InputSpec(size, 3, rule)), expected)


def test_real_photos_equal_both_libraries_after_rescaling(shared_data):
    processor = pytest.importorskip("transformers").ViTImageProcessorPil()
    deit = Preprocessing(
        keep_aspect=True, crop_fraction=0.9, interpolation="bicubic", round_crop_offset=True, **IMAGENET
    )
    transform = timm_transform((224, 224), deit)
    for path in sorted((shared_data / "imagenet").iterdir())[::10]:
        with Image.open(path) as file:
            photo = file.convert("RGB")
        for rule, expected in (
            (deit, transform(photo)),
            (Preprocessing(), processor(photo)["pixel_values"][0]),
        ):
            ours = prepare_image(path, InputSpec(224, 3, rule, rescale=True))
            np.testing.assert_allclose(ours.transpose(2, 0, 1), np.asarray(expected), atol=1e-6)


@pytest.mark.parametrize(
    ("interpolation", "method", "tolerance"),
    # TensorFlow reads its bicubic weights from a table of 1,024 steps.
    [
        ("bilinear", "bilinear", 0.01),
        ("area", "area", 0.01),
        ("bicubic", "bicubic", 0.5),
        ("lanczos", "lanczos3", 0.02),
    ],
)
def test_without_antialiasing_pixels_equal_tensorflow(interpolation, method, tolerance):
    tf = pytest.importorskip("tensorflow")
    rule = Preprocessing(interpolation=interpolation, antialias=False)
    for channels in (1, 3, 5):
        for image in noise(4, channels, seed=channels):
            expected = tf.image.resize(image, (24, 40), method).numpy().clip(0, 255)
            ours = prepare_image(image, InputSpec((24, 40), channels, rule))
            np.testing.assert_allclose(ours, expected, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_each_of_many_channels_is_resized_like_rgb(dtype):
    rule = Preprocessing(keep_aspect=True, crop_fraction=0.9)
    for image in noise(4, channels=6):
        halves = [prepare_image(image[..., i : i + 3], InputSpec(16, 3, rule)) for i in (0, 3)]
        ours = prepare_image(image.astype(dtype), InputSpec(16, 6, rule))
        np.testing.assert_allclose(
            ours, np.concatenate(halves, axis=-1), atol=0 if dtype == np.uint8 else 1.01
        )


def test_floats_keep_their_fractions_and_the_input_is_left_alone():
    image = np.full((8, 8, 3), 63.75, np.float32)
    np.testing.assert_allclose(prepare_image(image, InputSpec(16)), 63.75, rtol=1e-6)
    np.testing.assert_allclose(prepare_image(image, InputSpec(8, rescale=True)), -0.5)
    assert (image == 63.75).all()


def test_a_thin_strip_gives_its_middle():
    strip = np.zeros((1, 60_000, 3), np.uint8)
    strip[:, 29_990:30_010] = 200
    assert (prepare_image(strip, InputSpec(384, 3, Preprocessing(keep_aspect=True))) == 200).all()


def test_spec_of_our_models():
    rule = Preprocessing(keep_aspect=True, **IMAGENET)
    model = randomized(TINY_VIT, preprocessing=rule)
    spec = InputSpec.of(model)
    assert spec == InputSpec((16, 16), 3, rule) == pickle.loads(pickle.dumps(spec))
    assert InputSpec.of(randomized(TINY_VIT, include_preprocessing=False)).rescale
    inputs = keras.Input((40, 40, 3))
    around = keras.Model(inputs, model(keras.layers.Resizing(16, 16)(inputs)))
    assert InputSpec.of(around) == InputSpec(40, 3, rule)


def test_spec_of_other_models():
    def model(shape):
        return keras.Sequential([keras.Input(shape), keras.layers.GlobalAveragePooling2D()])

    assert InputSpec.of(model((12, 20, 1))) == InputSpec((12, 20), 1, Preprocessing())
    with pytest.raises(ValueError, match="InputSpec"):
        InputSpec.of(model((None, None, 3)))


@pytest.mark.parametrize("size", [(332, 500), (500, 333), (512, 685), (96, 183), (256, 256)])
def test_a_rounded_long_side_gives_big_visions_resize_and_crop(size):
    tf = pytest.importorskip("tensorflow")
    photo = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    factor = tf.constant(256.0) / tf.constant(float(min(size)))
    height, width = (int(tf.round(tf.constant(float(side)) * factor)) for side in size)
    top, left = (height - 224) // 2, (width - 224) // 2
    theirs = tf.image.resize(photo, (height, width), "area")[top : top + 224, left : left + 224]
    rule = Preprocessing(keep_aspect=True, crop_fraction=0.875, interpolation="area", round_long_side=True)
    np.testing.assert_allclose(prepare_image(photo, InputSpec(224, 3, rule)), theirs, atol=0.05)
