import io
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit.data import from_arrays, load_image
from keras_vit.data.images.decode import decode

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("error")]

GREY = np.linspace(0, 4095, 1024).astype(np.uint16).reshape(32, 32)
COLOUR = np.stack([GREY, GREY.T, GREY[::-1]], axis=-1)


def encoded(values, format, **options):
    buffer = io.BytesIO()
    Image.fromarray(values).save(buffer, format, **options)
    return buffer.getvalue()


def colour_png(values):
    """Pillow cannot write 16-bit colour."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 32, 32, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def colour_tiff(values, compress):
    data = values.astype("<u2").tobytes()
    data = zlib.compress(data) if compress else data
    tags = {256: 32, 257: 32, 258: 16, 259: 8 if compress else 1, 262: 2, 273: 110, 277: 3, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data


TWELVE_BITS = {
    "png": (encoded(GREY, "PNG"), GREY),
    "tiff": (encoded(GREY, "TIFF"), GREY),
    "pgm": (encoded(GREY, "PPM"), GREY),
    "32-bit tiff": (encoded(GREY.astype(np.int32), "TIFF"), GREY),
    "float tiff": (encoded(GREY.astype(np.float32), "TIFF"), GREY),
    "PIL image": (Image.fromarray(GREY), GREY),
    "array": (COLOUR, COLOUR),
    "colour png": (colour_png(COLOUR), COLOUR),
    "colour tiff": (colour_tiff(COLOUR, False), COLOUR),
    "compressed colour tiff": (colour_tiff(COLOUR, True), COLOUR),
}


@pytest.mark.parametrize("kind", TWELVE_BITS)
def test_twelve_bits_draw_one_warning_until_their_range_is_given(kind):
    source, values = TWELVE_BITS[kind]
    with pytest.warns(UserWarning, match="reach 4,095.*pixel_max=4095") as caught:
        assert all(load_image(source).max() <= 16 for _ in range(3))
    assert len(caught) == 1
    expected = np.broadcast_to(np.atleast_3d(values / 4095 * 255), (32, 32, 3))
    np.testing.assert_allclose(load_image(source, pixel_max=4095), expected, atol=0.501)


def test_the_range_changes_no_picture_that_states_its_own():
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    stated = b"P5 16 16 1020\n" + (ramp.astype(np.uint16) * 4).astype(">u2").tobytes()
    for source in (encoded(ramp, "PNG"), ramp, stated):
        np.testing.assert_array_equal(load_image(source, pixel_max=1023)[..., 0], ramp)


def test_full_range_black_and_checked_pictures_draw_no_warning():
    with warnings.catch_warnings(record=True) as caught:
        for source in (encoded(GREY * 16, "PNG"), colour_png(COLOUR * 16), GREY * 0):
            load_image(source)
        from_arrays([encoded(GREY, "PNG")], [0]).readable()
    assert not caught


def test_values_above_the_range_turn_white_with_a_warning():
    with pytest.warns(UserWarning, match="exceed pixel_max=1023"):
        assert (load_image(GREY, pixel_max=1023)[GREY >= 1023] == 255).all()
    with pytest.raises(ValueError, match="pixel_max=0"):
        load_image(GREY, pixel_max=0)


def test_every_page_of_a_stack_gets_the_range():
    stack = encoded(GREY, "TIFF", save_all=True, append_images=[Image.fromarray(GREY // 2)])
    assert decode(stack, 2, pixel_max=4095).max(axis=(0, 1)).tolist() == [255, 127]


def test_a_model_carries_the_range_into_prediction_and_training(tmp_path):
    config = kv.ViTConfig(image_size=32, patch_size=16, width=8, depth=1, heads=1, mlp_width=8, classes=2)
    kv.with_config(kv.VisionTransformer(config), pixel_max=4095).save(tmp_path / "model.keras")
    model, source = kv.load_pretrained(tmp_path / "model.keras"), encoded(GREY, "PNG")
    data, plain = from_arrays([source], [1]), kv.data.Augmentation(crop=False, flip=False)
    for pixels in (
        kv.prepare(model, source),
        next(iter(kv.data.evaluation_batches(data, model, batch_size=1)))[0],
        next(iter(kv.data.training_batches(data, model, batch_size=1, augmentation=plain)))[0],
    ):
        np.testing.assert_allclose(pixels[0, ..., 0], GREY / 4095 * 255, atol=0.501)
