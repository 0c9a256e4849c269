import itertools
import os
import warnings

import numpy as np
import pytest
from PIL import Image

from keras_vit.config import Preprocessing
from keras_vit.data import (
    Augmentation,
    ImageError,
    InputSpec,
    evaluation_batches,
    from_arrays,
    from_folder,
    prepare_image,
    training_batches,
)
from keras_vit.data.reading import check_readable
from keras_vit.storage.files import when_closed

pytestmark = pytest.mark.one_backend

SPEC = InputSpec(8)


@pytest.fixture
def photos(tmp_path):
    """Twelve files, each of its own class."""
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (12, 9, 9, 3), np.uint8)):
        (tmp_path / f"class_{index:02}").mkdir()
        Image.fromarray(pixels).save(tmp_path / f"class_{index:02}" / f"photo_{index:02}.png")
    return from_folder(tmp_path)


def joined(batches, count=None):
    return [np.concatenate(parts) for parts in zip(*itertools.islice(batches, count), strict=True)]


def test_a_file_that_goes_bad_is_named_once_and_weighs_nothing(photos):
    before = joined(training_batches(photos, SPEC, batch_size=4), 9)
    os.truncate(photos.source(3), 60)
    when_closed(gone := photos.source(7), lambda: os.remove(gone))  # Threads may still be reading ahead.
    with pytest.raises(ImageError, match=r"photo_0[37]\.png"):
        joined(training_batches(photos, SPEC, batch_size=4), 9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        images, targets, weights = joined(training_batches(photos, SPEC, batch_size=4, on_error="skip"), 9)
        scored = joined(evaluation_batches(photos, SPEC, batch_size=5, on_error="skip"))[1]
    texts = sorted(str(each.message) for each in caught if each.category is UserWarning)
    assert len(texts) == 2 and "photo_03.png" in texts[0] and "photo_07.png" in texts[1]
    good = ~np.isin(targets.argmax(axis=1), [3, 7])
    assert (weights == good).all() and (images[good] == before[0][good]).all()
    assert (targets == before[1]).all() and np.flatnonzero(scored.sum(axis=0) == 0).tolist() == [3, 7]


@pytest.mark.filterwarnings("ignore:Cannot read")
def test_mixing_never_teaches_the_class_of_a_skipped_image(photos):
    os.remove(photos.source(3))
    mixing = Augmentation(mixup=1, cutmix=1)
    batches = training_batches(photos, SPEC, batch_size=4, augmentation=mixing, on_error="skip")
    _, targets, weights = joined(batches, 12)
    assert np.flatnonzero(weights @ targets == 0).tolist() == [3]


@pytest.mark.filterwarnings("ignore:Cannot read")
@pytest.mark.parametrize("repeats", [1, 3])
def test_batches_stop_when_most_files_have_gone_bad(photos, repeats):
    options = dict(batch_size=6, on_error="skip")
    streams = (
        lambda: training_batches(photos, SPEC, augmentation=Augmentation(repeats=repeats), **options),
        lambda: evaluation_batches(photos, SPEC, pad=True, **options),
    )
    for index in range(6):
        os.remove(photos.source(index))
    assert [joined(stream(), 12)[2].mean() for stream in streams] == [0.5, 0.5]
    os.remove(photos.source(6))
    for stream in streams:
        with pytest.raises(ImageError, match=r"7 of the last \d+ images cannot be read.*photo_"):
            joined(stream(), 12)


def test_the_check_names_every_unreadable_file(photos):
    check_readable(photos, SPEC)
    os.truncate(photos.source(2), 60)
    os.remove(photos.source(11))
    with pytest.raises(ImageError, match=r"2 of 12 images.*photo_02.*photo_11.*on_error"):
        check_readable(photos, SPEC)


def test_a_models_pixel_range_reaches_training_evaluation_and_prediction(tmp_path):
    Image.fromarray(np.full((8, 8), 819, np.uint16)).save(path := tmp_path / "scan.png")
    scans, spec = from_arrays([path], [0]), InputSpec(8, 1, Preprocessing(pixel_max=4095))
    seen = [joined(make(scans, spec, batch_size=1), 1)[0] for make in (training_batches, evaluation_batches)]
    assert [np.unique(each).tolist() for each in (*seen, prepare_image(path, spec))] == [[51]] * 3
