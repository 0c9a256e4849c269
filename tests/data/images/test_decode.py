import io
import shutil
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from keras_vit.data import ImageError, InputSpec, load_image, prepare_image

pytestmark = pytest.mark.one_backend

COLOURS = np.array(
    [[[200, 30, 30], [30, 200, 30], [30, 30, 200]], [[0, 0, 0], [128] * 3, [255] * 3]], np.uint8
)
PICTURE = COLOURS.repeat(16, axis=0).repeat(16, axis=1)


def encoded(image, format, **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, format, **options)
    return buffer.getvalue()


def assert_is_picture(pixels, tolerance=0):
    assert (pixels.shape, pixels.dtype) == (PICTURE.shape, np.uint8)
    np.testing.assert_allclose(pixels[8::16, 8::16].astype(int), COLOURS, atol=tolerance)


# What a camera stores under each tag, from the EXIF standard's table of first row and first column.
STORED = {
    1: PICTURE,
    2: PICTURE[:, ::-1],
    3: PICTURE[::-1, ::-1],
    4: PICTURE[::-1],
    5: PICTURE.swapaxes(0, 1),
    6: PICTURE.swapaxes(0, 1)[::-1],
    7: PICTURE.swapaxes(0, 1)[::-1, ::-1],
    8: PICTURE.swapaxes(0, 1)[:, ::-1],
}


def with_orientation(orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(STORED[orientation], format, exif=exif.tobytes())


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright(tmp_path, orientation, format):
    path = tmp_path / "photo"
    path.write_bytes(with_orientation(orientation, format))
    with Image.open(io.BytesIO(path.read_bytes())) as opened:
        for source in (path, opened, opened, ImageOps.exif_transpose(opened)):
            assert_is_picture(load_image(source), tolerance=6)


def test_real_photos_come_out_upright(shared_data):
    upright, *turned = (load_image(path).astype(int) for path in sorted((shared_data / "exif").glob("*.jpg")))
    assert len(turned) == 3
    assert all(np.abs(photo - upright).mean() < 4 for photo in turned)


def test_damaged_exif_leaves_the_picture():
    assert_is_picture(load_image(encoded(PICTURE, "PNG", exif=b"Exif\0\0nonsense")))


def test_exif_that_cannot_be_written_back_still_turns_the_picture():
    # The resolution is text here, where a fraction belongs.
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    data = encoded(STORED[6], "PNG", exif=exif)
    for source in (data, Image.open(io.BytesIO(data))):
        assert_is_picture(load_image(source))


@pytest.mark.parametrize(
    ("mode", "format", "tolerance"),
    [
        ("RGB", "BMP", 0),
        ("RGB", "TIFF", 0),
        ("RGB", "GIF", 0),
        ("RGB", "PPM", 0),
        ("RGB", "WEBP", 6),
        ("RGBA", "PNG", 0),
        ("P", "PNG", 0),
        ("CMYK", "JPEG", 3),
        ("CMYK", "TIFF", 0),
        ("YCbCr", "JPEG", 4),
    ],
)
def test_modes_and_formats_under_a_wrong_extension(tmp_path, mode, format, tolerance):
    path = tmp_path / "PHOTO.JPG"
    path.write_bytes(encoded(Image.fromarray(PICTURE).convert(mode, palette=Image.Palette.ADAPTIVE), format))
    assert_is_picture(load_image(path), tolerance)


def test_paths_files_bytes_and_pipes_agree(tmp_path):
    class Pipe:
        read = io.BytesIO(encoded(PICTURE, "PNG")).read

    path = tmp_path / "a.png"
    path.write_bytes(encoded(PICTURE, "PNG"))
    with path.open("rb") as file:
        for source in (path, str(path), file, path.read_bytes(), Pipe(), PICTURE):
            pixels = load_image(source)
            assert_is_picture(pixels)
            assert pixels.flags.writeable and not np.shares_memory(pixels, PICTURE)


def test_an_animation_gives_its_first_frame():
    later = [Image.fromarray(255 - PICTURE)]
    assert_is_picture(load_image(encoded(PICTURE, "GIF", save_all=True, append_images=later)))


RAMP = np.array([[0, 1, 100, 128, 255]], np.uint8)


@pytest.mark.parametrize(
    "source",
    [
        encoded(RAMP, "PNG"),
        encoded(RAMP.astype("<u2") * 257, "PNG"),
        encoded(RAMP.astype("<u2") * 257, "TIFF"),
        encoded((RAMP.astype("<u2") * 257).astype(">u2"), "TIFF"),
        encoded(RAMP.astype("<u2") * 257, "PPM"),
        encoded(RAMP.astype(np.int32) * 257, "TIFF"),
        encoded(RAMP / np.float32(255), "TIFF"),
        RAMP.astype(np.uint16) * 257,
        RAMP.astype(np.int64),
        RAMP.astype(np.float64),
    ],
    ids=range(10),
)
def test_greyscale_of_any_depth_is_scaled_not_clipped(source):
    np.testing.assert_array_equal(load_image(source), RAMP[..., None].repeat(3, axis=-1))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_a_dark_16_bit_image_stays_dark(format):
    assert load_image(encoded(np.full((2, 2), 250, np.uint16), format), pixel_max=65_535).max() == 1


def test_transparency_is_composited_on_white():
    rgba = np.array([[[255, 0, 0, 255], [255, 0, 0, 102], [0, 0, 0, 0]]], np.uint8)
    for source in (encoded(rgba, "PNG"), encoded(rgba, "WEBP", lossless=True), rgba, rgba.astype(float)):
        assert load_image(source).tolist() == [[[255, 0, 0], [255, 153, 153], [255, 255, 255]]]
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([9, 9, 9, 0, 0, 0])
    for source in (
        encoded(palette, "PNG", transparency=1),
        encoded(palette, "GIF", transparency=1),
        encoded(np.array([[[9, 255], [0, 0]]], np.uint8), "PNG"),
        encoded(np.array([[[9, 9, 9], [1, 2, 3]]], np.uint8), "PNG", transparency=(1, 2, 3)),
        encoded(np.array([[9 * 257, 5]], np.uint16), "PNG", transparency=5),
    ):
        assert load_image(source, pixel_max=65_535).tolist() == [[[9] * 3, [255] * 3]]


def test_blending_is_pillows():
    rgba = np.random.default_rng(0).integers(0, 256, (64, 64, 4), np.uint8)
    expected = Image.alpha_composite(Image.new("RGBA", (64, 64), "white"), Image.fromarray(rgba))
    np.testing.assert_array_equal(load_image(rgba), np.asarray(expected)[..., :3])


@pytest.mark.parametrize("hidden", [0, 255])
def test_white_on_a_transparent_ground_stays_visible(hidden):
    rgba = np.full((8, 8, 4), (hidden, hidden, hidden, 0), np.uint8)
    rgba[2], rgba[5] = (250, 250, 250, 255), (0, 0, 0, 255)
    files = (encoded(x, format) for x in (rgba, rgba[..., 2:]) for format in ("PNG", "TIFF"))
    for source in (*files, rgba, rgba.astype(float), rgba.astype(np.uint16) * 257):
        assert load_image(source)[:, 0, 0].tolist() == [128, 128, 250, 128, 128, 0, 128, 128]


def test_an_alpha_that_was_never_filled_in_hides_nothing():
    assert_is_picture(load_image(encoded(np.pad(PICTURE, ((0, 0), (0, 0), (0, 1))), "PNG")))


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic(orientation):
    pillow_heif = pytest.importorskip("pillow_heif")
    image, buffer = Image.fromarray(STORED[orientation]), io.BytesIO()
    exif = Image.Exif()
    exif[0x0112] = orientation
    pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save(buffer, quality=95, exif=exif.tobytes())
    assert_is_picture(load_image(buffer.getvalue()), tolerance=6)


def test_heic_without_the_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    # An ImageError would let on_error="skip" drop every such photo.
    with pytest.raises(ImportError, match=r"IMG_1\.HEIC.*pip install \"\.\[heic]"):
        load_image(tmp_path / "IMG_1.HEIC")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
@pytest.mark.parametrize("kept", [0, 0.002, 0.5, 0.95])
@pytest.mark.filterwarnings("ignore")
def test_a_truncated_file_is_named(tmp_path, format, kept):
    data = encoded(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), format)
    (tmp_path / "cut.jpg").write_bytes(data[: int(kept * len(data))])
    with pytest.raises(ImageError, match=r"cut\.jpg: .*(empty|damaged|truncated)"):
        load_image(tmp_path / "cut.jpg")


@pytest.mark.parametrize(
    "content", [b"<html>Not found</html>", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n"]
)
def test_a_file_that_is_no_image_is_named(tmp_path, content):
    (tmp_path / "page.jpg").write_bytes(content)
    with pytest.raises(ImageError, match=r"page\.jpg: .*not an image"):
        load_image(tmp_path / "page.jpg")


@pytest.mark.parametrize("format", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_is_called_one(tmp_path, format):
    (tmp_path / "a.png").write_bytes(encoded(PICTURE, "PNG"))
    with pytest.raises(ImageError, match=r"photos\..*is an archive; unpack it"):
        load_image(shutil.make_archive(tmp_path / "photos", format, tmp_path, "a.png"))


def test_control_characters_in_a_name_stay_text(tmp_path):
    with pytest.raises(ImageError, match=r"a\\x1b\[2J\\n\.png: (no such file|invalid argument)"):
        load_image(tmp_path / "a\x1b[2J\n.png")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ImageError, match=r"gone\.png: no such file"):
        load_image(tmp_path / "gone.png")


@pytest.mark.parametrize(
    ("size", "message"), [((50_000, 50_000), "more than 178,956,970 pixels"), ((70_000, 1), "1 to 65,535")]
)
def test_a_huge_image_is_refused_from_its_header(size, message):
    data = bytearray(encoded(RAMP, "PNG"))
    data[16:24] = struct.pack(">II", *size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(ImageError, match=message):
        load_image(bytes(data))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((3, 8, 8)), "last axis"),
        (np.zeros((2, 8, 8, 3)), "one image is"),
        (np.zeros((0, 8, 3)), "one image is"),
        (np.full((8, 8, 3), np.nan), "NaN"),
        (np.full((8, 8, 3), 300), "300"),
        (np.full((8, 8, 3), "a"), "array of numbers"),
    ],
)
def test_bad_arrays_are_explained(array, message):
    with pytest.raises(ImageError, match=message):
        load_image(array)


def test_one_channel_is_pillows_luma():
    expected = np.asarray(Image.fromarray(PICTURE).convert("L"))[..., None]
    for source in (encoded(PICTURE, "PNG"), PICTURE, PICTURE.astype(float)):
        np.testing.assert_allclose(prepare_image(source, InputSpec((32, 48), 1)), expected, atol=0.51)


def test_more_channels_come_from_bands_or_pages_and_are_never_invented():
    bands = np.random.default_rng(0).integers(0, 256, (8, 8, 5), np.uint8)
    four, five = InputSpec(8, 4), InputSpec(8, 5)
    np.testing.assert_array_equal(prepare_image(encoded(bands[..., :4], "PNG"), four), bands[..., :4])
    first, *rest = (Image.fromarray(bands[..., index].astype(np.uint16) * 257) for index in range(5))
    stack = encoded(first, "TIFF", save_all=True, append_images=rest)
    np.testing.assert_array_equal(prepare_image(stack, five), bands)
    for source in (encoded(PICTURE, "PNG"), PICTURE, stack):
        with pytest.raises(ImageError, match="takes 4 channel"):
            prepare_image(source, four)
    for channels in (1, 3):
        with pytest.raises(ImageError, match="it has 5 pages"):
            prepare_image(stack, InputSpec(8, channels))


def test_a_raw_file_is_not_read_as_its_thumbnail(tmp_path):
    (tmp_path / "photo.NEF").write_bytes(encoded(PICTURE, "TIFF"))
    with pytest.raises(ImageError, match="convert such camera raw files"):
        load_image(tmp_path / "photo.NEF")
