import itertools

import keras
import numpy as np
import pytest
from PIL import Image

from keras_vit.data import InputSpec, from_arrays, iter_images, load_image, prepare_image
from keras_vit.data.any_images import count_images

BATCH = np.arange(3, dtype=np.uint8).reshape(3, 1, 1, 1) * np.full((3, 8, 6, 3), 50, np.uint8)


def shades(images, **options):
    return [(source, int(load_image(image)[0, 0, 0])) for source, image in iter_images(images, **options)]


def test_arrays_and_tensors():
    tensor = keras.ops.convert_to_tensor(BATCH)
    for images in (BATCH, tensor, list(BATCH), [BATCH[:2], tensor[2]]):
        assert shades(images) == [(0, 0), (1, 50), (2, 100)]
        assert count_images(images) == 3
    assert shades(BATCH[1]) == shades(BATCH[1, ..., 0]) == shades(Image.fromarray(BATCH[1])) == [(0, 50)]
    assert count_images(BATCH[1]) == 1


@pytest.mark.one_backend
def test_paths_folders_and_data_sets(tmp_path):
    (tmp_path / "inner").mkdir()
    paths = [str(tmp_path / name) for name in ("a.png", "b.PNG", "inner/c.png")]
    for path, image in zip(paths, BATCH, strict=True):
        Image.fromarray(image).save(path)
    mixed = [tmp_path / "a.png", paths[1], tmp_path / "inner"]
    for images in (tmp_path, str(tmp_path), paths, np.array(paths), mixed, from_arrays(paths, [0, 1, 0])):
        assert shades(images) == list(zip(paths, (0, 50, 100), strict=True))
        assert count_images(images) == 3


@pytest.mark.one_backend
def test_a_stream_is_neither_counted_nor_read_ahead():
    stream = itertools.cycle(BATCH)
    assert count_images(stream) is None
    assert next(iter_images(stream))[0] == 0
    assert next(stream).max() == 50


@pytest.mark.one_backend
def test_the_models_channels_decide_what_three_axes_mean():
    array = np.zeros((8, 8, 6), np.uint8)
    assert [count_images(array, channels) for channels in (1, 3, 6)] == [8, 8, 1]


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "images",
    [None, 3, {"image": BATCH}, np.zeros((3, 8, 8)), BATCH[None], [(BATCH, np.arange(3))], BATCH.tolist()],
)
def test_what_is_no_image_is_refused(images):
    with pytest.raises(ValueError, match="Cannot take"):
        list(iter_images(images))


@pytest.mark.one_backend
def test_a_folder_without_images_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no images"):
        list(iter_images(tmp_path))


PHOTOS = np.random.default_rng(0).uniform(0, 255, (300, 4, 4, 3)).astype(np.float32)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "scaled", [PHOTOS / 255, PHOTOS / 127.5 - 1, (PHOTOS / 255 - 0.485) / 0.229, PHOTOS * 16], ids=range(4)
)
def test_scaled_floats_are_refused_before_any_is_given_out(scaled):
    for images in (scaled, scaled[0], list(scaled[:5]), iter(scaled), itertools.cycle(scaled)):
        with pytest.raises(ValueError, match=r"must be 0\.\.255"):
            next(iter_images(images))
    with pytest.raises(ValueError, match=r"must be 0\.\.255"):
        from_arrays(scaled, np.arange(300) % 2)
    with pytest.raises(ValueError, match=r"must be 0\.\.255"):
        prepare_image(scaled[0], InputSpec(4))


@pytest.mark.one_backend
@pytest.mark.parametrize("position", [0, 2, 4])
def test_a_dark_image_among_normal_ones_is_read(position):
    photos = PHOTOS[:5].copy()
    photos[position] /= 255
    for images in (photos, list(photos), iter(photos)):
        np.testing.assert_array_equal([image for _, image in iter_images(images)], photos)
    assert len(from_arrays(photos, range(5))) == 5


def test_a_stream_may_fill_one_array_again():
    def camera():
        frame = np.empty((4, 4, 3), "uint8")
        for value in range(9):
            frame[...] = value
            yield frame

    assert [image.max() for _, image in list(iter_images(camera()))] == list(range(9))
