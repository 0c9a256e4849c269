import io

import grain
import imagecodecs
import keras
import numpy as np
import pytest
import tifffile
from PIL import Image

import keras_vit as kv
from keras_vit.data import ImageError, from_arrays, load_image
from keras_vit.data.images.decode import decode
from keras_vit.training.engine.input_rule import find_white_level
from keras_vit_cli.main import build_parser, execute

pytestmark = pytest.mark.one_backend

GREY = np.linspace(0, 4095, 1024).astype(np.uint16).reshape(32, 32)
COLOUR = np.stack([GREY, GREY.T, GREY[::-1]], axis=-1)


def encoded(values, format, **options):
    buffer = io.BytesIO()
    Image.fromarray(values).save(buffer, format, **options)
    return buffer.getvalue()


def tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def tiny(**arguments):
    config = kv.ViTConfig(image_size=32, patch_size=16, width=8, depth=1, heads=1, mlp_width=8, classes=2)
    return kv.VisionTransformer(config, **arguments)


def level_of(model):
    return kv.data.InputSpec.of(model).preprocessing.pixel_max


TWELVE_BITS = {
    "png": (encoded(GREY, "PNG"), GREY),
    "tiff": (encoded(GREY, "TIFF"), GREY),
    "pgm": (encoded(GREY, "PPM"), GREY),
    "32-bit tiff": (encoded(GREY.astype(np.int32), "TIFF"), GREY),
    "float tiff": (encoded(GREY.astype(np.float32), "TIFF"), GREY),
    "PIL image": (Image.fromarray(GREY), GREY),
    "array": (COLOUR, COLOUR),
    "colour png": (imagecodecs.png_encode(COLOUR), COLOUR),
    "colour ppm": (b"P6 32 32 65535\n" + COLOUR.astype(">u2").tobytes(), COLOUR),
    "colour tiff": (tiff(COLOUR), COLOUR),
    "float colour tiff": (tiff(COLOUR.astype("float32"), photometric="rgb"), COLOUR),
}


@pytest.mark.parametrize("kind", TWELVE_BITS)
def test_twelve_bits_are_refused_until_their_range_is_given(kind):
    source, values = TWELVE_BITS[kind]
    with pytest.raises(ValueError, match="pixel_max=4095") as caught:
        load_image(source)
    assert not isinstance(caught.value, ImageError)  # Which on_error="skip" would drop.
    assert find_white_level([("image", source)], 3) == 4095
    expected = np.broadcast_to(np.atleast_3d(values / 4095 * 255), (32, 32, 3))
    np.testing.assert_allclose(load_image(source, pixel_max=4095), expected, atol=0.501)


def test_the_range_changes_no_picture_that_states_its_own():
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    stated = b"P5 16 16 1020\n" + (ramp.astype(np.uint16) * 4).astype(">u2").tobytes()
    for source in (encoded(ramp, "PNG"), ramp, stated):
        np.testing.assert_array_equal(load_image(source, pixel_max=1023)[..., 0], ramp)


def test_full_range_black_and_checked_pictures_need_no_level():
    for source in (encoded(GREY * 16, "PNG"), imagecodecs.png_encode(COLOUR * 16), tiff(GREY / 4095)):
        assert load_image(source).max() == 255
    assert not load_image(GREY * 0).any()
    assert len(from_arrays([encoded(GREY, "PNG")], [0]).readable()) == 1


@pytest.mark.parametrize(
    ("dtype", "white"),
    [*(("uint16", 2**bits - 1) for bits in range(10, 17)), *(("float32", x) for x in (1 / 32, 1, 255, 4095))],
)
def test_a_set_gets_one_level_and_its_dark_files_stay_dark(dtype, white):
    files = [tiff((GREY / 4095 * white * share).astype(dtype)) for share in (0.9, 1, 0.004, 0.7)]
    assert find_white_level(enumerate(files), 3) == white
    assert [load_image(file, pixel_max=white).max() for file in files[1:3]] == [255, 1]


def test_hot_pixels_and_burned_in_text_do_not_set_the_level():
    marked = GREY.copy()
    marked[:3], marked[9, 9] = 65_535, 60_000
    assert find_white_level([("marked", marked)], 3) == 4095
    with pytest.raises(ValueError, match="pixel_max=4095"):
        load_image(marked)


def test_a_file_that_would_turn_the_others_black_is_named():
    with pytest.raises(ValueError, match=r"odd\.png reach.*pixel_max"):
        find_white_level([*enumerate([GREY] * 20), ("odd.png", GREY * 16)], 3)


def test_values_outside_the_range_are_clipped_unless_the_picture_would_be_lost():
    assert (load_image(GREY, pixel_max=3000)[GREY >= 3000] == 255).all()
    with pytest.raises(ImageError, match="turn white at pixel_max=1023"):
        load_image(GREY, pixel_max=1023)
    with pytest.raises(ImageError, match="-1024 to 3071; shift"):
        load_image(tiff(GREY.astype(np.int16) - 1024), pixel_max=4095)
    with pytest.raises(ValueError, match="pixel_max=0"):
        load_image(GREY, pixel_max=0)


def test_every_page_of_a_stack_gets_the_range():
    stack = encoded(GREY, "TIFF", save_all=True, append_images=[Image.fromarray(GREY // 2)])
    assert decode(stack, 2, pixel_max=4095).max(axis=(0, 1)).tolist() == [255, 127]


def test_a_model_carries_the_range_into_prediction_and_training(tmp_path):
    kv.with_config(tiny(), pixel_max=4095).save(tmp_path / "model.keras")
    model, source = kv.load_pretrained(tmp_path / "model.keras"), encoded(GREY, "PNG")
    data, plain = from_arrays([source], [1]), kv.data.Augmentation(crop=False, flip=False)
    for pixels in (
        kv.prepare(model, source),
        next(iter(kv.data.evaluation_batches(data, model, batch_size=1)))[0],
        next(iter(kv.data.training_batches(data, model, batch_size=1, augmentation=plain)))[0],
    ):
        np.testing.assert_allclose(pixels[0, ..., 0], GREY / 4095 * 255, atol=0.501)


# The class is the brightness, which a scale for each file would remove.
LABELS = np.arange(16) % 2
DEEP = (
    np.random.default_rng(0).uniform(0, 1, (16, 32, 32, 3)) * (1000 + 3000 * LABELS)[:, None, None, None]
).astype("uint16")


@pytest.mark.parametrize("way", ["train", "pipeline", "own head"])
def test_training_finds_the_level_says_so_and_stores_it(way, capsys, tmp_path):
    model, data = kv.with_head(tiny(), 2), from_arrays(DEEP, LABELS)
    if way == "pipeline":
        data = grain.MapDataset.source(list(zip(DEEP, LABELS, strict=True)))
    if way == "own head":
        cropping = kv.Preprocessing(keep_aspect=True, crop_fraction=0.875)
        model = keras.Sequential(
            [tiny(include_top=False, pooling="avg", preprocessing=cropping), keras.layers.Dense(2, "softmax")]
        )
    kv.training.train(model, data, None, "quick", epochs=0, run_dir=tmp_path, verbose=2)
    assert "pixel_max=4095" in capsys.readouterr().err
    assert kv.data.InputSpec.of(kv.load_pretrained(tmp_path)).preprocessing == kv.Preprocessing(
        pixel_max=4095
    )


def test_the_plain_command_finds_the_level_and_leaves_a_given_one(tmp_path):
    for index, image in enumerate(DEEP):
        (folder := tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / f"{index}.tif", image)
    tiny().save(start := tmp_path / "start.keras")
    for flags, level in (([], 4095), (["--pixel_max=5000"], 5000)):
        line = ["finetune", tmp_path / "data", "--model", start, "--run_dir", run := tmp_path / str(level)]
        assert not execute(build_parser().parse_args([*map(str, line), *flags, "--quiet"]))
        model = kv.load_pretrained(run)
        assert level_of(model) == level
    np.testing.assert_allclose(kv.prepare(model, DEEP), DEEP / 5000 * 255, atol=1e-3)
