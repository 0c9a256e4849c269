import random

import numpy as np
import pytest
from PIL import Image

from keras_vit.config import Preprocessing
from keras_vit.data import Augmentation, InputSpec, RandAugment, from_arrays, prepare_image, training_batches
from keras_vit.data.augment.augmentation import inception_box, tensorflow_inception_box
from keras_vit.data.augment.randaugment import OPERATIONS, apply_operation, randaugment

pytestmark = pytest.mark.one_backend

IMAGE = np.random.default_rng(0).integers(20, 200, (16, 16, 3), np.uint8)
MEAN = (0.485, 0.456, 0.406)


def augmented(image=IMAGE, spec=None, count=200, **options):
    augmentation = Augmentation(**(dict(crop=False, flip=False) | options))
    data = from_arrays([image], [0])
    batches = training_batches(
        data, spec or InputSpec(16), batch_size=count, augmentation=augmentation, workers=0
    )
    return next(iter(batches))[0]


def test_without_crop_and_flip_training_sees_what_evaluation_sees():
    spec = InputSpec((8, 12), 3, Preprocessing(keep_aspect=True, crop_fraction=0.9), rescale=True)
    assert (augmented(spec=spec, count=4) == prepare_image(IMAGE, spec)).all()


@pytest.mark.parametrize("image", [IMAGE, Image.fromarray(IMAGE)], ids=["array", "pil"])
def test_half_of_the_images_are_mirrored(image):
    images = augmented(image, flip=True)
    mirrored, kept = ((images == x).all(axis=(1, 2, 3)) for x in (IMAGE[:, ::-1], IMAGE))
    assert (mirrored ^ kept).all() and 75 < mirrored.sum() < 125


@pytest.mark.parametrize("image", [IMAGE, Image.fromarray(IMAGE)], ids=["array", "pil"])
def test_vertical_flips_and_quarter_turns_come_equally_often(image):
    turns = [np.rot90(IMAGE, k) for k in range(4)]
    for option, views in (("vertical_flip", [IMAGE, IMAGE[::-1]]), ("quarter_turns", turns)):
        images = augmented(image, **{option: True})
        counts = np.array([(images == view).all(axis=(1, 2, 3)).sum() for view in views])
        assert counts.sum() == 200 and (abs(counts - 200 / len(views)) < 25).all()
    assert augmented(image, InputSpec((8, 12)), 8, quarter_turns=True, crop=True).shape == (8, 8, 12, 3)


@pytest.mark.parametrize(
    ("options", "source"),
    [
        (dict(crop="pad"), np.pad(IMAGE, ((2, 2), (2, 2), (0, 0)))),
        (
            dict(crop="resize", crop_margin=4),
            np.asarray(Image.fromarray(IMAGE).resize((20, 20), Image.BILINEAR)),
        ),
        (
            dict(crop="resize", crop_margin=4, interpolation="bicubic"),
            np.asarray(Image.fromarray(IMAGE).resize((20, 20), Image.BICUBIC)),
        ),
    ],
)
def test_shifting_crops_give_every_window_and_nothing_else(options, source):
    windows = {source[y : y + 16, x : x + 16].tobytes() for y in range(5) for x in range(5)}
    assert {image.astype(np.uint8).tobytes() for image in augmented(count=300, **options)} == windows


@pytest.mark.parametrize("size", [(375, 500), (400, 90), (10, 900)])
def test_inception_boxes_are_distributed_as_timms(size):
    transforms, stats = pytest.importorskip("timm.data.transforms"), pytest.importorskip("scipy.stats")
    random.seed(0)
    rng, photo = random.Random(1), Image.new("L", size[::-1])
    draw = transforms.RandomResizedCropAndInterpolation.get_params
    theirs = np.array([draw(photo, (0.05, 1), (3 / 4, 4 / 3)) for _ in range(2000)])
    ours = np.array([inception_box(size, 0.05, rng) for _ in range(2000)])
    assert stats.ks_2samp(ours, theirs, method="asymp").statistic.max() < 0.06


@pytest.mark.parametrize(
    ("size", "min_area"),
    [
        ((375, 500), 0.05),
        ((32, 32), 0.05),
        ((400, 90), 0.08),
        ((10, 900), 0.05),
        ((60, 90), 0.8),
        ((1, 2), 0.05),
    ],
)
def test_tensorflows_boxes_are_distributed_as_its_samplers(size, min_area):
    tf, stats = pytest.importorskip("tensorflow"), pytest.importorskip("scipy.stats")

    def draw(seed):
        begin, extent, _ = tf.image.stateless_sample_distorted_bounding_box(
            (*size, 3),
            tf.zeros([0, 0, 4]),
            tf.stack([seed, 0]),
            area_range=(min_area, 1.0),
            min_object_covered=0,
            use_image_if_no_bounding_boxes=True,
        )
        return tf.concat([begin[:2], extent[:2]], 0)

    def with_area_and_aspect(boxes):
        return np.column_stack([boxes, boxes[:, 2] * boxes[:, 3], boxes[:, 3] / boxes[:, 2]])

    rng = random.Random(1)
    theirs = tf.function(lambda: tf.map_fn(draw, tf.range(10_000)), autograph=False)().numpy()
    ours = np.array([tensorflow_inception_box(size, min_area, rng) for _ in range(10_000)])
    distance = stats.ks_2samp(with_area_and_aspect(ours), with_area_and_aspect(theirs), method="asymp")
    assert distance.statistic.max() < 0.025


@pytest.mark.parametrize(("sampler", "mean_area"), [("torchvision", 0.42), ("tensorflow", 0.34)])
def test_the_sampler_decides_how_much_of_a_photo_is_seen(sampler, mean_area):
    y, x = np.mgrid[:150, :200]
    photo = np.stack([y, x, x], -1).astype(np.uint8)
    images = augmented(photo, InputSpec(48), 800, crop=True, crop_sampler=sampler)
    areas = np.ptp(images[..., 0], axis=(1, 2)) * np.ptp(images[..., 1], axis=(1, 2)) / (150 * 200)
    assert areas.mean() * (48 / 47) ** 2 == pytest.approx(mean_area, abs=0.025)


def test_min_crop_area_bounds_what_is_seen():
    y, x = np.mgrid[:200, :200]
    images = augmented(
        np.stack([y, x, x], -1).astype(np.uint8), InputSpec(100), 50, crop=True, min_crop_area=0.5
    )
    areas = np.ptp(images[..., 0], axis=(1, 2)) * np.ptp(images[..., 1], axis=(1, 2)) / 200**2
    assert 0.48 < areas.min() < 0.56 and areas.max() > 0.85


def test_a_large_jpeg_gives_the_crops_of_its_full_size(tmp_path):
    Image.fromarray(IMAGE).resize((640, 480), Image.BICUBIC).save(tmp_path / "large.jpg", quality=95)
    with Image.open(tmp_path / "large.jpg") as photo:
        full, quick = (augmented(x, count=50, crop=True, min_crop_area=0.3) for x in (photo, photo.filename))
    assert 0 < np.abs(full - quick).mean() < 8


class Sign(random.Random):
    """A generator whose next coin toss is known."""

    def __init__(self, toss):
        super().__init__(0)
        self.toss = toss

    def random(self):
        return self.toss


def test_deit_operations_equal_timms(monkeypatch):
    timm = pytest.importorskip("timm.data.auto_augment")
    image = Image.fromarray(IMAGE).resize((40, 24))
    hparams = dict(img_mean=tuple(round(255 * x) for x in MEAN), interpolation=Image.BICUBIC)
    for magnitude in (0, 3, 9, 10):
        theirs = timm.rand_augment_transform(f"rand-m{magnitude}-p1-inc1", dict(hparams)).ops
        names = [op.name.removesuffix("Increasing").removesuffix("Rel") for op in theirs]
        assert sorted(names) == sorted(OPERATIONS["deit"])
        for toss in (0.1, 0.9):
            monkeypatch.setattr(timm, "random", Sign(toss))
            for name, op in zip(names, theirs, strict=True):
                ours = apply_operation(image, name, magnitude / 10, "deit", MEAN, Sign(toss))
                np.testing.assert_array_equal(ours, op(image), err_msg=f"{name} at {magnitude}")


@pytest.mark.parametrize("magnitude", [3, 10, 15, 20])
def test_big_vision_operations_equal_timms_port_of_them(monkeypatch, magnitude):
    timm = pytest.importorskip("timm.data.auto_augment")
    monkeypatch.setattr(timm, "random", Sign(0.1))
    image = Image.fromarray(IMAGE).resize((224, 224))
    hparams = dict(translate_const=100, interpolation=Image.NEAREST, magnitude_max=30)
    for name in OPERATIONS["big_vision"]:
        # timm lacks Cutout and caps SolarizeAdd; the next test has those.
        if name != "Cutout" and (name != "SolarizeAdd" or magnitude <= 10):
            ours = apply_operation(image, name, magnitude / 10, "big_vision", MEAN, Sign(0.1))
            np.testing.assert_array_equal(
                ours, timm.AugmentOp(name, 1, magnitude, hparams)(image), err_msg=name
            )


def test_big_vision_operations_that_timm_lacks():
    def apply(name, level, image, seed=0):
        return np.asarray(apply_operation(image, name, level, "big_vision", (0.5,), random.Random(seed)))

    ramp = Image.fromarray(np.array([[0, 100, 127, 128, 255]], np.uint8))
    assert apply("SolarizeAdd", 1.5, ramp).tolist() == [[165, 255, 255, 128, 255]]
    assert apply("Posterize", 0, ramp).tolist() == [[0, 0, 0, 128, 128]]
    for side, hole in ((224, 80), (384, 80), (28, 10)):
        black = Image.new("L", (side, side))
        assert max((apply("Cutout", 1, black, seed) == 128).sum() for seed in range(20)) == hole**2
        assert not np.asarray(black).any()


@pytest.mark.parametrize(("style", "expected"), [("big_vision", 1 / 16), ("deit", 1 / 30)])
def test_how_often_an_operation_is_applied(style, expected):
    image, rng = Image.fromarray(IMAGE[:4, :4]), random.Random(0)
    results = [np.asarray(randaugment(image, RandAugment(1, 5, style), MEAN, rng)) for _ in range(3000)]
    assert np.mean([(x == 255 - IMAGE[:4, :4]).all() for x in results]) == pytest.approx(expected, rel=0.25)


def test_erasing_fills_one_box_with_standard_noise():
    spec = InputSpec(32, 3, Preprocessing(mean=MEAN, std=(0.2, 0.3, 0.4)), rescale=True)
    images = augmented(spec=spec, count=400, erasing=0.25)
    changed = (images != prepare_image(IMAGE, spec)).any(axis=-1)
    areas = changed.mean(axis=(1, 2))
    assert (
        75 < np.count_nonzero(areas) < 125
        and 0.015 < areas[areas > 0].min() < 0.05
        and 0.3 < areas.max() < 0.36
    )
    assert (changed == changed.any(axis=1, keepdims=True) & changed.any(axis=2, keepdims=True)).all()
    np.testing.assert_allclose([images[changed].mean(0), images[changed].std(0) - 1], 0, atol=0.04)


@pytest.mark.parametrize("channels", [1, 5])
@pytest.mark.parametrize("crop", [True, "resize", "pad"])
def test_other_channel_counts(channels, crop):
    image = np.random.default_rng(0).integers(0, 256, (20, 30, channels), np.uint8)
    options = dict(crop=crop, flip=True, erasing=0.5, mixup=1, cutmix=1)
    policy = RandAugment(4, 9, "deit") if channels == 1 else None
    assert augmented(image, InputSpec(16, channels), 64, randaugment=policy, **options).shape == (
        64,
        16,
        16,
        channels,
    )


def test_randaugment_refuses_many_channels():
    with pytest.raises(ValueError, match="1 or 3 channels"):
        augmented(spec=InputSpec(16, 5), randaugment=RandAugment())


@pytest.mark.parametrize(
    "options",
    [
        dict(crop="centre"),
        dict(flip="no"),
        dict(mixup=-1),
        dict(erasing=25),
        dict(repeats=0),
        dict(randaugment=(2, 9)),
        dict(layers=[1]),
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Augmentation(**options)
