import io
import tracemalloc
import warnings

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import keras_vit as kv
from keras_vit.data import duplicates, find_duplicates, from_arrays, leaks, unlabelled
from keras_vit.data.duplicates import duplicate_groups

pytestmark = pytest.mark.one_backend


def photos(count, side=96, seed=0):
    noise = np.random.default_rng(seed).integers(30, 200, (count, 12, 12, 3), np.uint8)
    return [Image.fromarray(x).resize((side, side), Image.Resampling.BICUBIC) for x in noise]


def grey(count):
    return np.array([x.convert("L") for x in photos(count, 32)])


def jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=30)
    return file.getvalue()


@pytest.mark.parametrize(
    "alter",
    [
        jpeg,
        lambda x: x.resize((50, 70)),
        lambda x: ImageEnhance.Brightness(x).enhance(0.4),
        lambda x: np.asarray(x.convert("L"), np.float32),
        lambda x: np.dstack([np.asarray(x)] * 2),
        lambda x: x.crop((5, 5, 91, 91)),
        ImageOps.mirror,
        ImageOps.flip,
    ],
)
def test_altered_copies_are_joined_and_nothing_else(alter):
    originals = photos(30)
    groups = find_duplicates(from_arrays([*originals, *map(alter, originals[:10])], [0] * 40))
    assert groups.tolist() == [*range(30), *range(10)]


def test_flat_smooth_and_unreadable_pictures_match_nothing():
    flat = [np.full((40, 40), level, np.uint8) for level in (0, 0, 90, 90, 91, 255)]
    ramps = [np.add.outer(np.arange(40) * k, np.arange(40)).astype(np.uint8) for k in range(1, 5)]
    images = [*flat, *ramps, b"no image", b"no image"]
    assert find_duplicates(from_arrays(images, [0] * 12)).tolist() == list(range(12))


def test_any_number_of_exact_copies_is_one_group_and_tiny_sets_work():
    a, b = photos(2)
    assert find_duplicates(unlabelled([a] * 60 + [b])).tolist() == [0] * 60 + [1]
    assert find_duplicates(unlabelled([a, jpeg(a)])).tolist() == [0, 0]
    assert find_duplicates(unlabelled([a])).tolist() == [0]
    with pytest.raises(ValueError, match="unlabelled"):
        find_duplicates([a, b])


def test_parts_in_one_jig_stay_apart_but_their_copies_are_found():
    jig, *parts = grey(101)
    pictures = (0.85 * jig + 0.15 * np.array(parts)).astype(np.uint8)
    assert np.corrcoef(pictures.reshape(100, -1)).min() > 0.9
    groups = duplicate_groups(np.concatenate([pictures, pictures[:5] + 9]))
    assert groups.tolist() == [*range(100), *range(5)]


def test_a_slow_drift_is_not_chained_into_one_group():
    first, last = grey(2)
    steps = np.linspace(0, 1, 200)[:, None, None]
    assert np.bincount(duplicate_groups((steps * first + (1 - steps) * last).astype(np.uint8))).max() <= 24


def test_a_large_set_is_compared_in_cells(monkeypatch):
    monkeypatch.setattr(duplicates, "_CELL", 128)
    pictures = grey(3000)
    copies = pictures[:200, :, ::-1] + np.random.default_rng(0).integers(0, 8, (200, 32, 32), np.uint8)
    tracemalloc.start()
    groups = duplicate_groups(np.concatenate([pictures, copies]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert groups.tolist() == [*range(3000), *range(200)]
    assert peak < 4 * 3200**2


def test_near_duplicates_on_both_sides_are_reported(monkeypatch):
    images = photos(24)
    train, clean = from_arrays(images[:20], [0, 1] * 10), from_arrays(images[20:], [0, 1] * 2)
    leaky = from_arrays([images[20], jpeg(images[7])], [0, 1])
    with warnings.catch_warnings(action="error"):
        leaks.warn_of_leaks(train, clean)
        leaks.warn_of_leaks(train, None)
    config = kv.ViTConfig(image_size=8, patch_size=4, width=8, depth=1, heads=1, mlp_width=8)
    with pytest.warns(UserWarning, match="1 of 2 validation images .* image 1 looks like image 7"):
        kv.training.fine_tune(kv.VisionTransformer(config, classes=2), train, leaky, epochs=0, verbose=0)
    monkeypatch.setitem(leaks._MAX_DECODED, "train", 8)
    with pytest.warns(UserWarning, match="8 of 20 validation images .* a sample of 8 training"):
        leaks.warn_of_leaks(train, train)
